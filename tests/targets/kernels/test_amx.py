"""The kernels on AMX. They run on the CPU's own tiles if it has them, and else under the handler in `tools/amxsim`.

Small integers are exact in bfloat16, and so are their sums in float32. So most results must equal NumPy's.
"""

import re
import subprocess
import sys

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.driver.compiler import Artifact
from dimc.runtime.devices.discovery import NoDeviceError
from dimc.support import host
from dimc.targets import cpu
from tests.support import narrow_layers, reference
from tests.support.kernel_builds import amx_build, needs_avx2
from tests.support.narrow_layers import in_bfloat16
from tests.support.suite import Suite, assert_rows, batch, floats, ints, load, other, poisoned, random_rows, time
from tools import amxsim

pytestmark = needs_avx2

# Odd features; a weight that is loaded in place; one that is converted; and two with several K blocks.
LINEARS = [(3, 257), (64, 48), (200, 33), (1100, 5), (2048, 800)]
HEADS = [(5, 19), (64, 64)]
DIMS = {size: rf.Dim(size, name=f"size{size}") for size in {130, *np.ravel(LINEARS + HEADS).tolist()}}
heads = rf.Dim(2, name="heads")
experts = rf.Dim(3, name="experts")
steps = rf.Dim(name="steps")
model = rf.Module()
model.linear = {depth: rf.Linear(DIMS[depth], DIMS[columns]) for depth, columns in LINEARS}
CONVOLUTIONS = {"stem": (3, 7, 1), "groups": (48, 3, 2), "deep": (200, 7, 1)}  # Features, taps and groups.
model.conv = {
    name: rf.Conv1d(DIMS[features], DIMS[130], taps, padding="same", strides=2, groups=groups)
    for name, (features, taps, groups) in CONVOLUTIONS.items()
}
model.experts = rf.SegmentedLinear(DIMS[64], DIMS[64], experts=experts)
suite = Suite(model)
WEIGHTS = {name: np.rint(each / abs(each).max() * 9) for name, each in suite.weights.items()}


def export_as(name, function):
    function.__name__ = name
    suite.export(function)


for depth, columns in LINEARS:

    def linear(x=floats(batch, time, DIMS[depth]), z=floats(batch, time, DIMS[columns])):
        return rf.relu(model.linear[x.dims[-1].size](x)) + z

    export_as(f"linear{depth}", linear)

for name, (features, _, _) in CONVOLUTIONS.items():

    def conv(x=floats(batch, time, DIMS[features])):
        (layer,) = (each for each in model.conv.values() if each.in_dim == x.dims[-1])
        return layer(x, in_spatial_dim=time)[0]

    export_as(name, conv)

for key, value in HEADS:

    def attention(
        q=floats(batch, time, heads, DIMS[key]),
        k=floats(batch, other, heads, DIMS[key]),
        v=floats(batch, other, heads, DIMS[value]),
    ):
        return rf.dot_attention(q, k, v, key_dim=q.dims[-1], axis=other).copy_transpose([*q.dims[:3], v.dims[-1]])

    export_as(f"attention{key}", attention)


@suite.export
def relative(x=floats(batch, time, heads, DIMS[19]), table=floats(steps, DIMS[19])):
    k, keys = rf.replace_dim(x, in_dim=time)
    distance = rf.combine_bc(rf.range_over_dim(keys), "sub", rf.range_over_dim(time))
    by_distance = rf.gather(rf.matmul(x, table, reduce=DIMS[19]), indices=distance + 100, axis=steps)
    scores = (rf.matmul(x, k, reduce=DIMS[19]) + by_distance) * 0.1
    is_later = rf.compare_bc(rf.range_over_dim(keys), ">", rf.range_over_dim(time))
    weights = rf.softmax(rf.where(is_later, -np.inf, scores, allow_broadcast_all_sources=True), axis=keys)
    return rf.matmul(weights, k, reduce=keys).copy_transpose(x.dims)


@suite.export
def products(x=floats(batch, time, DIMS[19]), z=floats(batch, other, DIMS[19]), w=floats(batch, time, DIMS[130])):
    return {
        "inner": rf.matmul(x, z, reduce=DIMS[19]).copy_transpose([batch, time, other]),
        "outer": rf.matmul(x, w, reduce=time).copy_transpose([batch, DIMS[19], DIMS[130]]),
    }


