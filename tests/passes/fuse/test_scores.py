"""Whatever lies between attention's product and its softmax fuses, and a mask also tells which keys to skip."""

import math

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.frontend.core.arithmetic import broadcasting
from dimc.ir import ops
from dimc.ir.evaluate import Evaluator
from dimc.passes import PIPELINE
from dimc.passes.explain import explain
from dimc.targets import find_target
from tests.support.programs import after, traced
from tests.support.suite import batch, floats, ints, time

head = rf.Dim(4, name="head")
INF = math.inf
FIRST = {"first_key"}
END = {"end_key"}
# A function of the scores, the query's and the key's position and a number for each row; and the bounds that it gives.
FORMS = {
    "causal": (lambda s, q, k, n: rf.where(k > q, -INF, s), END),
    "causal, by distance": (lambda s, q, k, n: rf.where(q - k < 0, -INF, s), END),
    "causal, negated": (lambda s, q, k, n: rf.where(~(-k < -q), s, -INF), END),
    "causal, added": (lambda s, q, k, n: (s + rf.where(k <= q, 0.0, -INF)) * 0.5, END),
    "causal, in floats": (lambda s, q, k, n: rf.where(rf.cast(k - q, "float32") > 0, -INF, s), set()),
    "causal, finite": (lambda s, q, k, n: s - 1e9 * rf.cast(k > q, "float32"), set()),
    "window": (lambda s, q, k, n: rf.where((k <= q) & (q - k < 3), s, -INF), FIRST | END),
    "window, hidden": (lambda s, q, k, n: rf.where((k > q + 1) | (k + 2 <= q), -INF, s), FIRST | END),
    "window, by magnitude": (lambda s, q, k, n: rf.where(abs(q - k) <= 2, s, -INF), FIRST | END),
    "window of each row's size": (lambda s, q, k, n: rf.where(abs(k - q) > n, -INF, s), FIRST | END),
    "the diagonal": (lambda s, q, k, n: rf.where(k != q, -INF, s), FIRST | END),
    "window with a sink": (lambda s, q, k, n: rf.where((k == 0) | (abs(q - k) < 2), s, -INF), set()),
    "chunks": (lambda s, q, k, n: rf.where(k // 3 > q // 3, -INF, s), set()),
    "nothing visible": (lambda s, q, k, n: rf.where(k < q - 1, s, -INF), END),
    "soft cap": (lambda s, q, k, n: rf.where(k <= q, 2 * rf.tanh(s / 2), -INF), END),
    "a cap over the mask": (lambda s, q, k, n: rf.tanh(rf.where(k <= q, s, -INF)), set()),
    "linear bias": (lambda s, q, k, n: s * 0.3 - rf.cast(abs(q - k) * (n % 3), "float32"), set()),
    "scores used twice": (lambda s, q, k, n: s * 0.5 + s * s, set()),
}


def exported(function, is_step):
    @dimc.export({"x": floats(batch, time, head), "n": ints(batch)})
    @broadcasting()
    def attend(x, n):
        keys, axis = rf.replace_dim(x, in_dim=time)
        query = rf.reduce_mean(x, axis=time) if is_step else x
        position = time.get_size_tensor() - 1 if is_step else rf.range_over_dim(time)
        scores = function(rf.matmul(query, keys, reduce=head), position, rf.range_over_dim(axis), n)
        return rf.matmul(rf.softmax(scores, axis=axis), keys, reduce=axis)

    return attend


@pytest.mark.parametrize("is_step", [False, True], ids=["sequence", "step"])
@pytest.mark.parametrize("name", FORMS)
def test_it_fuses_and_keeps_its_meaning(name, is_step):
    function, bounds = FORMS[name]
    program = traced(exported(function, is_step))
    for target in ("cpu", "cuda", "vulkan"):
        (op,) = (each.op for each in after(program, ["fuse"], target).values() if isinstance(each.op, ops.Contraction))
        assert type(op) is (ops.DecodeAttention if is_step else ops.Attention)
        assert set(op.operand_names) & (FIRST | END) == bounds
    x = np.random.default_rng(0).normal(size=(4, 9, 4)).astype("float32")
    arguments = [x, np.int32([2, 1, 2**31 - 1, 0]), np.int32([9, 0, 6, 1])]
    expected, fused = (
        Evaluator({}).function(*each.functions.values(), arguments) for each in (program, after(program, PIPELINE))
    )
    np.testing.assert_allclose(fused[0], expected[0], atol=1e-5)


def test_a_mask_of_positions_takes_no_memory():
    program = after(traced(exported(FORMS["window, by magnitude"][0], False)), ["fuse"])
    assert not any(sum(bool(dim.over) for dim in value.dims) > 1 for value in program.values())


def remarks(export, target):
    (found,) = explain(traced(export), find_target(target, None).kernels).values()
    return {each.what for each in found}


def test_a_kernel_says_why_it_refuses():
    wave = exported(lambda s, q, k, n: rf.sin(s), False)
    assert "attention, not fused: no kernel of the target computes every step of its scores" in remarks(wave, "cpu")

    wide = rf.Dim(300, name="wide")
    export = dimc.export({"x": floats(batch, time, wide)})(lambda x: rf.dot_attention(x, x, x, key_dim=wide, axis=time))
    assert "attention, not fused: a head has 300 features, and the kernel takes 256" in remarks(export, "vulkan")
    assert remarks(export, "cpu") == {"attention kernel"}

    convolution = rf.Conv1d(wide, wide, 3, padding="same", groups=300)
    export = dimc.export({"x": floats(batch, time, wide)}, model=convolution)(
        lambda x: convolution(x, in_spatial_dim=time)[0]
    )
    assert remarks(export, "cpu") == remarks(export, "cuda") == {"depthwise kernel, with add"}


@pytest.mark.parametrize("name", FORMS)
def test_its_gradient_stores_no_scores(name):
    function, bounds = FORMS[name]
    attend = exported(function, is_step=False)

    @dimc.export(attend.specs)
    def gradient(x, n):
        result = attend(x, n)
        return rf.gradients(rf.reduce_sum(rf.sin(result), axis=result.dims), [x])[0]

    program = traced(gradient)
    for target in ("cpu", "cuda", "vulkan"):
        values = after(program, ["fuse"], target).values()
        assert all(sum(bool(dim.over) for dim in each.dims) < 2 or each.dtype != "float32" for each in values)
        sums = [each.op for each in values if isinstance(each.op, ops.AttentionSum)]
        assert len(sums) == 4  # The statistics, and the gradients of queries, keys and values.
        assert {len(set(each.operand_names) & (FIRST | END)) for each in sums} <= {len(bounds), 0}
    x = np.random.default_rng(0).normal(size=(4, 9, 4)).astype("float32")
    arguments = [x, np.int32([2, 1, 2**31 - 1, 0]), np.int32([9, 0, 6, 1])]
    expected, fused = (
        Evaluator({}).function(*each.functions.values(), arguments)[0] for each in (program, after(program, PIPELINE))
    )
    has_result = np.isfinite(expected).all((1, 2))
    np.testing.assert_allclose(fused[has_result], expected[has_result], atol=1e-4)
    assert not np.isfinite(fused[~has_result]).all((1, 2)).any()
