"""Layers with a matrix for each expert, against plain NumPy on each row."""

import dataclasses
import functools

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.driver.compiler import Artifact, trace_build
from dimc.driver.interpreter import evaluate
from dimc.ir import ops
from dimc.passes import PIPELINE
from dimc.passes.quantize import quantize
from dimc.passes.shard import Layout, parse_mesh, shard
from dimc.targets.cpu import cpu_target, machine
from tests.support.gpus import compile_for, require_device
from tests.support.matrix import exhaustive
from tests.support.narrow_layers import in_bfloat16, in_float8, in_int8
from tests.support.programs import after, traced
from tests.support.suite import assert_rows, batch, floats, ints, load, random_rows, time
from tools import cudasim

feat = rf.Dim(128, name="feat")
hidden = rf.Dim(512, name="hidden")
odd = rf.Dim(21, name="odd")  # No panel ends with an expert's columns.
experts = rf.Dim(5, name="experts")
pair = rf.Dim(2, name="pair")
MODES = ["int8", "w8a8", "int4", "fp8"]
model = rf.Module()
model.mixture = rf.MixtureOfExperts(feat, ff_dim=hidden, experts=experts, active=2)
model.square = rf.SegmentedLinear(feat, feat, experts=experts)
model.odd = rf.SegmentedLinear(feat, odd, experts=experts)
_generator = np.random.default_rng(0)
WEIGHTS = {
    name: _generator.normal(0, 0.08, [dim.size for dim in parameter.dims]).astype("float32")
    for name, parameter in model.named_parameters()
}


@dimc.export({"x": floats(batch, time, feat)}, model=model)
def mixed(x):
    return {"y": model.mixture(x)}


@dimc.export({"x": floats(batch, time, feat), "ids": ints(batch, pair)}, model=model)
def chosen(x, ids):
    return {
        "square": rf.tanh(model.square(x, ids)).copy_transpose([batch, time, pair, feat]),
        "odd": model.odd(x, ids).copy_transpose([batch, time, pair, odd]),
    }


def mixture(weights, rounded, routed, token):
    scores = routed(token) @ routed(weights["mixture.router.weight"])
    best = np.argsort(-scores)[:2]
    gate, up, down = (weights[f"mixture.{name}.weight"][best] for name in ("gate", "up", "down"))
    gates = rounded(token) @ gate
    results = np.einsum("ah,ahf->af", rounded(gates / (1 + np.exp(-gates)) * (rounded(token) @ up)), down)
    return np.exp(scores[best]) / np.exp(scores[best]).sum() @ results


def layer(weights, rounded, name, row, ids):
    ids = np.clip(ids, 0, 4)
    return np.einsum("tf,pfo->tpo", rounded(row), weights[f"{name}.weight"][ids]) + weights[f"{name}.bias"][ids]


def check(built, weights=WEIGHTS, rounded=np.asarray, routed=np.asarray, step=1e-5):
    """A last bit can tip a rounding by its `step`, so only most tokens agree closely."""
    x = random_rows([5, 0, 1, 30], feat.size)
    ids = np.int32([[4, 1], [2, 2], [-3, 9], [1, 1]])
    expected = [mixture(weights, rounded, routed, token) for token in np.concatenate(x)]
    errors = abs(np.concatenate(built.mixed(x=x).rows("y")) - expected).max(1)
    assert np.median(errors) < 2e-5
    assert errors.max() < 10 * step
    result = built.chosen(x=x, ids=ids)
    assert_rows(
        result.rows("square"), [np.tanh(layer(weights, rounded, "square", *each)) for each in zip(x, ids, strict=True)]
    )
    assert_rows(result.rows("odd"), [layer(weights, rounded, "odd", *each) for each in zip(x, ids, strict=True)])


