"""Chooses a row's token as `dimc.format.sampling` defines it, in a few passes over its logits and with no sort.

It samples by an exponential race: each token's weight is divided by an exponential variate, and the largest wins. If
the winner is outside the nucleus, then so are all that are no likelier, and the others race again. A CPU's lanes and a
GPU's threads run the same code.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dimc.format.sampling import EDITS, HASH_ROUNDS, NO_TOKEN, OPTIONS, SMALL_VARIATE
from dimc.targets.common.emit.code import Code, Ssa
from dimc.targets.common.emit.mlir_types import F32, I32

# Takes some logits, their tokens and the state so far, and gives the next state.
Step = Callable[[Ssa, Ssa, Sequence[Ssa]], Sequence[Ssa]]
# A lost race halves the weight that is left, on average. After this many, the likeliest token wins.
_MOST_RACES = 64
_LEAST_EXPONENT = -80.0  # Above subnormal weights.


class RowOfLogits(ABC):
    """A kernel's own copy of one row. It is padded with -inf, and each lane has a part of it."""

    code: Code

    @abstractmethod
    def option(self, field: int) -> Ssa: ...

    @abstractmethod
    def edit(self, line: Ssa, field: int) -> Ssa: ...

    @abstractmethod
    def change(self, token: Ssa, changed: Callable[[Ssa], Ssa]) -> None:
        """Replace one logit by a function of it."""

    @abstractmethod
    def fold(self, initial: Sequence[float], step: Step) -> Sequence[Ssa]:
        """Each lane's state after its own logits, in the order of their tokens."""

    @abstractmethod
    def across(self, combine: Callable[[Ssa, Ssa], Ssa], by_lane: Ssa) -> Ssa:
        """Combine the lanes' values into one scalar, which all lanes then have."""


@dataclass(frozen=True)
class _Candidate:
    """A token with its logit. The token is held as a float, like everything else that lanes exchange."""

    logit: Ssa
    token: Ssa

    def is_behind(self, logits: Ssa, tokens: Ssa) -> Ssa:
        is_earlier = tokens.convert("arith.sitofp", F32).compare("lt", self.token)
        return logits.compare("gt", self.logit) | logits.compare("eq", self.logit) & is_earlier


def is_allowed(word: Ssa, tokens: Ssa) -> Ssa:
    """Whether the tokens have their bits set in this word of the limits."""
    return (word.spread(tokens.type).call("arith.shrui", tokens & tokens.like(31)) & tokens.like(1)).compare("ne", 0)


def sampled_token(row: RowOfLogits, vocab: int, first_limit: Ssa | None) -> Ssa:
    """Write the code that edits the row and chooses its token."""
    code = row.code
    options = _fields(OPTIONS, row.option)
    if first_limit:
        options["min_p"] = first_limit.convert("arith.bitcast", F32)
    with code.loop(options["first_edit"].to_index(), options["end_edit"].to_index()) as line:
        edit = _fields(EDITS, lambda field: row.edit(line, field))
        with code.when(edit["token"].compare("lt", vocab)):
            row.change(edit["token"].max(0).to_index(), lambda logit: _edited(logit, edit))
    best = _highest(row, lambda logits, _: logits.compare("eq", logits).select(logits, math.inf))
    is_finite = best.logit.call("math.absf").compare("lt", math.inf)
    race = _Race(row, options, best, vocab)
    (token,) = _only_if(is_finite & options["sharpness"].compare("gt", 0), [best.token], lambda: [race.winner()])
    return is_finite.select(token.convert("arith.fptosi", I32), NO_TOKEN)


def _fields(table: np.dtype, word: Callable[[int], Ssa]) -> dict[str, Ssa]:
    words = {name: word(field) for field, name in enumerate(table.names or ())}
    return {
        name: each.convert("arith.bitcast", F32) if table[name].kind == "f" else each for name, each in words.items()
    }


def _edited(logit: Ssa, edit: dict[str, Ssa]) -> Ssa:
    return logit.compare("lt", 0).select(logit * edit["penalty"], logit / edit["penalty"]) + edit["offset"]


def _only_if(condition: Ssa, otherwise: Sequence[Ssa], then: Callable[[], Sequence[Ssa]]) -> Sequence[Ssa]:
    code = condition.code
    return code.fori_loop(0, condition.select(code.index(1), 0), 1, otherwise, lambda *_: then())


