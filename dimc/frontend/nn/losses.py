"""Cross entropy and CTC."""

import math

from dimc.errors import DimcError
from dimc.frontend.control.scan import scan
from dimc.frontend.core.arithmetic import broadcasting, log_add_exp, maximum, where
from dimc.frontend.core.creation import cast, full, widened
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.index_arithmetic import as_index, positions
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.activations import identity, log
from dimc.frontend.functional.contraction import exact_matmul
from dimc.frontend.functional.indexing import gather
from dimc.frontend.functional.reductions import log_softmax, reduce, reduce_argmax
from dimc.frontend.functional.selection import masked_select
from dimc.frontend.functional.sequences import shift_right
from dimc.frontend.functional.shape import set_sparse_dim


def cross_entropy(*, estimated: Tensor, target: Tensor, axis: Dim, estimated_type: str) -> Tensor:
    """`target` holds indices into `axis`, or probabilities along it. `estimated_type` is "logits", "probs" or
    "log-probs"."""
    to_log_probs = {"logits": lambda x: log_softmax(x, axis=axis), "probs": log, "log-probs": identity}
    if estimated_type not in to_log_probs:
        raise DimcError(f"estimated_type is one of {', '.join(to_log_probs)}, not {estimated_type!r}")
    log_probs: Tensor = to_log_probs[estimated_type](estimated)
    if axis not in as_tensor(target).dims:
        return -gather(log_probs, indices=target, axis=axis)
    # A class with no probability on either side adds nothing.
    return -exact_matmul(target, where(target == 0, 0, log_probs, allow_broadcast_all_sources=True), reduce=axis)


@broadcasting()
def ctc_loss(
    *,
    logits: Tensor,
    logits_normalized: bool = False,
    targets: Tensor,
    input_spatial_dim: Dim,
    targets_spatial_dim: Dim,
    blank_index: int,
    max_approx: bool = False,
    label_loop: bool = True,
) -> Tensor:
    """The negative log-probability of `targets`, summed over all alignments, or with `max_approx` of the best one.

    The classes are the feature dim of `logits`. Without `label_loop`, a label takes exactly one frame. A row that is
    too short for its targets has a loss of 0.
    """
    if not (classes := as_tensor(logits).feature_dim):
        raise DimcError("ctc_loss needs logits with a feature dim, which holds the classes")
    log_probs = widened(logits) if logits_normalized else log_softmax(widened(logits), axis=classes)
    # A path's states are the labels, with a blank before each and after the last.
    states = 2 * as_dim(targets_spatial_dim, "targets_spatial_dim") + 1
    is_label = positions(states) % 2 == 1
    combined = maximum if max_approx else log_add_exp
    labels = gather(as_index(targets, "targets"), indices=positions(states) // 2, axis=targets_spatial_dim)
    symbols = where(is_label, labels, blank_index % classes.size)
    may_skip = (
        is_label & (symbols != shift_right(symbols, axis=states, amount=2, pad_value=-1)) if label_loop else is_label
    )

    def advance(frame: Tensor, alpha: Tensor) -> tuple[None, Tensor]:
        one, two = (shift_right(alpha, axis=states, amount=amount, pad_value=-math.inf) for amount in (1, 2))
        stay = alpha if label_loop else where(is_label, -math.inf, alpha)
        return None, combined(combined(stay, one), where(may_skip, two, -math.inf)) + frame

    emissions = gather(log_probs, indices=symbols, axis=classes)
    start = cast(where(positions(states) == 0, 0.0, -math.inf), emissions.dtype)
    start = full(dims=emissions.remaining_dims(input_spatial_dim), fill_value=start)
    _, alpha, _ = scan(spatial_dim=input_spatial_dim, xs=emissions, initial=start, body=advance)
    ending = where(positions(states) >= states.get_size_tensor() - 2, alpha, -math.inf)
    total = reduce(ending, mode="max" if max_approx else "logsumexp", axis=states)
    return where(total == -math.inf, 0, -total)


def ctc_greedy_decode(
    logits: Tensor,
    *,
    in_spatial_dim: Dim,
    blank_index: int,
    out_spatial_dim: Dim | None = None,
    target_dim: Dim | None = None,
    wb_target_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """Each frame's best label, without repeats and blanks.

    `wb_target_dim`, by default the feature dim, holds the labels with the blank; `target_dim` those without it.
    """
    if not (classes := wb_target_dim or as_tensor(logits).feature_dim):
        raise DimcError("ctc_greedy_decode needs wb_target_dim=, since the logits have no feature dim")
    blank = blank_index % classes.size if blank_index < 0 else blank_index
    if target_dim and target_dim.dimension != blank:
        raise DimcError(f"labels index {target_dim} only if the blank follows them, and its index is {blank}")
    best = reduce_argmax(logits, axis=classes)
    is_new = (best != blank) & (best != shift_right(best, axis=in_spatial_dim, pad_value=blank))
    labels, out_dim = masked_select(best, mask=is_new, dims=[in_spatial_dim], out_dim=out_spatial_dim)
    return set_sparse_dim(labels, target_dim or classes), out_dim
