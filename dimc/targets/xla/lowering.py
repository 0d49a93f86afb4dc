"""Lowers a function over capacities to pure StableHLO: its calling convention, and the frame around the rules."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from dimc.errors import DimcError
from dimc.format import portable
from dimc.format.manifest import Signature
from dimc.format.mesh import Mesh
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.formulas import Bound, Variable, formula
from dimc.ir.graph import Block, Op, Value, postorder
from dimc.targets.common.emit.code import listed, quoted
from dimc.targets.common.storage import Storage
from dimc.targets.xla.builder import OP_NAMES, HloBuilder, HloTensor

HloRule = Callable[["HloLowering", Any, Value], HloTensor | None]
RuleT = TypeVar("RuleT", bound=HloRule)
HLO_RULES: dict[type[Op], HloRule] = {}


def rule(lower: RuleT) -> RuleT:
    """Register a rule for the op class that its parameter `op` is annotated with."""
    HLO_RULES[inspect.get_annotations(lower, eval_str=True)["op"]] = lower
    return lower


class HloLowering:
    """Lowers one function. `lowering[value]` is the tensor that a value has become, its dims in any order."""

    def __init__(self, signature: Signature, body: Block, storage: Storage, mesh: Mesh | None) -> None:
        self.body = body
        self.mesh = mesh
        self.code = HloBuilder()
        self.tuples: dict[Value, Sequence[HloTensor]] = {}
        self.true_sizes: dict[DimExpr, HloTensor] = {}
        self.further_results: list[tuple[str, HloTensor]] = []
        self._signature = signature
        self._storage = storage
        self._tensors: dict[Value, HloTensor] = {}
        self._arguments: dict[str, HloTensor] = {}
        self._enter()

    def __getitem__(self, value: Value) -> HloTensor:
        return self._tensors[value]

    def operands(self, value: Value) -> list[HloTensor]:
        """Return a value's operands, each filled as its role asks along an empty static dim.

        The passes have filled the rest.
        """
        tensors = []
        for operand, roles in zip(value.operands, value.roles(), strict=True):
            tensor = self[operand]
            for dim, role in roles.items():
                tensor = tensor if role.fill is None else self.code.masked(tensor, dim, role.fill)
            tensors.append(tensor)
        return tensors

    def parameter(self, name: str) -> HloTensor:
        """The argument that holds a parameter, in the type in which it is stored."""
        buffer, _ = self._storage.places[name]
        fresh = self.code.fresh(self._storage.parameters[name].dims, buffer.dtype)
        return self._arguments.setdefault(portable.PARAMETER + name, fresh)

    def true_size(self, dim: DimExpr) -> HloTensor:
        return self.true_sizes.get(dim) or self.code.size(dim)

    def block(self, block: Block) -> list[HloTensor]:
        for value in block.values:
            try:
                self._lower(value)
            except DimcError as error:
                error.where = error.where or (str(value.location) if value.location else None)
                raise
        return [self.code.arrange(self[result], result.dims) for result in block.results]

    def _lower(self, value: Value) -> None:
        lower = next((HLO_RULES[kind] for kind in type(value.op).__mro__ if kind in HLO_RULES), None)
        if any(dim.dimension == 0 for dim in value.dims):
            self._tensors[value] = self.code.full(0, value.dtype, value.dims)
        elif not lower:
            raise DimcError(f"dim.{value.op.mnemonic} has no lowering rule for this target")
        elif result := lower(self, value.op, value):
            self._tensors[value] = result

    def function(self, messages: Sequence[str]) -> str:
        """Return the text of the function, with its further results for sizes and status."""
        code = self.code
        signature = self._signature.with_pools
        *outputs, status = self.block(self.body)
        results = [*zip((each.name for each in signature.results), outputs, strict=True)]
        results += self.further_results
        sizes = [self.true_size(dim) for _, tensor in results for dim in tensor.dims]
        shapes = code.stack(sizes or [code.constant(0, "int32")])
        results += [(portable.SHAPES, shapes), (portable.STATUS, status)]

        def described(name: str, tensor: HloTensor) -> str:
            return f"{tensor.type} {{{portable.NAME_KEY} = {quoted(name)}}}"

        arguments = self._arguments.items()
        takes = listed(f"{tensor.name}: {described(name, tensor)}" for name, tensor in arguments)
        gives = listed(described(*each) for each in results)
        checks = f"{portable.CHECKS_KEY} = [{listed(map(quoted, messages))}]"
        returned = f"{listed(each.name for _, each in results)} : {listed(each.type for _, each in results)}"
        head = f"func.func @{quoted(signature.name)}({takes}) -> ({gives}) attributes {{{checks}}} {{"
        return "\n".join([head, *code.lines, f"return {returned}", "}"])

    def _enter(self) -> None:
        """Declare the function's arguments. A dynamic dim takes its capacity from the first buffer that has it.

        The step capacity is an argument only if used.
        """
        code = self.code
        *given, step_capacity = self.body.arguments
        names = [*(each.name for each in self._signature.with_pools.arguments), portable.SHAPES]
        for name, value in zip(names, given, strict=True):
            unknown = [Variable(dim.name) if dim.is_dynamic() else max(dim.size, 1) for dim in value.dims]
            self._arguments[name] = code.fresh(value.dims, value.dtype, unknown)
            for axis, (dim, extent) in enumerate(zip(value.dims, unknown, strict=True)):
                if isinstance(extent, Variable) and dim not in code.capacities:
                    code.variables[extent] = partial(_axis_of, self._arguments[name], axis)
                    code.capacities[dim] = extent
            # No result is an argument itself, so a consumer may give the arguments static types and change no more.
            self._tensors[value] = code.emit("convert", [self._arguments[name]], code.fresh(value.dims, value.dtype))
        steps = Variable(portable.STEP_CAPACITY)
        code.capacities[step_capacity.dims[0]] = steps
        code.variables[steps] = lambda: (
            self._arguments.setdefault(portable.STEP_CAPACITY, code.fresh(step_capacity.dims, "bool")),
            0,
        )
        # A loop needs the capacities of its body's results before it has lowered that.
        for value in self.body.walk():
            if isinstance(value.op, ops.Reserve):
                code.capacities[value.op.dim] = self._bound(value.operands[0])

    def _bound(self, value: Value) -> Bound:
        """Return the formula of a capacity. Its terms are shared, so each is translated once."""
        bounds: dict[Value, Bound] = {}
        for step in postorder(value, lambda each: each.operands):
            bounds[step] = self._bound_of_step(step, [bounds[each] for each in step.operands])
        return bounds[value]

    def _bound_of_step(self, value: Value, operands: Sequence[Bound]) -> Bound:
        match value.op:
            case ops.Length(dim):
                return self.code.capacity(dim)
            case ops.Constant(number):
                return int(number.array)
            case ops.Binary(kind):
                return formula(OP_NAMES.get(kind, kind), *operands)
        raise NotImplementedError(f"{value} is no capacity")


def _axis_of(argument: HloTensor, axis: int) -> tuple[HloTensor, int]:
    return argument, axis
