import json
import os
import pty
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from dimc import cli
from dimc.runtime.artifact import open_artifact
from dimc.runtime.checking.profiling import profile

MODEL = """\
import dimc
import dimc.frontend as rf
from shapes import batch, time

feat, vocab = rf.Dim(2, name="feat"), rf.Dim(3, name="vocab")
model = rf.Embedding(vocab, feat)


@dimc.export({"ids": dimc.Spec([batch, time], "int32", sparse_dim=vocab)}, model=model)
def embed(ids):
    return {"frames": model(ids), "file": rf.reduce_sum(model(ids), axis=time)}


@dimc.export({"x": dimc.Spec([], "float32")})
def double(x):
    return x * 2


def load_weights(source):
    return {"weight": [[float(source or 0), 1], [2, 3], [4, 5]]}
"""
SHAPES = "import dimc.frontend as rf\nbatch = rf.Dim(name='batch')\ntime = rf.Dim(name='time', over=batch, max=9)\n"
DIMC = [sys.executable, "-m", "dimc"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mödel with spaces")
    (folder / "model.py").write_text(MODEL)
    (folder / "shapes.py").write_text(SHAPES)
    np.save(folder / "ids.npy", np.array([[0, 2], [1, 99]], "int32"))
    np.save(folder / "lengths.npy", [2, 1])
    np.save(folder / "objects.npy", np.array([None]))
    finished = subprocess.run(
        [*DIMC, "compile", "model.py", "--weights=7"], cwd=folder, capture_output=True, check=True
    )
    assert finished.stdout == finished.stderr == b""
    return folder


@pytest.fixture
def dimc(folder, monkeypatch, capsys):
    def run(*arguments, status=0):
        monkeypatch.chdir(folder)
        monkeypatch.setattr(sys, "argv", ["dimc", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        output = capsys.readouterr()
        assert ended.value.code == status, output.err
        return output.out + output.err

    return run


def test_run(dimc, folder):
    dimc("run", "model.vmfb", "--function=embed", "--input=ids=ids.npy", "--input=time=lengths.npy", "-o", "out.npz")
    with np.load(folder / "out.npz") as out:
        assert {name: array.tolist() for name, array in out.items()} == {
            "frames": [[[7, 1], [4, 5]], [[2, 3], [0, 0]]],
            "frames.lengths": [2, 1],
            "file": [[11, 6], [2, 3]],
        }
    assert dimc("run", "model.vmfb", "--function=double", "--input", "x=1.5") == "output: float32[]\n3.0\n"


def test_run_reads_every_format(dimc, folder):
    inputs = {"ids": np.array([[0, 2], [1, 99]]), "time": np.array([2, 1])}
    np.savez(folder / "à b.npz", **inputs)
    safetensors.numpy.save_file(inputs, folder / "a=b.safetensors")
    text = json.dumps({name: array.tolist() for name, array in inputs.items()}, indent=1).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / f"{encoding}.json").write_text(text, encoding)
    (folder / "rows.json").write_text("[[0, 2], [1]]")
    np.save(folder / "big-endian.npy", np.asfortranarray(inputs["ids"], ">i2"))
    for given in (
        *([name] for name in ("à b.npz", "a=b.safetensors", "utf-8-sig.json", "utf-16.json", "ids=rows.json")),
        ["ids=big-endian.npy", "time=à b.npz"],
    ):
        printed = dimc("run", "model.vmfb", "--function=embed", *(f"--input={each}" for each in given))
        assert "file: float32[2, 2]\n[[11.  6.]\n [ 2.  3.]]" in printed


def test_check_records_and_replays(dimc, folder):
    assert "all 10 calls agree" in dimc("check", "model.py", "--record=bundles/one", "--cases=5")
    assert "all 1 bundles hold" in dimc("check", "bundles")
    with np.load(path := folder / "bundles/one/call-00000.npz") as call:
        np.savez(path, **dict(call) | {"output.file": call["output.file"] + 0.1})
    printed = dimc("check", "bundles/one", status=1)
    assert "WRONG  embed(ids[5, 9], time[5]): file differs in 10 of 10 values" in printed
    assert "1 of 10 calls differ" in printed


LAYER = """\
import dimc
import dimc.frontend as rf

model = rf.Linear(rf.Dim(64, name="feat"), rf.Dim(96, name="out"))


@dimc.export({"x": dimc.Spec([rf.Dim(name="batch"), model.in_dim], "float32")}, model=model)
def forward(x):
    return {"scores": model(x), "best": rf.reduce_argmax(model(x), axis=model.out_dim)}
"""


@pytest.mark.parametrize(("kind", "least", "most"), [("w8a8", 0.003, 0.02), ("int4", 0.04, 0.1)])
def test_check_says_how_far_a_quantized_build_is(dimc, folder, kind, least, most):
    """Uniform weights lose 1/255 of their size in 8 bits and 1/15 in 4, and the inputs about 1/100."""
    (folder / "layer.py").write_text(LAYER)
    printed = dimc("check", "layer.py", f"--quantize={kind}", f"--record={kind}")
    assert "all 8 calls agree" in printed
    assert least < float(re.search(r"forward.scores: relative error (\S+),", printed)[1]) < most
    assert re.search(r"forward.best: \d+ of \d+ values are the same", printed)
    assert f"mode     float32, quantized to {kind}" in dimc("inspect", f"{kind}/model.vmfb")


def test_a_bundle_remembers_its_precision(dimc, folder):
    (folder / "half.py").write_text(
        MODEL.replace('model(ids), "file', 'rf.matmul(model(ids) / 3, model.weight, reduce=feat), "file')
    )
    assert "all 4 calls agree" in dimc("check", "half.py", "--precision=bfloat16", "--record=half", "--cases=2")
    with np.load(folder / "half/call-00000.npz") as call:
        assert call["precision"] == "bfloat16"
        # The row [2, 3] / 3 meets [0, 1], [2, 3] and [4, 5], and 2 / 3 becomes 171 / 256.
        assert 171 / 128 + 3 in call["output.frames"]
    assert "all 4 calls agree" in dimc("check", "half")
    assert "precision is one of" in dimc("compile", "half.py", "--precision=half", status=1)


def test_profile_and_explain(dimc, folder):
    lines = MODEL.replace('model(ids), "file', 'rf.relu(rf.matmul(model(ids), model.weight, reduce=feat)), "file')
    (folder / "tïed.py").write_text(lines)
    explained = dimc("compile", "tïed.py", "--explain", "--external-weights")
    assert re.search(r"tïed.py:11 +1 +packed +linear kernel, with le select", explained)
    arguments = ["profile", "tïed.vmfb", "--function=embed", "--input=ids=[[1,2,0],[1]]", "--trace=trace.json"]
    assert re.search(r"% +1 +[\d.]+ +[\d.]+ +dimc.linear.\d +tïed.py:11", dimc(*arguments))
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    assert [each["args"] for each in events if "linear" in each["name"]] == [{"source": "tïed.py:11"}]
    opened = open_artifact(folder / "tïed.vmfb")
    ((flops, _),) = profile(opened, opened.manifest.functions[0], {"ids": [[1, 2, 0], [1]]}, 1, None).work.values()
    assert flops == 2 * 4 * 2 * 3


@pytest.mark.thorough
def test_profile_of_a_long_loop(dimc, folder):
    """Each step records a command buffer, which IREE's profiler writes down while another thread writes its events."""
    loop = """
import dimc
import dimc.frontend as rf

points = rf.Dim(name="points")


@dimc.export({"x": dimc.Spec([points], "float32")})
def smooth(x):
    step = lambda now: (now[0] + 1, rf.softmax(now[1], axis=points))
    return rf.while_loop(lambda now: now[0] < 3000, step, (0, x))[1]
"""
    (folder / "loop.py").write_text(loop)
    dimc("compile", "loop.py")
    printed = dimc("profile", "loop.vmfb")
    times = int(re.search(r"% +(\d+) .* dimc.row_reduction", printed)[1])
    assert times == 3000 or (0 < times < 3100 and "could not keep up" in printed)


def test_plan(dimc):
    printed = dimc("plan", "model.py", "--mesh=all:512", "--layout=vocab:all", "--size=batch=4", "--size=time=8")
    assert re.search(r"all-reduce sum +all +1 +64 +256 +model.py:11 +float32\[batch, time, feat=2\]", printed)
    assert "double has no collectives" in printed
    printed = dimc("plan", "model.py", "--mesh=all:2", "--layout=auto", "--json")
    assert json.loads(printed)["mesh"] == "all:2"


def test_inspect(dimc):
    assert dimc("inspect", "model.vmfb", "--parameters").splitlines() == [
        "target   cpu (host)",
        "format   5 (IREE 3.14.0)",
        "mode     float32",
        "weights  24 bytes in 1 parameter",
        "  weight  float32[vocab=3, feat=2]",
        "",
        "embed",
        "  input   ids     int32[batch, time] -> vocab=3",
        "  input   time    int32[batch] (lengths)",
        "  output  frames  float32[batch, time, feat=2]",
        "  output  file    float32[batch, feat=2]",
        "  output  time    int32[batch] (lengths)",
        "  dim     batch   dynamic",
        "  dim     time    ragged over batch, at most 9",
        "  rows    batch   independent, so calls can be merged",
        "",
        "double",
        "  input   x       float32[]",
        "  output  output  float32[]",
    ]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["2x2xi32=0 2 1 99", "2xi32=2 1"], "2x2xf32=[11 6][2 3]"),
        (["2x2xi32=0 2 1 99", "2xi32=2 2"], "ids holds an index outside vocab=3"),
        (["2x2xi32=0 2 1 1", "2xi32=2000000000 1"], "a length of time is negative or exceeds the width of ids"),
        (["2x2xi32=0 2 1 1", "2xi32=-1 1"], "a length of time is negative or exceeds the width of ids"),
        (["1x10xi32=0", "1xi32=10"], "a length of time exceeds its max of 9"),
        (["2x2xi32=0 2 1 1", "1xi32=2"], "the arguments disagree about the size of batch"),
    ],
)
def test_stock_iree_runs_the_artifact_and_its_checks(folder, inputs, expected):
    command = [Path(sysconfig.get_path("scripts")) / "iree-run-module", "--module=model.vmfb", "--function=embed"]
    command += ["--device=local-task", *(f"--input={each}" for each in inputs)]
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert expected in finished.stdout + finished.stderr
    assert finished.returncode >= 0


