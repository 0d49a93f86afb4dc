"""Decoding a label at a time: greedy, by sampling, and by beam search.

Each takes `step(tokens, state) -> (logits, state)`, which gets each row's latest token, at first `first`. The classes
are the sparse dim of `first`. A row ends with the token `end`, or any of several, or after `max_steps` tokens. The
result holds its `end` only with `keep_end`. `max_steps` may be one for each row. With `return_state`, a search also
returns, last, the state after each row's final step. That step has not yet seen the row's last token.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from numbers import Real
from typing import Any

import numpy as np

from dimc.errors import DimcError
from dimc.frontend.control.loops import cond, loop
from dimc.frontend.control.nested import flatten, map_leaves
from dimc.frontend.control.scan import by_row, frozen_unless
from dimc.frontend.core.active_rows import stays_in_its_rows
from dimc.frontend.core.arithmetic import broadcasting, maximum, where
from dimc.frontend.core.creation import as_float, cast, convert_to_tensor, full, widened, zeros
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.index_arithmetic import positions, read
from dimc.frontend.core.tensor import Tensor, apply, as_tensor
from dimc.frontend.functional.indexing import gather, gathered_dim
from dimc.frontend.functional.joining import concat
from dimc.frontend.functional.reductions import (
    log_softmax,
    reduce_any,
    reduce_argmax,
    reduce_logsumexp,
    reduce_max,
    reduce_min,
    softmax,
)
from dimc.frontend.functional.shape import expand_dims, set_sparse_dim
from dimc.frontend.functional.sorting import nucleus_mask, top_k_mask
from dimc.frontend.functional.sorting import top_k as best
from dimc.frontend.nn.module import State
from dimc.frontend.rng.distributions import sample_by_seed, sample_with_temperature
from dimc.frontend.rng.nucleus import nucleus_bias
from dimc.frontend.tensor_array import cum_concat_step
from dimc.ir import ops

Step = Callable[[Tensor, Any], tuple[Tensor, Any]]
End = int | Sequence[int] | None


def greedy(
    step: Step,
    *,
    first: Tensor,
    state: Any,
    end: End,
    max_steps: int | Tensor,
    keep_end: bool = False,
    return_state: bool = False,
) -> tuple[Any, ...]:
    """The most likely token in each step, and the dim of those steps."""
    vocab = classes_of(first)

    def advance(now: State, logits: Tensor, state: Any) -> State:
        return _extended(now, reduce_argmax(logits, axis=vocab), state, end, max_steps)

    start = _start(first, by_row(state, first.dims) if return_state else state, max_steps)
    last = _search(step, advance, start, return_state)
    found = _tokens(last, keep_end)
    return (*found, last.state) if return_state else found


def sample(
    step: Step,
    *,
    first: Tensor,
    state: Any,
    end: End,
    max_steps: int | Tensor,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    seed: int | Tensor | None = None,
    keep_end: bool = False,
    return_state: bool = False,
) -> tuple[Any, ...]:
    """Tokens drawn at `temperature` from the `top_k` most likely, and of those from the fewest that make up `top_p`.

    With a `seed`, which may be one for each row, a row's draws depend neither on the batch nor on earlier calls.
    """
    vocab = classes_of(first)

    def noisy_step(token: Tensor, counted: tuple[Any, Any]) -> tuple[Tensor, Any]:
        draw, state = counted
        logits, state = step(token, state)
        with broadcasting():
            logits = _truncated(logits, vocab, temperature, top_k, top_p)
            if seed is None:
                chosen = sample_with_temperature(logits, axis=vocab, temperature=temperature)
            else:
                chosen = sample_by_seed(logits, vocab, temperature, seed, draw)
            return positions(vocab) == chosen, (None if seed is None else draw + 1, state)

    tokens, dim, *counted = greedy(
        noisy_step,
        first=first,
        state=(None if seed is None else convert_to_tensor(0), state),
        end=end,
        max_steps=max_steps,
        keep_end=keep_end,
        return_state=return_state,
    )
    return tokens, dim, *(state for _, state in counted)


def scored_sample(
    step: Step, *, first: Tensor, state: Any, end: End, max_steps: int | Tensor, temperature: Tensor, seed: Tensor
) -> tuple[Tensor, Tensor, Dim]:
    """Tokens drawn by a `seed`, their mean log-probability with `end` at the temperature 1, and the tokens' dim.

    At the `temperature` 0, which is one for all rows, the search is greedy and computes no noise.
    """
    vocab = classes_of(first)

    def advance(now: State, logits: Tensor, state: Any) -> State:
        wide = _classes_last(widened(logits), vocab)
        with broadcasting():
            drawn = partial(sample_by_seed, wide, vocab, temperature, seed, now.steps.get_size_tensor())
            token = cond(temperature > 0, drawn, partial(reduce_argmax, wide, axis=vocab))
            logit = read(wide, {vocab: token})
            own = cast(logit - reduce_logsumexp(wide, axis=vocab), "float32")
            # A step that bars every token has made no choice.
            log_prob = now.log_prob + where(now.is_open & (logit != -math.inf), own, 0.0)
        return State(_extended(now, token, state, end, max_steps), log_prob=log_prob)

    start = State(_start(first, state, max_steps), log_prob=zeros(first.dims, dtype="float32"))
    last = _search(step, advance, start, False)
    tokens, dim = _tokens(last, False)
    return tokens, last.log_prob / cast(maximum(last.length, 1), "float32"), dim


def _truncated(
    logits: Tensor, vocab: Dim, temperature: float | Tensor, top_k: int | Tensor | None, top_p: float | Tensor | None
) -> Tensor:
    if top_p is None:
        return logits if top_k is None else where(top_k_mask(logits, axis=vocab, k=top_k), logits, -math.inf)
    logits = _classes_last(logits, vocab)
    divisor = maximum(temperature, 1e-6)
    if top_k is None:
        is_kept = nucleus_bias(softmax(widened(logits) / divisor, axis=vocab), vocab, top_p) == 0
    else:
        is_kept = nucleus_mask(logits, vocab, top_k, top_p, divisor)
    return where(is_kept, logits, -math.inf)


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
    """The best hypotheses along the static dim `beam`, best first: their tokens, their scores, and the tokens' dim.

    A score is the log-probability over `length ** length_exponent`, where the length counts `end`. A place in the beam
    that no hypothesis fills has the score -inf. `step` gets its tokens and every tensor of its state with `beam`.
    """
    return _beam_search(step, _likeliest, first, state, end, max_steps, beam, length_exponent, keep_end, return_state)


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
    """The tokens, the score and the tokens' dim that a beam finds if it sets its ended hypotheses aside.

    This is the search of transformers. A row stops once as many have ended as the beam holds, and no open one scores
    better than the worst of them. With `early_stopping` it does not ask the latter, and with "never" it scores the
    open ones as if they grew to `max_steps` at no cost. Unless it `normalises`, `step` gives log-probabilities.
    """
    vocab = classes_of(first)
    candidates = _likeliest if normalises else _best
    with_beam = partial(with_rows, rows=[*first.dims, beam])
    limit = convert_to_tensor(max_steps)

    def is_end(tokens: Tensor) -> Tensor:
        return reduce(operator.or_, [tokens == each for each in _end_tokens(end)], zeros(tokens.dims, dtype="bool"))

    def set_aside(now: State, totals: Tensor, tokens: Tensor, ranks: Dim, length: Tensor) -> State:
        """Set the hypotheses that have ended aside.

        Only the best one's tokens are kept, and the scores of as many as the beam holds.
        """
        leading, (origin, rank), leaders = best(totals, axis=[beam, ranks], k=beam.size)
        token = set_sparse_dim(read(tokens, {beam: origin, ranks: rank}), vocab)
        has_ended = reduce_any(now.is_open, axis=beam) & (is_end(token) | (length >= limit))
        scores = where(has_ended, leading / length**length_exponent, -math.inf)
        winner = {leaders: reduce_argmax(scores, axis=leaders)}
        is_better = read(scores, winner) > reduce_max(now.ended.scores, axis=beam)
        earlier = where(is_better, read(now.tokens, {beam: read(origin, winner)}), now.ended.tokens)
        both, joined = concat((now.ended.scores, beam), (scores, leaders))
        return State(
            scores=best(both, axis=joined, k_dim=beam)[0],
            tokens=cum_concat_step(read(token, winner), prev_accum=earlier, axis=now.steps)[0],
            length=where(is_better, length, now.ended.length),
            has_ended=where(is_better, is_end(read(token, winner)), now.ended.has_ended),
        )

    @broadcasting()
    def advance(now: State, logits: Tensor, state: Any) -> State:
        log_probs, tokens, ranks = candidates(logits, vocab, beam.size + len(_end_tokens(end)))
        totals = where(now.is_open, now.log_prob + log_probs, -math.inf)
        length = now.steps.get_size_tensor() + 1
        ended = set_aside(now, totals, tokens, ranks, length)
        log_prob, (origin, rank), _ = best(where(is_end(tokens), -math.inf, totals), axis=[beam, ranks], k_dim=beam)
        token = set_sparse_dim(read(tokens, {beam: origin, ranks: rank}), vocab)
        chosen = gather_state([now.tokens, map_leaves(with_beam, state)], indices=origin, axis=beam)
        history, steps = cum_concat_step(token, prev_accum=chosen[0], axis=now.steps)
        worst = reduce_min(ended.scores, axis=beam)
        longest = limit if early_stopping == "never" and length_exponent > 0 else length
        hope = reduce_max(log_prob, axis=beam) / longest**length_exponent
        goes_on = worst == -math.inf if early_stopping is True else hope > worst
        is_open = with_beam(goes_on & (length < limit) & (log_prob > -math.inf))
        return State(
            token=token, state=chosen[1], steps=steps, tokens=history, is_open=is_open, log_prob=log_prob, ended=ended
        )

    start = _start(with_beam(first), map_leaves(with_beam, state), max_steps)
    start.log_prob = with_beam(where(positions(beam) == 0, 0.0, -math.inf))
    start.ended = State(
        scores=with_beam(convert_to_tensor(-math.inf)),
        tokens=zeros([start.steps, *first.dims], sparse_dim=vocab),
        length=zeros(first.dims, dtype="int32"),
        has_ended=zeros(first.dims, dtype="bool"),
    )
    del start["length"], start["has_ended"]
    last = _search(step, advance, start, False)
    tokens, dim = _tokens(State(last.ended, steps=last.steps), keep_end)
    return tokens, where(limit > 0, reduce_max(last.ended.scores, axis=beam), 0.0), dim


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
    """`beam_search` in which a token's log-probability gets `lm_scale` times that of a language model added.

    The language model has the same classes, and gets the same tokens.
    """
    vocab = classes_of(first)

    def fused_step(token: Tensor, states: tuple[Any, Any]) -> tuple[Tensor, tuple[Any, Any]]:
        logits, own = step(token, states[0])
        lm_logits, of_lm = lm_step(token, states[1])
        with broadcasting():
            log_probs, lm_log_probs = (log_softmax(cast(each, "float32"), axis=vocab) for each in (logits, lm_logits))
            return log_probs + weighted(lm_log_probs, lm_scale), (own, of_lm)

    return _beam_search(fused_step, _best, first, (state, lm_state), end, max_steps, beam, length_exponent, keep_end)


@broadcasting()
def weighted(log_probs: Tensor, scale: float | Tensor) -> Tensor:
    """Scale a model's log probabilities. At the scale 0, a model rules nothing out."""
    return where(convert_to_tensor(scale) == 0, 0.0, log_probs * scale)


