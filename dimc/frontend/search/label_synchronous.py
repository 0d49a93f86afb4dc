"""The loop that decodes a label at a time, which greedy decoding, sampling and beam search share.

Each takes `step(tokens, state) -> (logits, state)`, which gets each row's latest token, at first `first`. The classes
are the sparse dim of `first`. A row ends with the token `end`, or any of several, or after `max_steps` tokens. The
result holds its `end` only with `keep_end`. `max_steps` may be one for each row. With `return_state`, a search also
returns, last, the state after each row's final step. That step has not yet seen the row's last token.
"""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from dimc.errors import DimcError
from dimc.frontend.control.loops import loop
from dimc.frontend.control.nested import flatten, map_leaves
from dimc.frontend.control.scan import frozen_unless
from dimc.frontend.core.active_rows import stays_in_its_rows
from dimc.frontend.core.arithmetic import broadcasting
from dimc.frontend.core.creation import cast, convert_to_tensor, full, zeros
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.index_arithmetic import positions, read
from dimc.frontend.core.tensor import Tensor, apply, as_tensor
from dimc.frontend.functional.reductions import (
    reduce_any,
)
from dimc.frontend.nn.module import State
from dimc.frontend.tensor_array import cum_concat_step
from dimc.ir import ops

Step = Callable[[Tensor, Any], tuple[Tensor, Any]]
End = int | Sequence[int] | None


def classes_of(first: Tensor) -> Dim:
    """Return the vocabulary, which is the sparse dim of `first`."""
    if not (vocab := as_tensor(first).sparse_dim) or first.dtype != "int32":
        raise DimcError("a search needs first= as int32 that is sparse over the classes; see rf.set_sparse_dim")
    return vocab


def classes_last(logits: Tensor, vocab: Dim) -> Tensor:
    """Put the classes last in the program too, since only reductions along a last dim get a kernel."""
    logits.type.require([vocab], "a search")
    return apply(ops.Broadcast((*logits.remaining_dims(vocab), vocab)), logits)


def initial_state(first: Tensor, state: Any, max_steps: int | Tensor) -> State:
    """Return what the loop carries before its first step. A row `is_open` until it ends or reaches `max_steps`."""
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


def search_loop(step: Step, advance: Callable[[State, Tensor, Any], State], start: State, freezes_state: bool) -> State:
    """Call `step` and then `advance` until no row is open.

    `advance` gets the logits and the state that `step` gives, and chooses the next tokens. With `freezes_state`, a
    finished row keeps the state of its last step.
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
def extended(now: State, token: Tensor, state: Any, end: End, max_steps: int | Tensor) -> State:
    """Append a token to each row.

    A finished row goes on too, since nothing reads its later tokens. So a state is frozen only to be returned.
    """
    tokens, steps = cum_concat_step(token, prev_accum=now.tokens, axis=now.steps)
    length = now.length + cast(now.is_open, "int32")
    has_ended = now.has_ended
    for each in end_tokens(end):
        has_ended = has_ended | now.is_open & (token == each)
    is_open = now.is_open & ~has_ended & (length < max_steps)
    return State(
        token=token, state=state, steps=steps, tokens=tokens, length=length, has_ended=has_ended, is_open=is_open
    )


def end_tokens(end: End) -> list[Any]:
    if end is None:
        return []
    tokens: list[Any] = [end] if isinstance(end, Tensor) or not np.iterable(end) else [*end]
    if not all(isinstance(each, Tensor | Real) for each in tokens):
        raise DimcError(f"end= takes a token id, a list of those, or None, not {end!r}")
    return tokens


def found_tokens(last: State, keep_end: bool) -> tuple[Tensor, Dim]:
    """Return each row's tokens, and the ragged dim of those."""
    rows = last.tokens.remaining_dims(last.steps)
    dim = Dim(
        (last.length if keep_end else last.length - cast(last.has_ended, "int32")).copy_transpose(rows), name="tokens"
    )
    return read(last.tokens, {last.steps: positions(dim)}).copy_transpose([*rows, dim]), dim
