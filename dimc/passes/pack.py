"""Drops the padding: `[batch, time]` becomes one dim of real tokens, row after row.

Packing starts at the ops whose cost grows with the tokens, and spreads both ways through every op that is parallel in
both dims. A value that is needed in the other form is packed or unpacked by one gather.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import Dim, show, unique
from dimc.ir.graph import Block, Value
from dimc.ir.ops.attention import ROWS
from dimc.ir.rewrite import Rewriter

_WORTH_PACKING = (ops.Depthwise, ops.Dot, ops.Linear, ops.Normalize)


def pack(function: Block) -> Block:
    return _Pack(function).run()


class _Axes(NamedTuple):
    batch: Dim
    time: Dim


@dataclass(frozen=True)
class _Packing:
    """Where each row lies among the tokens, and where each token lies among the rows."""

    tokens: Dim
    starts: Value
    counts: Value
    row: Value
    position: Value


def _packing(builder: Builder, axes: _Axes) -> _Packing:
    """Dims with the same lengths share one packing, so renaming `time` to a key axis costs nothing."""
    batch, time = axes
    counts = (
        builder.constant(time.size, "int32") if time.is_static() else builder.emit(ops.Length(builder.original(time)))
    )
    counts = builder.broadcast(counts, [batch])
    ends = builder.emit(ops.Cumulate(batch), counts)
    starts = builder.binary("sub", ends, counts)
    total = builder.emit(ops.Reduce("sum", (batch,)), counts)
    tokens = builder.dim_for("tokens", total, lambda: Dim(name=f"{time.name}_tokens"))
    token = builder.emit(ops.Iota(tokens))
    row = builder.emit(ops.Search(batch), ends, token)
    position = builder.binary("sub", token, builder.emit(ops.Gather((batch,)), starts, row))
    return _Packing(tokens, starts, counts, row, position)


def _attention_axes(op: ops.Attention) -> list[_Axes]:
    return [_Axes(batch, time) for batch in op.batch for time in (op.queries, op.keys)]


def _is_plain_gather(value: Value) -> bool:
    return isinstance(value.op, ops.Gather) and not value.op.masked


def _can_pack(value: Value, axes: _Axes) -> bool:
    if isinstance(value.op, ops.Append):  # It would no longer write in place.
        return False
    held = [*value.dims, *value.op.named_dims(), *(dim for operand in value.operands for dim in operand.dims)]
    if _is_plain_gather(value) or (isinstance(value.op, ops.Rename) and value.op.new == axes.time):
        return not any(set(dim.over) & set(axes) for dim in value.type.without(axes))
    if any(set(dim.over) & set(axes) for dim in held if dim != axes.time):
        return False
    if not isinstance(value.op, ops.Broadcast) and set(value.op.named_dims()) & set(axes):
        return False
    # An operand with only one of the two dims is repeated for each token: fine, unless that outgrows the result.
    repeated = [operand for operand in value.operands if len(set(operand.dims) & set(axes)) == 1]
    return all(set(operand.dims) <= set(value.dims) for operand in repeated)


def _folded_axes(value: Value) -> _Axes | None:
    """If the op folds away both the rows and a dim that is ragged over them, it may as well fold the tokens."""
    if isinstance(value.op, ops.Dot | ops.Reduce | ops.Scatter):
        ragged = unique(dim for operand in value.operands for dim in operand.dims if dim.over)
        if len(ragged) == 1 and len(ragged[0].over) == 1 and {*ragged, *ragged[0].over} <= set(value.op.dims):
            return None if set(value.dims) & {*ragged, *ragged[0].over} else _Axes(ragged[0].over[0], ragged[0])
    return None


def plan(function: Block) -> dict[Value, _Axes]:
    """The values to compute in packed form, or from packed operands."""
    values = list(function.walk())
    attentions = {value: _attention_axes(value.op) for value in values if isinstance(value.op, ops.Attention)}
    # Dense rows gain nothing from packing, but attention is defined on packed rows only.
    attended = [axes for pair in attentions.values() for axes in pair]

    def packable(value: Value) -> _Axes | None:
        ragged = [_Axes(dim.over[0], dim) for dim in value.dims if len(dim.over) == 1]
        fitting = (axes for axes in dict.fromkeys(ragged + attended) if set(axes) <= set(value.dims))
        return next((axes for axes in fitting if _can_pack(value, axes)), None)

    chosen: dict[Value, _Axes] = {}
    for value in values:
        if attentions.get(value):
            chosen[value] = attentions[value][0]
            continue
        is_fed = any(operand in chosen and not _folded_axes(operand) for operand in value.operands)
        if (is_fed or isinstance(value.op, _WORTH_PACKING)) and (axes := _folded_axes(value) or packable(value)):
            chosen[value] = axes
    for value in reversed(values):
        users = function.users[value]
        if value not in chosen and users and all(user in chosen for user in users) and (axes := packable(value)):
            chosen[value] = axes
    return chosen


def why_not_packed(value: Value) -> str:
    """Of a costly op that `plan` leaves out."""
    ragged = unique(dim for tensor in (value, *value.operands) for dim in tensor.dims if dim.over)
    if not ragged:
        return "no padding"
    if isinstance(value.op, ops.PrefixAttention | ops.Product):
        return "padded, but it skips the padding"
    if len(ragged) > 1 or len(ragged[0].over) > 1:
        return f"padded: {show(ragged)} are not one dim that is ragged over one other"
    if {ragged[0], *ragged[0].over} & {*value.op.named_dims()}:
        return f"padded: it works along {ragged[0]} or its rows"
    return f"padded: an operand without {ragged[0]} or its rows would be repeated for each token"


class _Pack(Rewriter):
    def __init__(self, old: Block) -> None:
        super().__init__(old)
        self._plan = plan(old)
        self._packed: dict[Value, Value] = {}

    def rewrite(self, value: Value) -> Value | None:
        op, axes = value.op, self._plan.get(value)
        if axes is None:
            return self.lone_attention(op, value) if isinstance(op, ops.Attention) else super().rewrite(value)
        if isinstance(op, ops.Dot | ops.Reduce | ops.Scatter) and _folded_axes(value):
            op = replace(op, dims=(_packing(self, axes).tokens, *(dim for dim in op.dims if dim not in axes)))
            return self.emit(op, *(self.packed(operand, axes) for operand in value.operands))
        if isinstance(op, ops.Attention):
            self._packed[value] = self.attention(op, value)
        elif isinstance(op, ops.Gather) and not op.masked:
            self._packed[value] = self.gather(op, value, axes)
        elif isinstance(op, ops.Rename) and op.new == axes.time:
            before = _Axes(axes.batch, op.old)
            if _packing(self, before) != _packing(self, axes):
                return super().rewrite(value)
            self._packed[value] = self.packed(value.operands[0], before)
        else:
            if isinstance(op, ops.Broadcast):
                op = ops.Broadcast((_packing(self, axes).tokens, *value.type.without(axes)))
            self._packed[value] = self.emit(op, *(self.packed(operand, axes) for operand in value.operands))
        return None

    def new(self, value: Value) -> Value:
        if value not in self._packed:
            return super().new(value)
        packing = _packing(self, self._plan[value])
        token = self.binary("add", packing.starts, self.emit(ops.Iota(self._plan[value].time)))
        return self.emit(ops.Gather((packing.tokens,), masked=False), self._packed[value], token)

    def packed(self, value: Value, axes: _Axes) -> Value:
        if value in self._packed and self._plan[value] == axes:
            return self._packed[value]
        packing = _packing(self, axes)
        indices = {
            dim: index for dim, index in zip(axes, (packing.row, packing.position), strict=True) if dim in value.dims
        }
        if not indices:
            return self.new(value)
        return self.emit(ops.Gather(tuple(indices), masked=False), self.new(value), *indices.values())

    def gather(self, op: ops.Gather, value: Value, axes: _Axes) -> Value:
        """Each token reads the source where it lies, packed or not. So windows over time need no padded copy."""
        (source, *indices), packing = value.operands, _packing(self, axes)
        at = {
            dim: index for dim, index in zip(axes, (packing.row, packing.position), strict=True) if dim in source.dims
        }
        at |= {dim: self.packed(index, axes) for dim, index in zip(op.axes, indices, strict=True)}
        if source not in self._packed or not at.keys() >= set(self._plan[source]):
            return self.emit(ops.Gather(tuple(at), masked=False), self.new(source), *at.values())
        (batch, time), theirs = self._plan[source], _packing(self, self._plan[source])
        if self._plan[source] == axes and not set(axes) & set(op.axes):
            del at[batch], at[time]
        else:
            start = self.emit(ops.Gather((batch,)), theirs.starts, at.pop(batch))
            at[theirs.tokens] = self.binary("add", start, at.pop(time))
        return self.emit(ops.Gather(tuple(at), masked=False), self._packed[source], *at.values())

    def attention(self, op: ops.Attention, value: Value) -> Value:
        query_axes, key_axes = _attention_axes(op)
        queries, keys = _packing(self, query_axes), _packing(self, key_axes)
        packed_along = {"query": query_axes, "relative_query": query_axes, "key": key_axes, "value": key_axes}
        named = {
            name: self.packed(operand, packed_along[name]) if name in packed_along else self.new(operand)
            for name, operand in op.named(value.operands).items()
        }
        named |= zip(ROWS, (queries.starts, queries.counts, keys.starts, keys.counts), strict=True)
        return self.packed_attention(op, value, named, queries.tokens, keys.tokens)

    def lone_attention(self, op: ops.Attention, value: Value) -> Value:
        """Without a batch dim there is one row, which is packed as it stands."""
        one = [Dim(1, name="row")]
        start = self.broadcast(self.constant(0, "int32"), one)
        queries, keys = (self.broadcast(self.emit(ops.Length(dim)), one) for dim in (op.queries, op.keys))
        named = op.named([*map(self.new, value.operands)])
        named |= zip(ROWS, (start, queries, start, keys), strict=True)
        return self.packed_attention(op, value, named, op.queries, op.keys)

    def packed_attention(
        self, op: ops.Attention, value: Value, named: Mapping[str, Value], queries: Dim, keys: Dim
    ) -> Value:
        fields = op.attributes()
        fields.update(queries=queries, keys=keys, operand_names=tuple(named))
        del fields["batch"]
        packed = ops.PackedAttention(**fields, padded=(op.queries, op.keys))
        return self.emit(packed, *named.values(), *map(self.new, op.captured(value.operands)))
