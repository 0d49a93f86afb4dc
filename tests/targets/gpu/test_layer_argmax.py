"""An argmax over a layer's columns, which each of a GPU's matmul kernels begins."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.gpus import compile_for, require_device
from tests.support.programs import op_counts
from tests.support.suite import batch, floats, load

pytestmark = pytest.mark.thorough
feat = rf.Dim(64, name="feat")
vocab = rf.Dim(1030, name="vocab")
layer = rf.Linear(feat, vocab, with_bias=False)


@dimc.export({"x": floats(batch, feat), "bias": floats(batch, vocab)}, model=layer)
def best(x, bias):
    return rf.reduce_argmax(layer(x) + bias, axis=vocab)


@pytest.mark.parametrize(
    ("build", "options", "counts"),
    [
        ("vulkan", {}, [5, 400]),
        ("cuda", {"precision": "bfloat16"}, [5, 1100]),
        ("cuda", {"quantize": "int8"}, [5, 40]),
    ],
)
def test_the_first_best_column_wins_and_nan_beats_all(request, build, options, counts):
    require_device(request, build)
    assert "row_reduction" not in op_counts(best, ["fuse"], build)
    generator = np.random.default_rng(0)
    # Every precision holds these, and gives the same sums, many of which are equal.
    weight = generator.choice(np.float32([-1, 0, 1]), (feat.size, vocab.size))
    model = load(compile_for(build, best, weights={"weight": weight}, **options))
    for count in counts:
        x = generator.choice(np.float32([-1, 0, 1]), (count, feat.size))
        bias = np.zeros((count, vocab.size), "float32")
        special = [([1029], 99), ([700, 72, 40, 41], np.inf), ([830, 66, 1029], np.nan), (slice(None), -np.inf)]
        for row, (places, value) in zip(bias, special, strict=False):
            row[places] = value
        bias[2, 3] = np.inf
        np.testing.assert_array_equal(model.best(x=x, bias=bias)["output"], (x @ weight + bias).argmax(1))
