"""The steps of stress programs. Each is written twice: with the library, and in float64 NumPy on one unpadded row.

A step gets the random choices and the dtype. It gives a `Step`, or None if it does not suit that dtype.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import dimc.frontend as rf
from tests.support import reference
from tests.support.suite import batch, other

slots = rf.Dim(3, name="slots")
HALVES = ("float16", "bfloat16")
INTEGERS = ("int32", "int64")


@dataclass(frozen=True)
class Sequence:
    """What a step works on. `x` is [batch, time, feat], and `y` is [batch, other, feat]."""

    x: rf.Tensor
    time: rf.Dim
    y: rf.Tensor
    feat: rf.Dim


@dataclass(frozen=True)
class Step:
    """`reference(x, y)` gives the exact result, and the magnitude that its rounding errors are relative to."""

    name: str
    program: Callable
    reference: Callable
    takes_long_rows: bool = True
    takes_extremes: bool = True
    is_contraction: bool = False
    # It jumps on its input, which therefore must be exact.
    is_discontinuous: bool = False


def magnitude(x):
    return np.abs(np.nan_to_num(x, posinf=0, neginf=0))


def _frames(x):
    return np.arange(len(x))[:, None]


def _as_float(indices, like):
    return rf.cast(indices, like.dtype)


def reduction(choices, dtype):
    def total(x, _):
        return x.sum(0), magnitude(x).sum(0)

    def mean(x, _):
        return x.sum(0) / max(len(x), 1), magnitude(x).sum(0) / max(len(x), 1)

    def largest(x, _):
        return x.max(0, initial=np.iinfo(dtype).min if dtype in INTEGERS else -np.inf), 0

    def first_largest(x, _):
        return x.argmax(0) if len(x) else np.zeros(x.shape[1], int), 0

    def logsumexp(x, _):
        result = np.logaddexp.reduce(x, 0, initial=-np.inf)
        return np.where(np.isnan(x).any(0), np.nan, result), 1 + magnitude(result)

    references = {"sum": total, "max": largest, "argmax": first_largest}
    if dtype not in INTEGERS:
        references |= {"mean": mean, "logsumexp": logsumexp}
    mode = choices.choice([*references])
    return Step(
        mode, lambda s: rf.reduce(s.x, mode=mode, axis=s.time), references[mode], is_discontinuous=mode == "argmax"
    )


def running_sum(choices, dtype):
    return Step(
        "cumsum", lambda s: rf.cumsum(s.x, spatial_dim=s.time), lambda x, _: (x.cumsum(0), magnitude(x).cumsum(0))
    )


def softmax(choices, dtype):
    def weights(x, _):
        result = reference.softmax(x, 0)
        return result, magnitude(result) * (1 + magnitude(x - x.max(0, initial=-np.inf)))

    return None if dtype in INTEGERS else Step("softmax", lambda s: rf.softmax(s.x, axis=s.time), weights)


def scatter(choices, dtype):
    period = choices.choice([1, 2, 4])  # The fourth slot does not exist.

    def program(s):
        indices = rf.combine_bc(rf.zeros([batch], dtype="int32"), "add", rf.range_over_dim(s.time) % period)
        return rf.scatter(s.x, indices=indices, indices_dim=s.time, out_dim=slots)

    def sums(x, _):
        parts = [x[slot::period] if slot < period else x[:0] for slot in range(slots.size)]
        return np.stack([part.sum(0) for part in parts]), np.stack([magnitude(part).sum(0) for part in parts])

    return Step("scatter", program, sums)


def gather_gradient(choices, dtype):
    """Each frame reads the first of `y`, whose gradient is therefore a sum over all of them."""

    def program(s):
        first = rf.gather(s.y, indices=0, axis=other)
        picked = rf.gather(first, indices=rf.zeros([batch, s.time], dtype="int32"), axis=s.feat)
        weights = rf.gather(s.x, indices=0, axis=s.feat)
        return rf.gather(rf.gradient(picked * weights, first), indices=0, axis=s.feat)

    def slope(x, _):
        return x[:, 0].sum(), magnitude(x[:, 0]).sum()

    return None if dtype in INTEGERS else Step("gather's gradient", program, slope, takes_extremes=False)


def contraction(choices, dtype):
    def program(s):
        renamed, columns = rf.replace_dim(s.x, in_dim=s.feat)
        return rf.matmul(s.x, renamed, reduce=s.time).copy_transpose([batch, s.feat, columns])

    steps = [
        Step(
            "gram matrix", program, lambda x, _: (x.T @ x, abs(x).T @ abs(x)), takes_extremes=False, is_contraction=True
        ),
        Step(
            "dot",
            lambda s: rf.matmul(s.x, s.x, reduce=s.time),
            lambda x, _: ((x * x).sum(0),) * 2,
            takes_extremes=False,
        ),
    ]
    return None if dtype in INTEGERS else choices.choice(steps)


def wave(choices, dtype):
    name = choices.choice(["sin", "cos"])
    factor = 2.0 ** choices.choice([0, 10, 20])
    if dtype != "float32":
        return None
    return Step(
        name,
        lambda s: getattr(rf, name)(s.x * factor),
        lambda x, _: (getattr(np, name)(x * factor), 0.2),
        takes_long_rows=False,
        is_discontinuous=True,
    )


def python_number(choices, dtype):
    divisor = choices.choice([100_000, 1e-3, 3, 1e7])

    def quotient(x, _):
        return x / divisor, magnitude(x / divisor)

    return None if dtype in INTEGERS else Step("quotient", lambda s: s.x / divisor, quotient, takes_long_rows=False)


def many_summands(choices, dtype):
    count = choices.choice([9, 17])

    def program(s):
        pieces = [rf.slice(s.x, axis=s.time, start=number) for number in range(count)]
        return functools.reduce(rf.add, [rf.gather(piece, indices=-1, axis=dim) for piece, dim in pieces])

    def total(x, _):
        last = x[-1] if len(x) else np.zeros(x.shape[1], x.dtype)
        return last * min(count, len(x)), magnitude(last) * count * count

    if dtype in HALVES:  # A partial sum may overflow.
        return None
    return Step("many summands", program, total, takes_long_rows=False)


def many_pieces(choices, dtype):
    starts = [choices.randrange(4) for _ in range(choices.choice([2, 9]))]

    def program(s):
        sources = [(s.y, other) if number % 2 else (s.x, s.time) for number in range(len(starts))]
        return rf.concat(
            *(rf.slice(x, axis=dim, start=start) for (x, dim), start in zip(sources, starts, strict=True))
        )[0]

    def joined(x, y):
        result = np.concatenate([(y if number % 2 else x)[start:] for number, start in enumerate(starts)])
        return result, magnitude(result)

    return Step("many pieces", program, joined, takes_long_rows=False)


def two_ragged_dims(choices, dtype):
    def program(s):
        distances = rf.reduce_sum(rf.abs(rf.combine_bc(s.x, "sub", s.y)), axis=s.feat)
        return rf.reduce_sum(distances, axis=other)

    def summed(x, y):
        return abs(x[:, None] - y).sum((1, 2)), (abs(x[:, None]) + abs(y)).sum((1, 2))

    return Step("distances", program, summed, takes_long_rows=False, takes_extremes=False)


# By the key's position less the query's. `library` is `rf` or NumPy.
_SCORE_FUNCTIONS = {
    "no mask": lambda library, scores, ahead, lowest: scores,
    "a causal mask": lambda library, scores, ahead, lowest: library.where(ahead <= 0, scores, -np.inf),
    "queries that see no key": lambda library, scores, ahead, lowest: library.where(ahead < -1, scores, -np.inf),
    "a window": lambda library, scores, ahead, lowest: library.where(abs(ahead) < 3, scores, lowest),
    "the lowest bias": lambda library, scores, ahead, lowest: scores + library.where(ahead < -1, 0.0, lowest),
}


def attention(choices, dtype):
    """`y` holds the queries, so that there can be very many keys."""
    name = choices.choice([*_SCORE_FUNCTIONS])
    function = _SCORE_FUNCTIONS[name]
    lowest = float(np.finfo("float32").min)

    def program(s):
        queries, keys = (rf.cast(each, "float64" if dtype == "float64" else "float32") for each in (s.y, s.x))
        ahead = rf.combine_bc(rf.range_over_dim(s.time), "sub", rf.range_over_dim(other))
        scores = function(rf, rf.matmul(queries, keys, reduce=s.feat) * 0.25, ahead, lowest)
        attended = rf.matmul(rf.softmax(scores, axis=s.time), keys, reduce=s.time)
        return attended.copy_transpose([batch, other, s.feat])

    def attended(x, y):
        weights = reference.softmax(function(np, y @ x.T * 0.25, _frames(x).T - _frames(y), lowest))
        return weights @ x, magnitude(weights) @ abs(x) * (1 + (abs(y) @ abs(x).T).max(initial=0) / 4)

    if dtype in INTEGERS:
        return None
    return Step(f"attention with {name}", program, attended, takes_extremes=False, is_contraction=True)


def loop_in_a_scan(choices, dtype):
    """Doubles a positive number of each frame until it reaches 1. The padding holds 0, which never would."""
    is_inner_scan = choices.random() < 0.5

    def doublings(start):
        def step(now):
            rf.assert_(now[2] < 50, "the loop does not end")
            return rf.where(now[0] < 1, 2 * now[0], now[0]), now[1] + rf.cast(now[0] < 1, "int32"), now[2] + 1

        initial = start, rf.zeros([batch], dtype="int32"), rf.zeros([], dtype="int32")
        if is_inner_scan:
            loop = {"cond": lambda _, now: now[0] < 1, "body": lambda _, now: (None, step(now))}
            return rf.scan(cond_dims=[batch], initial=initial, **loop)[1][1]
        return rf.while_loop(lambda now: rf.reduce_any(now[0] < 1, axis=batch), step, initial)[1]

    def body(frame, total):
        rf.assert_(frame > 0, "a frame is not positive")
        return None, total + _as_float(doublings(frame), total)

    def program(s):
        starts = rf.maximum(rf.abs(rf.gather(s.x, indices=0, axis=s.feat)), 0.25)
        starts = rf.where(s.time.get_mask(), starts, 0.0)
        return rf.scan(spatial_dim=s.time, xs=starts, initial=rf.zeros([batch], dtype=dtype), body=body)[1]

    def counted(x, _):
        count = (abs(x[:, 0]) < 1).sum() + (abs(x[:, 0]) < 0.5).sum()
        return count, 0

    limits = {"takes_long_rows": False, "takes_extremes": False, "is_discontinuous": True}
    return None if dtype in INTEGERS else Step("a loop in a scan", program, counted, **limits)


def filled_frames(choices, dtype):
    """A loop to the longest row, as a CTC search has it."""

    def program(s):
        frames = rf.TensorArray.unstack(rf.where(s.time.get_mask(), s.x, 0), axis=s.time)
        return rf.while_loop(
            lambda now: now[0] < s.time.get_dim_value_tensor(),
            lambda now: (now[0] + 1, now[1] + rf.cast(frames[now[0]] > 0, "int32")),
            (0, rf.zeros([batch, s.feat], dtype="int32")),
        )[1]

    return Step(
        "filled frames", program, lambda x, _: ((x > 0).sum(0), 0), takes_long_rows=False, is_discontinuous=True
    )


def selected_rows(choices, dtype):
    def program(s):
        keep = s.time.get_size_tensor() % 2 == 1
        picked, rows = rf.masked_select(s.x, mask=keep, dims=[batch])
        sums = rf.reduce_sum(picked, axis=picked.remaining_dims([rows, s.feat]))
        return rf.masked_scatter(sums, mask=keep, dims=[batch], in_dim=rows)

    def kept(x, _):
        x = x[: len(x) * (len(x) % 2)]
        return x.sum(0), magnitude(x).sum(0)

    return Step("selected rows", program, kept)


# The steps that cost less to compile come more often.
STEPS = [
    *[reduction] * 5,
    *[running_sum, softmax, scatter, contraction, attention, wave, python_number] * 2,
    gather_gradient,
    many_summands,
    many_pieces,
    two_ragged_dims,
    loop_in_a_scan,
    filled_frames,
    selected_rows,
]

# What may come before a step. None of it rounds. Each gives `x` and its ragged dim, or the row.
PREFIXES = {
    "negate": (lambda s: (-s.x, s.time), lambda x, y: -x),
    "abs": (lambda s: (rf.abs(s.x), s.time), lambda x, y: abs(x)),
    "reverse": (lambda s: (rf.reverse_sequence(s.x, axis=s.time), s.time), lambda x, y: x[::-1]),
    "stride": (lambda s: rf.slice(s.x, axis=s.time, start=1, step=2), lambda x, y: x[1::2]),
    "append y": (lambda s: rf.concat((s.x, s.time), (s.y, other)), lambda x, y: np.concatenate([x, y])),
}
