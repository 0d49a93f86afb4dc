"""The kernels on sizes that fit no tile: every CPU's tiles compiled for this host, and those of the GPUs."""

import functools

import numpy as np
import pytest

import dimc.frontend as rf
from dimc.targets.cpu import machine
from tests.support import reference
from tests.support.gpus import require_device
from tests.support.kernel_builds import compile_kernels, kernel_builds
from tests.support.programs import after, op_counts, traced
from tests.support.suite import Suite, assert_rows, batch, floats, ints, load, other, poisoned, random_rows, time

LINEARS = [(1, 1), (3, 257), (257, 48), (900, 128)]
NORMS = [1, 3, 64, 257]
CHANNELS = [19, 257]
HEADS = [(1, 1), (5, 19), (32, 32), (700, 130)]
DIMS = {size: rf.Dim(size, name=f"size{size}") for size in {*NORMS, *np.ravel(LINEARS + HEADS).tolist()}}
VOCAB = rf.Dim(8195, name="vocab")
groups = rf.Dim(2, name="groups")
heads = rf.Dim(3, name="heads")
steps = rf.Dim(name="steps")

model = rf.Module()
model.linear = {depth: rf.Linear(DIMS[depth], DIMS[columns]) for depth, columns in LINEARS}
model.norm = {size: rf.LayerNorm(DIMS[size]) for size in NORMS}
model.depthwise = {
    size: rf.Conv1d(DIMS[size], DIMS[size], 5, padding="same", groups=size, strides=2) for size in CHANNELS
}
model.strided = rf.Conv2d(DIMS[48], DIMS[3], (3, 2), padding="same", strides=(2, 1))
suite = Suite(model)


def export_as(name, function):
    function.__name__ = name
    suite.export(function)


for depth, columns in LINEARS:

    def linear(x=floats(batch, time, DIMS[depth]), z=floats(batch, time, DIMS[columns]), gain=floats(batch)):
        return rf.gelu(model.linear[x.dims[-1].size](x)) * gain + z

    export_as(f"linear{depth}", linear)

for size in NORMS:

    def norm(x=floats(batch, time, DIMS[size])):
        return {"norm": model.norm[x.dims[-1].size](x), "softmax": rf.softmax(x - 50, axis=x.dims[-1])}

    export_as(f"norm{size}", norm)

for key, value in HEADS:

    def attention(
        q=floats(batch, time, groups, heads, DIMS[key]),
        k=floats(batch, other, groups, DIMS[key]),
        v=floats(batch, other, groups, DIMS[value]),
    ):
        out = rf.dot_attention(q, k, v, key_dim=q.dims[-1], axis=other)
        return out.copy_transpose([batch, time, groups, heads, v.dims[-1]])

    export_as(f"attention{key}", attention)


for key, value in HEADS:

    def causal(q=floats(batch, time, heads, DIMS[key]), v=floats(batch, time, DIMS[value])):
        key = rf.gather(q, indices=0, axis=heads)
        out = rf.dot_attention(q, key, v, key_dim=q.dims[-1], axis=time, causal_query_spatial_dim=time)
        return out.copy_transpose([batch, time, heads, v.dims[-1]])

    export_as(f"causal{key}", causal)


@suite.export
def terms(x=floats(batch, time, heads, DIMS[19]), bias=floats(heads, batch, time), table=floats(steps, DIMS[19])):
    """Causal, with a bias for each key, and with scores by distance, of which `table` has too few."""
    k, keys = rf.replace_dim(x, in_dim=time)
    distance = rf.combine_bc(rf.range_over_dim(keys), "sub", rf.range_over_dim(time))
    by_distance = rf.gather(rf.matmul(x * 2, table, reduce=DIMS[19]), indices=distance + 100, axis=steps)
    scores = (rf.matmul(x, k, reduce=DIMS[19]) + by_distance) * 0.1 + rf.replace_dim(bias, in_dim=time, out_dim=keys)[0]
    is_later = rf.compare_bc(rf.range_over_dim(keys), ">", rf.range_over_dim(time))
    weights = rf.softmax(rf.where(is_later, -np.inf, scores, allow_broadcast_all_sources=True), axis=keys)
    return rf.matmul(weights, k, reduce=keys).copy_transpose(x.dims)


