"""Fuses the two patterns that work row by row: a contraction with weights plus its epilogue, and normalisation."""

from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Op, Value
from dimc.ir.kernels import KernelTable, computes, refusal
from dimc.ir.ops.contraction import PRECISIONS
from dimc.ir.patterns import argmax_steps
from dimc.ir.types import TensorType
from dimc.passes.fuse.fusion import Fusion, Refusal
from dimc.passes.fuse.groups import Group, grow_backward, grow_forward, recomputing
from dimc.passes.fuse.layers import layer_of

_LEAST_VOCABULARY = 8192


@dataclass(frozen=True)
class _FusedOp:
    """A fused op, on values of the old function."""

    op: Op
    operands: list[Value]
    seed: Value


class FuseRows(Fusion):
    """Claims the ops of each linear layer, then those of each row reduction, and replaces each group with one op."""

    def __init__(self, old: Block, kernels: KernelTable, refusals: list[Refusal]) -> None:
        super().__init__(old, kernels, refusals)
        self._claimed: set[Value] = set()
        self._fused: dict[Value, _FusedOp] = {}
        self._argmaxes = {steps[-1]: steps for steps in map(argmax_steps, old.walk()) if steps}
        # Epilogues go first: there, an op costs no memory traffic at all.
        for find in (self.find_linear, self.find_norm):
            for value in old.walk():
                if value not in self._claimed and _suits_kernels(value):
                    find(value)

    def is_free_step(self, value: Value, kind: type[Op]) -> bool:
        """Whether the value can join the region of such an op."""
        is_free = isinstance(value.op, ops.Elementwise) and value not in self._claimed
        return is_free and computes(self.kernels, kind, value)

    def has_only_elementwise_users(self, value: Value) -> bool:
        return value not in self.old.returned and all(
            isinstance(each.op, ops.Elementwise) for each in self.old.users[value]
        )

    def find_linear(self, product: Value) -> None:
        """Claim a layer together with its epilogue and any argmax, as far as the kernel takes them."""
        if not (layer := layer_of(product)):
            return
        alone = Group([product])
        bare = _linear(alone, argmax=False)
        if reason := self.refusal(bare.op, bare.operands):
            self.note(product, "contraction with weights", reason)
            return

        def admits(value: Value) -> bool:
            # The rows that a partial product leaves out get no epilogue, so none can fill them.
            if layer.is_partial and value.op == ops.Select() and set(value.operands[0].dims).isdisjoint(layer.columns):
                return False
            return self.is_free_step(value, type(bare.op)) and set(value.dims) == set(product.dims)

        def is_accepted(group: Group, argmax: bool = False) -> bool:
            fused = _linear(group, argmax)
            return not self.refusal(fused.op, fused.operands)

        group = grow_forward(self.old, product, admits, lambda value: value.dtype in PRECISIONS) or alone
        whole = _linear(group, argmax=False)
        if reason := self.refusal(whole.op, whole.operands):
            self.note(group.result, "epilogue", reason)
            group = alone
        if self.kernels[type(bare.op)].leaves_residual(bare.op):
            group = self.without_residual(group)
        self._claimed.update(group.members)
        steps = self.argmax_of(group.result, product)
        if not is_accepted(group, argmax=bool(steps)):
            steps = []
        self._claimed.update(steps)
        larger = recomputing(self.old, group, lambda value: admits(value) and self.has_only_elementwise_users(value))
        fused = _linear(larger if is_accepted(larger) else group, argmax=bool(steps))
        self._fused[steps[0] if steps else group.result] = fused

    def without_residual(self, group: Group) -> Group:
        """The group without a last addition of a whole tensor, if a norm takes that instead."""
        *before, last = group.members
        seed = next((user for user in self.old.users[last] if isinstance(user.op, ops.Reduce)), None)
        is_residual = last.op == ops.Binary("add") and all(set(each.dims) == set(last.dims) for each in last.operands)
        if not (before and seed and is_residual) or any(last in self.old.users[each] for each in before[:-1]):
            return group
        self._claimed.update(before)
        norm, _ = self.norm_at(seed)
        return Group(before) if norm and last in norm.members else group

    def argmax_of(self, scores: Value, product: Value) -> list[Value]:
        """The steps of an argmax over a layer's columns, if nothing else needs them or its scores."""
        steps = self._argmaxes.get(scores)
        layer = layer_of(product)
        if not steps or not layer or layer.experts:
            return []
        is_along_columns = scores.type.without(steps[0].dims) == layer.columns and not layer.channels
        is_private = all(
            set(self.old.users[each]) <= set(steps) and each not in self.old.returned for each in steps[1:]
        )
        return steps if is_along_columns and is_private and self.old.home[steps[0]] is self.old.home[scores] else []

    def find_norm(self, seed: Value) -> None:
        group, reason = self.norm_at(seed)
        if group:
            self._claimed.update(group.members)
            self._fused[group.result] = _normalize(group, *seed.op.named_dims())
        elif reason:
            self.note(seed, "row reduction", reason)

    def norm_at(self, seed: Value) -> tuple[Group | None, str | None]:
        """The largest group around a reduction that the kernel takes, or else why it refuses one."""
        if not isinstance(seed.op, ops.Reduce) or len(seed.op.dims) != 1:
            return None, None
        (dim,) = seed.op.dims
        full = set(seed.operands[0].dims)
        if not _lies_last(dim, seed.operands[0]) or any(dim in other.over for other in full):
            return None, None

        def admits(value: Value) -> bool:
            if isinstance(value.op, ops.Reduce):
                is_alike = value.op.dims == (dim,) and set(value.operands[0].dims) == full
                return is_alike and value.dtype == "float32" and value not in self._claimed
            return self.is_free_step(value, ops.RowReduction) and set(value.dims) in (full, full - {dim})

        def can_end(value: Value) -> bool:
            return value.dtype in PRECISIONS

        reason = None
        # A kernel may refuse to go on to one number for each row, and still take the row before that.
        for ending in (can_end, lambda value: can_end(value) and dim in value.dims):
            if not (group := grow_forward(self.old, seed, admits, ending)):
                break
            group = grow_backward(self.old, group, admits)
            fused = _normalize(group, dim)
            types = [*(each.type for each in fused.operands), TensorType(dim.over, "int32")]
            if not (reason := refusal(self.kernels, fused.op, types)):
                return group, None
        return None, reason

    def rewrite(self, value: Value) -> Value | None:
        if not (fused := self._fused.get(value)):
            return super().rewrite(value)
        self.location = fused.seed.location
        operands = [*map(self.new, fused.operands)]
        if isinstance(fused.op, ops.RowReduction):
            dim = fused.op.dim
            operands.append(self.constant(dim.size, "int32") if dim.is_static() else self.emit(ops.Length(dim)))
        return self.emit(fused.op, *operands)


