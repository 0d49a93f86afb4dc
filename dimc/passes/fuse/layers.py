"""Recognises the contractions that have a static weight."""

from dataclasses import dataclass, replace

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Op, Value
from dimc.ir.ops.contraction import GROUP_SIZE, SCALED_TYPES


@dataclass(frozen=True)
class Layer:
    """A matrix that all rows share, which may be block diagonal, one for each expert, or a filter for each channel."""

    dot: ops.Dot | ops.SegmentedDot
    source: Value
    weight: Value
    dims: tuple[DimExpr, ...]  # What the source calls the contracted dims.
    groups: int = 1
    by_group: tuple[Value, ...] = ()  # The scales and the zero points, if `weight` holds levels in groups.
    index: tuple[Value, ...] = ()  # The index of each row's expert, if the layer has experts.

    @property
    def factors(self) -> list[Value]:
        return [self.source, self.weight, *self.by_group]

    @property
    def experts(self) -> tuple[DimExpr, ...]:
        return (self.dot.experts,) if isinstance(self.dot, ops.SegmentedDot) else ()

    @property
    def is_partial(self) -> bool:
        return isinstance(self.dot, ops.SegmentedDot) and self.dot.is_partial

    @property
    def columns(self) -> tuple[DimExpr, ...]:
        return self.weight.type.without([*self.dot.dims, *self.experts])

    @property
    def channels(self) -> tuple[DimExpr, ...]:
        """The dim that a depthwise filter shares with its source."""
        return tuple(dim for dim in self.source.type.without(self.dims) if dim in self.columns)

    def fused(self, epilogue: Block, argmax: bool) -> Op:
        if self.channels:
            return ops.Depthwise(self.dims, self.channels[0], epilogue, **self.dot.arithmetic)
        fields = (self.dims, self.dot.dims, epilogue, argmax, self.groups)
        op = ops.FusedLinear(*fields, has_group_scales=bool(self.by_group), **self.dot.arithmetic)
        return replace(op, experts=self.experts, is_partial=self.is_partial)

    def table_of(self, value: Value) -> Value:
        """What the epilogue reads for a value. It looks up an expert's bias or scales by itself."""
        if not isinstance(value.op, ops.Gather) or (value.op.axes, value.operands[1:]) != (self.experts, self.index):
            return value
        table = value.operands[0]
        return table if set(table.dims) <= {*self.experts, *self.columns} else value


def layer_of(product: Value) -> Layer | None:
    """Match a contraction as a linear layer, which may be grouped or have experts."""
    if isinstance(product.op, ops.Merge):
        return _grouped(product.op, product.operands[0])
    if not isinstance(dot := product.op, ops.Dot | ops.SegmentedDot) or not dot.dims:
        return None
    if any(set(dim.over) & set(dot.dims) for dim in product.dims):
        return None
    if isinstance(dot, ops.SegmentedDot):
        return replace(_of_matrix(dot, *product.operands[:2]), index=product.operands[2:])
    left, right = product.operands
    shared, *_ = dot.groups(left.dims, right.dims)
    pairs = [pair for pair in ((left, right), (right, left)) if _is_static(pair[1])]
    if dot.operand_type in SCALED_TYPES:  # The factors' order says which is rounded.
        pairs = [pair for pair in pairs if pair[0] is left]
    if shared:
        pairs = [pair for pair in pairs if len(shared) == 1 and pair[1].type.without(dot.dims) == shared]
    if not pairs:
        return None
    source, weight = max(pairs, key=lambda pair: isinstance(pair[1].op, ops.ReadParameter))
    return Layer(dot, source, weight, dot.dims) if shared else _of_matrix(dot, source, weight)


def _of_matrix(dot: ops.Dot | ops.SegmentedDot, source: Value, weight: Value) -> Layer:
    dims = dot.dims
    # A square layer renames its input first. The fused op needs no such help, and siblings must see one input.
    while isinstance(rename := source.op, ops.Rename) and rename.new in dims and rename.old.is_static():
        source = source.operands[0]
        dims = tuple(rename.old if dim == rename.new else dim for dim in dims)
    weight, *by_group = _levels_in_groups(weight, dot.dims[-1]) or [weight]
    return Layer(dot, source, weight, dims, by_group=tuple(by_group))


def _levels_in_groups(weight: Value, depth: DimExpr) -> list[Value] | None:
    """The parameters of a weight that is `(levels - zero points) * scales`, as the quantize pass writes it."""
    match weight:
        case Value(ops.Merge(parts, whole), (Value(ops.Binary("mul"), (Value(ops.Binary("sub")) as steps, scales)),)):
            split, zero_points, scales = map(_before_cast, (*steps.operands, scales))
            if whole != depth or split.op != ops.Split(whole, parts) or parts[-1].size != GROUP_SIZE:
                return None
            found = [split.operands[0], scales, zero_points]
            is_aligned = scales.dims == zero_points.dims == found[0].type.replace([whole], parts[:-1]).dims
            if len(parts) == 2 and is_aligned and all(isinstance(each.op, ops.ReadParameter) for each in found):
                return found
    return None


def _before_cast(value: Value) -> Value:
    return value.operands[0] if value.op == ops.Cast("float32") and value.operands[0].dtype == "int8" else value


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