for size in CHANNELS:

    def depthwise(x=floats(batch, time, DIMS[size])):
        return rf.gelu(model.depthwise[x.dims[-1].size](x, in_spatial_dim=time)[0])

    export_as(f"depthwise{size}", depthwise)


@suite.export
def windows(x=floats(batch, time, heads, DIMS[48])):
    pooled, _ = rf.max_pool1d(x, pool_size=3, strides=1, padding="same", in_spatial_dim=time)
    return {"conv": model.strided(x, in_spatial_dims=[time, heads])[0], "pooled": pooled}


@suite.export
def rows(x=floats(batch, time, DIMS[257]), at=ints(batch, other)):
    features = x.dims[-1]
    _, tail = rf.split(x, axis=features, out_dims=[DIMS[128], features - 128])
    return {
        "gathered": rf.gather(tail, indices=at, axis=time),
        "best": rf.reduce_argmax(x, axis=features),
        "squares": rf.reduce_sum(x * x, axis=features),
    }


@suite.export
def products(x=floats(batch, time, DIMS[19]), z=floats(batch, other, DIMS[19]), w=floats(batch, time, DIMS[130])):
    weights = rf.softmax(rf.matmul(x, z, reduce=DIMS[19]), axis=other)
    return {
        "weights": weights.copy_transpose([batch, time, other]),
        "back": rf.matmul(weights, w, reduce=time).copy_transpose([batch, other, DIMS[130]]),
        "outer": rf.matmul(x, w, reduce=[batch, time]),
    }


@suite.export
def dense_attention(x=floats(batch, steps, DIMS[5]), lone=floats(steps, DIMS[5])):
    return {
        name: rf.dot_attention(each, each, each, key_dim=DIMS[5], axis=steps, scale=-0.7).copy_transpose(each.dims)
        for name, each in {"x": x, "lone": lone}.items()
    }


@suite.export
def best(x=floats(batch, time, DIMS[3]), bias=floats(batch, time, DIMS[257])):
    return rf.reduce_argmax(model.linear[3](x) + bias, axis=DIMS[257])


@suite.export
def masked(x=floats(batch, VOCAB), limit=ints(batch)):
    """The mask puts the vocabulary first in the type."""
    allowed = rf.where(rf.compare_bc(rf.range_over_dim(VOCAB), "<", limit), x, -np.inf)
    return {"best": rf.reduce_argmax(allowed, axis=VOCAB), "total": rf.reduce_logsumexp(allowed, axis=VOCAB)}


@suite.export
def overwriting(x=floats(steps, DIMS[3]), gain=floats()):
    """To IREE, the twins' layers are one, and the layer without an input is a constant."""
    twins = [x, rf.replace_dim(x, in_dim=steps)[0]]
    first, second = (model.linear[3](each) for each in twins)
    fixed = model.linear[3](rf.ones([DIMS[3]]))
    return {
        "first": rf.softmax(first, axis=DIMS[257]),
        "second": model.norm[257](second),
        "fixed": rf.softmax(fixed, axis=DIMS[257]) * gain,
    }


@functools.cache
def _artifact(name):
    return compile_kernels(name, suite)


@functools.cache
def _built(name, threads=None):
    return load(_artifact(name), threads=threads)


@pytest.fixture(params=kernel_builds(covered=["SSE"]))
def kernels(request):
    require_device(request, request.param)
    return _built(request.param)


