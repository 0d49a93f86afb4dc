"""Cross entropy, and decoding CTC."""

from dimc.errors import DimcError
from dimc.frontend.activations import identity, log
from dimc.frontend.arithmetic import where
from dimc.frontend.contraction import matmul
from dimc.frontend.dims import Dim
from dimc.frontend.indexing import gather
from dimc.frontend.reductions import log_softmax, reduce_argmax
from dimc.frontend.selection import masked_select
from dimc.frontend.sequences import shift_right
from dimc.frontend.shape import set_sparse_dim
from dimc.frontend.tensor import Tensor, as_tensor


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
    return -matmul(target, where(target == 0, 0, log_probs, allow_broadcast_all_sources=True), reduce=axis)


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
