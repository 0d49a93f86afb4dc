"""After each pass, the NumPy backend gives what it gave before."""

import numpy as np
import pytest
from hypothesis import given, settings

import dimc
import dimc.frontend as rf
from dimc.ir.evaluate import Evaluator
from dimc.ir.program import Program
from tests.support.programs import after, op_counts, traced
from tests.support.random_programs import WEIGHTS, batches, programs
from tests.support.suite import batch, floats, time

feat = rf.Dim(4, name="feat")


@given(programs, batches)
@settings(max_examples=60)
def test_a_row_is_the_same_alone(example, sizes):
    example.check(example.interpreted, sizes)


@given(programs, batches)
@settings(max_examples=60)
@pytest.mark.parametrize("passes", [["fuse", "pack", "mask", "lengths"], ["mask", "lengths"]], ids=",".join)
def test_passes_keep_the_meaning(passes, example, sizes):
    program = traced(example.export)
    arguments = list(example.inputs(*sizes).values())
    expected = Evaluator(WEIGHTS).function(*program.functions.values(), arguments)
    for name in passes:
        program = after(program, [name])
        for result, wanted in zip(
            Evaluator(WEIGHTS).function(*program.functions.values(), arguments), expected, strict=True
        ):
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4, strict=True, err_msg=f"after {name}")


@dimc.export({"x": floats(batch, time, feat)})
def pooled(x):
    return rf.reduce_max(rf.tanh(rf.reduce_sum(x, axis=feat)), axis=time)


def test_masks_stand_only_where_padding_is_read():
    assert op_counts(pooled, ["mask"])["mask"] == op_counts(pooled, ["mask", "mask"])["mask"] == 1


def test_lengths_leaves_no_ragged_dim():
    program = after(traced(pooled), ["mask", "lengths"])
    assert not any(dim.over for value in program.values() for dim in value.dims)


def test_passes_say_what_they_need():
    with pytest.raises(dimc.DimcError, match="run mask before lengths"):
        after(traced(pooled), ["lengths"])
    with pytest.raises(dimc.DimcError, match="did you mean 'pack'"):
        after(Program({}), ["pak"])
