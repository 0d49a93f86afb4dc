"""Cross entropy, label smoothing and CTC."""

import math
from collections.abc import Sequence

from dimc.errors import DimcError
from dimc.frontend.control.scan import scan
from dimc.frontend.core.arithmetic import broadcasting, log_add_exp, maximum, where
from dimc.frontend.core.creation import as_float, cast, convert_to_tensor, full, widened
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.index_arithmetic import as_index, positions
from dimc.frontend.core.tensor import Operand, Tensor, as_tensor
from dimc.frontend.functional.activations import identity, log
from dimc.frontend.functional.contraction import exact_matmul
from dimc.frontend.functional.differentiation import scaled_gradient_ext
from dimc.frontend.functional.indexing import gather, indexed_dim, sparse_to_dense
from dimc.frontend.functional.reductions import log_softmax, reduce, reduce_argmax
from dimc.frontend.functional.selection import masked_select
from dimc.frontend.functional.sequences import shift_right
from dimc.frontend.functional.shape import set_sparse_dim


def cross_entropy(*, estimated: Tensor, target: Tensor, axis: Dim, estimated_type: str) -> Tensor:
    """Compute the cross entropy along `axis`.

    `target` holds indices into `axis`, or probabilities along it. `estimated_type` is "logits", "probs" or "log-probs".
    """
    to_log_probs = {"logits": lambda x: log_softmax(x, axis=axis), "probs": log, "log-probs": identity}
    if estimated_type not in to_log_probs:
        raise DimcError(f"estimated_type is one of {', '.join(to_log_probs)}, not {estimated_type!r}")
    log_probs: Tensor = to_log_probs[estimated_type](estimated)
    if axis not in as_tensor(target).dims:
        return -gather(log_probs, indices=target, axis=axis)
    # A class with no probability on either side adds nothing.
    return -exact_matmul(target, where(target == 0, 0, log_probs, allow_broadcast_all_sources=True), reduce=axis)


def label_smoothing(prob: Tensor, smoothing: Operand, *, axis: Dim | None = None) -> Tensor:
    """Move the share `smoothing` of each class's probability evenly to the other classes. `prob` may hold indices."""
    if as_tensor(prob).sparse_dim and axis in (None, prob.sparse_dim):
        return smooth_one_hot(prob, label_prob=1 - convert_to_tensor(smoothing))
    others = _classes(prob, axis, "label_smoothing").size - 1
    floor = convert_to_tensor(smoothing, dtype=as_float(prob).dtype) / max(others, 1)
    return prob * (1 - (others + 1) * floor) + floor


def smooth_one_hot(source: Tensor, *, label_prob: Operand) -> Tensor:
    """`label_prob` at each index's position along its sparse dim, and even shares of the rest elsewhere."""
    classes = indexed_dim(None, as_tensor(source), "smooth_one_hot needs set_sparse_dim")
    kept = as_float(convert_to_tensor(label_prob))
    with broadcasting():
        return sparse_to_dense(source, label_value=kept, other_value=(1 - kept) / max(classes.size - 1, 1))


@broadcasting()
def label_smoothed_log_prob_gradient(
    log_prob: Tensor, smoothing: Operand, *, axis: Dim | None = None, exclude_labels: Sequence[int] | None = None
) -> Tensor:
    """`log_prob`, with the gradient that a loss such as CTC would have for smoothed targets.

    The gradient of `exclude_labels`, such as the blank, stays as it is.
    """
    if not isinstance(smoothing, Tensor) and smoothing == 0:
        return log_prob
    classes = _classes(log_prob, axis, "label_smoothed_log_prob_gradient")
    is_smoothed = [label not in (exclude_labels or ()) for label in range(classes.size)]
    floor = convert_to_tensor(smoothing, dtype=widened(log_prob).dtype) / max(sum(is_smoothed) - 1, 1)
    if exclude_labels:
        floor = where(convert_to_tensor(is_smoothed, dims=[classes]), floor, 0)
    scale = 1 - sum(is_smoothed) * floor
    return scaled_gradient_ext(log_prob, scale=scale, shift=-floor, scale_shift_by_sum_over_axis=classes)


def _classes(source: Tensor, axis: Dim | None, what: str) -> Dim:
    if not (classes := axis or as_tensor(source).feature_dim):
        raise DimcError(f"{what} needs axis=, since the tensor has no feature dim")
    source.type.require([as_dim(classes, "axis")], what)
    return classes


class CtcTrellis:
    """The states that a path can be in: the labels, with a blank before each and after the last."""

    @broadcasting()
    def __init__(
        self, logits: Tensor, is_normalized: bool, targets: Tensor, time: Dim, labels: Dim, blank: int, label_loop: bool
    ) -> None:
        if not (classes := as_tensor(logits).feature_dim):
            raise DimcError("CTC needs logits with a feature dim, which holds the classes")
        log_probs = widened(logits) if is_normalized else log_softmax(widened(logits), axis=classes)
        states = 2 * as_dim(labels, "targets_spatial_dim") + 1
        self.classes = classes
        self.states = states
        self.blank = blank % classes.size
        self._has_label_loop = label_loop
        self._is_label = positions(states) % 2 == 1
        wanted = gather(as_index(targets, "targets"), indices=positions(states) // 2, axis=labels)
        self.symbols = where(self._is_label, wanted, self.blank)
        self._may_skip = self._is_label
        if label_loop:
            self._may_skip &= self.symbols != shift_right(self.symbols, axis=states, amount=2, pad_value=-1)
        self.emissions = gather(log_probs, indices=self.symbols, axis=classes)
        start = cast(where(positions(states) == 0, 0.0, -math.inf), self.emissions.dtype)
        self.start = full(dims=self.emissions.remaining_dims(time), fill_value=start)

    @broadcasting()
    def arrivals(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scores with which a path can stay in each state, come from the one before it, or skip a blank."""
        one, two = (shift_right(scores, axis=self.states, amount=amount, pad_value=-math.inf) for amount in (1, 2))
        stay = scores if self._has_label_loop else where(self._is_label, -math.inf, scores)
        return stay, one, where(self._may_skip, two, -math.inf)

    @broadcasting()
    def endings(self, scores: Tensor) -> Tensor:
        """Keep the scores of the states in which a path may end: the last label, and the blank after it."""
        return where(positions(self.states) >= self.states.get_size_tensor() - 2, scores, -math.inf)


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
    use_native_op: bool | None = None,
) -> Tensor:
    """The negative log-probability of `targets`, summed over all alignments, or with `max_approx` of the best one.

    The classes are the feature dim of `logits`. Without `label_loop`, a label takes exactly one frame. A row that is
    too short for its targets has a loss of 0.
    """
    trellis = CtcTrellis(
        logits, logits_normalized, targets, input_spatial_dim, targets_spatial_dim, blank_index, label_loop
    )
    combined = maximum if max_approx else log_add_exp

    def advance(frame: Tensor, alpha: Tensor) -> tuple[None, Tensor]:
        stay, one, two = trellis.arrivals(alpha)
        return None, combined(combined(stay, one), two) + frame

    _, alpha, _ = scan(spatial_dim=input_spatial_dim, xs=trellis.emissions, initial=trellis.start, body=advance)
    total = reduce(trellis.endings(alpha), mode="max" if max_approx else "logsumexp", axis=trellis.states)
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
