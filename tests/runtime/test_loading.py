import random
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import iree.compiler
import numpy as np
import pytest
import safetensors.numpy

import dimc
from dimc.runtime.checking.bundle import replay
from dimc.support.host import cpu_features
from tests.support.streaming import greedy_after

# Never rebuild these files: they stand for what users have stored. They were built for x86-64-v2.
STORED = Path(__file__).with_name("stored")
FORMAT_1 = STORED / "format1.vmfb"

needs_x86 = pytest.mark.skipif("x86_64" not in cpu_features(), reason="the stored artifact holds x86-64 code")


@needs_x86
@pytest.mark.parametrize("options", [{}, {"threads": 1}, {"device": "cpu", "threads": 3}, {"device": "local-sync"}])
@pytest.mark.parametrize("name", ["format1", "format1-external", "format1-sharded"])
def test_an_artifact_of_format_1_runs(name, options):
    """It computes `relu(x @ [[1, -1], [2, 0]] + [0.5, 0])` and the mean of that over time."""
    result = dimc.load(STORED / f"{name}.vmfb", **options).forward(x=[[[1, 1], [-3, 0]], [[0, 2]]])
    assert [row.tolist() for row in result.rows("frames")] == [[[3.5, 0], [0, 3]], [[4.5, 0]]]
    assert result["mean"].tolist() == [[1.75, 1.5], [4.5, 0]]


@needs_x86
def test_an_artifact_of_format_2_runs():
    """A layer in int4, whose weight is `(row + column) % 16 - 8`. The input picks the rows 3 and 40."""
    result = dimc.load(STORED / "format2.vmfb").forward(x=np.eye(64)[[3, 40]])
    np.testing.assert_allclose(result["output"], np.add.outer([3, 40], range(64)) % 16 - 8, rtol=1e-6)


@needs_x86
def test_the_caches_of_format_2_keep_their_calling_convention():
    """It gives the last two frames of earlier calls and then the new ones, and the sum of all."""
    streams = dimc.Streams(dimc.load(STORED / "format2-caches.vmfb").listen)
    first, second = streams.open(), streams.open()
    streams([first], x=[[*range(40)]])
    result = streams([second, first], x=[[7], [1, 2]])
    assert [row.tolist() for row in result.rows("frames")] == [[7], [38, 39, 1, 2]]
    assert result["total"].tolist() == [7, 783]


@needs_x86
def test_stored_step_functions_generate_alike():
    """Both are `streaming.step`. The host samples for the one of format 2, and the other samples itself."""
    prompt = [*range(20)] * 2
    options = {"max_new_tokens": 20, "temperature": 3, "top_k": 9, "top_p": 0.9, "seed": 0, "presence_penalty": 1}
    sampled = []
    for name in ("format2-step.vmfb", "format5-step.vmfb"):
        scheduler = dimc.Scheduler(dimc.load(STORED / name).step)
        assert scheduler.submit(prompt, max_new_tokens=20).wait().tokens == greedy_after(prompt, 20)
        generation = scheduler.submit(prompt, **options).wait()
        sampled.append((generation.cached_tokens, generation.tokens))
    assert sampled == [(32, sampled[0][1])] * 2


def test_an_xla_artifact_of_format_3_runs():
    """`forward` is that of format 1. `count` adds its input to a parameter, and gives the numbers below the sum."""
    model = dimc.load(STORED / "format3.xla")
    result = model.forward(x=[[[1, 1], [-3, 0]], [[0, 2]]])
    assert [row.tolist() for row in result.rows("frames")] == [[[3.5, 0], [0, 3]], [[4.5, 0]]]
    assert result["mean"].tolist() == [[1.75, 1.5], [4.5, 0]]
    assert model.count(more=3)["output"].tolist() == [0, 1, 2]
    with pytest.raises(dimc.DimcError, match="only counts up"):
        model.count(more=-1)
    assert model.count(more=70)["output"].tolist() == [*range(73)]


@needs_x86
def test_an_artifact_of_format_5_runs_and_checks_a_state(tmp_path):
    """It adds `x @ [[1, -1], [2, 0]] + [0.5, 0]` to a parameter that begins as [10, 20]."""
    model = dimc.load(STORED / "format5.vmfb")
    dimc.save_state(model, path := tmp_path / "state")
    assert model.add(x=[1, 1])["output"].tolist() == [13.5, 19]
    dimc.restore_state(model, path)
    assert model.add(x=[0, 0])["output"].tolist() == [10.5, 20]
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | {"layer.bias": np.float32([1, 0])}, path)
    with pytest.raises(dimc.DimcError, match=r"layer\.bias differs"):
        dimc.restore_state(model, path)