def _highest(row: RowOfLogits, score: Callable[[Ssa, Ssa], Ssa]) -> _Candidate:
    """The first token with the highest score. Its logit is infinite if that is NaN."""

    def step(logits: Ssa, tokens: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
        found = score(logits, tokens), tokens.convert("arith.sitofp", F32), logits
        is_higher = found[0].compare("gt", so_far[0])
        return [is_higher.select(new, old) for new, old in zip(found, so_far, strict=True)]

    scores, tokens, logits = row.fold([-math.inf, 0, -math.inf], step)
    is_highest = scores.compare("eq", row.across(Ssa.max, scores))
    token = row.across(Ssa.min, is_highest.select(tokens, math.inf))
    logits = logits.compare("eq", logits).select(logits, math.inf)
    return _Candidate(row.across(Ssa.max, (is_highest & tokens.compare("eq", token)).select(logits, -math.inf)), token)


def _in_order(bits: Ssa) -> Ssa:
    """Turn a float's bits into an int32 that compares as the float does, and back."""
    return bits ^ (bits.call("arith.shrsi", 31) & bits.like(2**31 - 1))


@dataclass(frozen=True)
class _Race:
    """The exponential race that draws one row's token."""

    row: RowOfLogits
    options: dict[str, Ssa]
    best: _Candidate
    vocab: int

    def winner(self) -> Ssa:
        """Race the tokens, and again among the likelier ones until the winner lies within top-k and top-p."""
        code = self.row.code
        top_p = self.options["top_p"]
        top_k = self.options["top_k"].min(self.vocab).convert("arith.sitofp", F32)
        has_nucleus = top_p.compare("lt", 1)
        is_narrowed = has_nucleus | top_k.compare("lt", self.vocab)
        (nucleus,) = _only_if(has_nucleus, [top_p.like(math.inf)], lambda: [top_p * self.weight_of_top(top_k)])

        def race(loser: _Candidate) -> list[Ssa]:
            def speed(logits: Ssa, tokens: Ssa) -> Ssa:
                weights = self.weights(logits)
                is_running = loser.is_behind(logits, tokens)
                if "min_p" in self.options:
                    is_running &= weights.compare("ge", self.options["min_p"])
                return is_running.select(weights / self.variates(tokens), -1)

            winner = _highest(self.row, speed)
            count, weight = _only_if(is_narrowed, [top_p.like(0)] * 2, lambda: self.tally(winner.is_behind))
            is_outside = count.compare("ge", top_k) | weight.compare("gt", nucleus)
            return [is_outside.select(top_p.like(1), 0), winner.logit, winner.token]

        def until_won(_: Ssa, state: Sequence[Ssa]) -> Sequence[Ssa]:
            return _only_if(state[0].compare("gt", 0), state, lambda: race(_Candidate(*state[1:])))

        is_open, _, token = code.fori_loop(0, _MOST_RACES, 1, [*map(top_p.like, (1, -math.inf, 0))], until_won)
        return is_open.compare("gt", 0).select(self.best.token, token)

    def weights(self, logits: Ssa) -> Ssa:
        return ((logits - self.best.logit) * self.options["sharpness"]).max(_LEAST_EXPONENT).call("math.exp")

    def variates(self, tokens: Ssa) -> Ssa:
        words = tokens
        for seed in (self.options["low_seed"], self.options["high_seed"]):
            words ^= seed
            for shift, factor in HASH_ROUNDS:
                words = (words ^ words.call("arith.shrui", shift)) * int(np.uint32(factor).view(np.int32))
        uniform = (words.call("arith.shrui", 1).convert("arith.sitofp", F32) + 0.5) * 2.0**-31
        logarithm = (uniform.like(1) - uniform).max(2.0**-24).call("math.log")
        return uniform.compare("lt", SMALL_VARIATE).select(uniform, logarithm * -1)

    def tally(self, is_counted: Callable[[Ssa, Ssa], Ssa]) -> list[Ssa]:
        """How many tokens are counted, and their weight."""

        def step(logits: Ssa, tokens: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            own = is_counted(logits, tokens)
            return [so_far[0] + own.select(logits.like(1), 0), so_far[1] + own.select(self.weights(logits), 0)]

        return [self.row.across(Ssa.__add__, each) for each in self.row.fold([0, 0], step)]

    def weight_of_top(self, count: Ssa) -> Ssa:
        """Return the total weight of the `count` likeliest tokens.

        Bisection finds the least of their logits, bit by bit.
        """
        code = self.row.code

        def decide_bit(bit: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            raised = so_far[0] + code.constant(-(2**31), I32).call("arith.shrui", bit.to_int32())

            def step(logits: Ssa, _: Ssa, counted: Sequence[Ssa]) -> list[Ssa]:
                is_above = _in_order(logits.convert("arith.bitcast", I32)).compare("ge", raised)
                return [counted[0] + is_above.select(logits.like(1), 0)]

            return [
                self.row.across(Ssa.__add__, *self.row.fold([0], step)).compare("ge", count).select(raised, so_far[0])
            ]

        def bisect() -> list[Ssa]:
            (bits,) = code.fori_loop(0, 32, 1, [code.constant(-(2**31), I32)], decide_bit)
            return [_in_order(bits).convert("arith.bitcast", F32)]

        (least,) = _only_if(count.compare("lt", self.vocab), [count.like(-math.inf)], bisect)
        above, weight = self.tally(lambda logits, _: logits.compare("gt", least))
        return weight + (count - above) * self.weights(least)
