"""Sums of products."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from dimc.errors import DimcError
from dimc.format.dtypes import COMPLEX
from dimc.frontend.core.arithmetic import promoted
from dimc.frontend.core.creation import cast
from dimc.frontend.core.dims import Dim, as_dims
from dimc.frontend.core.index_arithmetic import as_index
from dimc.frontend.core.ragged import as_dense, as_ragged, with_lengths_of
from dimc.frontend.core.tensor import Tensor, apply, as_tensor
from dimc.frontend.core.trace import current_trace
from dimc.frontend.functional.indexing import indexed_dim
from dimc.frontend.functional.reductions import Axes, reduce_sum
from dimc.frontend.functional.shape import alias_of, replace_dim
from dimc.ir import ops
from dimc.ir.dims import unique
from dimc.ir.ops.contraction import arithmetic_in

# The input dim of each square matrix, with the dim that it stands for.
_input_aliases: WeakKeyDictionary[Dim, Dim] = WeakKeyDictionary()


def input_alias(dim: Dim) -> Dim:
    """Return the input dim of a matrix from `dim` to `dim`.

    `matmul` takes this alias where it is told to reduce `dim`.
    """
    alias = alias_of(dim)
    _input_aliases[alias] = dim
    return alias


def _facing_input(source: Tensor, matrix: Tensor, axes: tuple[Dim, ...]) -> tuple[Tensor, tuple[Dim, ...]]:
    """If `matrix` is square, move `source` and the reduced axes to the alias that is its input dim."""
    for alias in matrix.dims:
        dim = _input_aliases.get(alias)
        if dim in axes and dim in matrix.dims and dim in source.dims and alias not in (*axes, *source.dims):
            source, _ = replace_dim(source, in_dim=dim, out_dim=alias)
            axes = tuple(alias if axis == dim else axis for axis in axes)
    return source, axes


def matmul(a: Tensor, b: Tensor, *, reduce: Axes, use_mask: bool = True) -> Tensor:
    """Sum `a * b` over `reduce`. The result has the shared dims, then the rest of `a`'s, then the rest of `b`'s."""
    a, axes = _facing_input(as_tensor(a), as_tensor(b), as_dims(reduce, "matmul's reduce"))
    b, axes = _facing_input(b, a, axes)
    return _product(a, b, axes, use_mask)


def _product(a: Tensor, b: Tensor, axes: Axes, use_mask: bool = True) -> Tensor:
    a, b = promoted(a, b)
    return cast(contract(a, b, axes, use_mask=use_mask), a.dtype)


def exact_matmul(a: Tensor, b: Tensor, *, reduce: Axes) -> Tensor:
    """Multiply without rounding the operands to the build's precision, as signal processing and losses need."""
    a, b = promoted(as_tensor(a), as_tensor(b))
    return cast(contract(a, b, reduce, operand_type=COMPLEX.get(a.dtype, a.dtype)), a.dtype)


def contract(a: Tensor, b: Tensor, reduce: Axes, *, use_mask: bool = True, operand_type: str | None = None) -> Tensor:
    """Multiply as `matmul` does, but leave the result in the type in which it was summed.

    By default the operands are brought to one dtype, and float32 is rounded to the build's precision.
    """
    axes = as_dims(reduce, "matmul's reduce")
    if not operand_type:
        a, b = promoted(a, b)
        operand_type = _operand_type(COMPLEX.get(a.dtype, a.dtype))
    if use_mask:
        left = with_lengths_of(a, axes, "matmul")
        right = with_lengths_of(b, axes, "matmul")
    else:
        for operand in (a, b):
            operand.type.require(axes, "matmul")
        (left, dense_axes) = as_dense(a, axes)
        (right, _) = as_dense(b, axes)
        axes = tuple(dense_axes)
    product = as_ragged(apply(ops.Dot(axes, **arithmetic_in(operand_type)), left, right))
    product.feature_dim = next((dim for dim in (b.feature_dim, a.feature_dim) if dim in product.dims), None)
    return product


def _operand_type(dtype: str) -> str:
    return current_trace().precision if dtype == "float32" else dtype


def segmented_matmul(
    source: Tensor, weight: Tensor, *, indices: Tensor, reduce: Axes, axis: Dim | None = None
) -> Tensor:
    """Multiply each row of `source` by the matrix that its index picks from `weight`, along `axis`.

    It equals `matmul(source, gather(weight, indices=indices, axis=axis), reduce=reduce)`, but copies no matrix and
    reads only those that are picked. `weight` has static dims, and shares only `reduce` with the others. `axis`
    defaults to the sparse dim of `indices`, which are clamped.
    """
    axis = indexed_dim(axis, as_tensor(indices), "segmented_matmul needs axis=")
    source, axes = _facing_input(as_tensor(source), as_tensor(weight), as_dims(reduce, "segmented_matmul's reduce"))
    source, weight = promoted(source, weight)
    if source.dtype in COMPLEX:
        raise DimcError(f"segmented_matmul takes real numbers, not {source.dtype}")
    op = ops.SegmentedDot(axes, axis, **arithmetic_in(_operand_type(source.dtype)))
    product = apply(op, source, weight, as_index(indices, "segmented_matmul's indices"))
    product.feature_dim = next((dim for dim in (weight.feature_dim, source.feature_dim) if dim in product.dims), None)
    return cast(product, source.dtype)


def dot(a: Tensor, b: Tensor, *, reduce: Axes, use_mask: bool = True) -> Tensor:
    """Another name for `matmul`."""
    return matmul(a, b, reduce=reduce, use_mask=use_mask)


def einsum(sources: Sequence[Tensor], *, out_dims: Sequence[Dim] | None = None) -> Tensor:
    """The product of all `sources`, summed over every dim but `out_dims`: by default, those that only one holds.

    Sources are multiplied from the left, and each dim is summed as soon as nothing further needs it.
    """
    if isinstance(sources, Tensor) or not sources:
        raise DimcError("einsum takes a list of tensors")
    held = [dim for source in sources for dim in as_tensor(source).dims]
    kept = as_dims([dim for dim in held if held.count(dim) == 1] if out_dims is None else out_dims, "out_dims")
    Tensor(None, unique(held)).type.require(kept, "einsum")

    def finished(tensor: Tensor, others: Sequence[Tensor]) -> list[Dim]:
        # Padding is told apart by row, so `batch` has to outlast `time`.
        needed = {*kept, *(each for other in others for dim in other.dims for each in (dim, *dim.over))}
        return [dim for dim in tensor.dims if dim not in needed]

    def summed(tensor: Tensor, others: Sequence[Tensor]) -> Tensor:
        while axes := finished(tensor, others):
            tensor = reduce_sum(tensor, axis=axes)
        return tensor

    product, *rest = sources
    while rest:
        product = summed(product, rest)
        factor = summed(rest.pop(0), [product, *rest])
        shared = [dim for dim in finished(product, rest) if dim in factor.dims]
        product = _product(product, factor, shared)
    return summed(product, []).copy_transpose(kept)