def with_rows(leaf: Any, rows: Sequence[Dim]) -> Any:
    """Broadcast a state to the rows of the search.

    The rows come first, so that a hypothesis's features lie together.
    """
    if not isinstance(leaf, Tensor):
        return leaf
    expanded = expand_dims(leaf, [dim for dim in rows if dim not in leaf.dims])
    return expanded.copy_transpose([*rows, *expanded.remaining_dims(rows)])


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
            score, (origin, rank), _ = best(scores, axis=[beam, ranks], k_dim=beam)
            log_prob = read(totals, {beam: origin, ranks: rank})
            token = set_sparse_dim(read(where(now.is_open, tokens, 0), {beam: origin, ranks: rank}), vocab)
        chosen = gather_state(State(now, state=map_leaves(with_beam, state)), indices=origin, axis=beam)
        chosen.is_open &= score > -math.inf
        return State(_extended(chosen, token, chosen.state, end, max_steps), log_prob=log_prob, score=score)

    start = _start(with_beam(first), map_leaves(with_beam, state), max_steps)
    start.log_prob = with_beam(where(positions(beam) == 0, 0.0, -math.inf))
    start.score = start.log_prob
    last = _search(step, advance, start, return_state)
    tokens, dim = _tokens(last, keep_end)
    found = (tokens, last.score.copy_transpose(rows), dim)
    return (*found, last.state) if return_state else found


