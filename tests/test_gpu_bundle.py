"""tools/bench_gpu.py: its checks and tables on tiny checkpoints, its peer, and its bundle for another machine."""

import importlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

TOOLS = Path(__file__).parent.parent / "tools"
ALONE = ("minilm", "llama-8b", "--small", "--precision=float16", "--peer=none")


def bench(*arguments, **environment):
    command = [sys.executable, TOOLS / "bench_gpu.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | environment)


def rows_of(run):
    return [line.split(" | ") for line in re.findall(r"^\| (?!work|---)(.*) \|$", run.stdout, re.MULTILINE)]


@pytest.fixture
def part(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    return lambda name: importlib.import_module(f"benchmarks.gpu.{name}")


@pytest.fixture(scope="module")
def simulated(simulator, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    return folder, bench(*ALONE, "--keep", folder)


@pytest.mark.thorough
def test_on_the_simulator_all_is_checked_and_no_time_is_shown(simulated):
    _, run = simulated
    assert run.returncode == 0, run.stdout + run.stderr
    rows = rows_of(run)
    assert [row[2:] for row in rows] == [["-", "-", "-", "ran", "-"]] * 6
    assert all(0 < float(row[1]) < 1e-2 for row in rows)
    assert re.findall(r"device is up: (.*)", run.stdout) == ["ran", "ran"]


@pytest.mark.thorough
def test_a_wrong_model_fails_the_run_and_is_not_timed(simulated, tmp_path):
    folder = shutil.copytree(simulated[0], tmp_path / "kept")
    for path in folder.glob("*/config.json"):  # The reference follows it, and the kept artifact does not.
        path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_act": "relu"}))
    run = bench(*ALONE, "--keep", folder)
    assert run.returncode == 1
    assert run.stdout.count("dimc is off by") == 6
    assert not rows_of(run)
    assert "first answer" not in run.stdout
    assert "llama-8b in float16, a served token" in run.stderr


@pytest.mark.thorough
@pytest.mark.parametrize(
    "arguments", [["minilm", "llama-8b", "--precision=float32"], ["bert-base", "smollm2-135m"]], ids=["32", "16"]
)
def test_the_peer_agrees_with_dimc_on_the_cpu(arguments):
    pytest.importorskip("torch")
    run = bench(*arguments, "--small", "--target=cpu", "--peer=traced", "--rounds=1", OMP_NUM_THREADS="1")
    assert run.returncode == 0, run.stdout + run.stderr
    rows = rows_of(run)
    assert len(rows) == 6
    for _, ours, theirs, form, peer_time, _, _ in rows:
        assert max(float(ours), float(theirs)) < (2e-5 if "--precision=float32" in arguments else 0.1)
        assert form in ("eager", "traced")
        assert float(peer_time) > 0


def test_the_peer_tells_flash_attention_where_its_packed_rows_are(part):
    torch = pytest.importorskip("torch")
    encoder = part("peer.encoder")

    def row_by_row(q, k, v, query_starts, key_starts, most_queries, most_keys, dropout, is_causal, *_):
        """The operator has no kernel for the CPU."""
        lengths = query_starts.diff().tolist()
        assert key_starts.diff().tolist() == lengths
        assert (most_queries, most_keys, dropout, is_causal) == (max(lengths), max(lengths), 0, False)
        rows = zip(*(each.transpose(0, 1).split(lengths, 1) for each in (q, k, v)), strict=True)
        mixed = torch.cat([torch.nn.functional.scaled_dot_product_attention(*row) for row in rows], 1)
        return mixed.transpose(0, 1), *[torch.empty(0)] * 4

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", row_by_row, "CPU")
    qkv = torch.randn(12, 3 * 2 * 8, generator=torch.Generator().manual_seed(0))
    packed, padded = (
        kind([4, 1, 7], 2, qkv.device)(qkv) for kind in (encoder._packed_attention, encoder._padded_attention)
    )
    torch.testing.assert_close(packed, padded)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("minilm", 22_713_216 - 384 * 385),  # Less the pooler, which `encode` does not use.
        ("bert-base", 109_482_240 - 768 * 769),
        ("smollm2-135m", 134_515_008),
        ("llama-1b", 1_235_814_400),
        ("llama-8b", 8_030_261_248),
    ],
)
def test_a_checkpoint_is_as_large_as_the_real_one(part, name, parameters):
    assert sum(map(math.prod, part("checkpoints").CHECKPOINTS[name].shapes.values())) == parameters


@pytest.mark.parametrize(
    ("chosen", "top_p", "ratio"), [(1, 0, 1), (3, 0, 2), (3, 0.7, 1), (0, 0.7, 2), (0, 0.9, 1), (2, 0.9, 3)]
)
def test_a_token_is_measured_against_the_least_likely_one_that_may_be_drawn(part, chosen, top_p, ratio):
    logits = np.log([[0.15, 0.6, 0.05, 0.3]])
    assert part("serving").shortfall(logits, np.array([chosen]), top_p) == pytest.approx(math.log(ratio))


def test_a_step_s_time_leaves_out_the_prompt(part):
    work = part("work").Work("", print, float, float, (), lead_in=input, steps=4)
    assert work.calls == [print, input]
    assert work.time_from([11, 3]) == 2


@pytest.mark.thorough
def test_a_bundle_holds_the_installed_versions_without_their_unused_parts(part, tmp_path):
    files = ["iree/compiler/__init__.py", "iree/_runtime_libs_tracy/large.so", "platformdirs/__init__.py"]
    for package, file in zip(part("bundle").PACKAGES, files, strict=True):
        name = f"{package.replace('-', '_')}-{version(package)}"
        with zipfile.ZipFile(tmp_path / f"{name}-cp313-abi3-manylinux_2_28_x86_64.whl", "w") as wheel:
            wheel.writestr(file, "contents")
            wheel.writestr(f"{name}.dist-info/METADATA", f"Name: {package}\nVersion: {version(package)}\n")
            wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
            wheel.writestr(f"{name}.dist-info/RECORD", "")
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}
    path = tmp_path / "iree.tar.xz"
    assert "pip could not fetch" in bench("--pack", path, **offline).stderr
    assert not path.exists()
    run = bench("--pack", path, "--python=3.13", **offline)
    assert run.returncode == 0, run.stdout + run.stderr
    with tarfile.open(path) as archive:
        assert [each.name for each in archive if each.isfile() and ".dist-info" not in each.name] == files[::2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpt"], "'gpt' is not one of minilm, bert-base"),
        (["--rounds=0"], "at least 1"),
        (["--python=3.12"], "an option of --pack"),
        (["minilm", "--pack=iree.tar.xz"], "takes no NAME"),
        (["--pack=absent/iree.tar.xz"], "there is no folder absent"),
    ],
)
def test_mistakes(arguments, message):
    run = bench(*arguments)
    assert run.returncode
    assert message in run.stderr