@pytest.mark.parametrize(("depth", "columns"), LINEARS)
def test_linear(kernels, depth, columns):
    for lengths in [*([count] for count in range(35)), [0, 97, 1], [150, 151]]:
        rows = random_rows(lengths, depth)
        residuals = random_rows(lengths, columns, seed=1)
        gains = np.arange(len(lengths)) + 0.5
        result = kernels[f"linear{depth}"](x=poisoned(rows), z=poisoned(residuals, 5), gain=gains, time=lengths)
        products = [reference.gelu(reference.linear(row, suite.weights, f"linear.{depth}")) for row in rows]
        expected = [product * gain + z for product, gain, z in zip(products, gains, residuals, strict=True)]
        assert_rows(result.rows("output"), expected)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_the_bits_depend_neither_on_the_workers_nor_on_the_other_rows(threads):
    lengths = [700, 1, 20, 5]
    x = random_rows(lengths, 900)
    z = random_rows(lengths, 128)
    q = random_rows(lengths, 3, 32)

    def results(model, rows):
        linear = model.linear900(x=x[rows], z=z[rows], gain=[2.0] * len(x[rows]))
        norm = model.norm64(x=[row[:, :64] for row in z[rows]])
        causal = model.causal32(q=q[rows], v=[row[:, :32] for row in z[rows]])
        return zip(linear.rows("output"), norm.rows("norm"), causal.rows("output"), strict=True)

    for number, together in enumerate(results(_built("AVX2", threads), slice(None))):
        (alone,) = results(_built("AVX2"), slice(number, number + 1))
        assert_rows(together, alone, 0)


@pytest.mark.parametrize("lengths", [[0], [7, 0, 1], [7, 3000]])
def test_a_layer_with_its_argmax(kernels, lengths):
    assert op_counts(best, ["fuse"]).keys() & {"fused_linear", "row_reduction"} == {"fused_linear"}
    x = random_rows(lengths, 3)
    bias = random_rows(lengths, 257, seed=1)
    special = [([256], 99), ([200, 72, 40, 41], np.inf), ([130, 66, 256], np.nan), (slice(None), -np.inf)]
    for row, (places, value) in zip(bias[0], special, strict=False):
        row[places] = value
    expected = [(reference.linear(a, suite.weights, "linear.3") + b).argmax(1) for a, b in zip(x, bias, strict=True)]
    for built in (kernels, _built("AVX2", 16)):
        assert_rows(built.best(x=poisoned(x), bias=poisoned(bias), time=lengths).rows("output"), expected)


def test_a_norm_overwrites_only_what_nothing_else_needs(kernels):
    (x,) = random_rows([40], 3)
    layer, fixed = (reference.linear(each, suite.weights, "linear.3") for each in (x, np.ones(3)))
    expected = [reference.softmax(layer), reference.layer_norm(layer, suite.weights, "norm.257")]
    for gain in (2, 3):
        assert_rows(kernels.overwriting(x=x, gain=gain).values(), [*expected, reference.softmax(fixed) * gain])


@pytest.mark.parametrize("size", NORMS)
def test_normalize(kernels, size):
    rows = [row + 10 for row in random_rows([3, 0, 300], size)]
    result = kernels[f"norm{size}"](x=rows)
    assert_rows(result.rows("norm"), [reference.layer_norm(row, suite.weights, f"norm.{size}") for row in rows], 1e-4)
    assert_rows(result.rows("softmax"), [reference.softmax(row) for row in rows])


def _grouped_attention(q, k, v):
    out = reference.attention(q.reshape(len(q), 6, q.shape[-1]), k.repeat(3, 1), v.repeat(3, 1))
    return out.reshape(*q.shape[:-1], v.shape[-1])


@pytest.mark.parametrize(("key", "value"), HEADS)
def test_attention(kernels, key, value):
    queries = [1, 0, 33, 130, 7, 16]
    keys = [1, 4, 64, 65, 0, 203]
    q = random_rows(queries, 2, 3, key)
    k = random_rows(keys, 2, key, seed=1)
    v = random_rows(keys, 2, value, seed=2)
    result = kernels[f"attention{key}"](q=poisoned(q), k=poisoned(k), v=poisoned(v), time=queries, other=keys)
    assert_rows(result.rows("output"), list(map(_grouped_attention, q, k, v)))


