"""Drawing indices by their probabilities."""

from collections.abc import Sequence

from dimc.frontend.core.arithmetic import broadcasting, minimum
from dimc.frontend.core.creation import as_float, widened
from dimc.frontend.core.dims import Dim, as_dim, as_dims
from dimc.frontend.core.ragged import with_lengths_of
from dimc.frontend.core.tensor import Operand, Tensor
from dimc.frontend.functional.reductions import Axes, cumsum, reduce_max
from dimc.frontend.functional.shape import set_sparse_dim
from dimc.frontend.functional.sorting import search_sorted, top_k
from dimc.frontend.rng.distributions import random_uniform, with_gumbel_noise
from dimc.ir.dims import unique


@broadcasting()
def random_choice_with_replacement(dims: Sequence[Dim], *, probs: Tensor, axis: Dim) -> Tensor:
    """Return, for each element of `dims`, an index along `axis`, drawn in proportion to `probs`."""
    weights = widened(as_float(with_lengths_of(probs, [as_dim(axis, "axis")], "random_choice_with_replacement")))
    dims = as_dims(dims, "dims")
    held = unique([*(dim for dim in weights.remaining_dims(axis) if dim not in dims), *dims])
    sums = cumsum(weights, spatial_dim=axis)
    total = reduce_max(sums, axis=axis)
    drawn = search_sorted(sums, random_uniform(held, like=sums) * total, axis=axis, side="right")
    # Rounding may have reached the total, beyond which lie only indices of probability 0.
    return set_sparse_dim(minimum(drawn, search_sorted(sums, total, axis=axis)).copy_transpose(held), axis)


def random_choice_without_replacement(
    *, log_probs: Tensor, axis: Axes, num_samples_dim: Dim, noise_scale: Operand = 1.0
) -> Tensor | Sequence[Tensor]:
    """Draw different indices along `axis`, in the order of their draws. Several axes give a tensor for each.

    A `noise_scale` of 0 gives the most probable.
    """
    _, indices, _ = top_k(with_gumbel_noise(log_probs, noise_scale), axis=axis, k_dim=num_samples_dim)
    return indices
