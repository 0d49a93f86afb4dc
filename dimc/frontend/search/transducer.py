"""Searches of a transducer, synchronous in the alignment's length, after Saon et al. (2020).

`predict(token, state) -> (prediction, state)` gets `first` and then each label. Its classes may leave out the blank.
`join(frame, prediction)` gives logits over `vocab_dim`. A blank goes on to the next frame, and if the transducer is
`monotonic` so does a label. A row gets at most `max_labels`, by default as many as it has frames.
"""

import math
from collections.abc import Callable
from typing import Any

from dimc.frontend.control.loops import loop
from dimc.frontend.core.arithmetic import broadcasting, log_add_exp, where
from dimc.frontend.core.creation import cast, full, zeros
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.index_arithmetic import as_index, read
from dimc.frontend.core.ragged import covering_dim, with_lengths_of
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.indexing import gather
from dimc.frontend.functional.reductions import log_softmax, reduce_any
from dimc.frontend.nn.module import State
from dimc.frontend.search.hypotheses import gather_state
from dimc.frontend.search.label_synchronous import Step
from dimc.frontend.search.prefixes import LabelModel, PrefixBeam

Join = Callable[[Tensor, Any], Tensor]


def transducer_beam_search(
    encoded: Tensor,
    *,
    in_spatial_dim: Dim,
    predict: Step,
    join: Join,
    first: Tensor,
    state: Any,
    vocab_dim: Dim,
    blank_index: int,
    beam: Dim,
    monotonic: bool = False,
    max_labels: int | Tensor | None = None,
) -> tuple[Tensor, Tensor, Dim]:
    """The best label sequences along the static dim `beam`, best first, with their scores and their dim.

    A score is the log of the sum over those of a sequence's alignments that stayed in the beam.
    """
    arguments = (encoded, in_spatial_dim, predict, join, first, state, vocab_dim, blank_index)
    prefixes, last = _search(*arguments, beam, monotonic, max_labels)
    labels, dim = prefixes.sequences(last.prefixes, prefixes.rows)
    return labels, last.score.copy_transpose(prefixes.rows), dim


def transducer_greedy(
    encoded: Tensor,
    *,
    in_spatial_dim: Dim,
    predict: Step,
    join: Join,
    first: Tensor,
    state: Any,
    vocab_dim: Dim,
    blank_index: int,
    monotonic: bool = False,
    max_labels: int | Tensor | None = None,
) -> tuple[Tensor, Dim]:
    """The labels of the alignment that takes the likeliest class in each step, and their dim."""
    arguments = (encoded, in_spatial_dim, predict, join, first, state, vocab_dim, blank_index)
    prefixes, last = _search(*arguments, Dim(1, name="beam"), monotonic, max_labels)
    only = gather_state(last.prefixes, indices=zeros([], dtype="int32"), axis=prefixes.beam)
    return prefixes.sequences(only, first.dims)


def _search(
    encoded: Tensor,
    time: Dim,
    predict: Step,
    join: Join,
    first: Tensor,
    state: Any,
    vocab: Dim,
    blank_index: int,
    beam: Dim,
    is_monotonic: bool,
    max_labels: int | Tensor | None,
) -> tuple[PrefixBeam, State]:
    """Run a transducer's beam search.

    After n steps, the alignments of one label sequence are all at the same frame, and so can be recombined.
    """
    encoded = with_lengths_of(encoded, [as_dim(time, "in_spatial_dim")], "a transducer's search")
    rows = as_tensor(first).dims
    first.type.require(time.over, "with these frames, first=")
    limit = full(dims=rows, fill_value=as_index(time if max_labels is None else max_labels, "max_labels"))
    prefixes = PrefixBeam(rows, beam, vocab, blank_index, covering_dim(Dim(limit, name="labels")))
    predictor = LabelModel(prefixes, predict, first, state)

    @broadcasting()
    def is_open(now: State) -> Tensor:
        goes_on: Tensor = (now.frame < time.get_size_tensor()) & (now.score > -math.inf)
        return goes_on.copy_transpose(prefixes.rows)

    def body(now: State) -> State:
        prediction, stepped = predictor.step(now.predictor)
        logits = as_tensor(join(read(encoded, {time: now.frame}), prediction))
        with broadcasting():
            log_probs = log_softmax(cast(logits, "float32"), axis=vocab)
            same = now.score + where(is_open(now), gather(log_probs, indices=prefixes.blank, axis=vocab), 0.0)
            longer = where(is_open(now) & (now.prefixes.length < limit), now.score + log_probs, -math.inf)
            longer, gains = prefixes.recombined(now.prefixes, now.score > -math.inf, longer)
            following, score, origin, label = prefixes.pruned(now.prefixes, log_add_exp(same, gains), longer)
            moves_on = read(is_open(now), {beam: origin}) & ((label == prefixes.blank) | is_monotonic)
            frame = read(now.frame, {beam: origin}) + cast(moves_on, "int32")
        predicted = predictor.advanced(now.predictor, stepped, origin, label)
        return State(frame=frame, score=score, prefixes=following, predictor=predicted)

    def is_unfinished(now: State) -> Tensor:
        return reduce_any(reduce_any(is_open(now), axis=beam), axis=rows)

    frame = zeros(prefixes.rows, dtype="int32")
    start = State(frame=frame, score=prefixes.only_first(), prefixes=prefixes.start(), predictor=predictor.start())
    return prefixes, loop(is_unfinished, body, start, is_by_row=True)
