"""After each pass, the NumPy backend gives what it gave before."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.ir.evaluate import Evaluator
from dimc.ir.program import Program
from dimc.passes import run_passes
from tests.support.programs import op_counts, traced
from tests.support.random_programs import BATCHES, WEIGHTS, RandomProgram
from tests.support.suite import batch, floats, time

feat = rf.Dim(4, name="feat")


@pytest.mark.parametrize("seed", range(1000, 1040))
@pytest.mark.parametrize("passes", [["fuse", "pack", "mask", "lengths"], ["mask", "lengths"]], ids=",".join)
def test_passes_keep_the_meaning(seed, passes):
    example = RandomProgram(seed)
    programs = [traced(example.export, WEIGHTS)]
    for name in passes:
        programs.append(run_passes(programs[-1], [name]))
    for lengths in BATCHES[:4]:
        arguments = list(example.inputs(*lengths).values())
        expected, *later = (Evaluator(WEIGHTS).function(*each.functions.values(), arguments) for each in programs)
        for name, results in zip(passes, later, strict=True):
            for result, wanted in zip(results, expected, strict=True):
                np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4, strict=True, err_msg=f"after {name}")


@dimc.export({"x": floats(batch, time, feat)})
def pooled(x):
    return rf.reduce_max(rf.tanh(rf.reduce_sum(x, axis=feat)), axis=time)


def test_masks_stand_only_where_padding_is_read():
    assert op_counts(pooled, ["mask"])["mask"] == op_counts(pooled, ["mask", "mask"])["mask"] == 1


def test_lengths_leaves_no_ragged_dim():
    program = run_passes(traced(pooled), ["mask", "lengths"])
    assert not any(dim.over for value in program.values() for dim in value.dims)


def test_passes_say_what_they_need():
    with pytest.raises(dimc.DimcError, match="run mask before lengths"):
        run_passes(traced(pooled), ["lengths"])
    with pytest.raises(dimc.DimcError, match="did you mean 'pack'"):
        run_passes(Program.of({}), ["pak"])
