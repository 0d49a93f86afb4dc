"""Running products, as Hillis and Steele's scan: each step doubles the number of factors that an element holds."""

import math

from dimc.format.dtypes import FLOATS
from dimc.frontend.control.scan import scan
from dimc.frontend.core.arithmetic import broadcasting, where
from dimc.frontend.core.creation import cast, convert_to_tensor, widened
from dimc.frontend.core.dims import Dim, as_dim, as_dims
from dimc.frontend.core.ragged import with_lengths_of
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.activations import log
from dimc.frontend.functional.differentiation import stop_gradient
from dimc.frontend.functional.indexing import gather
from dimc.frontend.functional.reductions import Axes, cumsum, reduce_sum
from dimc.frontend.functional.sequences import shift_right
from dimc.frontend.functional.shape import merge_dims

_DISTANCES = [2**step for step in range(31)]
_UNITS = {"float32": 2.0**32, "float64": 2.0**256}
_MOST_UNITS = 7  # This many take any scaled product beyond its dtype's range.


@broadcasting()
def cumprod(source: Tensor, *, spatial_dim: Dim, exclusive: bool = False) -> Tensor:
    """The running product along `spatial_dim`. With `exclusive`, an element is not part of its own product."""
    source = cast(source, "int32") if as_tensor(source).dtype == "bool" else source
    source = with_lengths_of(source, [as_dim(spatial_dim, "spatial_dim")], "cumprod")

    def doubled(products: Tensor, distance: int | Tensor) -> Tensor:
        return products * shift_right(products, axis=spatial_dim, pad_value=1, amount=distance)

    def step(_: None, state: tuple[Tensor, Tensor]) -> tuple[None, tuple[Tensor, Tensor]]:
        products, distance = state
        return None, (doubled(products, distance), distance * 2)

    products = widened(source)
    excess = _excess(products, spatial_dim) if source.dtype in FLOATS else None
    if excess is not None:
        products = _scaled(products, shift_right(excess, axis=spatial_dim, pad_value=0) - excess)
    if spatial_dim.is_static():
        for distance in (each for each in _DISTANCES if each < spatial_dim.size):
            products = doubled(products, distance)
    else:
        distances = convert_to_tensor(_DISTANCES)
        steps = Dim(reduce_sum(distances < spatial_dim.get_size_tensor(), axis=distances.dims), name="doublings")
        _, (products, _), _ = scan(spatial_dim=steps, initial=(products, convert_to_tensor(1)), body=step)
    products = products if excess is None else _scaled(products, excess)
    products = cast(products, source.dtype).copy_transpose(source.dims).labelled_like(source)
    products.sparse_dim = None
    return shift_right(products, axis=spatial_dim, pad_value=1) if exclusive else products


def _excess(factors: Tensor, dim: Dim) -> Tensor:
    """Return each running product's exponent to the base in `_UNITS`.

    Once that is divided out, no product of neighbouring factors can overflow.
    """
    magnitudes = abs(stop_gradient(factors))
    logarithms = where((magnitudes > 0) & (magnitudes < math.inf), log(magnitudes), 0)
    return cast(cumsum(logarithms, spatial_dim=dim) / math.log(_UNITS[factors.dtype]), "int32")


def _scaled(x: Tensor, units: Tensor) -> Tensor:
    """`x` times a power of the unit, which is exact. The power itself might not fit, so it is applied in steps."""
    larger, smaller = (convert_to_tensor(_UNITS[x.dtype] ** sign, dtype=x.dtype) for sign in (1, -1))
    for step in range(_MOST_UNITS):
        x = where(units > step, x * larger, where(units < -step, x * smaller, x))
    return x


@broadcasting()
def reduce_prod(source: Tensor, *, axis: Axes) -> Tensor:
    """The product along `axis`. An empty row gives 1."""
    flat, merged = merge_dims(source, dims=as_dims(axis, "reduce_prod's axis"))
    count = merged.get_size_tensor()
    last = gather(cumprod(flat, spatial_dim=merged), indices=count - 1, axis=merged, clip_to_valid=True)
    return where(count > 0, last, 1).copy_transpose(last.dims)
