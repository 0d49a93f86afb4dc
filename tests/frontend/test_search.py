"""Searches over a tiny decoder, whose scores depend on its whole history."""

import itertools
import math

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.ir import ops
from dimc.ir.lookahead import early_sizes
from dimc.passes import PIPELINE
from tests.support import reference
from tests.support.programs import after, traced
from tests.support.suite import Suite, batch, floats, ints

pytestmark = pytest.mark.thorough_on_gpus

feat = rf.Dim(4, name="feat")
vocab = rf.Dim(3, name="vocab")
END = 0
STEPS = 4
model = rf.Module()
model.embedding = rf.Embedding(vocab, feat)
model.out = rf.Linear(feat, vocab)
suite = Suite(model)


def decoding(context):
    """The arguments of a search. A row's `context` shifts every embedding."""

    def step(token, state):
        x = model.embedding(token) + context
        history, dim = rf.cum_concat_step(x, prev_accum=state[0], axis=state[1])
        return 2 * model.out(rf.tanh(x + rf.dot_attention(x, history, history, key_dim=feat, axis=dim))), (history, dim)

    nothing = rf.Dim(0, name="history")
    state = rf.zeros([batch, nothing, feat]), nothing
    return {"step": step, "first": rf.full(dims=[batch], fill_value=1, sparse_dim=vocab), "state": state, "end": END}


def _probs(context, tokens):
    x = suite.weights["embedding.weight"][[1, *tokens]] + context
    attended = reference.attention(x[-1:, None], x[:, None], x[:, None])[0, 0]
    return reference.softmax(2 * reference.linear(np.tanh(x[-1] + attended), suite.weights, "out"))


CONTEXTS = np.random.default_rng(3).normal(size=(12, 4)).astype("float32")


@suite.export
def greedy(context=floats(batch, feat), limit=ints(batch)):
    return rf.search.greedy(**decoding(context), max_steps=limit)[0]


def test_greedy(backend):
    limits = [40, 0, 1, *[6] * 9]
    expected = []
    for context, limit in zip(CONTEXTS, limits, strict=True):
        tokens = []
        while len(tokens) < limit and (best := _probs(context, tokens).argmax()) != END:
            tokens.append(best)
        expected.append(tokens)
    assert len(set(map(len, expected))) > 2
    assert [row.tolist() for row in suite.on(backend).greedy(context=CONTEXTS, limit=limits).rows("output")] == expected


EXPONENTS = {"plain": 0, "normalised": 0.7}
wide = rf.Dim(33, name="beam")  # There are 31 hypotheses.


@suite.export
def beam(context=floats(batch, feat)):
    outputs = {}
    for name, exponent in EXPONENTS.items():
        outputs[name], outputs[f"{name} scores"], _ = rf.search.beam_search(
            **decoding(context), max_steps=STEPS, beam=wide, length_exponent=exponent, keep_end=True
        )
    return outputs


@pytest.mark.parametrize("name", EXPONENTS)
def test_a_wide_beam_is_exhaustive(backend, name):
    hypotheses = [(*start, END) for length in range(STEPS) for start in itertools.product([1, 2], repeat=length)]
    hypotheses += itertools.product([1, 2], repeat=STEPS)
    result = suite.on(backend).beam(context=CONTEXTS[:3])
    for row, context in enumerate(CONTEXTS[:3]):
        scores = {
            tokens: sum(math.log(_probs(context, tokens[:at])[token]) for at, token in enumerate(tokens))
            / len(tokens) ** EXPONENTS[name]
            for tokens in hypotheses
        }
        ranked = sorted(scores, key=scores.get, reverse=True)
        found = [
            tuple(each[:length]) for each, length in zip(result[name][row], result.lengths(name)[row], strict=True)
        ]
        assert found[:31] == ranked
        np.testing.assert_allclose(result[f"{name} scores"][row], [*map(scores.get, ranked), -np.inf, -np.inf], 1e-4)


SAMPLING = {
    "plain": ({}, [0.2, 0.5, 0.3]),
    "cold": ({"temperature": 0.5}, np.array([4, 25, 9]) / 38),
    "frozen": ({"temperature": 0}, [0, 1, 0]),
    "top_k": ({"top_k": 2}, [0, 0.625, 0.375]),
    "top_p": ({"top_p": 0.45}, [0, 1, 0]),
    "top_p of the top_k": ({"top_k": 2, "top_p": 0.6}, [0, 1, 0]),
    "top_k within top_p": ({"top_k": 2, "top_p": 0.9}, [0, 0.625, 0.375]),
    "seeded": ({}, [0.2, 0.5, 0.3]),
}


@suite.export
def sample(first=ints(batch, sparse_dim=vocab)):
    def step(token, state):
        return rf.full(
            dims=[batch, vocab], fill_value=rf.convert_to_tensor(np.log([0.2, 0.5, 0.3]), dims=[vocab], dtype="float32")
        ), state

    seeds = {"seeded": rf.range_over_dim(batch)}
    return {
        name: rf.search.sample(step, first=first, state=None, end=None, max_steps=2, seed=seeds.get(name), **options)[0]
        for name, (options, _) in SAMPLING.items()
    }


def test_samples_follow_their_distribution_and_are_independent(backend):
    result = suite.on(backend).sample(first=np.zeros(4000, "int32"))
    for name, (_, probs) in SAMPLING.items():
        pairs = np.bincount(result[name] @ [3, 1], minlength=9) / 4000
        np.testing.assert_allclose(pairs, np.outer(probs, probs).ravel(), atol=0.03, err_msg=name)
        assert not pairs[np.outer(probs, probs).ravel() == 0].any()


@suite.export
def seeded(context=floats(batch, feat), seed=ints(batch)):
    return rf.search.sample(**decoding(context) | {"end": None}, max_steps=30, seed=seed, top_k=3, top_p=0.999)[0]


def test_a_seeded_row_depends_on_neither_its_batch_nor_earlier_calls(backend):
    function = suite.on(backend).seeded
    together = function(context=CONTEXTS[[0, 1, 0]], seed=[7, 8, 9])["output"].tolist()
    assert function(context=CONTEXTS[[0]], seed=[9])["output"].tolist() == together[2:]
    assert together[0] != together[2]


@suite.export
def resumed(context=floats(batch, feat), limit=ints(batch)):
    arguments = decoding(context) | {"end": None}
    tokens, steps, state = rf.search.greedy(**arguments, max_steps=limit, return_state=True)
    last = rf.gather(tokens, indices=limit - 1, axis=steps)
    return rf.search.greedy(**arguments | {"first": last, "state": state}, max_steps=3)[0]


def test_a_search_goes_on_from_the_state_that_it_returns(backend):
    limits = [1, 5, 2] * 4
    expected = []
    for context, limit in zip(CONTEXTS, limits, strict=True):
        tokens = []
        for _ in range(limit + 3):
            tokens.append(_probs(context, tokens).argmax())
        expected.append(tokens[limit:])
    assert suite.on(backend).resumed(context=CONTEXTS, limit=limits)["output"].tolist() == expected


def test_a_steps_sizes_are_known_before_it_begins():
    """So the host waits for the device only at a step's end."""

    def search(context):
        return rf.search.greedy(**decoding(context), max_steps=STEPS)[0]

    program = after(traced(dimc.export({"context": floats(batch, feat)}, model=model)(search)), PIPELINE)
    (loop,) = (each for each in program.values() if isinstance(each.op, ops.While))
    sizes = [each.operands[0] for each in loop.op.body.values if isinstance(each.op, ops.Bind)]
    assert sizes
    assert early_sizes(loop.op.body, loop.operands) == sizes
