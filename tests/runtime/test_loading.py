import subprocess
import sys
from pathlib import Path

import iree.compiler
import numpy as np
import pytest

import dimc
from dimc.runtime.host import cpu_features

# Never rebuild this file: it stands for what users have stored. It was built for x86-64-v2.
FORMAT_1 = Path(__file__).with_name("format1.vmfb")

needs_x86 = pytest.mark.skipif("x86_64" not in cpu_features(), reason="the stored artifact holds x86-64 code")


@needs_x86
@pytest.mark.parametrize("options", [{}, {"threads": 1}, {"device": "cpu", "threads": 3}, {"device": "local-sync"}])
def test_an_artifact_of_format_1_runs(options):
    """It computes `relu(x @ [[1, -1], [2, 0]] + [0.5, 0])` and the mean of that over time."""
    result = dimc.load(FORMAT_1, **options).forward(x=[[[1, 1], [-3, 0]], [[0, 2]]])
    assert [row.tolist() for row in result.rows("frames")] == [[[3.5, 0], [0, 3]], [[4.5, 0]]]
    assert result["mean"].tolist() == [[1.75, 1.5], [4.5, 0]]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda contents: b"", "not a .vmfb file"),
        (lambda contents: b"import dimc\n" * 100, "not a .vmfb file"),
        (lambda contents: contents[: len(contents) // 2], "damaged"),
        (lambda contents: contents.replace(b'"format":1', b'"format":9'), "format 9.*upgrade dimc"),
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
