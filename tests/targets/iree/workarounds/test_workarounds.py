"""Each workaround with the fault that it avoids. When a test here fails without it, IREE has mended the fault."""

import re
import resource
import subprocess
from collections import Counter
from pathlib import Path

import iree.runtime as rt
import numpy as np
import pytest
from iree.compiler.tools.binaries import find_tool

import dimc
import dimc.frontend as rf
from dimc.driver.compiler import trace_build
from dimc.format.manifest import TargetInfo
from dimc.runtime.devices.discovery import open_device
from dimc.targets import find_target
from dimc.targets.common.emit.tensors import TensorCode
from dimc.targets.cpu import cpu_target
from dimc.targets.iree import compiler as iree
from dimc.targets.iree import workarounds
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.process import repeats_a_result
from dimc.targets.iree.workarounds import CpuCode, VulkanCode
from tests.support.suite import batch, floats, ints, load, load_without_plan, other, random_rows, time

pytestmark = pytest.mark.thorough

feat = rf.Dim(64, name="feat")


def agrees(function, spec, x, target):
    export = dimc.export({"x": spec})(function)
    expected = dimc.interpret(export)(x=x)
    result = load(dimc.compile(export, target=target)).forward(x=x)
    return all(
        result[name].shape == expected[name].shape
        and np.allclose(result[name], expected[name], rtol=1e-4, atol=1e-9 + 1e-5 * abs(expected[name]).max(initial=0))
        for name in expected
    )


def plain_fill(code, value, dims, dtype):
    return code.arrange(code.literal(value, dtype), dims)


def scattered(x):
    return rf.scatter(x, indices=rf.range_over_dim(batch), indices_dim=batch) * 2


@pytest.mark.parametrize(
    ("name", "plain", "function", "x"),
    [
        ("signed_power", lambda code, *each: code.map("power", *each), lambda x: x**x, [-2, -3]),
        ("saturating_convert", TensorCode.convert, lambda x: rf.cast(x, "int32"), [3e9, np.nan]),
        ("unshared_fill", plain_fill, lambda x: {"x": scattered(x), "ones": scattered(rf.ones_like(x))}, [1, 2, 2]),
        ("bounded_wave", TensorCode.map, lambda x: rf.sin(x), [31415.9]),
        ("bounded_wave", TensorCode.map, lambda x: rf.is_finite(rf.cos(x)) * 1, [1e30]),
    ],
)
def test_on_every_target(monkeypatch, name, plain, function, x):
    assert agrees(function, floats(batch), x, "cpu")
    monkeypatch.setattr(workarounds, name, plain)
    assert not agrees(function, floats(batch), x, "cpu")


@pytest.mark.parametrize("target", ["cpu", "vulkan", "cuda"])
def test_integers_combined_with_themselves(request, monkeypatch, target):
    def forward(x):
        kinds = ["sub", "add", "floordiv", "mod", "maximum", "minimum"]
        results = {kind: rf.combine(x, kind, x) for kind in kinds} | {"again": (x + 1) - (x + 1), "by 0": x * 0}
        results |= {kind: rf.compare(x, kind, x) for kind in ("==", "<", ">=")}
        return results | {"xor": (x > 1) ^ (x > 1), "and": (x > 1) & (x > 1), "or": (x > 1) | (x > 1)}

    def complaints():
        """Of the stock build, which verifies each pass. Whether dimc's build crashes is a matter of chance."""
        export = dimc.export({"x": ints(batch)})(forward)
        text = trace_build(export, find_target(target, None), {}, report=lambda _: None).lowered.text
        command = [find_tool("iree-compile"), "-", *iree._FLAGS, "--compile-to=input"]
        return subprocess.run(command, input=text, capture_output=True, text=True, check=False).stderr

    if target != "cpu":
        request.getfixturevalue(target)
    assert agrees(forward, ints(batch), [1, -2, 3], target)
    assert not complaints()
    monkeypatch.setattr(workarounds, "integer_difference", lambda code, *each: code.map("subtract", *each))
    assert "must be statically shaped" in complaints()


def repeated(x):
    return rf.while_loop(lambda now: now[0] < batch.get_size_tensor(), lambda now: (now[0] + 1, now[1] + x), (0, x))[1]


