"""Sizes that come from data get upper bounds, or a clear error."""

import inspect
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dimc
import dimc.frontend as rf
from dimc.format.portable import STEP_CAPACITY
from dimc.ir import ops
from dimc.passes.capacities.intervals import BINARY, Interval
from tests.support.suite import batch, floats, ints, load, time

vocab = rf.Dim(4, name="vocab")
numbers = st.integers(-9, 9)


def compiled(function, **specs):
    return dimc.compile(dimc.export(specs)(function), target="xla")


@pytest.mark.fast
@given(st.sampled_from(sorted(BINARY)), st.lists(numbers, min_size=1), st.lists(numbers, min_size=1))
def test_an_interval_holds_every_result(kind, left, right):
    interval = BINARY[kind](Interval.of(left), Interval.of(right))
    with np.errstate(all="ignore"):
        results = ops.Binary(kind).apply([np.array(left)[:, None], np.array(right)])
    assert -interval.below <= results.min() and results.max() <= interval.above


def asserted(n):
    rf.assert_(n <= 20, "too many")
    return rf.Dim(n)


@pytest.mark.parametrize(
    ("make", "refusal"),
    [
        (lambda n: rf.Dim(n, name="own", max=20), "own exceeds its max of 20"),
        (asserted, "too many"),
        (lambda n: rf.Dim(rf.minimum(n, 20)), None),
    ],
)
def test_the_bound_comes_from_the_program(make, refusal):
    function = load(compiled(lambda n: rf.range_over_dim(make(n) + 1), n=ints())).forward
    assert [function(n=n)["output"].tolist() for n in (-1, 3, 20)] == [[0], [0, 1, 2, 3], [*range(21)]]
    if refusal:
        with pytest.raises(dimc.DimcError, match=refusal):
            function(n=21)


def dense(n, counts):
    return rf.range_over_dim(rf.Dim(n, name="wanted"))


def ragged(n, counts):
    dim = rf.Dim(counts, name="wanted")
    return rf.range_over_dim(dim) + 1


def checked_in_a_branch(n, counts):
    dim = rf.cond(n > 5, lambda: rf.assert_(n < 9, "too many"), lambda: None) or rf.Dim(n, name="wanted")
    return rf.range_over_dim(dim)


@pytest.mark.fast
@pytest.mark.parametrize("function", [dense, ragged, checked_in_a_branch])
def test_without_a_bound_the_error_names_the_line_and_the_dim(function):
    line = inspect.getsourcelines(function)[1] + 1
    with pytest.raises(dimc.DimcError, match=rf"test_size_bounds.py:{line}: .*name='wanted', max=N"):
        compiled(function, n=ints(), counts=ints(batch))


def doubling(most):
    def forward(n):
        def step(state):
            longer = rf.Dim(state[1].get_size_tensor() * 2, name="twice", max=most)
            return state[0] + 1, longer

        return rf.range_over_dim(rf.while_loop(lambda state: state[0] < n, step, (0, rf.Dim(n * 0 + 1)))[1])

    return forward


def test_state_that_doubles_needs_a_max():
    with pytest.raises(dimc.DimcError, match=r"test_size_bounds.py.*each step of the loop.*max=N"):
        compiled(doubling(None), n=ints())
    function = load(compiled(doubling(16), n=ints())).forward
    assert function(n=4)["output"].tolist() == [*range(16)]
    with pytest.raises(dimc.DimcError, match="twice exceeds its max of 16"):
        function(n=10**9)


def counting(first, max_steps, search=rf.search.greedy, **options):
    def step(token, state):
        return rf.sparse_to_dense((token + 1) % 4, label_value=9.0, other_value=0.0, axis=vocab), state

    return search(step, first=first, state=None, end=None, max_steps=max_steps, **options)[0]


def running_sum(x):
    start = rf.zeros([batch])
    return rf.scan(spatial_dim=time, xs=x, initial=start, ys=start, body=lambda x, sum: (sum + x, sum + x))[0]


@pytest.mark.fast
@pytest.mark.parametrize(
    ("function", "specs"),
    [
        (running_sum, {"x": floats(batch, time)}),
        (lambda first: counting(first, 9), {"first": ints(batch, sparse_dim=vocab)}),
        (
            lambda first: counting(first, 9, rf.search.beam_search, beam=rf.Dim(2)),
            {"first": ints(batch, sparse_dim=vocab)},
        ),
    ],
)
def test_a_loop_that_the_program_limits_takes_no_room(function, specs):
    assert STEP_CAPACITY not in compiled(function, **specs).text("stablehlo")


def test_any_other_loop_gets_the_room_that_it_needs():
    artifact = compiled(lambda first, steps: counting(first, steps), first=ints(batch, sparse_dim=vocab), steps=ints())
    assert STEP_CAPACITY in artifact.text("stablehlo")
    function = load(artifact).forward
    for steps in (0, 64, 65, 300):
        wanted = [[(first + 1 + step) % 4 for step in range(steps)] for first in (0, 2)]
        assert function(first=[0, 2], steps=steps)["output"].tolist() == wanted


@pytest.mark.fast
def test_a_max_does_not_widen_a_dim_that_a_shape_bounds():
    short = rf.Dim(name="short", over=batch, max=4096)
    text = compiled(lambda x: rf.masked_select(x, mask=x > 0, dims=[short])[0], x=floats(batch, short)).text(
        "stablehlo"
    )
    assert not re.search(r"tensor<[?\dx]*4096x", text)
