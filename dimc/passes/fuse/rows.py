"""Fuses the two patterns that work row by row: a contraction with weights plus its tail, and normalisation."""

from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.graph import Block, Value
from dimc.ir.patterns import argmax_steps
from dimc.ir.rewrite import Rewriter
from dimc.passes.fuse.groups import Group, grow_backward, grow_forward, recomputing

# These need guards that only the StableHLO lowering has.
_UNFUSED = (ops.Binary("pow"), ops.Binary("rem"), ops.Unary("sin"), ops.Unary("cos"))
# A shorter row that is only reduced does not repay a kernel of its own.
_LONG_ROW = 64
_FEWEST_CHANNELS = 8


class FuseRows(Rewriter):
    def __init__(self, old: Block) -> None:
        super().__init__(old)
        self._claimed: set[Value] = set()
        self._linears: dict[Value, Group] = {}
        self._norms: dict[Value, tuple[Group, Dim]] = {}
        self._argmaxes = {steps[-1]: steps for steps in map(argmax_steps, old.walk()) if steps}
        # Tails go first: there, an op costs no memory traffic at all.
        for find in (self.find_linear, self.find_norm):
            for value in old.walk():
                if value not in self._claimed and _suits_kernels(value):
                    find(value)

    def is_free_elementwise(self, value: Value) -> bool:
        is_plain = isinstance(value.op, ops.Elementwise) and not isinstance(value.op, ops.Cast)
        dtypes = {each.dtype for each in (value, *value.operands)}
        return is_plain and value.op not in _UNFUSED and dtypes <= {"float32", "bool"} and value not in self._claimed

    def is_passing(self, value: Value) -> bool:
        """Whether nothing but elementwise ops needs the value."""
        return value not in self.old.returned and all(
            isinstance(each.op, ops.Elementwise) for each in self.old.users[value]
        )

    def find_linear(self, product: Value) -> None:
        if not _source_and_weight(product):
            return

        def admits(value: Value) -> bool:
            return self.is_free_elementwise(value) and set(value.dims) == set(product.dims)

        group = grow_forward(self.old, product, admits, lambda value: value.dtype == "float32")
        if not group or any(value.dtype != "float32" for value in group.inputs()):
            group = Group([product])
        self._claimed.update(group.members)
        steps = self.argmax_of(group.result, product) or [group.result]
        self._claimed.update(steps)
        self._linears[steps[0]] = recomputing(self.old, group, lambda value: admits(value) and self.is_passing(value))

    def argmax_of(self, scores: Value, product: Value) -> list[Value] | None:
        """The steps of an argmax over a layer's columns, if nothing else needs them or its scores."""
        steps, operands = self._argmaxes.get(scores), _source_and_weight(product)
        if not steps or not operands or not isinstance(product.op, ops.Dot):
            return None
        columns = operands[1].type.without(product.op.dims)
        is_along_columns = scores.type.without(steps[0].dims) == columns and columns[0] not in operands[0].dims
        is_private = all(
            set(self.old.users[each]) <= set(steps) and each not in self.old.returned for each in steps[1:]
        )
        return steps if is_along_columns and is_private and self.old.home[steps[0]] is self.old.home[scores] else None

    def find_norm(self, seed: Value) -> None:
        if not isinstance(seed.op, ops.Reduce) or len(seed.op.dims) != 1:
            return
        (dim,), full = seed.op.dims, set(seed.operands[0].dims)
        if dim != seed.operands[0].dims[-1] or any(dim in other.over for other in full):
            return

        def admits(value: Value) -> bool:
            if isinstance(value.op, ops.Reduce):
                is_alike = value.op.dims == (dim,) and set(value.operands[0].dims) == full
                return is_alike and value.dtype == "float32" and value not in self._claimed
            return self.is_free_elementwise(value) and set(value.dims) in (full, full - {dim})

        def can_end(value: Value) -> bool:
            return value.dtype == "float32" and (dim in value.dims or (dim.dimension or 0) >= _LONG_ROW)

        group = grow_forward(self.old, seed, admits, can_end)
        group = group and grow_backward(self.old, group, admits)
        if group and all(value.dtype == "float32" for value in group.inputs()):
            self._claimed.update(group.members)
            self._norms[group.result] = group, dim

    def rewrite(self, value: Value) -> Value | None:
        if value in self._linears:
            return self.linear(self._linears[value], argmax=value is not self._linears[value].result)
        if value in self._norms:
            group, dim = self._norms[value]
            inputs = {each: self.new(each) for each in group.inputs()}
            lengths = self.constant(dim.size, "int32") if dim.is_static() else self.emit(ops.Length(dim))
            return self.emit(ops.Normalize(dim, group.region(inputs, dim)), *inputs.values(), lengths)
        return super().rewrite(value)

    def linear(self, group: Group, argmax: bool) -> Value:
        product, *tail = group.members
        operands = _source_and_weight(product)
        assert operands and isinstance(product.op, ops.Dot)
        self.location = product.location
        (source, weight), dims = operands, product.op.dims
        others = {each: self.new(each) for each in Group(tail).inputs() if each is not product}
        region = group.region({product: product, **others})
        if channels := [dim for dim in source.type.without(dims) if dim in weight.dims]:
            return self.emit(
                ops.Depthwise(dims, channels[0], region), self.new(source), self.new(weight), *others.values()
            )
        # A square layer renames its input first. The fused op needs no such help, and siblings must see one input.
        while isinstance(rename := source.op, ops.Rename) and rename.new in dims and rename.old.is_static():
            source, dims = source.operands[0], tuple(rename.old if dim == rename.new else dim for dim in dims)
        return self.emit(
            ops.Linear(dims, product.op.dims, region, argmax), self.new(source), self.new(weight), *others.values()
        )


def _suits_kernels(value: Value) -> bool:
    return value.dtype == "float32" and all(dim.dimension != 0 for each in value.operands for dim in each.dims)


def _source_and_weight(product: Value) -> tuple[Value, Value] | None:
    """The operands of a contraction of which one side is static: a matrix that all rows share, or a filter for
    each channel."""
    if not isinstance(product.op, ops.Dot) or not product.op.dims:
        return None
    left, right = product.operands
    shared, *_ = product.op.groups(left.dims, right.dims)
    if any(set(dim.over) & set(product.op.dims) for dim in product.dims):
        return None
    pairs = [pair for pair in ((left, right), (right, left)) if all(dim.is_static() for dim in pair[1].dims)]
    if shared:
        is_wide = len(shared) == 1 and (shared[0].dimension or 0) >= _FEWEST_CHANNELS
        pairs = [pair for pair in pairs if is_wide and pair[1].type.without(product.op.dims) == shared]
    return max(pairs, key=lambda pair: isinstance(pair[1].op, ops.Parameter), default=None)


def why_not_linear(product: Value) -> str:
    """Of a contraction that is left after this pass."""
    if product.dtype != "float32":
        return "it is not in float32"
    if not any(all(dim.is_static() for dim in operand.dims) for operand in product.operands[:2]):
        return "neither side is a matrix of static size"
    return "its sides share a dim that stays, or it contracts the rows of a ragged dim"