def test_a_gather_is_copied_into_a_softmax(monkeypatch):
    def forward(x):
        return rf.softmax(rf.reverse_sequence(x, axis=time), axis=time)

    spec = dimc.Spec([batch, time], "float64")
    assert agrees(forward, spec, [[1, 2, 4], [3]], "cpu")
    monkeypatch.setattr(workarounds, "rereads_gather", lambda *_: False)
    with pytest.raises(dimc.DimcError, match="alloca"):
        agrees(forward, spec, [[1, 2, 4], [3]], "cpu")


def test_a_register_is_overwritten(monkeypatch):
    def forward(x):
        return rf.expand_dim(x, rf.Dim(0))

    spec = ints(batch, time, sparse_dim=feat)
    monkeypatch.delattr(workarounds.CpuCode, "to_host")  # The fault shows where IREE fetches the sizes itself.
    assert agrees(forward, spec, [[]], "cpu")
    monkeypatch.setattr(iree, "_COMPILER", [find_tool("iree-compile")])
    assert not agrees(forward, spec, [[]], "cpu")


def test_a_loop_loses_the_fill_of_a_buffer(monkeypatch):
    """The stock build reads whatever the memory held, which may be right by chance. So this looks at its schedule."""
    enter = Lowering._enter

    def through_a_branch(low, value, argument):
        code = low.code
        tensor = enter(low, value, argument)

        def zeros():
            return code.splat(code.constant(0, tensor.type.element), tensor.dims, tensor.dtype).ssa

        either = code.either(code.is_empty(value.dims), tensor.type, zeros, lambda: tensor.ssa)
        shaped = code.shaped_type(tensor.dims, tensor.dtype)
        return code.define(f"flow.tensor.tie_shape {either} : {shaped}", tensor.dims, tensor.dtype)

    monkeypatch.setattr(Lowering, "_enter", through_a_branch)
    spec = floats(batch, time)
    assert agrees(lambda x: repeated(x), spec, [[1, 2], [3]], "cpu")
    text = dimc.compile(dimc.export({"x": spec})(lambda x: repeated(x))).text("stablehlo")
    command = [find_tool("iree-compile"), "-", *iree._FLAGS, *cpu_target(None).flags, "--compile-to=stream"]
    schedule = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    timepoints = re.findall(r"(%\w+) = stream.resource.alloca uninitialized .*<transient>", schedule)
    mentions = Counter(re.findall(r"%\w+", schedule))
    assert any(mentions[timepoint] == 1 for timepoint in timepoints)


def test_the_lengths_of_a_nested_dim_may_be_masked_twice(cuda):
    letters = rf.Dim(name="letters", over=[batch, time])

    @dimc.export({"ids": ints(batch, time, letters)})
    def words(ids):
        return {"sums": rf.reduce_sum(ids, axis=letters), "mean": rf.reduce_mean(ids, axis=[time, letters]), "ids": ids}

    model = load(dimc.compile(words, target="cuda"))
    assert model.words(ids=[[[1, 2], [6, 9]]], time=[2], letters=[[2, 1]])["sums"].tolist() == [[3, 6]]


REPEATED_RESULT = """
#same = affine_map<(d) -> (d)>
!four = tensor<4xi32>
func.func @f(%x: !four) -> (!four, !four, !four) {
  %empty = tensor.empty() : !four
  %results:3 = flow.dispatch.region -> (!four, !four, !four) {
    %both:2 = linalg.generic {indexing_maps = [#same, #same, #same], iterator_types = ["parallel"]}
        ins(%x : !four) outs(%empty, %empty : !four, !four) {
    ^entry(%own: i32, %first: i32, %second: i32):
      %double = arith.addi %own, %own : i32
      %square = arith.muli %own, %own : i32
      linalg.yield %double, %square : i32, i32
    } -> (!four, !four)
    flow.return %both#0, %both#1, %both#1 : !four, !four, !four
  }
  return %results#0, %results#1, %results#2 : !four, !four, !four
}
"""


def test_a_repeated_result_becomes_the_first(monkeypatch, tmp_path):
    for text, repeats in ((REPEATED_RESULT.replace("#1, %both#1", "#1, %both#0"), False), (REPEATED_RESULT, True)):
        (tmp_path / "printed.mlir").write_text(text)
        assert repeats_a_result(tmp_path) == repeats
    monkeypatch.setattr(iree, "_COMPILER", [find_tool("iree-compile")])
    vmfb = iree.compile_module(REPEATED_RESULT, cpu_target(None).flags).vmfb
    results = rt.load_vm_flatbuffer(vmfb, driver="local-sync").f(np.full(4, 3, np.int32))
    assert [each.to_host()[0] for each in results] == [6, 9, 6]


