"""Rules for the ops that resize an image or a signal."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dimc.frontend as rf
from dimc.frontend.core.index_arithmetic import positions as indices_along
from dimc.pytorch.positional import Positional
from dimc.pytorch.rules.registry import RULES, AtenCall, require


def _antialiased(
    kernel: Callable[[rf.Tensor], rf.Tensor], call: AtenCall, x: Positional, _: Any, aligns: bool, factors: Any
) -> Positional:
    """Resample with a filter that widens as the image shrinks."""
    require(not aligns and not factors, "antialiasing with align_corners or a scale_factor")
    for at in range(2, len(x.axes)):
        x, (old,) = x.along(at)
        new = call.sizes.dim(call.shape[at], x.axes)
        scale = rf.cast(old.get_size_tensor(), call.dtype) / rf.cast(new.get_size_tensor(), call.dtype)
        source, target = (rf.cast(indices_along(dim), call.dtype) + 0.5 for dim in (old, new))
        weights = kernel(abs(source - target * scale) / rf.maximum(scale, 1))
        x = x.replacing(rf.matmul(x.tensor, weights / rf.reduce_sum(weights, axis=old), reduce=old), [at], [new])
    return x


def _cubic(distance: rf.Tensor) -> rf.Tensor:
    """The cubic convolution filter of Keys, with a = -1/2."""
    near = (1.5 * distance - 2.5) * distance**2 + 1
    return rf.where(distance < 1, near, rf.where(distance < 2, (1 - distance) * (distance - 2) ** 2 / 2, 0))


RULES["_upsample_bilinear2d_aa.vec"] = partial(_antialiased, lambda distance: rf.relu(1 - distance))
RULES["_upsample_bicubic2d_aa.vec"] = partial(_antialiased, _cubic)


def _resampled(mode: str, call: AtenCall, x: Positional, sizes: Sequence[Any] | None, *options: Any) -> Positional:
    *aligns, factors = options
    for at in range(2, len(x.axes)):
        x, (old,) = x.along(at)
        amount = {"scale_factor": factors[at - 2]} if factors else {"size": call.sizes.dim(call.shape[at], x.axes)}
        result, new = rf.interpolate(x.tensor, axis=old, mode=mode, align_corners=any(aligns), **amount)
        x = x.replacing(result, [at], [new])
    return x


for _count, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    RULES[f"upsample_nearest{_count}d.vec"] = partial(_resampled, "nearest")
    RULES[f"upsample_{_linear}{_count}d.vec"] = partial(_resampled, "linear")
