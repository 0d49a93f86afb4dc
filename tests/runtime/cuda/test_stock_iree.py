"""A CUDA artifact is still an ordinary module, whose functions `iree-run-module` calls."""

import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.suite import Suite, batch, floats, ints, time

pytestmark = pytest.mark.thorough
words = rf.Dim(3, name="words")
two = rf.Dim(2, name="two")
layers = rf.Module()
layers.table = rf.Embedding(words, two)
layers.layer = rf.Linear(two, rf.Dim(2, name="out"), with_bias=False)
suite = Suite(layers)


@suite.export
def embed(ids=ints(batch, time, sparse_dim=words)):
    frames = layers.layer(layers.table(ids))
    return {"sums": rf.reduce_sum(frames, axis=time), "frames": frames}


@suite.export
def positive(x=floats(batch)):
    return rf.masked_select(x, mask=x > 0, dims=[batch])[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    weights = {"table.weight": np.float32([[1, 0], [2, 3], [10, 6]]), "layer.weight": np.float32([[1, 0], [1, 1]])}
    dimc.compile(suite.exports, target="cuda", weights=weights).save(folder / "model.vmfb")
    return folder


@pytest.mark.parametrize(
    ("function", "inputs", "expected"),
    [
        ("embed", ["2x2xi32=0 2 1 99", "2xi32=2 1"], ["2x2xf32=[17 6][5 3]", "2x2x2xf32=[[1 0][16 6]][[5 3][0 0]]"]),
        ("embed.rows", ["1x3xi32=0 2 1", "2xi32=2 1"], ["2x2xf32=[17 6][5 3]", "1x3x2xf32=[[1 0][16 6][5 3]]"]),
        ("embed", ["1x3xi32=1 7 7", "1xi32=1"], ["1x1x2xf32=[[5 3]]"]),
        ("embed", ["2x2xi32=0 2 1 99", "2xi32=2 2"], ["ids holds an index outside words=3"]),
        ("embed", ["2x2xi32=0 2 1 1", "2xi32=2000000000 1"], ["a length of time is negative or exceeds the width"]),
        ("embed", ["2x2xi32=0 2 1 1", "2xi32=-1 1"], ["a length of time is negative or exceeds the width"]),
        ("embed", ["2x2xi32=0 2 1 1", "1xi32=2"], ["the arguments disagree about the size of batch"]),
        ("positive", ["5xf32=1 -2 3 -4 5"], ["3xf32=1 3 5"]),
    ],
)
def test_results_and_checks(folder, function, inputs, expected):
    command = [Path(sysconfig.get_path("scripts")) / "iree-run-module", "--module=model.vmfb", f"--function={function}"]
    command += ["--device=cuda", *(f"--input={each}" for each in inputs)]
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    for each in expected:
        assert each in finished.stdout + finished.stderr
    assert finished.returncode >= 0