def test_emit(dimc, folder):
    dimc("compile", "model.py", "--emit=stablehlo", "-o", "lowered.txt")
    assert "stablehlo.reduce" in (folder / "lowered.txt").read_text()
    assert "note: sm_100 gets sm_80 PTX" in dimc("compile", "model.py", "--emit=ptx", "--target=cuda", "--arch=sm_100")
    assert ".visible .entry" in (folder / "model.ptx").read_text()


def test_dimc_opt(dimc, folder):
    def opt(*arguments, text=None):
        command = [sys.executable, Path(__file__).parents[2] / "tools" / "dimc-opt", *arguments]
        return subprocess.run(command, input=text, cwd=folder, capture_output=True, encoding="utf-8", check=False)

    dimc("compile", "model.py", "--emit=dim")
    assert opt("model.dim.mlir", "--locations").stdout == (folder / "model.dim.mlir").read_text()
    masked = opt("model.dim.mlir", "--passes=mask").stdout
    assert '"dim.mask"' in masked
    assert '"dim.mask"' not in opt("--passes=lengths", text="\ufeff" + masked.replace("\n", "\r\n")).stdout
    assert opt(text=masked.replace("dim.gather", "dim.gater")).stderr.startswith("error: there is no op dim.gater")


def test_progress_on_a_terminal(folder):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(
        [*DIMC, "compile", "model.py", "-o", "shown.vmfb"], cwd=folder, stderr=theirs, env=environment, check=True
    )
    os.close(theirs)
    shown = b""
    while b"wrote shown.vmfb" not in shown:
        shown += os.read(ours, 65536)
    os.close(ours)
    assert b"generating code" in shown


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("model = rf", "model = 1 / 0 + rf"), "broken.py:6: ZeroDivisionError: division by zero"),
        (("x * 2", "x * "), "broken.py:16: SyntaxError"),
        (("x * 2", "x * \0"), "broken.py is not a Python file"),
        (("axis=time", "axis=vocab"), "broken.py:11: reduce_sum needs dim vocab=3"),
        (("from shapes", "from nowhere"), "broken.py:3: ModuleNotFoundError"),
        (("source or 0", "source"), "broken.py:20: TypeError"),
        (("import dimc\n", "raise SystemExit(0)\n"), "broken.py:1: SystemExit"),
        (("@dimc", "# @dimc"), "broken.py exports nothing"),
        (('"weight"', '"wait"'), "weight is missing"),
    ],
)
def test_a_broken_model_is_one_error_and_leaves_the_old_artifact(dimc, folder, change, message):
    (folder / "broken.py").write_text(MODEL.replace(*change))
    (folder / "kept.vmfb").write_text("old")
    before = set(folder.iterdir())
    output = dimc("compile", "broken.py", "-o", "kept.vmfb", status=1)
    assert output.startswith("error: ")
    assert message in output
    assert "Traceback" not in output
    assert (folder / "kept.vmfb").read_text() == "old"
    assert set(folder.iterdir()) - before <= {folder / "__pycache__"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compile missing.py", "cannot read the model file missing.py"),
        ("compile model.py -o nowhere/model.vmfb", "cannot write nowhere/model.vmfb"),
        ("compile model.py -o model.py", "would overwrite an input"),
        ("compile model.py --emit=llvm", "--emit takes dim, iree, stablehlo, ptx or sm_90a"),
        ("compile model.py --emit=ptx", "only the cuda target has PTX"),
        ("inspect model.py", "not a .vmfb file"),
        ("run model.vmfb", "choose one of embed, double with --function"),
        ("run model.vmfb --function=embd", "did you mean 'embed'"),
        ("run model.vmfb --function=embed --input ids.npy", "--input takes NAME=FILE"),
        ("run model.vmfb --function=embed --input ids=missing.npy", "cannot read missing.npy"),
        (
            "run model.vmfb --function=embed --input ids=objects.npy",
            "cannot read objects.npy as a .npy file: Object arrays",
        ),
        ("run model.vmfb --function=embed --input ids=ids.npy", "needs lengths"),
        ("run model.vmfb --function=embed --input ids=ids.npy --input time=[2,2]", "ids holds 99"),
        ("run model.vmfb --function=double --input x=1 -o model.vmfb", "would overwrite an input"),
        ("run model.vmfb --function=embed --input ids=[[1,2] ", "cannot read the value of ids as JSON"),
        ("run model.vmfb --function=embed --input ids=model.py", "cannot read model.py as .npy, .npz, safetensors"),
        ("run model.vmfb --function=double --input x=1 --input x=2", "the input x is given twice"),
        ("run model.vmfb --function=double --input x=1e39", "too large for float32"),
        ("compile model.py --layout=batch:all", "a layout needs a mesh"),
        ("plan model.py --size batch", "--size takes DIM=N"),
        ("plan model.py --size bach=3", "did you mean 'batch'"),
        ("check model.py --record .", "is not a bundle"),
        ("check __pycache__", "cannot read the model file|holds no model.vmfb"),
    ],
)
def test_bad_commands(dimc, arguments, message):
    assert re.search(message, dimc(*arguments.split(), status=1))
