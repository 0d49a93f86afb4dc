"""Decode attention for queries that share their keys, with each instruction set's tile."""

import functools

import numpy as np
import pytest

import dimc.frontend as rf
from tests.support import reference
from tests.support.gpus import GPU_BUILDS, require_device
from tests.support.kernel_builds import compile_kernels, kernel_builds
from tests.support.programs import op_counts
from tests.support.suite import Suite, assert_rows, batch, floats, load, poisoned, random_rows, time

heads = rf.Dim(2, name="heads")
head = rf.Dim(20, name="head")
# Eight queries make two groups.
GROUPS = {name: rf.Dim(size, name=name) for name, size in {"one": 1, "three": 3, "seven": 7, "eight": 8}.items()}
LENGTHS = [1, 0, 9, 300, 17_000]  # The last has two spans of keys.
suite = Suite()


@suite.export
def attend(q=floats(batch, GROUPS["eight"], heads, head), k=floats(batch, time, heads, head)):
    results = {}
    for name, group in GROUPS.items():
        own = rf.gather(q, indices=rf.range_over_dim(group), axis=GROUPS["eight"]) if name != "eight" else q
        slopes = rf.cast(rf.range_over_dim(group), "float32") * -1e-4
        bias = rf.combine_bc(slopes, "mul", rf.cast(rf.range_over_dim(time), "float32"))
        attended = rf.dot_attention(own, k, k, key_dim=head, axis=time, bias=bias)
        results[name] = attended.copy_transpose([batch, group, heads, head])
    return results


@functools.cache
def built(build):
    return load(compile_kernels(build, suite)).attend


@pytest.fixture(params=kernel_builds(covered=["NEON", "cuda-mlir"]))
def build(request):
    require_device(request, request.param)
    return request.param


@pytest.mark.fast
def test_all_of_them_are_decode_attention():
    assert op_counts(attend, ["fuse"], "cpu")["decode_attention"] == len(GROUPS)


def test_against_numpy(build):
    lengths = LENGTHS[:-1] if build in GPU_BUILDS else LENGTHS  # Those run slowly here, and have no groups.
    keys = random_rows(lengths, 2, 20)
    queries = np.stack(random_rows([8] * len(lengths), 2, 20, seed=1))
    result = built(build)(q=queries, k=poisoned(keys), time=lengths)
    expected = []
    for q, k in zip(queries, keys, strict=True):
        scores = np.einsum("ghf,khf->hgk", q, k.astype(float)) / 20**0.5 - 1e-4 * np.outer(range(8), range(len(k)))
        expected.append(np.einsum("hgk,khf->ghf", reference.softmax(scores), k))
    for name, group in GROUPS.items():
        assert_rows(result[name], [each[: group.size] for each in expected])


def test_a_rows_bits_do_not_depend_on_its_batch(build):
    keys = random_rows([300, 9, 41], 2, 20)
    queries = np.stack(random_rows([8] * 3, 2, 20, seed=1))
    together = built(build)(q=queries, k=keys)
    for row in range(3):
        alone = built(build)(q=queries[[row]], k=[keys[row]])
        assert all(np.array_equal(alone[name][0], together[name][row]) for name in GROUPS)
