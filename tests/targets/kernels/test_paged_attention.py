"""Attention to paged caches, against NumPy on whole streams; and its bits, however the streams are cut into calls."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.driver.compiler import Artifact
from tests.support import reference
from tests.support.gpus import compile_for, require_device
from tests.support.kernel_builds import amx_build, compile_kernels, kernel_builds, needs_avx2
from tests.support.programs import op_counts
from tests.support.suite import Suite, batch, floats, load, random_rows
from tools import cudasim

chunk = rf.Dim(name="chunk", over=batch)
heads = rf.Dim(2, name="heads")
# Each has its queries for a key, the features of a key and of a value, its window, and whether it has a bias.
KINDS = {
    "plain": (3, 64, 64, None, False),
    "odd": (1, 20, 72, None, True),
    "windowed": (8, 128, 16, 37, False),
}
LENGTHS = [1, 70, 530]  # The last has three spans of keys.
SIZES = [1, 60, 130, 0, 1, 10, 251, 2, 141, 3, 1, 1]  # The last row ends in chunks of a few frames.
suite = Suite()


def attending(name):
    members, key_size, value_size, window, has_bias = KINDS[name]
    group, key_dim, value_dim = map(rf.Dim, (members, key_size, value_size))
    caches = [rf.PagedCache([heads, each], keep=window and window - 1) for each in (key_dim, value_dim)]

    def attend(q, k, v):
        keys, history = caches[0].extend(k, axis=chunk)
        values, _ = caches[1].extend(v, axis=chunk)
        options = {"causal_query_spatial_dim": chunk, "window": window}
        options["query_offset"] = history.get_size_tensor() - chunk.get_size_tensor()
        if has_bias:
            slopes, positions = (rf.cast(rf.range_over_dim(each), "float32") for each in (heads, history))
            options["bias"] = rf.combine_bc(slopes / 64, "mul", positions)
        attended = rf.dot_attention(q, keys, values, key_dim=key_dim, axis=history, **options)
        return attended.copy_transpose([batch, chunk, heads, group, value_dim])

    attend.__name__ = name
    dims = {"q": [group, key_dim], "k": [key_dim], "v": [value_dim]}
    return dimc.export({each: floats(batch, chunk, heads, *own) for each, own in dims.items()}, caches=caches)(attend)


suite.exports += map(attending, KINDS)


def inputs_of(name):
    members, key_size, value_size, *_ = KINDS[name]
    shapes = {"q": (members, key_size), "k": (key_size,), "v": (value_size,)}
    return {each: random_rows(LENGTHS, 2, *shape, seed=ord(each)) for each, shape in shapes.items()}


def expected(name, q, k, v):
    *_, window, has_bias = KINDS[name]
    scores = np.einsum("qhgd,khd->hgqk", q, k, dtype=float) / q.shape[-1] ** 0.5
    scores += has_bias * np.arange(2).reshape(2, 1, 1, 1) / 64 * np.arange(len(k))
    distances = np.subtract.outer(*[np.arange(len(k))] * 2)
    is_seen = (distances >= 0) & (distances < (window or len(k)))
    return np.einsum("hgqk,khd->qhgd", reference.softmax(np.where(is_seen, scores, -np.inf)), v)


def in_chunks(function, inputs, sizes):
    """In each call, the rows that have frames left take the next of these sizes."""
    streams = dimc.Streams(function, cache_tokens=1024)
    opened = [streams.open() for _ in LENGTHS]
    results = [[] for _ in LENGTHS]
    sizes = itertools.cycle(sizes)
    while rows := [row for row, length in enumerate(LENGTHS) if opened[row].position < length]:
        parts = {row: slice(opened[row].position, opened[row].position + next(sizes)) for row in rows}
        given = {name: [each[row][parts[row]] for row in rows] for name, each in inputs.items()}
        for row, part in zip(rows, streams([opened[row] for row in rows], **given).rows("output"), strict=True):
            results[row].append(part)
    return [*map(np.concatenate, results)]


def check(function, name, tolerance, rounded=lambda each: each):
    inputs = inputs_of(name)
    whole = in_chunks(function, inputs, [max(LENGTHS)])
    for row, actual in enumerate(whole):
        wanted = expected(name, *(rounded(each[row]) for each in inputs.values()))
        np.testing.assert_allclose(actual, wanted, atol=tolerance, rtol=0)
    for actual, wanted in zip(in_chunks(function, inputs, SIZES), whole, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@functools.cache
def built(build):
    return load(compile_kernels(build, suite))


@pytest.mark.fast
@pytest.mark.parametrize("target", ["cpu", "cuda", "vulkan"])
def test_no_tensor_says_where_each_key_lies(target):
    for export in suite.exports:
        assert op_counts(export, ["fuse", "pack"], target)["paged_attention"] == 1


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("build", kernel_builds(covered=["SSE", "cuda-mlir"]))
def test_in_float32(request, build, name):
    require_device(request, build)
    check(built(build)[name], name, 2e-5)


@pytest.mark.thorough
@pytest.mark.usefixtures("simulator")
def test_a_long_row_with_few_queries_is_split_into_spans():
    with cudasim.recording() as log:
        in_chunks(built("cuda").plain, inputs_of("plain"), SIZES)
    assert any("join_spans" in each["kernel"] for each in log.launches)


@pytest.mark.thorough
@pytest.mark.parametrize(("build", "precision"), [("cpu", "bfloat16"), ("cpu", "float16"), ("cuda", "bfloat16")])
def test_in_16_bits(request, build, precision):
    require_device(request, build)
    model = load(compile_for(build, suite.exports, precision=precision))
    dtype = getattr(ml_dtypes, precision, np.float16)
    for name in KINDS:
        assert {each.dtype for each in model[name]._signature.caches} == {precision}
        check(model[name], name, 2 * float(ml_dtypes.finfo(dtype).eps), lambda each: each.astype(dtype).astype(float))


@pytest.mark.thorough
@needs_avx2
def test_on_amx():
    compiled = load(Artifact(amx_build(suite.exports, None, precision="bfloat16")))
    for name in KINDS:
        check(compiled[name], name, 2**-6, lambda each: each.astype(ml_dtypes.bfloat16).astype(float))
