"""Index arithmetic, of which the functions that reshape along ragged dims are made.

Each such function works out, for every element of its result, where in the source it lies, and then reads it there.
"""

from collections.abc import Mapping, Sequence

from dimc.errors import DimcError
from dimc.format.dtypes import INTEGERS
from dimc.frontend.core.arithmetic import broadcasting, clip_by_value, compare_bc, maximum, where
from dimc.frontend.core.creation import cast, convert_to_tensor
from dimc.frontend.core.dims import Dim, as_dim, bind
from dimc.frontend.core.effects import require
from dimc.frontend.core.overflow import require_no_overflow
from dimc.frontend.core.ragged import zero_padding
from dimc.frontend.core.tensor import Operand, Tensor, apply, as_tensor
from dimc.frontend.core.trace import current_trace
from dimc.ir import ops
from dimc.ir.dims import show

Amount = int | Dim | Tensor


def positions(dim: Dim) -> Tensor:
    """Return 0, 1, 2, ... along `dim`. Unlike the result of `range_over_dim`, it has no sparse dim."""
    numbers = apply(ops.Iota(dim))
    require_no_overflow(dim)
    return numbers


def as_index(value: Amount, what: str) -> Tensor:
    """Convert a number, a dim's lengths or an integer tensor to int32."""
    index = value.get_size_tensor() if isinstance(value, Dim) else convert_to_tensor(value)
    if index.dtype not in INTEGERS:
        raise DimcError(f"{what} must be integers, not {index.type}; convert them with cast")
    index = cast(clip_by_value(index, -(2**31), 2**31 - 1), "int32") if index.dtype == "int64" else index
    return index.copy_transpose(index.dims).labelled_like(Tensor())


def divide(index: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """`divmod` of numbers that are not negative. A size of 0 counts as 1."""
    divisor = maximum(size, 1)
    return apply(ops.Binary("div"), index, divisor), apply(ops.Binary("rem"), index, divisor)


@broadcasting()
def read(source: Tensor, at: Mapping[Dim, Tensor], *, outside: Operand | None = None) -> Tensor:
    """Gather from `source`, with an index tensor for each dim of `at`.

    An index beyond its row gives `outside`, or without that garbage.
    """
    as_tensor(source).type.require(at, "this function")
    # Taken from its row, a dim that is ragged over that row no longer knows its padding.
    orphans = [dim for dim in source.dims if dim not in at and at.keys() & set(dim.over)]
    values = apply(ops.Gather(tuple(at), masked=False), zero_padding(source, orphans), *at.values())
    if outside is not None:
        filler = convert_to_tensor(outside, dtype=source.dtype)
        for dim, index in at.items():
            values = where((index >= 0) & (index < dim.get_size_tensor()), values, filler)
    return values.labelled_like(source)


def in_place_of(source: Tensor, result: Tensor, replaced: Mapping[Dim, Sequence[Dim]]) -> Tensor:
    """Give `result` the dim order, sparse dim and feature dim of `source`, some of whose dims were `replaced`.

    Any further dims go in front.
    """
    order = Tensor(None, [new for dim in source.dims for new in replaced.get(dim, [dim])]).dims
    result = result.copy_transpose([*(dim for dim in result.dims if dim not in order), *order])
    return result.labelled_like(source, {old: new[-1] for old, new in replaced.items() if new})


def moved(source: Tensor, axis: Dim, index: Tensor, out_dim: Dim, outside: Operand | None = None) -> Tensor:
    """Gather from `source` along one axis, and put `out_dim` in that axis's place."""
    return in_place_of(source, read(source, {axis: index}, outside=outside), {axis: [out_dim]})


def dim_with(lengths: Dim | Tensor, out_dim: Dim | None, name: str = "dim") -> Dim:
    """Return a dim with these lengths. If `out_dim` is given, it gets them or is checked against them."""
    if out_dim is None:
        return lengths if isinstance(lengths, Dim) else Dim(lengths, name=name)
    equate(lengths, as_dim(out_dim, "out_dim"), name)
    return out_dim


def equate(known: Dim | Tensor, new: Dim, name: str = "dim") -> bool:
    """Make or check that `new` has these lengths. Returns whether that proves it as wide as the dim `known`."""
    trace = current_trace()
    is_dim = isinstance(known, Dim)
    outer, name = (known.over, str(known)) if isinstance(known, Dim) else (known.dims, name)
    if new.root and not trace.is_bound(new):
        if not set(new.over).issuperset(outer):
            raise DimcError(
                f"the lengths of {name} range over {show(outer)}, so {new} cannot take them; "
                f"create it as Dim(name={new.name!r}, over={show(outer)})"
            )
        bind(new, as_index(known, "lengths"), within=known.max if isinstance(known, Dim) else None)
        return is_dim and set(new.over) == set(outer)  # Else, in an empty batch, `new` has no row to be as wide as.
    if isinstance(known, Dim):
        if known.is_static() and new.is_static() and known.size != new.size:
            raise DimcError(f"{show([known])} make {known.size} elements, not {new}")
        if trace.original(known) == trace.original(new) or (known.is_static() and new.is_static()):
            return True
    same = compare_bc(as_index(known, "lengths"), "==", new.get_size_tensor())
    require(same, f"dims {name} and {new} must have the same lengths")
    return False


def equate_either(first: Dim, second: Dim) -> None:
    """Give the lengths of whichever dim has them to the other, or check that they agree if both have some."""
    trace = current_trace()
    known, new = (first, second) if trace.is_bound(first) else (second, first)
    if known.is_dynamic() and not trace.is_active:
        raise DimcError(f"{first} and {second} have no lengths outside an exported function; use one Dim for both")
    equate(as_dim(known, "the other dim"), new)
    if trace.is_active and known != new:
        trace.declared_same.append((known, new))
