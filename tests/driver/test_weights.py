import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import dimc
import dimc.frontend as rf
from tests.support.suite import batch, floats

pytestmark = pytest.mark.fast

feat = rf.Dim(2, name="feat")
hidden = rf.Dim(3, name="hidden")
model = rf.Module()
model.layer = rf.Linear(feat, hidden)
model.tied = model.layer.bias
model.optional = rf.Parameter([], initial=2.0, non_critical_for_restore=True)
WEIGHTS = {"layer.weight": np.arange(6.0).reshape(2, 3), "layer.bias": np.ones(3)}


@dimc.export({"x": floats(batch, feat)}, model=model)
def forward(x):
    return model.layer(x) * model.optional


@dimc.export({"x": floats(batch, feat)}, model=model.layer)
def part(x):
    return model.layer(x)


def run(weights):
    return dimc.interpret(forward, weights=weights)(x=[[1, 10]])["output"].tolist()


@pytest.mark.parametrize("dtype", ["float64", "float16", ml_dtypes.bfloat16])
def test_from_a_mapping_or_a_file(tmp_path, dtype):
    weights = {name: array.astype(dtype) for name, array in WEIGHTS.items()}
    safetensors.numpy.save_file(weights, tmp_path / "w.safetensors")
    np.savez(tmp_path / "w.npz", **WEIGHTS)
    assert run(weights) == run(tmp_path / "w.safetensors") == run(str(tmp_path / "w.npz")) == [[62, 84, 106]]


def test_exports_share_the_larger_models_names():
    assert dimc.interpret([part, forward], weights=WEIGHTS).part(x=[[1, 10]])["output"].tolist() == [[31, 42, 53]]


def test_two_models_may_not_share_a_name():
    exports = [part, dimc.export({}, model=rf.Linear(feat, feat))(lambda: {})]
    with pytest.raises(dimc.DimcError, match="each have a parameter named 'weight'"):
        dimc.interpret(exports)


def test_without_weights_the_values_are_seeded():
    with pytest.warns(UserWarning, match="no weights were given") as notes:
        assert run(None) == run(None) != [[0, 0, 0]]
    assert notes[0].filename == __file__


def test_all_problems_are_listed_together():
    with pytest.raises(dimc.DimcError) as caught:
        run({"layer.weight": np.zeros((3, 2)), "tide": np.zeros(3), "optional": np.array(1)})
    assert str(caught.value).splitlines() == [
        "the weights do not fit the model:",
        "  tied is missing (did you mean 'tide'?)",
        "  optional is int64, but the parameter is float32",
        "  layer.weight has shape (3, 2), but its dims are [feat=2, hidden=3]; it needs transposing",
        "  tide is not a parameter of the model",
    ]


def test_tied_weights_must_agree():
    with pytest.raises(dimc.DimcError, match=r"tied and layer\.bias are one parameter, but their values differ"):
        run(WEIGHTS | {"tied": np.zeros(3)})


@pytest.mark.parametrize("contents", [None, b"", b"not weights", b"PK\x03\x04 a broken archive"])
def test_unreadable_files(tmp_path, contents):
    if contents is not None:
        (tmp_path / "w").write_bytes(contents)
    with pytest.raises(dimc.DimcError, match="cannot read the weights"):
        run(tmp_path / "w")


@pytest.mark.parametrize(
    ("dtype", "fitting", "beyond"),
    [("float16", -np.inf, 70000.0), ("float32", 2.0**127, 1e300), ("int32", -(2**31), 2**32 + 5)],
)
def test_a_weight_must_fit_its_dtype(dtype, fitting, beyond):
    weight = rf.Parameter([], dtype)
    export = dimc.export({}, model={"w": weight})(lambda: weight + 0)
    assert dimc.interpret(export, weights={"w": fitting})()["output"] == fitting
    with pytest.raises(dimc.DimcError, match=f"w holds .*, which does not fit in {dtype}"):
        dimc.interpret(export, weights={"w": beyond})
