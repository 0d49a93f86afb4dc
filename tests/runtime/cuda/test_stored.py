"""CUDA artifacts that users have stored, under dimc's runtime and under stock IREE. Never rebuild these files."""

from pathlib import Path

import numpy as np
import pytest

import dimc

pytestmark = pytest.mark.thorough
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=["format2-cuda", "format4-cuda"])
def model(request):
    return dimc.load(STORED / f"{request.param}.vmfb")


def test_ragged_rows(model):
    """It computes `relu(x @ [[1, -1], [2, 0]] + [0.5, 0])` and the mean of that over time."""
    result = model.forward(x=[[[1, 1], [-3, 0]], [[0, 2]]])
    model.forward(x=[[[5, 5], [5, 5]], [[5, 5]]])
    assert [row.tolist() for row in result.rows("frames")] == [[[3.5, 0], [0, 3]], [[4.5, 0]]]
    assert result["mean"].tolist() == [[1.75, 1.5], [4.5, 0]]
    again = model.forward(x=result.on_device("frames"))
    assert again["mean"].tolist() == [[5.25, 0], [5, 0]]


def test_state_checks_and_loops(model, tmp_path):
    """`count` adds its input to a parameter, and gives the numbers below the sum. `power` rounds up to a power of 2."""
    assert model.count(more=3)["output"].tolist() == [0, 1, 2]
    dimc.save_state(model, tmp_path / "state")
    with pytest.raises(dimc.DimcError, match="only counts up"):
        model.count(more=-1)
    assert model.count(more=70)["output"].tolist() == [*range(73)]
    dimc.restore_state(model, tmp_path / "state")
    assert model.count(more=1)["output"].tolist() == [*range(4)]
    assert model.power(n=100)["output"] == 128


@pytest.mark.parametrize("rows", [1, 100, 20_000])
def test_each_tile_of_a_product(model, rows):
    x, w = (np.random.default_rng(count).integers(-3, 4, (count, 64)).astype("float16") for count in (rows, 64))
    np.testing.assert_array_equal(model.product(x=x, w=w)["output"], x @ w.T)