@pytest.mark.parametrize(("key", "value"), HEADS)
def test_causal_attention(kernels, key, value):
    lengths = [1, 0, 19, 270]
    q = random_rows(lengths, 3, key)
    v = random_rows(lengths, value, seed=1)
    result = kernels[f"causal{key}"](q=poisoned(q), v=poisoned(v), time=lengths)
    for got, queries, values in zip(result.rows("output"), q, v, strict=True):
        scores = np.einsum("qhf,kf->hqk", queries, queries[:, 0]) * key**-0.5
        weights = reference.softmax(np.where(np.tri(len(queries)), scores, -np.inf))
        assert_rows(got, np.einsum("hqk,kf->qhf", weights, values), 1e-4)


def test_attention_with_terms(kernels):
    assert op_counts(terms, ["fuse"]).keys() & {"attention", "dot", "ragged_matmul"} == {"attention"}
    lengths = [1, 0, 19, 150]
    (table,) = random_rows([90], 19)
    x = random_rows(lengths, 3, 19)
    bias = random_rows(lengths, 3, seed=1)
    result = kernels.terms(x=poisoned(x), bias=poisoned(bias).transpose(2, 0, 1), table=table, time=lengths)
    for got, row, own in zip(result.rows("output"), x, bias, strict=True):
        distance = np.arange(len(row)) - np.arange(len(row))[:, None]
        by_distance = np.einsum("qhf,qkf->hqk", row * 2, table.take(distance + 100, 0, mode="clip"))
        scores = (np.einsum("qhf,khf->hqk", row, row) + by_distance) * 0.1 + own.T[:, None]
        assert_rows(
            got, np.einsum("hqk,khf->qhf", reference.softmax(np.where(distance > 0, -np.inf, scores)), row), 1e-4
        )


@pytest.mark.parametrize("lengths", [[1, 0, 300, 4], [0]])
def test_windows(kernels, lengths):
    for size in CHANNELS:
        x = random_rows(lengths, size)
        expected = [reference.gelu(reference.conv(row, suite.weights, f"depthwise.{size}", strides=[2])) for row in x]
        assert_rows(kernels[f"depthwise{size}"](x=poisoned(x), time=lengths).rows("output"), expected)
    x = random_rows(lengths, 3, 48)
    result = kernels.windows(x=poisoned(x), time=lengths)
    assert_rows(result.rows("conv"), [reference.conv(row, suite.weights, "strided", strides=[2, 1]) for row in x], 1e-4)
    windows = [reference.windows(row.reshape(-1, 144), [3], "same", [1], [1], -np.inf) for row in x]
    assert_rows(result.rows("pooled"), [each.max(1).reshape(-1, 3, 48) for each in windows])


def test_gelu_from_end_to_end(kernels):
    """Far below 0 it is exactly 0, however large its argument."""
    (weight,) = suite.weights["linear.1.weight"][0]
    bias = suite.weights["linear.1.bias"]
    x = (np.array([*np.linspace(-8, 8, 4001), -1e9, 1e9, np.nan])[:, None] - bias) / weight
    got = kernels.linear1(x=[x], z=[np.zeros_like(x)], gain=[1])["output"][0]
    assert_rows(got, reference.gelu(reference.linear(x.astype("float32"), suite.weights, "linear.1")), 2e-6)


