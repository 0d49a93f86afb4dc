"""Running products, as Hillis and Steele's scan: each step doubles the number of factors that an element holds."""

from dimc.frontend.control.scan import scan
from dimc.frontend.core.arithmetic import broadcasting, where
from dimc.frontend.core.creation import cast, convert_to_tensor, widened
from dimc.frontend.core.dims import Dim, as_dim, as_dims
from dimc.frontend.core.ragged import with_lengths_of
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.indexing import gather
from dimc.frontend.functional.reductions import Axes, reduce_sum
from dimc.frontend.functional.sequences import shift_right
from dimc.frontend.functional.shape import merge_dims

_DISTANCES = [2**step for step in range(31)]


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
    if spatial_dim.is_static():
        for distance in (each for each in _DISTANCES if each < spatial_dim.size):
            products = doubled(products, distance)
    else:
        distances = convert_to_tensor(_DISTANCES)
        steps = Dim(reduce_sum(distances < spatial_dim.get_size_tensor(), axis=distances.dims), name="doublings")
        _, (products, _), _ = scan(spatial_dim=steps, initial=(products, convert_to_tensor(1)), body=step)
    products = cast(products, source.dtype).copy_transpose(source.dims).labelled_like(source)
    products.sparse_dim = None
    return shift_right(products, axis=spatial_dim, pad_value=1) if exclusive else products


@broadcasting()
def reduce_prod(source: Tensor, *, axis: Axes) -> Tensor:
    """The product along `axis`. An empty row gives 1."""
    flat, merged = merge_dims(source, dims=as_dims(axis, "reduce_prod's axis"))
    count = merged.get_size_tensor()
    last = gather(cumprod(flat, spatial_dim=merged), indices=count - 1, axis=merged, clip_to_valid=True)
    return where(count > 0, last, 1).copy_transpose(last.dims)
