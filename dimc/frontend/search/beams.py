"""Beam search over a decoder's labels.

`label_synchronous` describes the arguments that it shares with greedy decoding.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from dimc.frontend.control.nested import map_leaves
from dimc.frontend.core.arithmetic import broadcasting, maximum, where
from dimc.frontend.core.creation import as_float, cast, convert_to_tensor, widened, zeros
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.index_arithmetic import positions, read
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.functional.joining import concat
from dimc.frontend.functional.reductions import (
    log_softmax,
    reduce_any,
    reduce_argmax,
    reduce_logsumexp,
    reduce_max,
    reduce_min,
)
from dimc.frontend.functional.shape import set_sparse_dim
from dimc.frontend.functional.sorting import top_k
from dimc.frontend.nn.module import State
from dimc.frontend.search.hypotheses import gather_state, weighted, with_rows
from dimc.frontend.search.label_synchronous import (
    End,
    Step,
    classes_last,
    classes_of,
    end_tokens,
    extended,
    found_tokens,
    initial_state,
    search_loop,
)
from dimc.frontend.tensor_array import cum_concat_step


def beam_search(
    step: Step,
    *,
    first: Tensor,
    state: Any,
    end: End,
    max_steps: int | Tensor,
    beam: Dim,
    length_exponent: float = 0.0,
    keep_end: bool = False,
    return_state: bool = False,
) -> tuple[Any, ...]:
    """Run a beam search. Return the tokens and the scores along the static dim `beam`, best first, and the tokens' dim.

    A score is the log-probability over `length ** length_exponent`, where the length counts `end`. A place in the beam
    that no hypothesis fills has the score -inf. `step` gets its tokens and every tensor of its state with `beam`.
    """
    return _beam_search(
        step, _top_log_probs, first, state, end, max_steps, beam, length_exponent, keep_end, return_state
    )


def shallow_fusion(
    step: Step,
    *,
    first: Tensor,
    state: Any,
    lm_step: Step,
    lm_state: Any,
    lm_scale: float | Tensor,
    end: End,
    max_steps: int | Tensor,
    beam: Dim,
    length_exponent: float = 0.0,
    keep_end: bool = False,
) -> tuple[Any, ...]:
    """Run `beam_search`, in which a token's log-probability gets `lm_scale` times that of a language model added.

    The language model has the same classes, and gets the same tokens.
    """
    vocab = classes_of(first)

    def fused_step(token: Tensor, states: tuple[Any, Any]) -> tuple[Tensor, tuple[Any, Any]]:
        logits, own = step(token, states[0])
        lm_logits, of_lm = lm_step(token, states[1])
        with broadcasting():
            log_probs, lm_log_probs = (log_softmax(cast(each, "float32"), axis=vocab) for each in (logits, lm_logits))
            return log_probs + weighted(lm_log_probs, lm_scale), (own, of_lm)

    return _beam_search(
        fused_step, _top_scores, first, (state, lm_state), end, max_steps, beam, length_exponent, keep_end
    )


def best_hypothesis(
    step: Step,
    *,
    first: Tensor,
    state: Any,
    end: End,
    max_steps: int | Tensor,
    beam: Dim,
    length_exponent: float,
    early_stopping: bool | str,
    keep_end: bool = False,
    normalises: bool = True,
) -> tuple[Tensor, Tensor, Dim]:
    """Run a beam search that sets ended hypotheses aside. Return the best one's tokens, its score, and the tokens' dim.

    This is the search of transformers. A row stops once as many have ended as the beam holds, and no open one scores
    better than the worst of them. With `early_stopping` it does not ask the latter, and with "never" it scores the
    open ones as if they grew to `max_steps` at no cost. Unless it `normalises`, `step` gives log-probabilities.
    """
    vocab = classes_of(first)
    candidates = _top_log_probs if normalises else _top_scores
    with_beam = partial(with_rows, rows=[*first.dims, beam])
    limit = convert_to_tensor(max_steps)

    def is_end(tokens: Tensor) -> Tensor:
        return reduce(operator.or_, [tokens == each for each in end_tokens(end)], zeros(tokens.dims, dtype="bool"))

    def set_aside(now: State, totals: Tensor, tokens: Tensor, ranks: Dim, length: Tensor) -> State:
        """Set the hypotheses that have ended aside.

        Only the best one's tokens are kept, and the scores of as many as the beam holds.
        """
        leading, (origin, rank), leaders = top_k(totals, axis=[beam, ranks], k=beam.size)
        token = set_sparse_dim(read(tokens, {beam: origin, ranks: rank}), vocab)
        has_ended = reduce_any(now.is_open, axis=beam) & (is_end(token) | (length >= limit))
        scores = where(has_ended, leading / length**length_exponent, -math.inf)
        winner = {leaders: reduce_argmax(scores, axis=leaders)}
        is_better = read(scores, winner) > reduce_max(now.ended.scores, axis=beam)
        earlier = where(is_better, read(now.tokens, {beam: read(origin, winner)}), now.ended.tokens)
        both, joined = concat((now.ended.scores, beam), (scores, leaders))
        return State(
            scores=top_k(both, axis=joined, k_dim=beam)[0],
            tokens=cum_concat_step(read(token, winner), prev_accum=earlier, axis=now.steps)[0],
            length=where(is_better, length, now.ended.length),
            has_ended=where(is_better, is_end(read(token, winner)), now.ended.has_ended),
        )

    @broadcasting()
    def advance(now: State, logits: Tensor, state: Any) -> State:
        log_probs, tokens, ranks = candidates(logits, vocab, beam.size + len(end_tokens(end)))
        totals = where(now.is_open, now.log_prob + log_probs, -math.inf)
        length = now.steps.get_size_tensor() + 1
        ended = set_aside(now, totals, tokens, ranks, length)
        log_prob, (origin, rank), _ = top_k(where(is_end(tokens), -math.inf, totals), axis=[beam, ranks], k_dim=beam)
        token = set_sparse_dim(read(tokens, {beam: origin, ranks: rank}), vocab)
        chosen = gather_state([now.tokens, map_leaves(with_beam, state)], indices=origin, axis=beam)
        history, steps = cum_concat_step(token, prev_accum=chosen[0], axis=now.steps)
        worst = reduce_min(ended.scores, axis=beam)
        longest = limit if early_stopping == "never" and length_exponent > 0 else length
        best_possible = reduce_max(log_prob, axis=beam) / longest**length_exponent
        goes_on = worst == -math.inf if early_stopping is True else best_possible > worst
        is_open = with_beam(goes_on & (length < limit) & (log_prob > -math.inf))
        return State(
            token=token, state=chosen[1], steps=steps, tokens=history, is_open=is_open, log_prob=log_prob, ended=ended
        )

    start = initial_state(with_beam(first), map_leaves(with_beam, state), max_steps)
    start.log_prob = with_beam(where(positions(beam) == 0, 0.0, -math.inf))
    start.ended = State(
        scores=with_beam(convert_to_tensor(-math.inf)),
        tokens=zeros([start.steps, *first.dims], sparse_dim=vocab),
        length=zeros(first.dims, dtype="int32"),
        has_ended=zeros(first.dims, dtype="bool"),
    )
    del start["length"], start["has_ended"]
    last = search_loop(step, advance, start, False)
    tokens, dim = found_tokens(State(last.ended, steps=last.steps), keep_end)
    return tokens, where(limit > 0, reduce_max(last.ended.scores, axis=beam), 0.0), dim


def _beam_search(
    step: Step,
    candidates: Callable[[Tensor, Dim, int], tuple[Tensor, Tensor, Dim]],
    first: Tensor,
    state: Any,
    end: End,
    max_steps: int | Tensor,
    beam: Dim,
    length_exponent: float,
    keep_end: bool,
    return_state: bool = False,
) -> tuple[Any, ...]:
    """Run a beam search, in which `candidates` picks the continuations of each hypothesis."""
    vocab = classes_of(first)
    rows = [*first.dims, as_dim(beam, "beam")]
    with_beam = partial(with_rows, rows=rows)

    def advance(now: State, logits: Tensor, state: Any) -> State:
        with broadcasting():
            log_probs, tokens, ranks = candidates(logits, vocab, beam.size)
            # A finished hypothesis goes on in one way only, at no cost.
            totals = now.log_prob + where(now.is_open, log_probs, where(positions(ranks) == 0, 0.0, -math.inf))
            lengths = maximum(now.length + cast(now.is_open, "int32"), 1)
            scores = totals / lengths**length_exponent if length_exponent else totals
            score, (origin, rank), _ = top_k(scores, axis=[beam, ranks], k_dim=beam)
            log_prob = read(totals, {beam: origin, ranks: rank})
            token = set_sparse_dim(read(where(now.is_open, tokens, 0), {beam: origin, ranks: rank}), vocab)
        chosen = gather_state(State(now, state=map_leaves(with_beam, state)), indices=origin, axis=beam)
        chosen.is_open &= score > -math.inf
        return State(extended(chosen, token, chosen.state, end, max_steps), log_prob=log_prob, score=score)

    start = initial_state(with_beam(first), map_leaves(with_beam, state), max_steps)
    start.log_prob = with_beam(where(positions(beam) == 0, 0.0, -math.inf))
    start.score = start.log_prob
    last = search_loop(step, advance, start, return_state)
    tokens, dim = found_tokens(last, keep_end)
    found = (tokens, last.score.copy_transpose(rows), dim)
    return (*found, last.state) if return_state else found


def _top_log_probs(logits: Tensor, vocab: Dim, count: int) -> tuple[Tensor, Tensor, Dim]:
    """Return the log-probabilities of the `count` likeliest tokens, those tokens, and their dim."""
    wide = classes_last(widened(as_float(logits)), vocab)
    largest, tokens, ranks = _top_scores(wide, vocab, count)
    return cast(largest - reduce_logsumexp(wide, axis=vocab), "float32"), tokens, ranks


def _top_scores(scores: Tensor, vocab: Dim, count: int) -> tuple[Tensor, Tensor, Dim]:
    """Return the `count` highest scores as they are, their tokens, and their dim."""
    return top_k(classes_last(scores, vocab), axis=vocab, k=min(count, vocab.dimension or count))