def _classes_last(logits: Tensor, vocab: Dim) -> Tensor:
    """Put the classes last in the program too, since only reductions along a last dim get a kernel."""
    logits.type.require([vocab], "a search")
    return apply(ops.Broadcast((*logits.remaining_dims(vocab), vocab)), logits)


def _likeliest(logits: Tensor, vocab: Dim, count: int) -> tuple[Tensor, Tensor, Dim]:
    """The log-probabilities of the tokens that can stay in a beam of `count`, those tokens, and their dim."""
    wide = _classes_last(widened(as_float(logits)), vocab)
    largest, tokens, ranks = _best(wide, vocab, count)
    return cast(largest - reduce_logsumexp(wide, axis=vocab), "float32"), tokens, ranks


def _best(scores: Tensor, vocab: Dim, count: int) -> tuple[Tensor, Tensor, Dim]:
    return best(_classes_last(scores, vocab), axis=vocab, k=min(count, vocab.dimension or count))


def gather_state(state: Any, *, indices: Tensor, axis: Dim | None = None) -> Any:
    """`gather` of every tensor in nested state that holds `axis`. A dim over `axis` takes its lengths along."""
    along = as_dim(axis or as_tensor(indices).sparse_dim, "gather_state's axis")  # type: ignore[arg-type]

    def gathered(leaf: Any) -> Any:
        if isinstance(leaf, Dim):
            return gathered_dim(leaf, indices, along) if along in leaf.over else leaf
        return gather(leaf, indices=indices, axis=along) if isinstance(leaf, Tensor) and along in leaf.dims else leaf

    return map_leaves(gathered, state)


