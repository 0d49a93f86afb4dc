"""Sorting and selection on long and short rows, against NumPy's stable sort."""

import numpy as np
import pytest

import dimc.frontend as rf
from dimc.frontend.rng.nucleus import nucleus_bias
from tests.support.suite import Suite, batch, floats, ints, poisoned, time

pytestmark = pytest.mark.thorough_on_gpus

vocab = rf.Dim(3001, name="vocab")
suite = Suite()
generator = np.random.default_rng(0)
ROWS = np.float32(
    [
        generator.normal(size=vocab.size),
        generator.normal(size=vocab.size) * 10.0 ** generator.integers(-30, 30, vocab.size),
        1 + generator.integers(0, 50, vocab.size) * 2.0**-23,
        generator.choice([-np.inf, -1, -0.0, 0.0, 1, np.inf], vocab.size),
        np.zeros(vocab.size),
        np.arange(vocab.size),
        -(np.arange(vocab.size) % 8),
    ]
)


@suite.export
def best(x=floats(batch, vocab), k=ints()):
    k = rf.minimum(k, vocab.size)  # The xla target needs a bound.
    return {"static": rf.top_k(x, axis=vocab, k=5)[1], "dynamic": rf.top_k(x, axis=vocab, k=k)[1]}


@suite.export
def ragged(x=floats(batch, time), n=ints(batch, time)):
    return {"floats": rf.sort(x, axis=time)[1], "integers": rf.sort(n, axis=time, descending=True)[1]}


@pytest.mark.parametrize("k", [0, 1, 9, 700, vocab.size])
def test_the_best_come_first_and_ties_keep_their_order(backend, k):
    result = suite.on(backend).best(x=ROWS, k=k)
    order = np.argsort(-ROWS, axis=1, kind="stable")
    np.testing.assert_array_equal(result["static"], order[:, :5])
    np.testing.assert_array_equal(result["dynamic"], order[:, :k])


@suite.export
def nucleus(probs=floats(batch, vocab), p=floats()):
    return nucleus_bias(probs, vocab, p).copy_transpose([batch, vocab])


@pytest.mark.parametrize("p", [-1, 0, 2**-10, 0.25, 0.9, 1.5])
def test_a_nucleus_is_a_start_of_the_sorted_classes(backend, p):
    """These sums are exact in any order. Most classes have many equals."""
    counts = [np.ones(vocab.size), *generator.integers(1, [[5], [2000]], (2, vocab.size)), np.arange(vocab.size) + 1]
    probs = np.float32([row * 2 ** -np.ceil(np.log2(row.sum())) for row in counts])
    order = np.argsort(-probs, axis=1, kind="stable")
    ordered = np.take_along_axis(probs, order, 1)
    is_kept = np.cumsum(ordered, 1) - ordered <= max(p, 0)
    bias = suite.on(backend).nucleus(probs=probs, p=p)["output"]
    np.testing.assert_array_equal(np.take_along_axis(bias, order, 1), np.where(is_kept, 0, -np.inf))


@pytest.mark.parametrize("lengths", [[300, 0, 1, 2000, 77, 8, 64], [125, 0, 1, 20, 77, 8, 64]])
def test_ragged_rows(backend, lengths):
    rows = [row[:length].copy() for row, length in zip(ROWS, lengths, strict=True)]
    rows[0][::7] = np.nan
    integers = generator.choice([-(2**31), -5, 0, 2**11, 2**22, 2**31 - 1], (len(rows), max(lengths) + 2)).astype(
        "int32"
    )
    result = suite.on(backend).ragged(x=poisoned(rows), n=integers, time=lengths)
    for number, row in enumerate(rows):
        np.testing.assert_array_equal(result.rows("floats")[number], np.argsort(row, kind="stable"))
        expected = np.argsort(-integers[number, : len(row)].astype(int), kind="stable")
        np.testing.assert_array_equal(result.rows("integers")[number], expected)
