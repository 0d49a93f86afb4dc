"""The keys of a config that change an update or a layer, and those that are refused."""

import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import dimc
from dimc.errors import DimcError
from dimc.returnn import keys

fast = pytest.mark.fast
either_way = pytest.mark.parametrize("compiled", [pytest.param(False, marks=fast), True])
SKIPPING = "stop_on_nonfinite_train_score = False"


def first_after(model, batches, **inputs):
    """The first parameter, which starts at -1, after each step."""
    found = []
    for each in batches:
        model.train_step(data=[each], **inputs)
        found.append(float(model.forward_step(data=[0.0])["first_a"]))
    return found


@either_way
def test_accumulated_gradients_are_summed_and_then_clipped(four_scalars, compiled):
    model = four_scalars("accum_grad_multiple_step = 2\ngradient_clip = 10.0", compiled=compiled)
    assert first_after(model, [1, 2, 20, -16, 8, 8]) == [-1, -4, -4, -8, -8, -18]


@fast
def test_saved_state_has_the_gradients_so_far(four_scalars):
    models = [four_scalars("accum_grad_multiple_step = 2") for _ in range(2)]
    models[0].train_step(data=[5.0])
    dimc.save_state(models[0], "state")
    dimc.restore_state(models[1], "state")
    assert first_after(models[1], [2]) == [-8]


@fast
def test_a_scheduled_accumulation_is_an_input(four_scalars):
    model = four_scalars("def accum_grad_multiple_step(**_): return 3")
    assert first_after(model, [1, 2, 4], accum_grad_multiple_step=3) == [-1, -1, -8]
    assert first_after(model, [1], accum_grad_multiple_step=1) == [-9]


@either_way
def test_invalid_gradients_are_skipped_until_there_are_too_many(four_scalars, compiled):
    options = 'num_allowed_consec_invalid_gradient_steps = 2\noptimizer["momentum"] = 0.5'
    model = four_scalars(SKIPPING, options, compiled=compiled)
    assert first_after(model, [2, np.nan, np.inf, 1, np.nan, np.nan]) == [-3, -3, -3, -5, -5, -5]
    with pytest.raises(DimcError, match="num_allowed_consec_invalid_gradient_steps"):
        model.train_step(data=[np.nan])


@either_way
def test_an_invalid_sum_of_gradients_is_dropped(four_scalars, compiled):
    options = "num_allowed_consec_invalid_gradient_steps = 1\naccum_grad_multiple_step = 2"
    model = four_scalars(SKIPPING, options, compiled=compiled)
    assert first_after(model, [np.nan, 1, 2, 3]) == [-1, -1, -1, -6]


@fast
def test_a_state_without_the_count_of_invalid_steps_is_restored(four_scalars):
    model = four_scalars()
    model.train_step(data=[2.0])
    dimc.save_state(model, "state")
    skipping = four_scalars("num_allowed_consec_invalid_gradient_steps = 1")
    dimc.restore_state(skipping, "state")
    assert first_after(skipping, [1]) == [-4]


@fast
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ('torch_amp = "bfloat16"', -3),
        ("grad_scaler = {}", -3),
        ('torch_amp = "bfloat16"\ngrad_scaler = None', -np.inf),
        ('torch_amp = {"dtype": "bfloat16", "grad_scaler": None}', -np.inf),
    ],
)
def test_a_grad_scaler_skips_invalid_gradients(four_scalars, options, expected):
    assert first_after(four_scalars(SKIPPING, options), [np.inf, 2])[-1] == expected


@fast
def test_a_loss_that_is_not_finite_fails_the_step(four_scalars):
    model = four_scalars()
    with pytest.raises(DimcError, match="the loss sum is not finite"):
        model.train_step(data=[np.inf])
    assert first_after(model, [1]) == [-2]


@fast
def test_a_parameter_that_no_gradient_reaches_does_not_decay(four_scalars):
    step = """
        optimizer["weight_decay"] = 0.5
        def train_step(*, model, extern_data, **_):
            (rf.stop_gradient(model.first.a) * model.first.b * extern_data["data"]).mark_as_loss("product")
    """
    model = four_scalars(step)
    model.train_step(data=[3.0])
    assert [*map(float, model.forward_step(data=[0.0]).values())] == [-1, -2 - (-3 + 0.5 * -2), -3, -4]


ROWS = [[1.0, 2.0, 6.0], [3.0]]
NORM = """
    time, feat = Dim(None, name="time"), Dim(1, name="feat")
    extern_data = {{"data": {{"dims": [batch_dim, time], "dtype": "float32"}}}}
    from returnn.frontend.encoder.conformer import ConformerEncoderLayer
    del forward_step

    def get_model(**_):
        return {}

    def train_step(*, model, extern_data, **_):
        model(rf.expand_dim({}, model.in_dim)).mark_as_loss("sum")
"""
FRAMES = 'extern_data["data"]'
CONFORMERS = "ConformerEncoderLayer(Dim(4)).conv_block.norm"