@suite.export
def chosen(x=floats(batch, time, DIMS[64]), ids=ints(batch, time)):
    return {"experts": model.experts(x, ids), "best": rf.reduce_argmax(model.linear[64](x), axis=DIMS[48])}


@pytest.fixture(scope="module", params=[pytest.param(each, marks=pytest.mark.thorough) for each in (8, 16)])
def kernels(request):
    return load(Artifact(amx_build(suite.exports, WEIGHTS, request.param, precision="bfloat16")))


def integers(lengths, *shape, seed=0):
    return [np.rint(3 * row) for row in random_rows(lengths, *shape, seed=seed)]


@pytest.mark.parametrize("lengths", [[1], [17, 0, 290]])
@pytest.mark.parametrize(("depth", "columns"), LINEARS)
def test_linear(kernels, depth, columns, lengths):
    x = integers(lengths, depth)
    z = integers(lengths, columns, seed=1)
    result = kernels[f"linear{depth}"](x=poisoned(x), z=poisoned(z), time=lengths).rows("output")
    expected = [reference.linear(row, WEIGHTS, f"linear.{depth}").clip(0) + own for row, own in zip(x, z, strict=True)]
    assert_rows(result, expected, 0)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(kernels, name):
    lengths = [1, 0, 75, 4]
    x = integers(lengths, CONVOLUTIONS[name][0])
    expected = [reference.conv(row, WEIGHTS, f"conv.{name}", strides=[2]) for row in x]
    assert_rows(kernels[name](x=poisoned(x), time=lengths).rows("output"), expected, 0)


