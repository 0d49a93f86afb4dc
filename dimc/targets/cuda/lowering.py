"""Lowers functions over capacities, each with its entry point for buckets and those that stock IREE calls."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from dimc.format.buckets import Convention
from dimc.format.manifest import Signature
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.traits import Trait
from dimc.ir.uses import exclusive_work
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import HANDLE, I32
from dimc.targets.cuda import entries, size_kernel
from dimc.targets.cuda.size_values import size_values
from dimc.targets.gpu.tiled.elements import is_source
from dimc.targets.iree.lowering.entries import empty_handle
from dimc.targets.iree.lowering.functions import Lowering, ModuleBuilder

# Of the kernel for sizes. A dispatch takes 16 buffers, and 32 sizes and offsets.
_MOST_INPUTS = 12
_MOST_NUMBERS = 27


@dataclass
class BucketModuleBuilder(ModuleBuilder):
    conventions: Mapping[str, Convention] = field(default_factory=dict)

    has_capacities = True

    def functions(
        self, signature: Signature, body: Block, reflection: Mapping[str, str], takes_rows: bool
    ) -> list[str]:
        convention = self.conventions[signature.name]
        lowered = _BucketLowering(self, body, convention).shared_body(entries.body_name(signature))
        return [*entries.of(signature, body, convention, reflection, takes_rows), lowered]


class _BucketLowering(Lowering):
    """It computes small integers in groups, and leaves out the work for a result that the caller does not want."""

    def __init__(self, module: ModuleBuilder, body: Block, convention: Convention) -> None:
        super().__init__(module, body)
        self._skipped = self.code.fresh(I32)
        self._tails = exclusive_work(body, convention.optional)
        sizes = size_values(body)
        self._sizes = {block: dict.fromkeys(each for each in block.values if each in sizes) for block in body.blocks}
        self._inlined: set[Value] = set()
        self._binds = {
            block: {each.op.dim.roots[0]: each for each in block.values if isinstance(each.op, ops.Bind)}
            for block in body.blocks
        }

    def shared_body(self, name: str) -> str:
        return self.private_function(name, [self._skipped])

    def results(self) -> list[Ssa]:
        body = self.body
        later = {value for tail in self._tails.values() for value in tail}
        self.block(Block((), tuple(value for value in body.values if value not in later), ()))
        handles = self.handles({at: value for at, value in enumerate(body.results) if at not in self._tails})
        for position, tail in self._tails.items():
            handles[position] = self._unless_skipped(position, tail)
        return [handles[position] for position in sorted(handles)]

    def _unless_skipped(self, position: int, tail: Sequence[Value]) -> Ssa:
        result = self.body.results[position]

        def nothing() -> Ssa:
            shape = [self.code.index(0) if dim.is_dynamic() else dim.size for dim in result.dims]
            return empty_handle(self.code, shape, result.dtype)

        def computed() -> Ssa:
            self.block(Block((), tuple(tail), ()))
            return self.handles({position: result})[position]

        is_skipped = (self._skipped & self._skipped.like(1 << position)).compare("ne", 0)
        return self.code.either(is_skipped, HANDLE, nothing, computed)

    def lower(self, value: Value) -> None:
        waiting = self._sizes.get(self.body.home.get(value, self.body), {})
        if value in waiting:
            self._lower_group(value, waiting)
        if value not in self._inlined:
            super().lower(value)

    def _lower_group(self, first: Value, waiting: dict[Value, None]) -> None:
        """With all later sizes that can be computed by now, unless IREE's own kernels would be no more."""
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
        group: dict[Value, None] = {}
        inputs: set[Value] = set()
        numbers: set[object] = set()
        for value in waiting:
            others = [each for each in value.operands if each not in group and not is_source(each)]
            widths = [dim for each in (value, *value.operands) for dim in each.dims if dim.is_dynamic()]
            sizes = [dim for each in (value, *value.operands) for dim in each.op.named_dims() if dim.is_dynamic()]
            more = {*numbers, *others, *widths, *(("size", dim) for dim in sizes)}
            fits = len(inputs.union(others)) <= _MOST_INPUTS and len(more) <= _MOST_NUMBERS
            if (
                fits
                and all(self._has_width(dim, value) for dim in widths + sizes)
                and all(map(self._is_at_hand, others))
            ):
                group[value] = None
                inputs.update(others)
                numbers = more
        return group

    def _has_width(self, dim: DimExpr, user: Value) -> bool:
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
        widths = (self._has_width(dim, bind) for dim in value.op.named_dims())
        return all(widths) and all(self._is_on_host(each, bind) for each in value.operands)

    def _is_at_hand(self, value: Value) -> bool:
        is_free = isinstance(value.op, ops.Constant) or (
            isinstance(value.op, ops.Get) and value.operands[0] in self.tuples
        )
        if is_free:
            super().lower(value)
        return self.has(value)
