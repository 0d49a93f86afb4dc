"""Merges linear layers that read one input and feed attention (Q, K and V) into one wider layer.

Attention reads a slice of the wide result in place, and so do a rotary encoding and an append on the way there. For
other users, merging would add copies.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.kernels import KernelTable
from dimc.ir.traits import Trait
from dimc.passes.fuse.fusion import Fusion, Refusal

_MOST_STEPS = 4  # Between a layer and the attention that it feeds, views aside.


class MergeSiblings(Fusion):
    """Replaces each set of siblings with one layer over their concatenated weights, and slices of its result."""

    def __init__(self, old: Block, kernels: KernelTable, refusals: list[Refusal]) -> None:
        super().__init__(old, kernels, refusals)
        by_key: dict[Hashable, list[Value]] = defaultdict(list)
        for value in old.walk():
            if (key := _merge_key(value)) and self.feeds_attention(value):
                by_key[old.home[value], key].append(value)
        self._siblings = {value: siblings for siblings in by_key.values() if len(siblings) > 1 for value in siblings}

    def feeds_attention(self, value: Value, steps: int = _MOST_STEPS) -> bool:
        def leads_there(user: Value) -> bool:
            if user.op.has(Trait.VIEW):
                return self.feeds_attention(user, steps)
            if isinstance(user.op, ops.Elementwise | ops.Gather | ops.Append):
                return steps > 0 and self.feeds_attention(user, steps - 1)
            return isinstance(user.op, ops.AnyAttention | ops.Overwrite)

        return any(map(leads_there, self.old.users[value]))

    def rewrite(self, value: Value) -> Value | None:
        if value not in self._siblings:
            return super().rewrite(value)
        if value not in self.replacements:
            self.merge(self._siblings[value])
        return None

    def merge(self, siblings: Sequence[Value]) -> None:
        """Emit one wide layer, and a slice of it for each of the siblings."""
        first = siblings[0]
        parts = tuple(_columns(layer)[0] for layer in siblings)
        depth_axis = _depth_axis(first)
        whole = DimExpr(sum(part.size for part in parts), name="merged")
        joined = []
        for parameters in zip(*(layer.operands[1:] for layer in siblings), strict=True):
            pieces = [self.emit(parameter.op) for parameter in parameters]
            if pieces[0].dims != _columns(first):  # The layers may have different names for a matrix's depth.
                depth = pieces[0].dims[depth_axis]
                pieces = [
                    each
                    if each.dims[depth_axis] == depth
                    else self.emit(ops.Rename(each.dims[depth_axis], depth), each)
                    for each in pieces
                ]
            joined.append(self.emit(ops.Concat(parts, whole), *pieces))
        wide = self.emit(first.op, self.new(first.operands[0]), *joined)
        start = 0
        for layer, part in zip(siblings, parts, strict=True):
            self.replacements[layer] = self.emit(ops.Slice(whole, part, start), wide)
            start += part.size


def _columns(layer: Value) -> tuple[DimExpr, ...]:
    assert isinstance(layer.op, ops.FusedLinear)
    return tuple(layer.operands[1].type.without(layer.op.weight_dims))


def _depth_axis(layer: Value) -> int:
    assert isinstance(layer.op, ops.FusedLinear)
    return layer.operands[1].dims.index(layer.op.weight_dims[0])


def _merge_key(layer: Value) -> Hashable:
    """What siblings have in common; None unless the layer's weight and all that its epilogue reads are parameters."""
    if not isinstance(layer.op, ops.FusedLinear) or len(layer.op.dims) != 1 or layer.op.argmax or layer.op.groups > 1:
        return None
    source, weight, *others = layer.operands
    captured = layer.op.captured(layer.operands)
    columns = _columns(layer)
    if not columns or any(other.dims != columns for other in captured):
        return None
    if not all(isinstance(each.op, ops.ReadParameter) for each in (weight, *others)):
        return None
    epilogue = layer.op.epilogue
    steps = tuple((step.op, *map(epilogue.position.get, step.operands)) for step in epilogue.values)
    dtypes = tuple(each.dtype for each in (weight, *others))
    layout = _depth_axis(layer), columns[1:]
    return source, layer.op.dims, layout, layer.op.operand_type, layer.op.has_group_scales, dtypes, steps