MIXED_WIDTHS = """
func.func @f(%wide: i64, %narrow: i32, %flag: i1) -> (i32, i64) {
  %c7 = arith.constant 7 : i32
  cf.cond_br %flag, ^other, ^end(%narrow, %wide : i32, i64)
^other:
  %a = util.optimization_barrier %narrow : i32
  %b = util.optimization_barrier %wide : i64
  %c = arith.addi %a, %c7 : i32
  %d = arith.addi %b, %b : i64
  cf.br ^end(%c, %d : i32, i64)
^end(%x: i32, %y: i64):
  %one = arith.constant 1 : i32
  %sum = arith.addi %one, %one : i32
  %hidden = util.optimization_barrier %sum : i32
  %result = arith.addi %x, %hidden : i32
  return %result, %y : i32, i64
}
"""


def test_a_branch_mixes_up_registers_of_two_widths(monkeypatch):
    def results():
        instance = rt.VmInstance()
        vmfb = iree.compile_module(MIXED_WIDTHS, cpu_target(None).flags).vmfb
        module = rt.VmModule.copy_buffer(instance, vmfb)
        inputs = rt.VmVariantList(3)
        outputs = rt.VmVariantList(2)
        for number in (100, 5, 0):
            inputs.push_int(number)
        hal = rt.create_hal_module(instance, open_device(TargetInfo("cpu", "host", []), None, None).handle)
        rt.VmContext(instance, [hal, module]).invoke(module.lookup_function("f"), inputs, outputs)
        return [outputs.get_variant(position) for position in range(2)]

    assert results() == [7, 100]
    monkeypatch.setattr(iree, "_COMPILER", [find_tool("iree-compile")])
    assert results() != [7, 100]


def test_the_pool_grows_with_each_call_that_has_many_large_caches(monkeypatch):
    @dimc.export({"x": floats(rf.Dim(400_000))})
    def caching(x):
        def step(now):
            grown = [rf.cum_concat_step(x + number, prev_accum=each, axis=now[0]) for number, each in enumerate(now[1])]
            return grown[0][1], [each for each, _ in grown]

        start = rf.Dim(0)
        dim, caches = rf.while_loop(
            lambda now: now[0].get_size_tensor() < 2, step, (start, [rf.zeros([start, *x.dims])] * 12)
        )
        return sum(rf.reduce_sum(each, axis=dim) for each in caches)

    def growth():
        model = load(dimc.compile(caching))
        sizes = []
        for _ in range(12):
            assert model.caching(x=np.zeros(400_000))["output"][0] == 2 * sum(range(12))
            sizes.append(int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize())
        # Over five calls. A call's own buffers may not have been freed yet, so the least of five counts.
        return (min(sizes[7:]) - min(sizes[2:7])) / CpuCode.SLAB_BYTES

    assert growth() < 5
    monkeypatch.setattr(CpuCode, "capacity", TensorCode.capacity)
    assert growth() > 10


@pytest.fixture
def lavapipe(vulkan):
    if "llvmpipe" not in open_device(TargetInfo("vulkan", "portable", []), None, None).name:
        pytest.skip("these faults are known to show on lavapipe")


def three_pieces(x):
    return rf.stack([rf.sqrt(x), rf.rsqrt(x), 1 / x])[0]


@pytest.mark.parametrize(
    ("name", "plain", "function", "x"),
    [
        ("concat", TensorCode.concat, lambda x: three_pieces(abs(x) + 1), random_rows([7, 5], 64)),
        ("unfused", lambda _, tensor: tensor, lambda x: x - rf.reduce_sum(x, axis=time), random_rows([7, 5], 64)),
        ("LONGEST_LOOP", 2**30, lambda x: rf.reduce_max(x, axis=time), [np.mgrid[:300_000, :64][0] * 1.0]),
        ("map", TensorCode.map, lambda x: x % np.inf, [np.ones((1, 64))]),
    ],
)
def test_on_vulkan(lavapipe, by_iree, monkeypatch, name, plain, function, x):
    assert agrees(function, floats(batch, time, feat), x, "vulkan")
    monkeypatch.setattr(VulkanCode, name, plain)
    assert not agrees(function, floats(batch, time, feat), x, "vulkan")


def test_vulkans_log1p_keeps_its_digits_near_0(vulkan):
    assert agrees(lambda x: rf.log1p(x), floats(batch, time, feat), [np.full((1, 64), 1e-7)], "vulkan")


