"""Capacities for the xla target, where all of them must follow from the shapes of a function's arguments."""

from collections.abc import Sequence

from dimc.format import portable
from dimc.format.manifest import Signature
from dimc.format.mesh import Mesh
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.formulas import UNBOUNDED, Variable, without
from dimc.ir.graph import Block, Value
from dimc.ir.types import TensorType
from dimc.passes.capacities.analysis import STEP_CAPACITY, find_bounds, stream_positions
from dimc.passes.capacities.rewriting import Capacities


def with_portable_capacities(function: Block, signature: Signature, mesh: Mesh | None) -> tuple[Block, list[str]]:
    """Rewrite a function over capacities, and return it with the messages of its checks.

    The new function also takes the arguments' true shapes, and a vector whose length is the capacity for loops' steps.
    Its last result is the status of its checks.
    """
    rewriter = _PortableCapacities(function, signature, mesh)
    return rewriter.run(), [*rewriter.messages]


class _PortableCapacities(Capacities):
    def __init__(self, old: Block, signature: Signature, mesh: Mesh | None) -> None:
        super().__init__(old)
        self._signature = signature
        self._mesh = mesh

    def enter(self) -> None:
        axes = [dim for argument in self.old.arguments for dim in argument.dims]
        shapes = self.argument(TensorType((DimExpr(max(len(axes), 1)),), "int32"))
        self.variables[STEP_CAPACITY] = DimExpr(name=STEP_CAPACITY.name)
        self.argument(TensorType((self.variables[STEP_CAPACITY],), "bool"))
        for dim in dict.fromkeys(dim for dim in axes if dim.is_dynamic()):
            size = self.emit(ops.Gather(shapes.dims), shapes, self.constant(axes.index(dim), "int32"))
            self.adopt(dim, Variable(dim.name), size)
        self._binds = find_bounds(self.old, self.bounds, stream_positions(self.old, self._signature, self.bounds))

    def bind(self, dim: DimExpr, value: Value) -> None:
        size = self.new(value.operands[0])
        bound = self._binds[value]
        with_any_steps = without(bound, STEP_CAPACITY)
        if with_any_steps != UNBOUNDED:
            self.check_bound(dim, size, with_any_steps)
        if with_any_steps != bound:
            self.check_bound(dim, size, bound, portable.OUT_OF_STEPS)
        self.bind_within(dim, self.unless_failed(size), bound)

    def shared_status(self) -> Value:
        """Share the status among all ranks, since one that left a loop alone would leave the others waiting."""
        if not self._mesh or not self.may_have_failed:
            return self.status
        return self.emit(ops.Collective("max", tuple(range(len(self._mesh.sizes)))), self.status)

    def rewrite(self, value: Value) -> Value | None:
        if isinstance(value.op, ops.Collective | ops.Print):
            self.declare_sizes(value.operands[0].dims)
        return super().rewrite(value)

    def leave(self, results: Sequence[Value]) -> list[Value]:
        self.declare_sizes([dim for result in self.old.results for dim in result.dims])
        return [*results, self.status]