def test_experts_and_an_argmax(kernels):
    x = integers([70, 1], 64)
    ids = [np.arange(70) % 5 // 2 * 2 % 3, np.array([1])]
    result = kernels.chosen(x=x, ids=ids)
    weight, bias = (WEIGHTS[f"experts.{name}"] for name in ("weight", "bias"))
    expected = [np.einsum("tf,tfo->to", row, weight[own]) + bias[own] for row, own in zip(x, ids, strict=True)]
    assert_rows(result.rows("experts"), expected, 0)
    assert_rows(result.rows("best"), [reference.linear(row, WEIGHTS, "linear.64").argmax(1) for row in x], 0)


def test_products_of_computed_tensors(kernels):
    lengths = [1, 0, 601, 33]
    x, w = (integers(lengths, size, seed=size) for size in (19, 130))
    z = integers([3, 2, 140, 0], 19)
    result = kernels.products(x=poisoned(x), w=poisoned(w), time=lengths, z=z)
    assert_rows(result.rows("inner"), [row @ own.T for row, own in zip(x, z, strict=True)], 0)
    assert_rows(result["outer"], [row.T @ own for row, own in zip(x, w, strict=True)], 0)


@pytest.mark.parametrize(("key", "value"), HEADS)
def test_attention(kernels, key, value):
    q = random_rows([1, 150, 40, 5], 2, key)
    k, v = (random_rows([7, 161, 64, 4200], 2, size, seed=seed) for seed, size in enumerate((key, value), 1))
    together = kernels[f"attention{key}"](q=q, k=poisoned(k), v=poisoned(v), other=[*map(len, k)]).rows("output")
    expected = [reference.attention(*map(in_bfloat16, row)) for row in zip(q, k, v, strict=True)]
    assert_rows(together, expected, 2**-8)
    assert_rows(kernels[f"attention{key}"](q=[q[1][70:75]], k=k[1:2], v=v[1:2])["output"][0], together[1][70:75], 0)


def test_attention_with_a_mask_and_scores_by_distance(kernels):
    table = in_bfloat16(*random_rows([90], 19))
    x = [*map(in_bfloat16, random_rows([1, 0, 19, 150], 2, 19))]
    for got, row in zip(kernels.relative(x=x, table=table).rows("output"), x, strict=True):
        distance = np.arange(len(row)) - np.arange(len(row))[:, None]
        by_distance = np.einsum("qhf,qkf->hqk", row, table.take(distance + 100, 0, mode="clip"))
        scores = np.where(distance > 0, -np.inf, (np.einsum("qhf,khf->hqk", row, row) + by_distance) * 0.1)
        assert_rows(got, np.einsum("hqk,khf->qhf", reference.softmax(scores), row), 2**-8)


def test_a_row_has_the_same_bits_alone(kernels):
    x, z = (random_rows([40, 1, 200], size) for size in (2048, 800))
    x[0][:] = np.nan
    together = kernels.linear2048(x=x, z=z).rows("output")
    assert_rows(kernels.linear2048(x=x[1:2], z=z[1:2]).rows("output"), together[1:2], 0)


@pytest.mark.parametrize("precision", ["float32", pytest.param("float16", marks=pytest.mark.thorough)])
def test_w8a8_multiplies_its_levels_by_bfloat16(precision):
    build = amx_build(narrow_layers.forward, narrow_layers.WEIGHTS, precision=precision)
    given = narrow_layers.inputs([70, 0, 3])
    before = amxsim.products()
    outputs = narrow_layers.flat(load(Artifact(build.quantized("w8a8"))).forward(**given))
    assert host.AMX in host.cpu_features() or amxsim.products() > before
    weights = narrow_layers.dequantized(narrow_layers.forward, narrow_layers.WEIGHTS, "w8a8")
    expected = narrow_layers.expected(weights, in_bfloat16, **given)
    narrow_layers.assert_agrees(outputs, expected, 2**-7)


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{"precision": "bfloat16"}, {"quantize": "w8a8"}], ids=str)
def test_a_main_loop_touches_memory_only_to_load_a_tile_for_each_product(options, tmp_path):
    artifact = dimc.compile(narrow_layers.forward, weights=narrow_layers.WEIGHTS, arch="x86-64-v4+amx", **options)
    artifact.save(path := tmp_path / "model.vmfb")
    contents = path.read_bytes()
    (tmp_path / "code").write_bytes(contents[contents.index(b"\x7fELF") :])
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", tmp_path / "code"], text=True)
    lines = {int(place, 16): text for place, text in re.findall(r"^ *(\w+):\t(.*)", listing, re.MULTILINE)}
    jumps = [
        (int(found[1], 16), end) for end, text in lines.items() if (found := re.match(r"j\w+ +(?:0x)?(\w+)", text))
    ]
    loops = [[lines[at] for at in range(start, end) if at in lines] for start, end in jumps if 0 < end - start < 2000]
    main = [each for each in loops if "tdp" in str(each) and not any(line.startswith("j") for line in each)]
    assert len(main) >= 6
    for loop in main:
        accesses = [line.split()[0] for line in loop if "(" in line and not re.match(r"prefetch|lea|.*nop", line)]
        assert accesses == ["tileloadd"] * str(loop).count("tdpbf16ps"), "\n".join(loop)


@pytest.mark.thorough
def test_host_finds_it_and_loading_checks_it(tmp_path, monkeypatch):
    script = "import dimc, sys; from tests.support import narrow_layers as layers\n"
    script += "dimc.compile(layers.forward, weights=layers.WEIGHTS, precision='bfloat16').save(sys.argv[1])\n"
    script += "dimc.load(sys.argv[1]).forward(**layers.inputs([40]))"
    path = tmp_path / "model.vmfb"
    subprocess.run([sys.executable, "-m", "tools.amxsim", sys.executable, "-c", script, path], check=True)
    monkeypatch.setattr(host, "_request_tiles", lambda: False)
    with pytest.raises(NoDeviceError, match="needs AMXBF16, which this CPU lacks"):
        dimc.load(path)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("is_intel", "has_amx", "takes_it"), [(False, False, True), (True, False, False), (True, True, False)]
)
def test_only_amd_takes_the_vector_dot_product_of_bfloat16(monkeypatch, is_intel, has_amx, takes_it):
    features = [*cpu.cpu_target("x86-64-v4+avx512bf16" + "+amx" * has_amx).info.needs]
    monkeypatch.setattr(cpu, "cpu_features", lambda: features)
    monkeypatch.setattr(cpu, "is_intel", lambda: is_intel)
    machine = cpu.cpu_target("host").machine
    assert (machine.dot_product(16) is not None, machine.has_amx) == (takes_it, has_amx)