@needs_x86
def test_a_bundle_of_format_1_replays(capsys):
    replay(STORED / "format1-bundle")
    assert "all 4 calls agree" in capsys.readouterr().out


def resealed(contents, old, new):
    changed = contents[:-4].replace(old, new)
    return changed + zlib.crc32(changed).to_bytes(4, "little")


@needs_x86
@pytest.mark.parametrize(
    ("name", "count"), [("format1.vmfb", 1000), ("format1-sharded.vmfb", 300), ("format1-external.irpa", 1000)]
)
def test_every_corruption_is_refused(tmp_path, name, count):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    whole = (STORED / name).read_bytes()
    choices = random.Random(0)
    for number in range(count):
        damaged = bytearray(whole)
        # The trailer is small, and is read before it is checked.
        at = choices.randrange(len(whole) - 150 if number % 5 == 0 else 0, len(whole))
        if number % 3 == 0:
            del damaged[at : choices.choice([None, at + 1])]
        else:
            damaged[at] ^= choices.randrange(1, 256)
        (tmp_path / name).write_bytes(damaged)
        with pytest.raises(dimc.DimcError, match=r"rebuild|not a \.vmfb"):
            dimc.load((tmp_path / name).with_suffix(".vmfb"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda contents: b"", "not a .vmfb file"),
        (lambda contents: b"import dimc\n" * 100, "not a .vmfb file"),
        (lambda contents: contents[: len(contents) // 2], "damaged"),
        (lambda _: (STORED / "format2.vmfb").read_bytes()[:3000], "cut short"),
        (lambda _: (STORED / "format3.xla").read_bytes()[:3000], "cut short"),
        (lambda _: resealed((STORED / "format3.xla").read_bytes(), b':"1.7.0"', b':"9.7.0"'), "StableHLO 9.7.0.*upgr"),
        (lambda contents: contents + b"\n", "damaged"),
        (lambda contents: resealed(contents, b'"format":1', b'"format":9'), "format 9.*upgrade dimc"),
        (
            lambda contents: resealed(contents, b'"3.14.0"', b'"3.99.0"'),
            "install iree-base-runtime==3.99.0, or rebuild",
        ),
        (lambda _: iree.compiler.compile_str("func.func @f() { return }", target_backends=["vmvx"]), "did not build"),
    ],
)
def test_other_files_are_refused(tmp_path, damage, message):
    (tmp_path / "bad.vmfb").write_bytes(damage(FORMAT_1.read_bytes()))
    with pytest.raises(dimc.DimcError, match=message):
        dimc.load(tmp_path / "bad.vmfb")


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("missing.vmfb", {}, "No such file"),
        (FORMAT_1.parent, {}, "Is a directory"),
        (FORMAT_1, {"device": "cuda"}, "built for cpu and cannot run on 'cuda'"),
        (FORMAT_1, {"threads": 0}, "threads must be"),
        (FORMAT_1, {"timeout": 0}, "timeout is a positive number"),
        (FORMAT_1, {"weights": "w.irpa"}, "holds its own weights"),
        (STORED / "format1-external.vmfb", {"weights": "w.irpa"}, "the weights w.irpa of .*No such file"),
        (STORED / "format1-external.vmfb", {"weights": FORMAT_1}, "is of another build: it has .* bytes"),
    ],
)
def test_bad_arguments(path, options, message):
    with pytest.raises(dimc.DimcError, match=message):
        dimc.load(path, **options)


@needs_x86
def test_a_result_outlives_its_model():
    frames = dimc.load(FORMAT_1, threads=2).forward(x=[np.ones((1000, 2))])["frames"]
    assert frames.sum() == 3500


@needs_x86
def test_serving_never_imports_the_compiler_and_notices_a_fork():
    script = f"""
import os, sys, dimc
model = dimc.load({str(FORMAT_1)!r})
model.forward(x=[[[1, 2]]])
print([name for name in sys.modules if name.startswith(("iree.compiler", "dimc.ir", "rich", "typer"))], flush=True)
if not os.fork():
    try:
        model.forward(x=[[[1, 2]]])
    except dimc.DimcError as error:
        print(error, dimc.load({str(FORMAT_1)!r}).forward(x=[[[1, 2]]])["mean"], flush=True)
    os._exit(0)
os.wait()
"""
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True, timeout=60
    ).stdout
    assert output == "[]\na loaded model does not survive a fork; call dimc.load in the child process [[5.5 0. ]]\n"
