"""Gradients against central differences in float64, on ragged input with NaN in the padding."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.format.dtypes import FLOATS
from dimc.ir import gradients, ops
from tests.support.programs import own, traced
from tests.support.random_programs import RandomProgram, check_programs, check_slope
from tests.support.suite import Suite, assert_rows, batch, floats, load, other, time

pytestmark = pytest.mark.thorough_on_gpus

feat = rf.Dim(4, name="feat")
pair = rf.Dim(2, name="pair")
vocab = rf.Dim(5, name="vocab")
SPECS = {
    "x": dimc.Spec([batch, time, feat], "float64"),
    "z": dimc.Spec([batch, other, feat], "float64"),
    "w": dimc.Spec([feat, vocab], "float64"),
    "ids": dimc.Spec([batch, time], "int32", sparse_dim=vocab),
}


def _inputs(times=(5, 0, 1, 7), others=(2, 3, 0, 3)):
    generator = np.random.default_rng(0)
    lengths = {"time": np.array(times), "other": np.array(others)}
    x, z = generator.normal(size=(2, len(times), 9, 4))
    ids = generator.integers(0, 5, (len(times), 9))
    for row, (length, other_length) in enumerate(zip(times, others, strict=True)):
        x[row, length:] = np.nan
        z[row, other_length:] = np.nan
        ids[row, length:] = 10**9
    return {"x": x, "z": z, "w": generator.normal(size=(4, 5)), "ids": ids, **lengths}


def recurrence(v):
    def body(frame, h):
        projected = rf.reduce_sum(rf.matmul(frame * h, v.w, reduce=feat), axis=vocab)
        return h * frame, rf.tanh(h + frame * projected) + rf.reduce_sum(v.z, axis=other)

    start = rf.reduce_mean(v.z, axis=other)
    ys, last, _ = rf.scan(spatial_dim=time, xs=v.x, initial=start, ys=start, body=body)
    return ys + last


def cached_attention(v):
    def body(frame, cache):
        keys, dim = rf.cum_concat_step(frame, prev_accum=cache[0], axis=cache[1])
        return rf.dot_attention(frame, keys, keys, key_dim=feat, axis=dim), (keys, dim)

    template = rf.zeros([batch, feat], dtype="float64")
    ys, (keys, dim), _ = rf.scan(spatial_dim=time, xs=v.x, initial=(v.z, other), ys=template, body=body)
    return ys * rf.reduce_mean(keys, axis=dim)


def halving(v):
    def body(_, h):
        return None, rf.cond(batch.get_size_tensor() > 2, lambda: 0.5 * h + 0.01 * rf.sin(h), lambda: h * h)

    start = rf.reduce_sum(v.x * v.x, axis=[time, feat])
    return rf.scan(cond_dims=[batch], cond=lambda _, h: h > 1, initial=start, body=body, max_seq_len=9)[1]


def ctc(v):
    logits = rf.matmul(v.x, v.w, reduce=feat)
    logits.feature_dim = vocab
    targets, dim = rf.slice(v.ids % 4 + 1, axis=time, step=3)
    return rf.ctc_loss(logits=logits, targets=targets, input_spatial_dim=time, targets_spatial_dim=dim, blank_index=0)


def without_batch(v):
    """A tensor that holds time but not batch."""
    waves = rf.sin(rf.combine_bc(rf.cast(rf.range_over_dim(time), "float64"), "mul", v.w))
    return v.x * rf.matmul(waves, rf.reduce_sum(v.w, axis=feat), reduce=vocab)


UNARY = "neg abs exp expm1 tanh erf sin cos floor ceil round relu sigmoid log_sigmoid silu gelu elu".split()
CASES = {
    **{name: lambda v, name=name: getattr(rf, name)(v.x) for name in UNARY},
    **{name: lambda v, name=name: getattr(rf, name)(v.x * v.x + 0.1) for name in ("log", "log1p", "sqrt", "rsqrt")},
    **{
        kind: lambda v, kind=kind: rf.combine_bc(v.x, kind, v.z)
        for kind in "add sub mul maximum minimum logaddexp".split()
    },
    "divide": lambda v: rf.combine_bc(v.x, "/", 1 + v.z * v.z),
    "mod": lambda v: rf.combine_bc(3 * v.x, "%", 1 + v.z * v.z),
    "pow": lambda v: rf.combine_bc(0.5 + abs(rf.tanh(v.x)), "**", v.z),
    "where": lambda v: rf.where(v.x > 0, rf.log(v.x), rf.sqrt(-v.x)),
    **{
        f"reduce {mode} {axis}": lambda v, mode=mode, axis=axis: rf.maximum(rf.reduce(v.x, mode=mode, axis=axis), -9)
        for mode in ("sum", "mean", "max", "logsumexp")
        for axis in (time, batch, (batch, time, feat))
    },
    "dense": lambda v: rf.softmax(v.x, axis=time, use_mask=False) + rf.reduce_min(v.x, axis=time, use_mask=False),
    "softmax": lambda v: rf.softmax(v.x, axis=time) + rf.log_softmax(v.x, axis=feat),
    "normalize": lambda v: rf.normalize(v.x, axis=[batch, time]),
    "cumsum": lambda v: rf.cumsum(v.x, spatial_dim=time) + rf.cumsum(v.x, spatial_dim=batch),
    "matmul": lambda v: rf.matmul(v.x, v.w, reduce=feat),
    "matmul over rows": lambda v: rf.matmul(v.x, rf.matmul(v.x, v.w, reduce=feat), reduce=[batch, time]),
    "attention": lambda v: rf.dot_attention(v.x, v.z, v.z * v.z, key_dim=feat, axis=other),
    "causal": lambda v: rf.dot_attention(v.x, v.x, v.x, key_dim=feat, axis=time, causal_query_spatial_dim=time),
    "without batch": without_batch,
    "split and merge": lambda v: rf.merge_dims(
        rf.split_dims(v.x, axis=feat, dims=[pair, feat // 2]), dims=[feat // 2, pair]
    )[0],
    "gating": lambda v: (
        rf.gating(v.x, axis=feat)[0] * rf.split(v.x, axis=feat, out_dims=[rf.Dim(1), feat // 2, rf.Dim(1)])[1]
    ),
    "concat": lambda v: rf.concat(
        (rf.concat((v.x, feat), (v.x, feat))[0], time), (rf.concat((v.z, feat), (-v.z, feat))[0], other)
    )[0],
    "embed": lambda v: rf.gather(v.w, indices=v.ids) * v.x,
    "gather": lambda v: rf.gather(v.z, indices=v.ids - 1, axis=other),
    "gather a row": lambda v: rf.gather(v.x, indices=-1, axis=batch),
    "pack": lambda v: rf.pack_padded(v.x, dims=[batch, time])[0],
    "reflect": lambda v: rf.pad(v.x, axes=[time], padding=[(2, 1)], mode="reflect")[0],
    "pool": lambda v: rf.max_pool1d(v.x, pool_size=2, padding="same", in_spatial_dim=time)[0],
    "stft": lambda v: rf.abs(rf.stft(v.x, in_spatial_dim=time, frame_step=1, frame_length=4)[0]),
    "sort": lambda v: rf.sort(v.x, axis=time)[0],
    **{
        f"scatter {mode}": lambda v, mode=mode: rf.scatter(
            v.x, indices=v.ids - 1, indices_dim=time, mode=mode, fill_value=0, out_dim=other
        )
        for mode in ("sum", "max", "min")
    },
    "append": lambda v: rf.cum_concat_step(rf.reduce_sum(v.z, axis=other), prev_accum=v.x, axis=time)[0],
    "cond": lambda v: rf.cond(batch.get_size_tensor() > 2, lambda: rf.exp(v.x), lambda: v.z),
    "recurrence": recurrence,
    "cached attention": cached_attention,
    "halving": halving,
    "ctc": ctc,
    "experts": lambda v: rf.segmented_matmul(
        v.x,
        rf.combine_bc(v.w, "mul", rf.cast(rf.range_over_dim(pair) + 1, "float64")),
        indices=rf.combine_bc(v.ids, "sub", rf.range_over_dim(rf.Dim(3))),
        reduce=feat,
        axis=pair,
    ),
}


def _total(x):
    """Each element counts differently."""
    for dim in x.dims:
        x = x * (1 + 0.3 * rf.cast(rf.range_over_dim(dim), x.dtype))
    x = rf.sin(x)
    while x.dims:
        x = rf.reduce_sum(x, axis=x.dims)
    return x


def _export(name, order=1):
    def function(**inputs):
        floats = [inputs[each] for each in "xzw"]
        loss = _total(CASES[name](rf.State(inputs)))
        if order == 2:
            loss = sum(_total(0.01 * each) for each in rf.gradients(loss, floats))
        return {"loss": loss} | dict(zip("xzw", rf.gradients(loss, floats), strict=True))

    function.__name__ = f"case{list(CASES).index(name)}"
    return dimc.export(SPECS)(function)


@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", CASES)
def test_against_differences(name, order):
    check_slope(dimc.interpret(_export(name, order)), _inputs(), "xzw", tolerance=2e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("part", range(4))
def test_compiled_against_differences(part):
    exports = [_export(name) for name in list(CASES)[part::4]]
    model = load(dimc.compile(exports))
    for export in exports:
        for inputs in (_inputs(), _inputs([0, 0], [0, 1])):
            check_slope(model[export.name], inputs, "xzw", tolerance=2e-5)


def test_every_op_has_a_rule_that_is_checked():
    no_float_operand = {ops.Constant, ops.Iota, ops.ReadParameter, ops.Bind, ops.Length, ops.Check, ops.Threefry}
    no_float_result = {ops.Compare, ops.Sort, ops.SearchSorted, ops.Print, ops.Store}
    made_by_passes = {
        op
        for op in own()
        if op.__module__ in {each.__module__ for each in (ops.FusedLinear, ops.Attention, ops.Collective, ops.Bucket)}
    }
    made_by_passes |= {ops.SegmentReduce, ops.Sample, ops.AttentionSum, ops.PackedAttentionSum}
    assert own(gradients.RULES) == own() - no_float_operand - no_float_result - made_by_passes - {
        ops.Detach,
        ops.Overwrite,
    }
    seen = [each.op for name in CASES for each in traced(_export(name)).values() if each.dtype in (*FLOATS, "tuple")]
    assert own(gradients.RULES) - set(map(type, seen)) == {ops.ScaleGradient}  # It is not the slope of anything.
    for op, table in ((ops.Unary, gradients.rules.UNARY), (ops.Binary, gradients.rules.BINARY)):
        on_floats = {kind for kind, (_, dtypes) in op.KINDS.items() if "float32" in dtypes}
        assert set(table) == on_floats == {each.kind for each in seen if isinstance(each, op)}


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_against_differences(seed):
    program = RandomProgram(seed, gradients=True, dtype="float64")
    check_slope(program.interpreted, program.inputs([(5, 3), (0, 2), (1, 0)], 3), ["x", "y", "v"], tolerance=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["cpu", "vulkan", "cuda"], indirect=True)
def test_random_programs_compiled(backend):
    check_programs(range(8 if backend == "cpu" else 3), backend, gradients=True)


suite = Suite()


@suite.export
def by_hand(s=floats(batch, time)):
    doubled = s * 2
    rf.set_requires_gradient(doubled)
    shifted = rf.scaled_gradient_ext(s, scale=2, shift=0.5, scale_shift_by_sum_over_axis=time)
    return {
        "stopped": rf.gradient(rf.stop_gradient(s) * rf.scaled_gradient(s, -3), s),
        "shifted": rf.gradient(shifted * rf.stop_gradient(s), s),
        "one use": rf.gradient(doubled * (s * 2), doubled),
        "unrelated": rf.gradient(rf.stop_gradient(s), s),
        "weighted": rf.gradients([s * s, s], [s], [rf.stop_gradient(s), 10])[0],
        "kinks": rf.gradient(rf.relu(s) + 10 * rf.maximum(s, 1) + 100 * abs(s), s),
        "far out": rf.gradient(rf.sigmoid(200 * s - 100) + rf.elu(200 * s) / 200, s),
        "second": rf.gradient(rf.gradient(s * s * s, s), s),
    }


def test_values_worked_out_by_hand(backend):
    result = suite.on(backend).by_hand(s=[[1, -2, np.nan], [0, np.nan, np.nan]], time=[2, 1])
    for name, rows in {
        "stopped": [[-3, 6], [0]],
        "shifted": [[3.5, -2.5], [0]],
        "one use": [[2, -4], [0]],
        "unrelated": [[0, 0], [0]],
        "weighted": [[12, 18], [10]],
        "kinks": [[106, -100], [0]],
        "far out": [[1, 0], [1]],
        "second": [[6, -12], [0]],
    }.items():
        assert_rows(result.rows(name), rows)


def shrinking(x):
    return rf.scan(spatial_dim=feat, initial=x, body=lambda _, x: (None, rf.slice(x, axis=x.dims[1], start=1)[0]))[1]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: rf.gradient(rf.while_loop(lambda _: batch.get_size_tensor() < 0, rf.exp, x), x), "with rf.scan"),
        (lambda x: rf.gradient(shrinking(x), x), "changes its dims.*cum_concat_step"),
        (lambda x: rf.gradient(x > 0, x), "real floats, not of bool"),
        (lambda x: rf.gradient(x, rf.range_over_dim(time)), "takes floats, not int32"),
        (lambda x: rf.gradient(x * 2, rf.convert_to_tensor(2.0)), "set_requires_gradient"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(dimc.DimcError, match=message) as caught:
        dimc.compile(dimc.export({"x": floats(batch, time)})(lambda x: mistake(x)))
    assert caught.value.where == f"{__file__}:{mistake.__code__.co_firstlineno}"