@pytest.mark.parametrize("lengths", [[3, 0, 200], [0, 0, 0]])
def test_gather_and_reduce(kernels, lengths):
    x = random_rows(lengths, 257)
    at = [[2, -5, 9, 0], [1], list(range(150))]
    x[0][:, [200, 7]] = 9
    x[0][1:, 256] = np.nan
    result = kernels.rows(x=poisoned(x), time=lengths, at=at)
    filled = [row if len(row) else np.zeros((1, 257)) for row in x]
    assert_rows(
        result.rows("gathered"), [row.take(each, 0, mode="clip")[:, 128:] for row, each in zip(filled, at, strict=True)]
    )
    assert_rows(result.rows("best"), [row.argmax(1) for row in x])
    assert_rows(result.rows("squares"), [(row * row).sum(1) for row in x])


@pytest.mark.parametrize(("times", "others"), [([1, 0, 300, 7], [5, 3, 140, 0]), ([0], [0])])
def test_products(kernels, times, others):
    x = random_rows(times, 19)
    z = random_rows(others, 19, seed=1)
    w = random_rows(times, 130, seed=2)
    result = kernels.products(x=poisoned(x), z=poisoned(z), w=poisoned(w), time=times, other=others)
    weights = [reference.softmax(a @ b.T) for a, b in zip(x, z, strict=True)]
    assert_rows(result.rows("weights"), weights)
    assert_rows(result.rows("back"), [a.T @ b for a, b in zip(weights, w, strict=True)], 1e-4)
    assert_rows(result["outer"], np.concatenate(x).T @ np.concatenate(w), 1e-4)


def test_reductions_under_a_mask(kernels):
    (x,) = random_rows([3], VOCAB.size)
    limits = [1, 4001, VOCAB.size]
    result = kernels.masked(x=x, limit=limits)
    allowed = [row[:limit].astype(float) for row, limit in zip(x, limits, strict=True)]
    assert result["best"].tolist() == [row.argmax() for row in allowed]
    assert_rows(result["total"], [np.logaddexp.reduce(row) for row in allowed])


def test_a_masked_vocabulary_is_reduced_by_the_kernel():
    assert not any(each.op.mnemonic == "reduce" for each in after(traced(masked), ["fuse"]).functions["masked"].values)


def test_attention_with_extreme_scores(kernels):
    q = np.ones((1, 2, 3, 1))
    v = np.arange(200.0).reshape(100, 2, 1)
    peaked, blocked, broken = np.zeros((3, 100, 2, 1))
    peaked[70] = 1e4
    blocked[:90] = -np.inf
    broken[3] = np.nan
    result = kernels.attention1(q=[q] * 3, k=[peaked, blocked, broken], v=[v] * 3)["output"]
    np.testing.assert_allclose(result[:, 0, :, 0, 0], [[140, 141], [189, 190], [np.nan, np.nan]], rtol=1e-6)


def test_attention_needs_no_score_matrix():
    length = 40_000  # The six score matrices would take 38 GB.
    q = np.ones((length, 2, 3, 1))
    k = np.zeros((length, 2, 1))
    v = np.full((length, 2, 1), 0.5)
    np.testing.assert_allclose(_built("AVX2").attention1(q=[q], k=[k], v=[v])["output"], 0.5, rtol=1e-4)


@pytest.mark.parametrize(("rows", "length"), [(3, 21), (0, 4), (2, 0)])
def test_attention_over_a_dense_dim(kernels, rows, length):
    lone, *x = random_rows([length] * (rows + 1), 5)
    result = kernels.dense_attention(x=np.reshape(x, (rows, length, 5)), lone=lone)
    expected = [reference.attention(*[row[:, None]] * 3, scale=-0.7)[:, 0] for row in (lone, *x)]
    assert_rows([result["lone"], *result["x"]], expected)


def test_tiles_fit_the_registers():
    tile = machine.AVX2.linear_tile(384)
    assert (tile.rows, tile.width) == (6, 16)
    for each in (machine.SSE, machine.AVX2, machine.AVX512, machine.NEON):
        for tile in (each.attention_tile(), *map(each.linear_tile, range(1, 600))):
            assert (tile.rows + 1) * tile.vectors + 1 <= each.registers