def _lies_last(dim: DimExpr, source: Value) -> bool:
    """Return whether the dim is likely to be contiguous. A mask of a vocabulary may have put that first in the type."""
    is_vocabulary = (dim.dimension or 0) >= _LEAST_VOCABULARY and all(
        each.is_dynamic() for each in source.type.without([dim])
    )
    return dim == source.dims[-1] or is_vocabulary


def _normalize(group: Group, dim: DimExpr) -> _FusedOp:
    """Make a row reduction of the group. Its operands lack the lengths."""
    return _FusedOp(ops.RowReduction(dim, group.region(group.inputs(), dim)), group.inputs(), group.result)


def _linear(group: Group, argmax: bool) -> _FusedOp:
    product, *epilogue = group.members
    layer = layer_of(product)
    assert layer
    others = [each for each in Group(epilogue).inputs() if each is not product]
    op = layer.fused(group.region([product, *others]), argmax)
    return _FusedOp(op, [*layer.factors, *map(layer.table_of, others), *layer.index], product)


def _suits_kernels(value: Value) -> bool:
    return value.dtype == "float32" and all(dim.dimension != 0 for each in value.operands for dim in each.dims)


def why_not_linear(product: Value) -> str:
    """Say why a contraction that is left after this pass is no linear layer."""
    if product.dtype != "float32":
        return "its sums are not in float32"
    if layer_of(product):
        return "no kernel takes it"
    if not any(all(dim.is_static() for dim in operand.dims) for operand in product.operands[:2]):
        return "neither side is a matrix of static size"
    return "its sides share a dim that stays, or it contracts the rows of a ragged dim"
