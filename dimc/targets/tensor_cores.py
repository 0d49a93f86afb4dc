"""Contractions of 16-bit floats on CUDA.

IREE uses tensor cores only for sizes that it knows to fill their tiles. So each dynamic size becomes a dynamic number
of static tiles, filled up with zeros.
"""

from collections.abc import Mapping, Sequence
from functools import reduce

from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.graph import Value
from dimc.runtime.dtypes import HALVES
from dimc.targets.code import Ssa, listed
from dimc.targets.host import Position
from dimc.targets.lowering import Lowering
from dimc.targets.mlir_types import F32
from dimc.targets.rules import RULES
from dimc.targets.rules.common import unless_empty
from dimc.targets.tensors import Tensor, TensorCode

_TILE = 64
Tiles = Mapping[Dim, Sequence[Dim]]


def lower_dot(low: Lowering, op: ops.Dot, value: Value) -> Tensor | None:
    """The frontend has widened both sides. Narrowing them again loses nothing."""
    code, (half, other) = low.code, map(_source_dtype, value.operands)
    shared, rows, columns = op.groups(*(operand.dims for operand in value.operands))
    is_matrix = all(any(dim.dimension != 1 for dim in group) for group in (rows, columns, op.dims))
    is_static = all(dim.is_static() for dim in (*rows, *columns, *op.dims))
    if is_static or not is_matrix or half != other or half not in HALVES:
        return RULES[ops.Dot](low, op, value)
    batch = [shared] if shared else []
    flat = {group: code.flat_dim(group) for group in (*batch, rows, columns, op.dims)}
    tiles = {
        dim: [dim]
        if dim.is_static() or group == shared
        else [code.new_dim(code.index(code.width(dim)).ceildiv(_TILE)), Dim(_TILE)]
        for group, dim in flat.items()
    }
    left, right = (
        _tiled(code, code.collapse(code.convert(low[each], half), groups, [flat[group] for group in groups]), tiles)
        for each, groups in zip(value.operands, ([*batch, rows, op.dims], [*batch, op.dims, columns]), strict=True)
    )
    dims = [flat[group] for group in (*batch, rows, columns)]
    result = code.unfused(_product(code, left, right, [each for dim in dims for each in tiles[dim]]))
    wide = [dim if len(tiles[dim]) == 1 else code.flat_dim(tiles[dim]) for dim in dims]
    result = code.collapse(result, [tiles[dim] for dim in dims], wide)
    for dim, padded in zip(dims, wide, strict=True):
        result = result if dim == padded else code.slice(result, padded, dim)
    return unless_empty(code, code.expand(result, [*batch, rows, columns]), op.dims, 0)


def _source_dtype(value: Value) -> str:
    """Of a value that was widened, and since then only moved or masked."""
    match value.op, value.operands:
        case ops.Cast("float32"), (source,):
            return source.dtype
        case ops.Broadcast() | ops.Gather() | ops.Rename(), (source, *_):
            return _source_dtype(source)
        case ops.Select(), (_, source, Value(op=ops.Constant(fill, ()))) if not fill.array:
            return _source_dtype(source)
    return value.dtype


def _tiled(code: TensorCode, tensor: Tensor, tiles: Tiles) -> Tensor:
    def element(position: Position, _: Sequence[Ssa]) -> Ssa:
        at = {dim: code.flat_position(tiles[dim], position) for dim in tensor.dims}
        read = code.element(tensor, [at[dim].min(code.index(code.width(dim)) - 1) for dim in tensor.dims])
        return reduce(Ssa.__and__, (at[dim].compare("lt", code.width(dim)) for dim in tensor.dims)).select(read, 0)

    # If a tile lay next to its number, IREE would merge the two again.
    dims = (*(tiles[dim][0] for dim in tensor.dims), *(each for dim in tensor.dims for each in tiles[dim][1:]))
    if len(tiles[tensor.dims[-2]]) < len(tiles[tensor.dims[-1]]):
        dims = (*dims[:-3], dims[-2], dims[-3], dims[-1])
    return tensor if dims == tensor.dims else code.unfused(code.generate(dims, tensor.dtype, [], element))


def _product(code: TensorCode, left: Tensor, right: Tensor, dims: Sequence[Dim]) -> Tensor:
    """StableHLO's form takes only one dynamic dim of each kind, and no static one beside it."""
    loops, start = [*dims, *(dim for dim in left.dims if dim not in dims)], code.empty(dims, "float32")
    start = code.define(
        f"linalg.fill ins({code.constant(0, F32)} : f32) outs({start} : {start.type}) -> {start.type}",
        dims,
        "float32",
    )

    def named(each: Sequence[Dim]) -> str:
        return listed(f"d{loops.index(dim)}" for dim in each)

    maps = listed(f"affine_map<({named(loops)}) -> ({named(each.dims)})>" for each in (left, right, start))
    operands = f"ins({left}, {right} : {left.type}, {right.type}) outs({start} : {start.type})"
    return code.define(f"linalg.contract indexing_maps = [{maps}] {operands} -> {start.type}", dims, "float32")
