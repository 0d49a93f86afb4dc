"""Lowers a function for CUDA, where one kernel computes a whole group of its small integers."""

from collections.abc import Iterable

from dimc.format.buckets import Convention
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value, postorder
from dimc.ir.traits import Trait
from dimc.targets.cuda import size_kernel
from dimc.targets.cuda.size_values import size_values
from dimc.targets.gpu.buckets import BucketLowering, BucketModuleBuilder
from dimc.targets.gpu.tiled.elements import is_source
from dimc.targets.iree.lowering.functions import ModuleBuilder

# The limits on the kernel for sizes. A dispatch takes 16 buffers, and 32 sizes and offsets.
_MOST_INPUTS = 12
_MOST_NUMBERS = 27


class CudaModuleBuilder(BucketModuleBuilder):
    def lowering(self, body: Block, convention: Convention) -> BucketLowering:
        return _GroupingLowering(self, body, convention)


class _GroupingLowering(BucketLowering):
    """A lowering that gathers small integers into groups, with one kernel for each."""

    def __init__(self, module: ModuleBuilder, body: Block, convention: Convention) -> None:
        super().__init__(module, body, convention)
        sizes = size_values(body)
        self._sizes = {block: dict.fromkeys(each for each in block.values if each in sizes) for block in body.blocks}
        self._inlined: set[Value] = set()
        self._binds = {
            block: {each.op.dim.roots[0]: each for each in block.values if isinstance(each.op, ops.Bind)}
            for block in body.blocks
        }

    def lower(self, value: Value) -> None:
        waiting = self._sizes.get(self.body.home.get(value, self.body), {})
        if value in waiting:
            self._lower_group(value, waiting)
        if value not in self._inlined:
            super().lower(value)

    def _lower_group(self, first: Value, waiting: dict[Value, None]) -> None:
        """Lower a size in one kernel with all later sizes that can be computed by now, if that saves launches."""
        group = self._ready(waiting)
        results: set[Value] = set()
        for value in reversed(group):
            users = self.body.users[value]
            # A kernel reads a view where its operand lies.
            is_viewed = any(user in results and user.op.has(Trait.VIEW) for user in users)
            if is_viewed or value in self.body.returned or not all(user in group for user in users):
                results.add(value)
        has_passes = any(isinstance(each.op, ops.Reduce | ops.Cumulate) for each in group)
        if first not in group or not (has_passes or len(results) > 1):
            del waiting[first]
            return
        self.code.location = first.location
        self.define(size_kernel.launch(self, [*group], results))
        self._inlined.update(group.keys() - results)
        for value in group:
            del waiting[value]

    def _ready(self, waiting: Iterable[Value]) -> dict[Value, None]:
        """Return the waiting values that one kernel can compute now, within its limits on operands."""
        group: dict[Value, None] = {}
        inputs: set[Value] = set()
        numbers: set[object] = set()
        for value in waiting:
            others = [each for each in value.operands if each not in group and not is_source(each)]
            extents = [dim for each in (value, *value.operands) for dim in each.dims if dim.is_dynamic()]
            sizes = [dim for each in (value, *value.operands) for dim in each.op.named_dims() if dim.is_dynamic()]
            more = {*numbers, *others, *extents, *(("size", dim) for dim in sizes)}
            fits = len(inputs.union(others)) <= _MOST_INPUTS and len(more) <= _MOST_NUMBERS
            if (
                fits
                and all(self._has_extent(dim, value) for dim in extents + sizes)
                and all(map(self._is_at_hand, others))
            ):
                group[value] = None
                inputs.update(others)
                numbers = more
        return group

    def _has_extent(self, dim: DimExpr, user: Value) -> bool:
        """Whether the host has the dim's capacity, or can work it out without the device."""
        for root in (root for root in dim.roots if root.size is None and root not in self.code.root_sizes):
            bind = self._binds[self.body.home[user]].get(root)
            if not bind or not self._is_on_host(bind.operands[0], bind):
                return False
            super().lower(bind)
        return True

    def _is_on_host(self, value: Value, bind: Value) -> bool:
        if not isinstance(bind.op, ops.Reserve):
            return self.is_fetched(value)
        steps = postorder(value, lambda each: each.operands)
        return all(self._has_extent(dim, bind) for each in steps for dim in each.op.named_dims())

    def _is_at_hand(self, value: Value) -> bool:
        is_free = isinstance(value.op, ops.Constant) or (
            isinstance(value.op, ops.Get) and value.operands[0] in self.tuples
        )
        if is_free:
            super().lower(value)
        return self.has(value)