def dequantized(mode, rounded):
    stored = {name: np.asarray(each) for name, each in quantize(traced([mixed, chosen]), WEIGHTS, mode)[1].items()}
    values = dict(WEIGHTS)
    for name in (each for each in WEIGHTS if stored[each].ndim == 3):
        levels = stored[name].astype(float)
        if mode == "int4":
            zero, scale = (stored[f"{name}:{each}"].repeat(32, 1) for each in ("zero", "group_scale"))
            levels = rounded((levels - zero) * scale)
        values[name] = levels * stored[f"{name}:scale"][:, None]
    return values


def fused_in_numpy(precision="float32", quantize=None):
    build = trace_build([mixed, chosen], cpu_target(None), WEIGHTS, lambda _: None, precision=precision).quantized(
        quantize
    )
    return evaluate(after(build.program, PIPELINE), build.signatures, build.weights)


@functools.cache
def built(backend, **options):
    if backend == "numpy":
        return fused_in_numpy(**options) if options else dimc.interpret([mixed, chosen], weights=WEIGHTS)
    return load(compile_for(backend, [mixed, chosen], weights=WEIGHTS, **options))


def backends(*thorough):
    return ["numpy", *(pytest.param(each, marks=pytest.mark.thorough) for each in thorough)]


@pytest.fixture(params=["cpu", *backends("vulkan", "cuda", "xla"), exhaustive("cuda-mlir")])
def backend(request):
    require_device(request, request.param)
    return request.param


def test_each_row_meets_its_own_experts(backend):
    check(built(backend))
    assert built(backend).mixed(x=random_rows([0], feat.size))["y"].size == 0


@pytest.mark.parametrize("backend", backends("cpu", "cuda", "xla"), indirect=True)
def test_in_bfloat16(backend):
    weights = {name: each if name.endswith("bias") else in_bfloat16(each) for name, each in WEIGHTS.items()}
    check(built(backend, precision="bfloat16"), weights, in_bfloat16, in_bfloat16, 2**-8)


@pytest.mark.parametrize(
    ("backend", "mode"),
    [
        *(("numpy", mode) for mode in MODES),
        *(pytest.param(backend, mode, marks=pytest.mark.thorough) for backend in ("cpu", "cuda") for mode in MODES),
        *(pytest.param(backend, "int4", marks=pytest.mark.thorough) for backend in ("vulkan", "xla")),
    ],
    indirect=["backend"],
)
def test_quantized(backend, mode):
    rounded = {"int8": np.asarray, "w8a8": in_int8, "int4": in_int8, "fp8": in_float8}[mode]
    is_on_amx = mode == "w8a8" and backend in ("numpy", "cpu") and cpu_target(None).machine.has_amx
    in_halves = (backend, mode) == ("cuda", "int4") or is_on_amx
    weights = dequantized(mode, in_bfloat16 if in_halves else np.asarray)
    check(
        built(backend, quantize=mode),
        weights,
        in_bfloat16 if in_halves else rounded,
        step=1e-5 if mode == "int8" else 2**-6,
    )


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "mode"), [("AVX512", None), ("SSE", "int4"), exhaustive("AVX512", "w8a8")])
def test_with_the_tiles_of_other_cpus(name, mode):
    target = dataclasses.replace(cpu_target(None), machine=getattr(machine, name))
    other = load(Artifact(trace_build([mixed, chosen], target, WEIGHTS, report=lambda _: None).quantized(mode)))
    check(other, *([dequantized(mode, np.asarray), in_int8] if mode else []), step=2**-6 if mode else 1e-5)


@pytest.mark.parametrize("options", [{}, pytest.param({"quantize": "int4"}, marks=pytest.mark.thorough)], ids=str)
@pytest.mark.parametrize(
    "backend", ["cpu", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("vulkan", "cuda"))], indirect=True
)
def test_a_row_has_the_same_bits_in_any_batch(backend, options):
    x = random_rows([3, 1, 330, 17], feat.size)
    x[2][:200] = x[2][0]  # Two experts get more rows than a piece holds.
    x[2][300] = np.nan
    function = built(backend, **options).mixed
    together = function(x=x).rows("y")
    assert np.isnan(np.concatenate(together)).any(1).sum() == 1
    for row in (0, 1, 3):
        np.testing.assert_array_equal(function(x=[x[row]]).rows("y")[0], together[row])
    np.testing.assert_array_equal(together[2][:200], np.tile(together[2][0], (200, 1)))