@fast
@pytest.mark.parametrize(
    ("options", "layer", "source", "variance"),
    [
        ("", "rf.BatchNorm(feat)", FRAMES, np.var([1, 2, 6, 3])),
        ("", "rf.BatchNorm(feat)", f"rf.reduce_sum({FRAMES}, axis=time)", np.var([9, 3], ddof=1)),
        ("", "rf.BatchNorm(feat, use_mask=False)", FRAMES, np.var([1, 2, 6, 3, 0, 0], ddof=1)),
        ("rf_use_mask = False", "rf.BatchNorm(feat)", FRAMES, np.var([1, 2, 6, 3], ddof=1)),
        ("rf_batch_norm_distributed = True", "rf.BatchNorm(feat, use_mask=False)", FRAMES, np.var([1, 2, 6, 3, 0, 0])),
        ("behavior_version = 28", CONFORMERS, FRAMES, np.var([1, 2, 6, 3], ddof=1)),
        ("behavior_version = 29", CONFORMERS, FRAMES, np.var([1, 2, 6, 3])),
        ("rf_conformer_conv_norm_use_mask = True", CONFORMERS, FRAMES, np.var([1, 2, 6, 3])),
    ],
)
def test_a_batch_norm_that_does_not_mask_tracks_the_unbiased_variance(four_scalars, options, layer, source, variance):
    model = four_scalars(options, NORM.format(layer, source))
    model.train_step(data=ROWS)
    dimc.save_state(model, "state")
    np.testing.assert_allclose(safetensors.numpy.load_file("state")["running_variance"], 0.9 + 0.1 * variance, 1e-6)


@fast
@pytest.mark.parametrize("classes", [{"sparse": True}, {"sparse": True, "dim": 3}, "sparse_dim"])
def test_a_tensor_takes_an_entry_with_the_options_of_a_vocabulary(four_scalars, classes):
    entry = "dict(dims=[batch_dim], sparse_dim=Dim(3))" if classes == "sparse_dim" else classes
    config = f"""
        vocab = dict(vocab_file=None, labels=["a", "b", "</s>"], eos_label="</s>", unknown_label=None)
        target = Tensor(name="target", **{entry}, vocab=vocab)
        def forward_step(*, extern_data, **_):
            assert isinstance(extern_data["data"], Tensor) and target.dtype == "int32"
            rf.constant(10 * target.sparse_dim.dimension + target.vocab.eos_label_id, dims=[]).mark_as_default_output()
    """
    assert four_scalars(config).forward_step(data=[0.0])["output"] == 32


@fast
def test_the_default_float_dtype_is_that_of_parameters_inputs_and_constants(four_scalars):
    config = """
        default_float_dtype = "float16"
        def forward_step(*, model, extern_data, **_):
            (extern_data["data"] + model.first.a + rf.zeros([])).mark_as_default_output()
    """
    output = four_scalars(config).forward_step(data=[2051.0])["output"]
    assert (output.dtype, output.tolist()) == (np.float16, [2052])


@fast
def test_the_seed_and_the_startup_callback(four_scalars):
    config = "def get_model(**_): return part(rf.init.Normal(1.0), 0.0)"
    seeded = ["random_seed = 1", "random_seed = 2", 'def startup_callback(config): config.set("random_seed", 2)']
    one, two, again = (float(four_scalars(config, each).forward_step(data=[0.0])["a"]) for each in seeded)
    assert one != two == again


@fast
@pytest.mark.parametrize("key", [*keys.REFUSED, "rf_of_a_later_version"])
def test_a_key_that_would_change_a_result_is_refused_by_name(four_scalars, key):
    with pytest.raises(DimcError, match=f"the config's {key}"):
        four_scalars("del forward_step", f"{key} = {key != 'decouple_constraints'}")


@fast
def test_the_table_has_each_key_once_and_dimc_reads_those_that_it_honours():
    assert len(keys.KNOWN) == sum(map(len, [keys.HONOURED, keys.REFUSED, *keys.WITHOUT_EFFECT.values()]))
    folder = Path(keys.__file__).parent
    readers = [
        *(each for each in folder.glob("*.py") if each.name != "keys.py"),
        folder / "../driver/returnn_source.py",
    ]
    quoted = {word for each in readers for word in re.findall(r'"(\w+)"', each.read_text(encoding="utf-8"))}
    assert keys.HONOURED - quoted == set()
