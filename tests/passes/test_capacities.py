"""A function over capacities gives what it gave before, whatever lies beyond the true sizes."""

import numpy as np
import pytest
from hypothesis import given, settings

import dimc
import dimc.frontend as rf
from dimc.format.buckets import bucket
from dimc.ir import ops
from dimc.ir.evaluate import Evaluator
from tests.support.programs import over_buckets, traced
from tests.support.random_programs import WEIGHTS, batches, programs
from tests.support.suite import batch, floats, time

pytestmark = pytest.mark.fast


def call_in_bucket(export, arguments):
    """The status's message, or else the results at their true sizes."""
    program, convention = over_buckets(export)
    sizes = {}
    buffers = []
    for argument, numbers in zip(arguments, convention.argument_axes, strict=True):
        sizes |= dict(zip(numbers, argument.shape, strict=True))
        margins = [(0, 0 if number is None else bucket(sizes[number]) - sizes[number]) for number in numbers]
        garbage = np.nan if argument.dtype.kind == "f" else 10**6
        buffers.append(np.pad(argument, margins, constant_values=garbage) if margins else argument)
    for position in convention.measured:
        lengths = arguments[position]
        buffers.append(np.zeros((bucket(int(lengths.max(initial=0))), bucket(int(lengths.sum())), 0), np.int32))
    sizes = [sizes[number] for number in range(convention.size_count)]
    *results, report = Evaluator(WEIGHTS).function(*program.functions.values(), [*buffers, *map(np.int32, sizes)])
    status, *reported = report
    if status:
        return convention.messages[status - 1]
    sizes += reported
    return [
        result[tuple(slice(None if number is None else sizes[number]) for number in numbers)]
        for result, numbers in zip(results, convention.result_axes, strict=True)
    ]


@given(programs, batches)
@settings(max_examples=60)
def test_buckets_keep_the_meaning(example, sizes):
    arguments = list(example.inputs(*sizes).values())
    expected = Evaluator(WEIGHTS).function(*traced(example.export).functions.values(), arguments)
    for result, wanted in zip(call_in_bucket(example.export, arguments), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4)
        assert np.shape(result) == wanted.shape


@dimc.export({"x": floats(batch, time)})
def pooled(x):
    rf.assert_(rf.reduce_sum(x, axis=[batch, time]) < 100, "it is too much")
    return rf.pool1d(x, mode="max", pool_size=2, padding="same", in_spatial_dim=time)[0]


def test_a_failed_check_is_a_status():
    x = np.float32([[1, 2, 3], [4, 900, 900]])
    output, lengths = call_in_bucket(pooled, [x, np.int32([3, 1])])
    assert (output.tolist(), lengths.tolist()) == ([[2, 3], [4, 0]], [2, 1])
    assert "it is too much" in call_in_bucket(pooled, [x, np.int32([3, 2])])
    assert "exceeds the width" in call_in_bucket(pooled, [x, np.int32([4, 1])])


def test_only_a_size_that_comes_from_data_reaches_the_host():
    def fetched(export):
        return sum(type(value.op) is ops.Bind for value in over_buckets(export)[0].values())

    selected = dimc.export({"x": floats(batch)})(lambda x: rf.masked_select(x, mask=x > 0, dims=[batch])[0])
    assert (fetched(pooled), fetched(selected)) == (0, 1)


def test_the_buckets():
    assert sorted(set(map(bucket, range(513)))) == [
        *(1, 2, 4, 8),
        *range(16, 128, 16),
        *range(128, 256, 32),
        *range(256, 513, 64),
    ]