@pytest.mark.thorough
@pytest.mark.parametrize(("options", "size"), [({}, 4), ({"quantize": "int8"}, 1)])
def test_on_cuda_a_token_reads_only_its_experts(simulator, options, size):
    function = built("cuda", **options).mixed
    x = random_rows([1], feat.size)
    function(x=x)["y"]
    with cudasim.recording() as log:
        function(x=x)["y"]
    layers = [each["missed_sectors"] * 32 for each in log.launches if each["tensor_flops"]]
    assert len(layers) == 2
    assert 1 <= sum(layers) / (2 * 3 * feat.size * hidden.size * size) < 1.4  # A third expert would make it 1.5.


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("target", "mesh", "layout", "mode"),
    [
        ("cpu", "all:4", "experts:all", "int4"),
        ("cpu", "a:2,b:2", "experts:a,hidden:b", "fp8"),
        ("cpu", "a:2,b:2", "experts:a,batch:b", None),
        ("cuda", "all:2", "experts:all", "int8"),
        ("xla", "all:2", "experts:all", None),
    ],
)
def test_on_a_mesh(request, target, mesh, layout, mode):
    require_device(request, target)
    rounded = {"int4": in_int8, "fp8": in_float8}.get(mode, np.asarray)
    weights = dequantized(mode, np.asarray) if mode else WEIGHTS
    sharded = load(
        dimc.compile([mixed, chosen], weights=WEIGHTS, target=target, mesh=mesh, layout=layout, quantize=mode)
    )
    check(sharded, weights, rounded, step=1e-5 if rounded is np.asarray else 2**-6)


@pytest.mark.fast
@pytest.mark.parametrize("mode", [None, "int4"])
def test_sharded_experts_take_one_all_reduce(mode):
    program = quantize(traced(mixed), {}, mode)[0] if mode else traced(mixed)
    sharded = shard(program, Layout.parse(parse_mesh("all:2"), "experts:all"))
    (collective,) = (each for each in sharded.program.values() if isinstance(each.op, ops.Collective))
    assert [dim.name for dim in collective.dims] == ["batch", "time", "feat"]
    assert all(any(cuts) == ("router" not in name) for name, cuts in sharded.dim_shardings.items())


@pytest.mark.fast
def test_a_router_is_not_quantized():
    wide = rf.MixtureOfExperts(hidden, ff_dim=feat, experts=rf.Dim(8, name="experts"), active=2)
    program = traced(dimc.export({"x": floats(batch, hidden)}, model=wide)(lambda x: {"y": wide(x)}))
    dtypes = {name: op.dtype for name, op in quantize(program, {}, "int8")[0].parameters().items()}
    assert (dtypes["router.weight"], dtypes["gate.weight"]) == ("float32", "int8")


@pytest.mark.fast
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda x, ids: rf.MixtureOfExperts(feat, ff_dim=hidden, experts=experts, active=6),
            "from 1 to the static size",
        ),
        (lambda x, ids: rf.segmented_matmul(x, model.odd.weight, indices=ids, reduce=feat), "needs axis="),
        (lambda x, ids: rf.segmented_matmul(x, x, indices=ids, reduce=[], axis=feat), "static"),
        (lambda x, ids: model.odd(rf.expand_dim(x, odd), ids), "may share only the reduced dims"),
        (lambda x, ids: model.odd(x, rf.cast(ids, "float32")), "indices"),
    ],
)
def test_mistakes(mistake, message):
    export = dimc.export({"x": floats(batch, time, feat), "ids": ints(batch, pair)}, model=model)(mistake)
    with pytest.raises(dimc.DimcError, match=message):
        traced(export)
