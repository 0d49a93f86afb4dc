"""A beam's caches stay where they are, and a search leaves out its finished rows."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.ir import ops
from tests.support import reference
from tests.support.programs import after, traced
from tests.support.suite import Suite, assert_rows, batch, floats, ints, poisoned, random_rows, time

pytestmark = pytest.mark.thorough_on_gpus

feat = rf.Dim(16, name="feat")
vocab = rf.Dim(70, name="vocab")
beam = rf.Dim(3, name="beam")
model = rf.Module()
model.embedding = rf.Embedding(vocab, feat)
model.hidden = rf.Linear(feat, feat)
model.out = rf.Linear(feat, vocab)
suite = Suite(model)
LENGTHS = [3, 0, 5, 1, 2, 7, 4, 4, 1, 2, 6]
LIMITS = [40, 2, 0, 9, 1, 3, 5, 8, 2, 4, 6]
PROMPTS = random_rows(LENGTHS, feat.size)


def decoding(prompt, spoil=lambda x: x):
    """The prompt begins the history, and is also a memory that the state only hands on."""

    def step(token, state):
        x = model.embedding(token)
        history, dim = rf.cum_concat_step(x, prev_accum=state.history, axis=state.dim)
        x += model.hidden(rf.dot_attention(x, history, history, key_dim=feat, axis=dim))
        x += rf.dot_attention(x, state.memory, state.memory, key_dim=feat, axis=time)
        return 3 * model.out(spoil(x)), rf.State(history=history, dim=dim, memory=state.memory)

    history, dim = rf.replace_dim(prompt, in_dim=time)
    state = rf.State(history=history, dim=dim, memory=prompt)
    return {"step": step, "first": rf.full(dims=[batch], fill_value=1, sparse_dim=vocab), "state": state, "end": None}


def log_probs(prompt, tokens):
    embedded = suite.weights["embedding.weight"][[1, *tokens]]
    x = embedded[-1].astype(float)

    def attended(memory):
        return reference.attention(x[None, None], memory[:, None], memory[:, None])[0, 0]

    x = x + reference.linear(attended(np.concatenate([prompt, embedded])), suite.weights, "hidden")
    x = x + attended(prompt)
    return np.log(reference.softmax(3 * reference.linear(x, suite.weights, "out")))


def hypotheses(prompt, limit, width):
    kept = [(0, [])]
    for _ in range(limit):
        longer = [
            (so_far + each, [*tokens, at])
            for so_far, tokens in kept
            for at, each in enumerate(log_probs(prompt, tokens))
        ]
        kept = sorted(longer, key=lambda each: -each[0])[:width]
    return kept


@suite.export
def widely(prompt=floats(batch, time, feat), limit=ints(batch)):
    tokens, scores, _ = rf.search.beam_search(**decoding(prompt), max_steps=limit, beam=beam)
    return {"tokens": tokens, "scores": scores}


@suite.export
def greedily(prompt=floats(batch, time, feat), limit=ints(batch)):
    return rf.search.greedy(**decoding(prompt), max_steps=limit)[0]


@suite.export
def by_hand(frames=floats(batch, beam, time, feat), origins=ints(batch, beam, time), steps=ints()):
    """A loop of the user's own, whose cache is read afterwards."""

    def body(state):
        number, cache, dim = state
        cache, dim = rf.cum_concat_step(rf.gather(frames, indices=number, axis=time), prev_accum=cache, axis=dim)
        return number + 1, rf.gather(cache, indices=rf.gather(origins, indices=number, axis=time), axis=beam), dim

    nothing = rf.Dim(0, name="history")
    first = (rf.constant(0, dims=[]), rf.zeros([batch, beam, nothing, feat]), nothing)
    _, cache, dim = rf.while_loop(lambda state: state[0] < steps, body, first)
    return cache.copy_transpose([batch, beam, dim, feat])


def test_beam_search(backend):
    result = suite.on(backend).widely(prompt=poisoned(PROMPTS), time=LENGTHS, limit=LIMITS)
    for row, (prompt, limit) in enumerate(zip(PROMPTS, LIMITS, strict=True)):
        scores, tokens = zip(*hypotheses(prompt, limit, beam.size), strict=True)
        assert result["tokens"][row, : len(tokens), :limit].tolist() == list(tokens)
        assert_rows(result["scores"][row, : len(scores)], scores, 1e-4)


def test_rows_that_end_at_different_steps(backend):
    result = suite.on(backend).greedily(prompt=poisoned(PROMPTS), time=LENGTHS, limit=LIMITS)
    expected = [hypotheses(prompt, limit, 1)[0][1] for prompt, limit in zip(PROMPTS, LIMITS, strict=True)]
    assert [row.tolist() for row in result.rows("output")] == expected


@pytest.mark.parametrize("steps", [0, 1, 37])
def test_a_reordered_cache_after_its_loop(backend, steps):
    generator = np.random.default_rng(0)
    frames = generator.normal(size=(2, beam.size, 40, feat.size)).astype("float32")
    origins = generator.integers(0, beam.size, (2, beam.size, 40), "int32")
    expected = frames[:, :, :0]
    for step in range(steps):
        longer = np.concatenate([expected, frames[:, :, step : step + 1]], 2)
        expected = np.take_along_axis(longer, origins[:, :, step, None, None], 1)
    got = suite.on(backend).by_hand(frames=frames, origins=origins, time=[40, 40], steps=steps)["output"]
    np.testing.assert_array_equal(got, expected)


def fused_step(export):
    (loop,) = (each for each in after(traced(export), ["fuse"]).values() if isinstance(each.op, ops.While))
    return loop.op.body


@pytest.mark.fast
@pytest.mark.parametrize("export", [widely, by_hand])
def test_a_step_hands_on_no_copy_of_its_cache_or_its_memory(export):
    def origin(value):
        return origin(value.operands[0]) if isinstance(value.op, ops.Broadcast) else value

    (cache,) = (each for each in fused_step(export).results if "feat" in (dim.name for dim in each.dims))
    assert isinstance(origin(cache).op, ops.Append)
    assert isinstance(origin(cache).operands[0].op, ops.Get)


def checked(x):
    rf.assert_(x == x, "not a number")
    return x


@pytest.mark.fast
@pytest.mark.parametrize(
    ("spoil", "is_skipping"),
    [(lambda x: x, True), (lambda x: x - rf.reduce_mean(x, axis=batch), False), (checked, False)],
)
def test_finished_rows_are_left_out_only_if_nothing_sees_them(spoil, is_skipping):
    def search(prompt):
        return rf.search.greedy(**decoding(prompt, spoil), max_steps=5)[0]

    body = fused_step(dimc.export({"prompt": floats(batch, time, feat)}, model=model)(search))
    assert [each.op.has_open_rows for each in body.values if isinstance(each.op, ops.FusedLinear)] == [is_skipping] * 2