def test_vulkans_remainder_of_the_lowest_integer(lavapipe, monkeypatch):
    edges = np.int32([-(2**31), -(2**31) + 1, -7, -1, 0, 1, 3, 2**31 - 1])
    a = edges.repeat(8)
    b = np.tile(edges, 8)
    export = dimc.export({"a": ints(batch), "b": ints(batch)})(lambda a, b: {"rest": a % b, "quotient": a // b})

    def agree():
        result = load(dimc.compile(export, target="vulkan")).forward(a=a, b=b)
        with np.errstate(divide="ignore", over="ignore"):
            return np.array_equal([result["quotient"], result["rest"]], np.divmod(a, b))

    assert agree()
    monkeypatch.setattr(VulkanCode, "map", TensorCode.map)
    assert not agree()


def test_vulkan_replays_a_copy_with_an_earlier_calls_buffers(lavapipe, by_iree, monkeypatch):
    def agree():
        export = dimc.export({"x": floats(feat)})(lambda x: rf.concat((x, feat), (x, feat))[0])
        model = load_without_plan(dimc.compile(export, target="vulkan"))
        inputs = np.arange(30.0).repeat(64).reshape(30, 64)
        return [result["output"][0] for result in [model.forward(x=x) for x in inputs]] == list(range(30))

    monkeypatch.setattr("dimc.targets.iree.lowering.entries.SHARED", "")  # The fault shows in inlined code.
    assert agree()
    monkeypatch.setattr("dimc.targets.vulkan._NO_REPLAY", "--iree-hal-memoization=true")
    assert not agree()


def test_sizes_leak_out_of_a_branch(monkeypatch):
    def slopes(x, z):
        chosen = rf.cond(batch.get_size_tensor() > 1, lambda: rf.exp(x), lambda: z)
        return dict(zip("xz", rf.gradients(rf.reduce_sum(chosen * chosen, axis=chosen.dims), [x, z]), strict=True))

    few = rf.Dim(16, name="few")  # With more features, dimc's own kernels take the place of IREE's.
    export = dimc.export({"x": floats(batch, time, few), "z": floats(batch, other, few)})(slopes)
    inputs = {"x": np.zeros((2, 7, 16)), "time": [7, 2], "z": np.ones((2, 3, 16)), "other": [3, 3]}
    assert [row.sum() for row in load(dimc.compile(export)).slopes(**inputs).rows("x")] == [224, 64]
    monkeypatch.setattr(workarounds, "opaque_rename", TensorCode.relabel)
    with pytest.raises(dimc.DimcError, match="exceeds backing buffer"):
        load(dimc.compile(export)).slopes(**inputs)


def test_vulkan_refuses_an_empty_buffer(lavapipe, by_iree, monkeypatch):
    export = dimc.export({"x": floats(batch, feat)})(lambda x: rf.gather(rf.exp(x), indices=0, axis=batch))
    assert load_without_plan(dimc.compile(export, target="vulkan")).forward(x=[])["output"].tolist() == [0] * 64
    monkeypatch.setattr(TensorCode, "extent", TensorCode.size)
    with pytest.raises(dimc.DimcError, match="empty buffer"):
        load_without_plan(dimc.compile(export, target="vulkan")).forward(x=[])


def test_vulkan_refuses_a_contraction_that_lavapipe_would_cut_short(vulkan):
    """One whose result has a static size is summed in spans, and takes any length."""
    columns = rf.Dim(name="columns")
    export = dimc.export({"x": floats(batch, columns)})(
        lambda x: rf.matmul(x, rf.replace_dim(x, in_dim=columns)[0], reduce=batch)
    )
    with pytest.raises(dimc.DimcError, match="at most 32768 elements"):
        load(dimc.compile(export, target="vulkan")).forward(x=np.ones((70_000, 64)))


def test_the_first_state_is_given_back():
    """The 80 MB of a step take the place of the first 80 MB, which the pool would keep if they came in two pieces."""
    model = rf.Module()
    model.parts = [rf.Parameter([rf.Dim(10_000_000 + extra)]) for extra in range(2)]
    weights = {name: np.zeros(each.dims[0].size, "float32") for name, each in model.named_parameters()}

    @dimc.export({"x": floats()}, model=model)
    def step(x):
        for part in model.parts:
            part.assign_add(x)
        return x

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    loaded = load(dimc.compile(step, weights=weights), threads=6)
    before = resident()
    loaded.step(x=1)
    assert resident() - before < 40e6
