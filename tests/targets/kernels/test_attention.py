"""The attention kernels' score functions and key ranges, on whole sequences and in decoding steps."""

import functools

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support import reference
from tests.support.gpus import compile_for, every_build, require_device
from tests.support.programs import op_counts
from tests.support.suite import Suite, assert_rows, batch, floats, ints, load, other, poisoned, random_rows, time

heads = rf.Dim(2, name="heads")
head = rf.Dim(20, name="head")
LOWEST = float(np.finfo(np.float32).min)
QUERIES = [150, 0, 1, 37]
KEYS = [150, 3, 1, 0]
suite = Suite()


def capped(q, k, position, reach, allowed):
    """With a soft cap, a window of each row's own size, and the usual mask of the lowest float."""
    scores = 3 * rf.tanh(rf.matmul(q, k, reduce=head) / 3)
    scores += rf.where(allowed, 0.0, LOWEST)
    is_near = abs(rf.combine_bc(position, "sub", rf.range_over_dim(other))) <= rf.copy(reach)
    return rf.matmul(rf.softmax(rf.where(is_near, scores, -np.inf), axis=other), k, reduce=other)


@suite.export
def attend(
    q=floats(batch, time, heads, head),
    k=floats(batch, other, heads, head),
    bias=floats(batch, time, other, heads),
    reach=ints(batch),
):
    step = rf.reduce_mean(q, axis=time)
    of_key = rf.reduce_mean(bias, axis=time)
    allowed = rf.gather(rf.gather(k, indices=0, axis=head), indices=0, axis=heads) > -0.5
    options = {"key_dim": head, "axis": other}
    sequences = {
        "window": rf.dot_attention(q, k, k, bias=bias, window=(70, 2), query_spatial_dim=time, **options),
        "capped": capped(q, k, rf.expand_dim(rf.range_over_dim(time), batch), reach, allowed),
    }
    steps = {
        "window_step": rf.dot_attention(step, k, k, bias=of_key, window=70, **options),
        "capped_step": capped(step, k, other.get_size_tensor() - 1, reach, allowed),
    }
    return {name: each.copy_transpose(q.dims) for name, each in sequences.items()} | {
        name: each.copy_transpose(step.dims) for name, each in steps.items()
    }


@functools.cache
def results(build):
    q = random_rows(QUERIES, 2, 20)
    k = random_rows(KEYS, 2, 20, seed=1)
    k[2][0, 0, 0] = -1  # This row's only key has the lowest score that there is.
    bias = np.random.default_rng(2).normal(size=(4, 152, 152, 2))
    reach = [5, 1, 2**31 - 1, 3]
    function = dimc.interpret(attend) if build == "numpy" else load(compile_for(build, attend)).attend
    result = function(q=poisoned(q), k=poisoned(k), bias=bias, reach=reach, time=QUERIES, other=KEYS)
    biases = [each[:queries, :keys] for each, queries, keys in zip(bias, QUERIES, KEYS, strict=True)]
    return result, list(zip(q, k, biases, reach, strict=True))


@pytest.fixture(params=["numpy", *every_build("cpu")])
def build(request):
    require_device(request, request.param)
    return request.param


def weighed(scores, is_visible, k):
    return np.einsum("hqk,khf->qhf", reference.softmax(np.where(is_visible, scores, -np.inf)), k)


def expected_window(q, k, bias, distance, left, right):
    scores = np.einsum("qhf,khf->hqk", q, k) / 20**0.5 + bias.transpose(2, 0, 1)
    return weighed(scores, (-left <= distance) & (distance <= right), k)


def expected_capped(q, k, distance, reach):
    scores = 3 * np.tanh(np.einsum("qhf,khf->hqk", q, k) / 3) + np.where(k[:, 0, 0] > -0.5, 0, LOWEST)
    return weighed(scores, abs(distance) <= reach, k)


def test_all_of_them_are_fused():
    for target in ("cpu", "cuda", "vulkan"):
        counts = op_counts(attend, ["fuse"], target)
        assert [counts[each] for each in ("attention", "decode_attention", "dot", "ragged_matmul")] == [2, 2, 0, 0]


def test_sequences(build):
    result, rows = results(build)
    for number, (q, k, bias, reach) in enumerate(rows):
        distance = np.arange(len(k)) - np.arange(len(q))[:, None]
        assert_rows(result.rows("window")[number], expected_window(q, k, bias, distance, 70, 2))
        assert_rows(result.rows("capped")[number], expected_capped(q, k, distance, reach))


def test_decoding_steps(build):
    result, rows = results(build)
    for number, (q, k, bias, reach) in enumerate(rows):
        step, of_key = (each.sum(0, keepdims=True) / max(len(q), 1) for each in (q, bias))
        distance = np.arange(len(k))[None] - (len(k) - 1)
        assert_rows(result["window_step"][number], expected_window(step, k, of_key, distance, 69, 0)[0])
        assert_rows(result["capped_step"][number], expected_capped(step, k, distance, reach)[0])


def test_a_window_in_causal_self_attention_counts_the_query_itself():
    one = rf.Dim(1)

    @dimc.export({"x": floats(batch, time, one)})
    def running_mean(x):
        options = {"bias": rf.squeeze(x, one) * 0, "window": 2, "causal_query_spatial_dim": time}
        return rf.dot_attention(x * 0, x, x, key_dim=one, axis=time, **options)

    assert dimc.interpret(running_mean)(x=[[[2], [4], [8], [16]]])["output"].ravel().tolist() == [2, 3, 6, 12]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda k: {"window": 0, "query_spatial_dim": time}, "window is a number from 1 on"),
        (lambda k: {"window": (1, -1), "query_spatial_dim": time}, "window is a number from 1 on"),
        (lambda k: {"window": 3}, "if they run along time, pass query_spatial_dim"),
        (lambda k: {"bias": k}, "attention's bias needs dim head"),
        (lambda k: {"bias": rf.range_over_dim(other) > 0}, "a mask is where"),
    ],
)
def test_mistakes(options, message):
    export = dimc.export({"q": floats(batch, time, head), "k": floats(batch, other, head)})(
        lambda q, k: rf.dot_attention(q, k, k, key_dim=head, axis=other, **options(k))
    )
    with pytest.raises(dimc.DimcError, match=message):
        dimc.compile(export)
