"""CTC prefix beam search, after Hannun et al. (2014)."""

import math
from typing import Any

from dimc.errors import DimcError
from dimc.frontend.control.loops import loop
from dimc.frontend.core.arithmetic import broadcasting, log_add_exp, where
from dimc.frontend.core.creation import cast, convert_to_tensor, full
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.index_arithmetic import positions, read
from dimc.frontend.core.ragged import covering_dim, with_lengths_of
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.functional.indexing import gather
from dimc.frontend.functional.reductions import log_softmax, reduce_any
from dimc.frontend.functional.sorting import top_k
from dimc.frontend.nn.module import State
from dimc.frontend.search.hypotheses import gather_state, weighted
from dimc.frontend.search.label_synchronous import Step
from dimc.frontend.search.prefixes import LabelModel, PrefixBeam


def ctc_prefix_beam_search(
    log_probs: Tensor,
    *,
    in_spatial_dim: Dim,
    vocab_dim: Dim,
    blank_index: int,
    beam: Dim,
    lm_step: Step | None = None,
    lm_first: Tensor | None = None,
    lm_state: Any = None,
    lm_scale: float | Tensor = 1.0,
    lm_end: int | None = None,
) -> tuple[Tensor, Tensor, Dim]:
    """The best label sequences along the static dim `beam`, best first, with their scores and their dim.

    A score is the log of the sum over a sequence's alignments. `log_probs` are not normalised, and so may have a prior
    subtracted. A language model adds `lm_scale` times its log-probability, which counts any last token `lm_end`. Its
    step, its first token and its state are as for `beam_search`, and its classes may leave out the blank.
    """
    time = as_dim(in_spatial_dim, "in_spatial_dim")
    log_probs = cast(with_lengths_of(log_probs, [time, as_dim(vocab_dim, "vocab_dim")], "a CTC search"), "float32")
    rows = log_probs.remaining_dims([time, vocab_dim])
    prefixes = PrefixBeam(rows, beam, vocab_dim, blank_index, covering_dim(time))
    if (lm_step is None) != (lm_first is None):
        raise DimcError("a language model needs both lm_step= and lm_first=")
    lm = LabelModel(prefixes, lm_step, lm_first, lm_state) if lm_step and lm_first is not None else None

    def has_frame(now: State) -> Tensor:
        return full(dims=rows, fill_value=now.frame < time.get_size_tensor())

    def lm_scores(logits: Tensor, tokens: Tensor) -> Tensor:
        assert lm
        with broadcasting():
            scores = read(log_softmax(cast(logits, "float32"), axis=lm.classes), {lm.classes: tokens})
            return weighted(scores, lm_scale)

    def body(now: State) -> State:
        lm_logits, lm_stepped = lm.step(now.lm) if lm else (None, None)
        with broadcasting():
            # A row that has ended goes on with certain blanks, which change no score.
            frame = where(has_frame(now), read(log_probs, {time: now.frame}), where(prefixes.is_blank, 0.0, -math.inf))
            total = log_add_exp(now.after_blank, now.after_label)
            # A label can be repeated only after a blank.
            longer = where(positions(vocab_dim) == now.prefixes.last, now.after_blank, total) + frame
            if lm and lm_logits is not None:
                longer += lm_scores(lm_logits, lm.own_number(positions(vocab_dim)))
            longer, gains = prefixes.recombined(now.prefixes, total > -math.inf, longer)
            after_blank = total + gather(frame, indices=prefixes.blank, axis=vocab_dim)
            after_label = log_add_exp(now.after_label + read(frame, {vocab_dim: now.prefixes.last}), gains)
            following, score, origin, label = prefixes.pruned(
                now.prefixes, log_add_exp(after_blank, after_label), longer
            )
            is_same = (label == prefixes.blank) & (score > -math.inf)
            after_blank = where(is_same, read(after_blank, {beam: origin}), -math.inf)
            after_label = where(is_same, read(after_label, {beam: origin}), score)
        return State(
            frame=now.frame + 1,
            prefixes=following,
            after_blank=after_blank,
            after_label=after_label,
            lm=lm.advanced(now.lm, lm_stepped, origin, label) if lm else None,
        )

    start = State(
        frame=convert_to_tensor(0),
        prefixes=prefixes.start(),
        after_blank=prefixes.only_first(),
        after_label=full(dims=prefixes.rows, fill_value=-math.inf),
        lm=lm.start() if lm else None,
    )
    last = loop(lambda now: reduce_any(has_frame(now), axis=rows), body, start, is_by_row=True)
    score = log_add_exp(last.after_blank, last.after_label)
    if lm and lm_end is not None:
        score += lm_scores(lm.step(last.lm)[0], convert_to_tensor(lm_end))
        score, order, _ = top_k(score, axis=beam, k_dim=beam)
        last.prefixes = gather_state(last.prefixes, indices=order, axis=beam)
    labels, dim = prefixes.sequences(last.prefixes, prefixes.rows)
    return labels, score.copy_transpose(prefixes.rows), dim