def classes_of(first: Tensor) -> Dim:
    if not (vocab := as_tensor(first).sparse_dim) or first.dtype != "int32":
        raise DimcError("a search needs first= as int32 that is sparse over the classes; see rf.set_sparse_dim")
    return vocab


def _start(first: Tensor, state: Any, max_steps: int | Tensor) -> State:
    steps = Dim(0, name="steps")
    return State(
        token=first,
        state=state,
        steps=steps,
        tokens=zeros([steps, *first.dims], sparse_dim=first.sparse_dim),
        length=zeros(first.dims, dtype="int32"),
        has_ended=zeros(first.dims, dtype="bool"),
        is_open=full(dims=first.dims, fill_value=convert_to_tensor(max_steps) > 0),
    )


def _search(step: Step, advance: Callable[[State, Tensor, Any], State], start: State, freezes_state: bool) -> State:
    """Run a search that keeps one hypothesis for each row.

    `advance` gets the logits and the state that `step` gives.
    """
    keeps_rows_apart = False

    def body(now: State) -> State:
        nonlocal keeps_rows_apart
        copy = map_leaves(lambda leaf: leaf, now.state)  # A step may change the containers that it gets.
        logits, state = step(now.token, copy)
        carried = [each for each in flatten([now.token, now.state]).values() if isinstance(each, Tensor)]
        keeps_rows_apart = stays_in_its_rows(carried, now.is_open.dims)
        return advance(now, logits, frozen_unless(now.is_open, now.state, state) if freezes_state else state)

    def open_rows(now: State) -> Tensor | None:
        return now.is_open if keeps_rows_apart else None

    return loop(_is_unfinished, body, start, is_by_row=True, open_rows=open_rows)


def _is_unfinished(now: State) -> Tensor:
    return reduce_any(now.is_open, axis=now.is_open.dims)


@broadcasting()
def _extended(now: State, token: Tensor, state: Any, end: End, max_steps: int | Tensor) -> State:
    """Append a token to each row.

    A finished row goes on too, since nothing reads its later tokens. So a state is frozen only to be returned.
    """
    tokens, steps = cum_concat_step(token, prev_accum=now.tokens, axis=now.steps)
    length = now.length + cast(now.is_open, "int32")
    has_ended = now.has_ended
    for each in _end_tokens(end):
        has_ended = has_ended | now.is_open & (token == each)
    is_open = now.is_open & ~has_ended & (length < max_steps)
    return State(
        token=token, state=state, steps=steps, tokens=tokens, length=length, has_ended=has_ended, is_open=is_open
    )


def _end_tokens(end: End) -> list[Any]:
    if end is None:
        return []
    tokens: list[Any] = [end] if isinstance(end, Tensor) or not np.iterable(end) else [*end]
    if not all(isinstance(each, Tensor | Real) for each in tokens):
        raise DimcError(f"end= takes a token's number, a list of those, or None, not {end!r}")
    return tokens


def _tokens(last: State, keep_end: bool) -> tuple[Tensor, Dim]:
    rows = last.tokens.remaining_dims(last.steps)
    dim = Dim(
        (last.length if keep_end else last.length - cast(last.has_ended, "int32")).copy_transpose(rows), name="tokens"
    )
    return read(last.tokens, {last.steps: positions(dim)}).copy_transpose([*rows, dim]), dim
