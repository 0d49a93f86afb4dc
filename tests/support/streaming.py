"""Functions with caches, and what plain NumPy gives for a whole stream at once."""

import numpy as np

import dimc
import dimc.frontend as rf
from tests.support.reference import softmax
from tests.support.suite import batch, floats, ints

chunk = rf.Dim(name="chunk", over=batch)
feat = rf.Dim(32, name="feat")
vocab = rf.Dim(23, name="vocab")
taps = rf.Dim(2, name="taps")
LEFT = 5
POISON = 22  # The step refuses this token.

heard = rf.PagedCache([feat], max=1000)
level = rf.SlotCache([feat], initial=1.5)
calls = rf.SlotCache([], "int32")


@dimc.export({"x": floats(batch, chunk, feat)}, caches=[heard, {"level": level, "calls": calls}])
def listen(x):
    frames, _ = heard.extend(x, axis=chunk)
    level.assign(level.read() + rf.reduce_sum(x, axis=chunk))
    calls.assign(calls.read() + 1)
    rf.assert_(level.read() < 1e6, "too loud")
    return {"frames": frames, "position": heard.position, "level": level.read(), "calls": calls.read()}


marks = rf.PagedCache([], "int32", keep=2)


@dimc.export({"mark": ints(batch)}, caches=marks)
def last_marks(mark):
    return marks.extend(mark, axis=rf.single_step_dim)[0]


near = rf.PagedCache([feat], keep=LEFT)
tail = rf.SlotCache([taps, feat])


@dimc.export({"x": floats(batch, chunk, feat)}, caches=[near, tail])
def conform(x):
    """The parts of a streaming Conformer: subsampling by 2, attention to the left, and a causal convolution."""
    x, frames = rf.pool1d(x, mode="avg", pool_size=2, in_spatial_dim=chunk)
    keys, history = near.extend(x, axis=frames)
    x = rf.dot_attention(
        x,
        keys,
        keys,
        key_dim=feat,
        axis=history,
        causal_query_spatial_dim=frames,
        query_offset=history.get_size_tensor() - frames.get_size_tensor(),
        window=(LEFT, 0),
    )
    joined, longer = rf.concat((tail.read(), taps), (x, frames))
    tail.assign(
        rf.gather(joined, axis=longer, indices=rf.combine_bc(frames.get_size_tensor(), "+", rf.range_over_dim(taps)))
    )
    earlier = (rf.gather(joined, axis=longer, indices=rf.range_over_dim(frames) + at) for at in range(2))
    return (x + next(earlier) * 0.25 + next(earlier) * 0.5).copy_transpose([batch, frames, feat])


def conformed(x):
    x = (x[::2] + x[1::2]) / 2
    windows = [x[max(at - LEFT, 0) : at + 1] for at in range(len(x))]
    attended = np.array([softmax(each @ each[-1] / feat.size**0.5) @ each for each in windows])
    padded = np.pad(attended, [(2, 0), (0, 0)])
    return attended + padded[:-2] * 0.25 + padded[1:-1] * 0.5


# A language model of one layer of attention, with no weights but this table.
TABLE = np.random.default_rng(0).normal(size=(vocab.size, feat.size)).astype("float32")
said = rf.PagedCache([feat], max=200)


@dimc.export({"tokens": ints(batch, chunk, sparse_dim=vocab)}, caches=said)
def step(tokens):
    rf.assert_(tokens != POISON, "a bad token")
    table = rf.convert_to_tensor(TABLE, dims=[vocab, feat])
    position = rf.combine_bc(said.position, "+", rf.range_over_dim(chunk))
    x = rf.sin(rf.gather(table, indices=tokens) * rf.cast(position % 7 + 1, "float32"))
    keys, history = said.extend(x, axis=chunk)
    last = rf.gather(x, indices=chunk.get_size_tensor() - 1, axis=chunk)
    attended = rf.dot_attention(last, keys, keys, key_dim=feat, axis=history)
    logits = rf.matmul(attended, table, reduce=feat)
    return {"logits": rf.where(rf.range_over_dim(vocab) == POISON, -1e9, logits, allow_broadcast_all_sources=True)}


def logits_after(tokens):
    x = np.sin(TABLE[tokens].astype(float) * (np.arange(len(tokens))[:, None] % 7 + 1))
    return (TABLE @ (softmax(x @ x[-1] / feat.size**0.5) @ x))[:POISON]


def greedy_after(prompt, count):
    tokens = [*prompt]
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return tokens[len(prompt) :]


EXPORTS = [listen, last_marks, conform, step]
