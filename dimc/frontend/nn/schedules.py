"""Values that follow a curve, such as one over the steps of training."""

from collections.abc import Mapping
from typing import Any

from dimc.errors import DimcError
from dimc.frontend.core.arithmetic import clip_by_value, lerp, maximum, minimum, where
from dimc.frontend.core.creation import as_float, cast, convert_to_tensor
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.run_context import get_run_ctx_step
from dimc.frontend.core.tensor import Operand, Tensor
from dimc.frontend.functional.indexing import gather
from dimc.frontend.functional.joining import stack
from dimc.frontend.functional.sorting import search_sorted
from dimc.frontend.nn.module import Module


class PiecewiseLinear(Module):
    """Straight lines between `points`, which map numbers to values. Beyond the first and the last it is constant."""

    def __init__(self, points: Mapping[float, Operand]) -> None:
        if not points:
            raise DimcError("PiecewiseLinear needs at least one point")
        keys = sorted(points)
        values = [as_float(convert_to_tensor(points[key])) for key in keys]
        self.points_dim = Dim(len(keys), name="points")
        self._keys = Parameter([self.points_dim], initial=keys, auxiliary=True)
        self._values = Parameter(stack(values, out_dim=self.points_dim)[0], auxiliary=True)

    def __call__(self, x: Operand) -> Tensor:
        place = cast(convert_to_tensor(x), self._keys.dtype)
        following = search_sorted(self._keys, place, axis=self.points_dim)
        ends = maximum(following - 1, 0), minimum(following, self.points_dim.size - 1)
        left, right = (gather(self._keys, indices=end, axis=self.points_dim) for end in ends)
        low, high = (gather(self._values, indices=end, axis=self.points_dim) for end in ends)
        fraction = (clip_by_value(place, left, right) - left) / where(right > left, right - left, 1)
        return lerp(low, high, fraction)


class PiecewiseLinearStepwiseScheduler(PiecewiseLinear):
    """`PiecewiseLinear` of the run context's `step`, whatever it is called with."""

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().__call__(get_run_ctx_step())
