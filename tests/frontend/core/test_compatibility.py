"""The run context, and what exists only for code written for RETURNN."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.programs import traced
from tests.support.suite import assert_rows, batch, floats, poisoned, random_rows, time

pytestmark = pytest.mark.fast

feat = rf.Dim(4, name="feat")
ROWS = random_rows([3, 0, 2], 4)


def exported(function, **options):
    return dimc.export({"x": floats(batch, time, feat)}, **options)(function)


def run(function, **options):
    return dimc.interpret(exported(function, **options))(x=poisoned(ROWS), time=[3, 0, 2])


def test_marked_losses_add_up():
    def step(x):
        context = rf.get_run_ctx()
        assert (context.stage, context.train_flag, context.step, context.epoch) == ("train_step", True, 0, 1)
        x.mark_as_loss("sum", scale=0.5)
        rf.square(x).mark_as_loss("mean", use_normalized_loss=True)
        x.mark_as_loss("by_frame", use_normalized_loss=True, custom_inv_norm_factor=time.get_size_tensor())
        (x > 0).mark_as_loss("error", as_error=True)
        (x / 0).mark_as_loss("unused", scale=0)
        return {"total": context.total_loss(), "error": context.losses["error"].get_mean_loss()}

    values = np.vstack(ROWS)
    result = run(step, train=True)
    assert result["total"] == pytest.approx(values.sum() / 2 + (values**2).mean() + values.sum() / 5, rel=1e-5)
    assert result["error"] == pytest.approx((values > 0).mean())


def test_marked_outputs_are_ordered():
    def step(x):
        context = rf.get_run_ctx()
        scrambled = x.copy_transpose([feat, time, batch])
        scrambled.mark_as_default_output()
        context.expected_outputs = {"turned": rf.Tensor("turned", [batch, rf.Dim(4), rf.Dim(over=batch)])}
        with pytest.raises(dimc.DimcError, match="have not been marked: turned"):
            context.check_outputs_complete()
        with pytest.raises(dimc.DimcError, match="did you mean 'turned'"):
            x.mark_as_output("turn")
        with pytest.raises(dimc.DimcError, match="are expected"):
            rf.reduce_sum(x, axis=feat).mark_as_output("turned")
        scrambled.mark_as_output("turned")

    result = run(step)
    assert_rows(result.rows("output"), ROWS)
    assert_rows(result.rows("turned"), [row.T for row in ROWS])


def test_the_train_flag_of_one_function():
    def step(x):
        context = rf.get_run_ctx()
        with context.train_flag_ctx(False, func=rf.dropout):
            assert context.train_flag and context.is_train_flag_enabled(func=rf.BatchNorm.__call__)
            kept = rf.dropout(x, 0.9)
        return {"kept": kept, "dropped": rf.dropout(x, 0.9)}

    result = run(step, train=True)
    assert_rows(result.rows("kept"), ROWS)
    assert (result.rows("dropped")[0] == 0).any()
    assert rf.get_run_ctx().stage == "init"


def test_numbered_axes():
    def step(x):
        assert (x.batch_dim_axis, x.time_dim_axis, x.feature_dim_axis, x.batch_ndim, x.dim) == (0, 1, 2, 3, 4)
        assert (x.get_batch_dim_tag(), x.get_time_dim_tag(), x.get_dyn_size_tags()) == (batch, time, [time])
        assert x.get_axes_from_description([feat, "T", -3]) == [2, 1, 0]
        assert x.copy_swap_axes(0, -1).dims == (feat, time, batch)
        assert x.copy_move_axis(-1, 0).copy_with_feature_last().dims == x.dims
        assert x.copy_template_replace_dim_tag(2, 2 * feat).feature_dim == 2 * feat
        x.verify_out_shape({batch, time, feat})
        with pytest.raises(dimc.DimcError, match="does not have the dims"):
            x.verify_out_shape({batch, time})
        padded = rf.reduce_sum(x, axis=time).copy_compatible_to_dims([feat, time, batch])
        return {"count": x.num_elements(), "padded": rf.copy_to_device(padded, x.device)}

    result = run(step)
    assert result["count"] == 20
    assert_rows(result["padded"], np.array([row.sum(0) for row in ROWS]).T[:, None])


def test_dims_take_annotations():
    labels = rf.Dim(5, description="labels", kind=rf.Dim.Types.Feature, vocab="letters")
    with_blank = labels + 1
    with_blank.vocab = "letters and blank"
    assert (labels.name, labels.is_feature_dim(), labels.dyn_size_ext) == ("labels", True, None)
    assert (labels.vocab, (1 + labels).vocab, feat.vocab) == ("letters", "letters and blank", None)
    assert rf.Tensor("ids", dim_tags=[batch], dtype="int32", sparse_dim=labels).vocab == "letters"
    assert rf.Dim(None, dyn_size_ext=rf.Tensor("lengths", [batch], "int32")).over == (batch,)
    assert (feat.div_left(2), time.sub_left(1), time.ceildiv_left(2)) == (feat // 2, time - 1, (time + 1) // 2)
    assert rf.Tensor("ones", [feat], "float32", raw_tensor=np.ones(4)).raw_tensor.tolist() == [1] * 4


def test_lengths_go_from_one_dim_to_another():
    declared = rf.Dim(name="declared", over=batch)

    def step(x):
        declared.declare_same_as(2 * time)
        assert (time.get_dim_value(), time.dyn_size.tolist()) == (3, [3, 0, 2])
        return rf.Dim(None, dyn_size_ext=declared.dyn_size_ext + 1).get_size_tensor()

    assert run(step)["output"].tolist() == [7, 1, 5]


def test_the_default_float_dtype():
    with rf.set_default_float_dtype_ctx("bfloat16"):
        made = [rf.Linear(feat, feat).weight, rf.zeros([feat]), rf.convert_to_tensor(0.5)]
    assert [each.dtype for each in (*made, rf.zeros([feat]))] == ["bfloat16"] * 3 + ["float32"]


def test_other_spellings():
    two = rf.fill(dims=[], fill_value=2.0)
    flag = two > 0
    assert rf.relu_square(x=rf.identity(x=two)).raw_tensor == 4
    assert rf.opt_logical_and(True, flag) is flag and rf.opt_logical_and(flag, False) is False
    assert rf.opt_logical_or(flag, False) is flag and rf.opt_logical_or(flag, True) is True
    decoder = rf.decoder.transformer.TransformerDecoder(None, feat, 8, num_layers=1, decoder_layer_opts={"ff_dim": 3})
    assert decoder.layers[0].ff.linear_ff.out_dim.size == 3


def waiting(x):
    while not rf.reduce_all(x > 0, axis=x.dims).raw_tensor:
        x += 1


SEARCHES = "rf.while_loop.*rf.scan.*ctc_prefix_beam_search.*transducer_greedy.*transducer_beam_search.*shallow_fusion"
REFUSED = [
    (lambda x: x.raw_tensor * 2, "raw_tensor has no values while compiling"),
    (lambda x: x if rf.reduce_sum(x, axis=x.dims).raw_tensor else -x, "raw_tensor has no values"),
    (lambda x: x if np.any(x.raw_tensor == 0) else -x, "raw_tensor has no values"),
    (lambda x: setattr(x.copy_template(), "raw_tensor", 1), "cannot be assigned.*convert_to_tensor"),
    (lambda x: range(time.get_dim_value()), f"get_dim_value_tensor.*{SEARCHES}"),
    (lambda x: bool(x), SEARCHES),
    (waiting, f"raw_tensor has no values.*{SEARCHES}"),
    (lambda x: time.dyn_size, "get_size_tensor"),
    (lambda x: x.copy_compatible_to_dims_raw(x.dims), "line up by dim"),
    (lambda x: x.get_sequence_lengths(), "get_size_tensor"),
    (lambda x: setattr(time, "dyn_size_ext", x), r"rf.Dim\(lengths\)"),
    (lambda x: rf.dim_match_priority_when_needed(feat, feat), "replace_dim"),
    (lambda x: rf.init_train_step_run_ctx(), "train=True"),
    (lambda x: feat.div_left(3), "not a multiple of 3"),
    (lambda x: rf.Dim(3, knid=None), "takes no knid="),
]


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_what_cannot_be_compiled_says_what_to_write(function, message):
    with pytest.raises(dimc.DimcError, match=rf"test_compatibility.py:\d+: .*{message}"):
        dimc.compile(exported(function)).text("dim")


def test_a_raw_tensor_tells_the_interpreter_from_the_compiler():
    seen = []

    def step(x):
        seen.append(x.raw_tensor is None)
        if x.raw_tensor is not None:
            seen.append(x.raw_tensor.ndim)
        assert repr(x).startswith("Tensor")
        return x

    traced(exported(step))
    assert seen == [True]
    run(step)
    assert seen[-2:] == [False, 3]


def test_a_loops_body_has_no_values_under_the_interpreter_either():
    def step(x):
        return rf.while_loop(lambda count: count < 5, lambda count: count + time.get_dim_value(), 0)

    with pytest.raises(dimc.DimcError, match="needs values"):
        run(step)
