"""Recognises the contractions that have a static weight."""

from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Op, Value


@dataclass(frozen=True)
class Layer:
    """A matrix that all rows share, which may be block diagonal, or a filter for each channel."""

    dot: ops.Dot
    source: Value
    weight: Value
    dims: tuple[DimExpr, ...]  # What the source calls the contracted dims.
    groups: int = 1

    @property
    def columns(self) -> tuple[DimExpr, ...]:
        return self.weight.type.without(self.dot.dims)

    @property
    def channels(self) -> tuple[DimExpr, ...]:
        """The dim that a depthwise filter shares with its source."""
        return tuple(dim for dim in self.source.type.without(self.dims) if dim in self.columns)

    def fused(self, epilogue: Block, argmax: bool) -> Op:
        if self.channels:
            return ops.Depthwise(self.dims, self.channels[0], epilogue, **self.dot.arithmetic)
        return ops.FusedLinear(self.dims, self.dot.dims, epilogue, argmax, self.groups, **self.dot.arithmetic)


def layer_of(product: Value) -> Layer | None:
    if isinstance(product.op, ops.Merge):
        return _grouped(product.op, product.operands[0])
    if not isinstance(dot := product.op, ops.Dot) or not dot.dims:
        return None
    left, right = product.operands
    shared, *_ = dot.groups(left.dims, right.dims)
    if any(set(dim.over) & set(dot.dims) for dim in product.dims):
        return None
    pairs = [pair for pair in ((left, right), (right, left)) if _is_static(pair[1])]
    if shared:
        pairs = [pair for pair in pairs if len(shared) == 1 and pair[1].type.without(dot.dims) == shared]
    if not pairs:
        return None
    source, weight = max(pairs, key=lambda pair: isinstance(pair[1].op, ops.ReadParameter))
    dims = dot.dims
    # A square layer renames its input first. The fused op needs no such help, and siblings must see one input.
    while not shared and isinstance(rename := source.op, ops.Rename) and rename.new in dims and rename.old.is_static():
        source = source.operands[0]
        dims = tuple(rename.old if dim == rename.new else dim for dim in dims)
    return Layer(dot, source, weight, dims)


def _grouped(merge: ops.Merge, product: Value) -> Layer | None:
    """A product for each group, between a split of the input's features and a merge of the result's."""
    match product:
        case Value(ops.Dot(dims) as dot, (Value(ops.Split(features, parts), (source,)), by_group)) if dims:
            if by_group.op != ops.Split(merge.whole, merge.parts) or parts != (*merge.parts[:1], dims[-1]):
                return None
            layer = Layer(dot, source, by_group.operands[0], (*dims[:-1], features), parts[0].size)
            is_ragged_over_them = any(set(dim.over) & set(dims) for dim in product.dims)
            if (
                _is_static(by_group)
                and layer.columns == (merge.whole,)
                and not layer.channels
                and not is_ragged_over_them
            ):
                return layer
    return None


def _is_static(value: Value) -> bool:
    return all(dim.is_static() for dim in value.dims)
