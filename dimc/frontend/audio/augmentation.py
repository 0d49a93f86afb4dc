"""SpecAugment, from Park et al., "SpecAugment: a simple data augmentation method for automatic speech recognition"."""

from collections.abc import Sequence

from dimc.errors import DimcError
from dimc.frontend.core.arithmetic import broadcasting, maximum, minimum, where
from dimc.frontend.core.creation import cast, convert_to_tensor, full
from dimc.frontend.core.dims import Dim, as_dim, as_dims
from dimc.frontend.core.index_arithmetic import as_index, in_place_of, positions
from dimc.frontend.core.run_context import get_run_ctx
from dimc.frontend.core.tensor import Operand, Tensor, as_tensor
from dimc.frontend.functional.reductions import Axes, cumsum
from dimc.frontend.functional.scattering import scatter
from dimc.frontend.functional.sorting import sort
from dimc.frontend.rng.distributions import random_uniform
from dimc.ir.dims import with_outer_dims


@broadcasting()
def specaugment(
    x: Tensor,
    *,
    spatial_dim: Dim,
    feature_dim: Dim | None = None,
    global_train_step_dependent: bool = True,
    only_on_train: bool = True,
    max_consecutive_spatial_dims: int | Tensor = 20,
    max_consecutive_feature_dims: int | None = None,
    num_spatial_mask_factor: int = 100,
    num_masks_per_seq: bool | None = None,
    steps: Sequence[int] = (0, 1000, 2000),
) -> Tensor:
    """In training, zero random spans of frames, and of features: by default up to a fifth of them.

    There are more spans from each of the three `steps` of the run context on. In the end a row has 2 to 5 along the
    features. Along time it has from 2 to 4 for each `num_spatial_mask_factor` frames, or to 8 if it is short. With
    `num_masks_per_seq=False`, the longest row's frames count in place of its own.
    """
    if not (features := feature_dim or as_tensor(x).feature_dim):
        raise DimcError("specaugment needs feature_dim=, since the tensor has no feature dim")
    x.type.require([as_dim(spatial_dim, "spatial_dim"), features], "specaugment")
    if len(steps) != 3:
        raise DimcError(f"specaugment's schedule has three steps, unlike {steps!r}")
    context = get_run_ctx()
    if only_on_train and not context.is_train_flag_enabled(func=specaugment):
        return x
    early, middle, late = (
        cast(convert_to_tensor(context.step >= step if global_train_step_dependent else True), "int32")
        for step in steps
    )
    fewest = middle + late
    widest = max_consecutive_spatial_dims
    if num_spatial_mask_factor > 0 and (isinstance(widest, Tensor) or widest > 0):
        length = spatial_dim.get_dim_value_tensor() if num_masks_per_seq is False else spatial_dim.get_size_tensor()
        most = minimum(maximum(length // num_spatial_mask_factor, 2) * (early + middle + 2 * late), length)
        least = minimum(fewest, length)
        x = random_mask(x, mask_axis=spatial_dim, broadcast_axis=features, min_num=least, max_num=most, max_dims=widest)
    widest = features.size // 5 if max_consecutive_feature_dims is None else max_consecutive_feature_dims
    if widest > 0:
        most = 2 * early + middle + 2 * late
        x = random_mask(
            x, mask_axis=features, broadcast_axis=spatial_dim, min_num=fewest, max_num=most, max_dims=widest
        )
    return x


@broadcasting()
def random_mask(
    x: Tensor,
    *,
    mask_axis: Dim,
    broadcast_axis: Axes,
    min_num: int | Tensor,
    max_num: int | Tensor,
    max_dims: int | Tensor,
    mask_value: Operand = 0.0,
    max_num_bound: int | None = None,
) -> Tensor:
    """Write `mask_value` into `min_num` to `max_num` spans along `mask_axis`, each 1 to `max_dims` long.

    They begin at different places. Each row has its own, which it shares along `broadcast_axis`.
    """
    others = as_tensor(x).remaining_dims([as_dim(mask_axis, "mask_axis"), *as_dims(broadcast_axis, "broadcast_axis")])
    rows = with_outer_dims(others, of=[mask_axis])
    count = random_uniform(rows, dtype="int32", minval=min_num, maxval=max_num + 1)
    _, starts, shuffled = sort(random_uniform([*rows, mask_axis], dtype="float32"), axis=mask_axis)
    is_used = full(dims=starts.dims, fill_value=positions(shuffled) < count, dtype="int32")
    # Counting the spans that are open takes one pass along the row, however many there are.
    opened, closed = (
        scatter(is_used, indices=edges, indices_dim=shuffled, out_dim=mask_axis)
        for edges in (starts, _ends(starts, max_dims))
    )
    return in_place_of(x, where(cumsum(opened - closed, spatial_dim=mask_axis) > 0, mask_value, x), {})


@broadcasting()
def mask(x: Tensor, *, mask_axis: Dim, pos: Tensor, max_amount: int | Tensor, mask_value: Operand = 0.0) -> Tensor:
    """Write `mask_value` into one span along `mask_axis`, which begins at `pos` and is 1 to `max_amount` long."""
    as_tensor(x).type.require([as_dim(mask_axis, "mask_axis")], "mask")
    start = as_index(pos, "pos")
    is_inside = (positions(mask_axis) >= start) & (positions(mask_axis) < _ends(start, max_amount))
    return in_place_of(x, where(is_inside, mask_value, x), {})


def _ends(starts: Tensor, widest: int | Tensor) -> Tensor:
    return starts + random_uniform(starts.dims, dtype="int32", minval=1, maxval=widest + 1)
