"""The sampling kernels, against a sort of the vocabulary and against NumPy's race."""

import functools
import itertools

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.format.sampling import NO_TOKEN
from dimc.runtime.generation.sampling import Sampler, Sampling, sampling_tables
from dimc.runtime.generation.stepping import StepFunction
from dimc.support.sampling import sampled_tokens
from tests.support import reference
from tests.support.gpus import require_device
from tests.support.kernel_builds import compile_kernels, kernel_builds
from tests.support.suite import Suite, batch, ints, load

chunk = rf.Dim(name="chunk", over=batch)
vocab = rf.Dim(1003, name="vocab")
LOGITS = np.random.default_rng(0).normal(size=(7, vocab.size)).astype("float32") * 2
LOGITS[1] = LOGITS[1].round()  # Ties.
LOGITS[2, :900] = -np.inf
LOGITS[3] -= 50
LOGITS[4, 777] = np.nan
LOGITS[5, 1002] = np.inf
LOGITS[6] = -np.inf
NEUTRAL = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}
suite = Suite()
said = rf.PagedCache([], "int32")


@dimc.export({"tokens": ints(batch, chunk)}, caches=said)
def step(tokens):
    said.extend(tokens, axis=chunk)
    cases = rf.Dim(len(LOGITS))
    table = rf.convert_to_tensor(LOGITS, dims=[cases, vocab])
    return rf.gather(table, indices=rf.reduce_max(tokens, axis=chunk), axis=cases)


suite.exports.append(step)


@functools.cache
def built(build):
    return load(compile_kernels(build, suite)).step


@pytest.fixture(params=kernel_builds(covered=["SSE"]))
def choose(request):
    require_device(request, request.param)
    function = StepFunction(built(request.param), 4096, 256)
    assert function.samples
    return lambda cases, samplers, limits=None: function.run(
        [(function.allocator.new_table(), [case], sampler) for case, sampler in zip(cases, samplers, strict=True)]
    ).tokens(limits)


def nucleus(logits, temperature, top_k, top_p):
    order = np.argsort(-logits, kind="stable")[: top_k if temperature else 1]
    weights = reference.softmax(logits[order].astype(float) / (temperature or 1))
    return order[(np.cumsum(weights) - weights <= top_p) & (weights > 0)]


def test_each_row_has_its_own_options(choose):
    rows = [*itertools.product(range(4), (0, 0.7, 30), (None, 1, 20, 500), (1, 0.6, 0))]
    samplers = [Sampler(Sampling(*options, seed, **NEUTRAL), []) for seed, (_, *options) in enumerate(rows)]
    cases = [case for case, *_ in rows]
    tokens = choose(cases, samplers)
    assert all(token in nucleus(LOGITS[case], *options) for token, (case, *options) in zip(tokens, rows, strict=True))
    assert tokens == sampled_tokens(LOGITS[cases], *sampling_tables(samplers)).tolist()
    assert len({*tokens}) > 30


def test_edits_come_first(choose):
    best, second = np.argsort(-LOGITS[0])[:2].tolist()
    edits = [{}, {"repetition_penalty": 9}, {"logit_bias": {1002: 40, 5: 3}}, {"logit_bias": {best: -100, 1003: 99}}]
    samplers = [Sampler(Sampling(0, None, 1, 0, **NEUTRAL | each), [best]) for each in edits]
    assert choose([0] * 4, samplers) == [best, second, 1002, second]


def test_limits_come_before_the_nucleus(choose):
    rows = [*itertools.product((0, 1, 3), (0, 1, 30), (1, 0.6), (0, 0.7), (0.003, 0.5))]
    generator = np.random.default_rng(0)
    allowed = np.array([generator.random(1024) < share for *_, share in rows])
    allowed[:, 1002] = True
    limits = np.packbits(np.pad(allowed, [(0, 0), (32, 0)]), axis=1, bitorder="little").view(np.int32)
    limits[:, 0] = np.float32([row[3] for row in rows]).view(np.int32)
    samplers = [Sampler(Sampling(row[1], None, row[2], seed, **NEUTRAL), []) for seed, row in enumerate(rows)]
    cases = [case for case, *_ in rows]
    tokens = choose(cases, samplers, limits)
    for token, own, (case, temperature, top_p, min_p, _) in zip(tokens, allowed, rows, strict=True):
        logits = np.where(own[: vocab.size], LOGITS[case], -np.inf)
        assert token in nucleus(logits, temperature, None, top_p)
        assert np.exp((logits[token] - logits.max()) / (temperature or 1)) >= min_p
    assert tokens == sampled_tokens(LOGITS[cases], *sampling_tables(samplers), limits).tolist()


def test_logits_that_are_no_numbers(choose):
    samplers = [Sampler(Sampling(temperature, None, 0.9, 0, **NEUTRAL), []) for temperature in (0, 1) for _ in range(3)]
    assert choose([4, 5, 6] * 2, samplers) == [NO_TOKEN] * 6
