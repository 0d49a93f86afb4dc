"""A few of the programs that `tools/fuzz.py --stress` checks by the thousand."""

import numpy as np
import pytest

import dimc
from tests.support.stress_programs import StressProgram, assert_within, check_programs


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_interpreted(first):
    for seed in range(first, first + 20):
        program = StressProgram(seed, "cuda")  # For its shorter rows.
        program.check(dimc.interpret(program.export))


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["cpu", "vulkan", "cuda"], indirect=True)
def test_compiled(backend):
    check_programs(range(12 if backend == "cpu" else 5), backend)


@pytest.mark.thorough
def test_a_sum_of_two_nans_is_no_race(cuda):
    """Every thread of a block computes IREE's scan, so all must get the same bits."""
    check_programs([91], "cuda")


@pytest.mark.parametrize(
    ("actual", "exact"), [(1.0001, 1), (np.nan, 1), (1, np.nan), (np.inf, 1e30), (3e38, np.inf), ([1, 1], 1)]
)
def test_the_comparison_finds_a_wrong_value(actual, exact):
    with pytest.raises(AssertionError, match="here"):
        assert_within(np.float32(actual), exact, 1, "here")
