"""What the xla target emits, and the ops whose rules have edges of their own."""

import math
import re

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.ir import ops
from dimc.ir.graph import OPS
from dimc.targets.xla.lowering import HLO_RULES
from tests.support import streaming
from tests.support.programs import own
from tests.support.random_programs import check_programs
from tests.support.suite import Suite, batch, floats, load, random_weights, time

suite = Suite()
dense = rf.Dim(name="dense")


@pytest.mark.fast
def test_every_op_that_needs_no_kernel_has_a_rule():
    ruled = {kind for kind in own(OPS.values()) if set(kind.__mro__) & set(HLO_RULES)}
    fused = {
        kind for kind in own() if kind.__module__.endswith((".fused", ".attention", ".attention_sums", ".sampling"))
    }
    assert own() - ruled == fused | {ops.Mask, ops.SegmentReduce, ops.Bind, ops.Check, ops.Bucket, ops.Raise}


@pytest.mark.fast
@pytest.mark.parametrize("options", [{}, {"mesh": "all:2", "layout": "batch:all"}])
def test_the_text_has_no_other_dialect_and_keeps_its_dims_dynamic(options):
    text = dimc.compile([*streaming.EXPORTS, erf], target="xla", **options).text("stablehlo")
    assert set(re.findall(r'^ *(?:%\S+ = )?"?(\w+)\.\w', text, re.MULTILINE)) == {"func", "stablehlo"}
    assert "custom_call" not in text
    assert "tensor<?x?x32xf32>" in text
    assert ("stablehlo.all_gather" in text) == bool(options)


@suite.export
def erf(x=floats(dense), wide=dimc.Spec([dense], "float64")):
    return {"x": rf.erf(x), "wide": rf.erf(wide)}


def test_erf_is_as_precise_as_its_type():
    x = np.float32([*np.linspace(-7, 7, 2001), 1e-20, math.inf, -math.inf, math.nan])
    result = suite.on("xla").erf(x=x, wide=x.astype(float))
    wanted = [*map(math.erf, x.astype(float))]
    np.testing.assert_allclose(result["x"], wanted, rtol=6e-7)
    np.testing.assert_allclose(result["wide"], wanted, rtol=2e-14)


@suite.export
def along_dense_dims(x=floats(batch, dense), at=dimc.Spec([], "int32")):
    return {
        "max": rf.reduce_max(x, axis=[batch, dense]),
        "mean": rf.reduce_mean(x, axis=batch),
        "softmax": rf.softmax(x, axis=dense),
        "gram": rf.matmul(x, x + 1, reduce=dense),
        "sums": rf.cumsum(x, spatial_dim=batch),
        "sorted": rf.sort(x, axis=dense)[0],
        "clamped": rf.gather(x, indices=at, axis=dense, clip_to_valid=True),
    }


@pytest.mark.parametrize("shape", [(2, 5), (3, 16), (4, 7)])
def test_a_bucket_changes_no_result(shape):
    x = np.random.default_rng(0).uniform(-3, -1, shape).astype("float32")
    result = suite.on("xla").along_dense_dims(x=x, at=99)
    wanted = {
        "max": x.max(),
        "mean": x.mean(0),
        "softmax": np.exp(x) / np.exp(x).sum(1, keepdims=True),
        "gram": (x * (x + 1)).sum(1),
        "sums": x.cumsum(0),
        "sorted": np.sort(x),
        "clamped": x[:, -1],
    }
    for name, array in wanted.items():
        np.testing.assert_allclose(result[name], array, rtol=1e-5, err_msg=name, strict=True)


@suite.export
def printing(x=floats(batch, time)):
    rf.print(x, "frames")
    return x


def test_printing(capsys):
    suite.on("xla").printing(x=[[1, 2], [3]])
    assert capsys.readouterr().err == "=== frames ===\n[[1. 2.]\n [3. 0.]]\n"
    in_a_branch = dimc.export({"x": floats()})(lambda x: rf.cond(x > 0, lambda: rf.print(x), lambda: None) or x)
    with pytest.raises(dimc.DimcError, match=r"test_pure_stablehlo.py.*cannot print in a loop or a branch"):
        dimc.compile(in_a_branch, target="xla")


def test_a_length_beyond_its_buffer_is_refused_though_it_is_within_the_bucket():
    with pytest.raises(dimc.DimcError, match="a length of time is 3, but x is only 2 wide"):
        suite.on("xla").printing(x=np.ones((1, 2)), time=[3])


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"precision": "bfloat16"}, 1e-3, 5e-2),
        ({"precision": "float16"}, 1e-4, 5e-3),
        ({"quantize": "int8"}, 1e-3, 5e-2),
        ({"quantize": "w8a8"}, 1e-3, 0.1),
        ({"quantize": "int4"}, 1e-2, 0.5),
        ({"quantize": "fp8"}, 1e-2, 0.3),
    ],
)
@pytest.mark.thorough
def test_narrow_builds_round_as_on_the_cpu(options, least, most):
    feat = rf.Dim(64, name="feat")
    layer = rf.Linear(feat, rf.Dim(64, name="out"))
    export = dimc.export({"x": floats(batch, feat)}, model=layer)(lambda x: layer(x))
    weights = random_weights(layer)
    x = np.random.default_rng(0).normal(size=(3, 64)).astype("float32")
    on_xla, on_cpu = (
        load(dimc.compile(export, target=target, weights=weights, **options)).forward(x=x)["output"]
        for target in ("xla", "cpu")
    )
    np.testing.assert_allclose(on_xla, on_cpu, atol=2e-5)
    assert least < np.abs(on_xla - x @ weights["weight"] - weights["bias"]).max() < most


@pytest.mark.thorough
def test_random_programs():
    check_programs(range(2), "xla")


@pytest.mark.fast
def test_options_of_other_targets():
    with pytest.raises(dimc.DimcError, match="takes no --arch"):
        dimc.compile(erf, target="xla", arch="sm_80")
    with pytest.raises(dimc.DimcError, match="does not go through IREE"):
        dimc.compile(erf, target="xla").text("iree")
