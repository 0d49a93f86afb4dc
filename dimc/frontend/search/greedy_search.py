"""Searches that keep one hypothesis for each row: greedy decoding and sampling.

`label_synchronous` describes the arguments that they share with beam search.
"""

import math
from functools import partial
from typing import Any

from dimc.frontend.control.loops import cond
from dimc.frontend.control.scan import by_row
from dimc.frontend.core.arithmetic import broadcasting, maximum, where
from dimc.frontend.core.creation import cast, convert_to_tensor, widened, zeros
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.index_arithmetic import positions, read
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.functional.reductions import (
    reduce_argmax,
    reduce_logsumexp,
    softmax,
)
from dimc.frontend.functional.sorting import nucleus_mask, top_k_mask
from dimc.frontend.nn.module import State
from dimc.frontend.rng.distributions import sample_by_seed, sample_with_temperature
from dimc.frontend.rng.nucleus import nucleus_bias
from dimc.frontend.search.label_synchronous import (
    End,
    Step,
    classes_last,
    classes_of,
    extended,
    found_tokens,
    initial_state,
    search_loop,
)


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
    """Take the most likely token in each step. Return the tokens and their dim."""
    vocab = classes_of(first)

    def advance(now: State, logits: Tensor, state: Any) -> State:
        return extended(now, reduce_argmax(logits, axis=vocab), state, end, max_steps)

    start = initial_state(first, by_row(state, first.dims) if return_state else state, max_steps)
    last = search_loop(step, advance, start, return_state)
    found = found_tokens(last, keep_end)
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
    """Draw tokens at `temperature` from the `top_k` most likely, and of those from the fewest that make up `top_p`.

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
    """Draw tokens by a `seed`. Return them, their mean log-probability with `end` at the temperature 1, and their dim.

    At the `temperature` 0, which is one for all rows, the search is greedy and computes no noise.
    """
    vocab = classes_of(first)

    def advance(now: State, logits: Tensor, state: Any) -> State:
        wide = classes_last(widened(logits), vocab)
        with broadcasting():
            drawn = partial(sample_by_seed, wide, vocab, temperature, seed, now.steps.get_size_tensor())
            token = cond(temperature > 0, drawn, partial(reduce_argmax, wide, axis=vocab))
            logit = read(wide, {vocab: token})
            own = cast(logit - reduce_logsumexp(wide, axis=vocab), "float32")
            # A step that bars every token has made no choice.
            log_prob = now.log_prob + where(now.is_open & (logit != -math.inf), own, 0.0)
        return State(extended(now, token, state, end, max_steps), log_prob=log_prob)

    start = State(initial_state(first, state, max_steps), log_prob=zeros(first.dims, dtype="float32"))
    last = search_loop(step, advance, start, False)
    tokens, dim = found_tokens(last, False)
    return tokens, last.log_prob / cast(maximum(last.length, 1), "float32"), dim


def _truncated(
    logits: Tensor, vocab: Dim, temperature: float | Tensor, top_k: int | Tensor | None, top_p: float | Tensor | None
) -> Tensor:
    """Set the logits that `top_k` and `top_p` rule out to -inf."""
    if top_p is None:
        return logits if top_k is None else where(top_k_mask(logits, axis=vocab, k=top_k), logits, -math.inf)
    logits = classes_last(logits, vocab)
    divisor = maximum(temperature, 1e-6)
    if top_k is None:
        is_kept = nucleus_bias(softmax(widened(logits) / divisor, axis=vocab), vocab, top_p) == 0
    else:
        is_kept = nucleus_mask(logits, vocab, top_k, top_p, divisor)
    return where(is_kept, logits, -math.inf)
