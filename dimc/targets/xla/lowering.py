"""Lowers a function without ragged dims to pure StableHLO: its calling convention, and the frame around the rules."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

from dimc.errors import DimcError
from dimc.format import portable
from dimc.format.caches import BY_ROW, PAGE_FRAMES
from dimc.format.manifest import Signature
from dimc.format.mesh import Mesh
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Op, Value
from dimc.targets.common.emit.code import listed, quoted
from dimc.targets.common.storage import Storage
from dimc.targets.xla.bounds.analysis import ROOM, find_bounds
from dimc.targets.xla.bounds.formulas import Variable, times
from dimc.targets.xla.bounds.intervals import Interval
from dimc.targets.xla.builder import HloBuilder, HloTensor

HloRule = Callable[["HloLowering", Any, Value], HloTensor | None]
RuleT = TypeVar("RuleT", bound=HloRule)
HLO_RULES: dict[type[Op], HloRule] = {}


def rule(lower: RuleT) -> RuleT:
    """Registers a rule for the op class that its parameter `op` is annotated with."""
    HLO_RULES[inspect.get_annotations(lower, eval_str=True)["op"]] = lower
    return lower


class HloLowering:
    """Lowers one function. `lowering[value]` is the tensor that a value has become, its dims in any order."""

    def __init__(self, signature: Signature, body: Block, storage: Storage, mesh: Mesh | None) -> None:
        self.body = body
        self.mesh = mesh
        self.code = HloBuilder()
        # 0, or the number of the first check that has failed.
        self.status = self.code.constant(0, "int32")
        self.tuples: dict[Value, Sequence[HloTensor]] = {}
        self.further_results: list[tuple[str, HloTensor]] = []
        self._signature = signature
        self._storage = storage
        self._tensors: dict[Value, HloTensor] = {}
        self._messages: dict[str, int] = {}
        self._arguments: dict[str, HloTensor] = {}
        self._inputs = self._enter()
        self.bounds = find_bounds(body, self.code.bounds, self._known_arguments())

    def __getitem__(self, value: Value) -> HloTensor:
        return self._tensors[value]

    def operands(self, value: Value) -> list[HloTensor]:
        """Each with what its role asks for beyond the size of a dim. The mask pass has filled the rest."""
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

    @property
    def is_fine(self) -> HloTensor:
        return self.code.compare("eq", self.status, 0)

    def check(self, holds: HloTensor, message: str) -> None:
        number = self._messages.setdefault(message, len(self._messages) + 1)
        fails_first = self.code.map("and", self.is_fine, self.code.map("not", holds))
        self.status = self.code.select(fails_first, number, self.status)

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

    def function(self) -> str:
        code = self.code
        signature = self._signature.with_pools
        results = [*zip((each.name for each in signature.results), self.block(self.body), strict=True)]
        results += self.further_results
        sizes = [code.size(dim) for _, tensor in results for dim in tensor.dims]
        shapes = code.stack(sizes or [code.constant(0, "int32")])
        results += [(portable.SHAPES, shapes), (portable.STATUS, self.status)]

        def described(name: str, tensor: HloTensor) -> str:
            return f"{tensor.type} {{{portable.NAME_KEY} = {quoted(name)}}}"

        arguments = [*self._inputs, *self._arguments.items()]
        takes = listed(f"{tensor.name}: {described(name, tensor)}" for name, tensor in arguments)
        gives = listed(described(*each) for each in results)
        checks = f"{portable.CHECKS_KEY} = [{listed(map(quoted, self._messages))}]"
        returned = f"{listed(each.name for _, each in results)} : {listed(each.type for _, each in results)}"
        head = f"func.func @{quoted(signature.name)}({takes}) -> ({gives}) attributes {{{checks}}} {{"
        return "\n".join([head, *code.lines, f"return {returned}", "}"])

    def _enter(self) -> list[tuple[str, HloTensor]]:
        """A dynamic dim takes its capacity from the first buffer that has it, and its size from the true shapes."""
        code = self.code
        count = sum(len(each.dims) for each in self.body.arguments)
        shapes = code.fresh([DimExpr(max(count, 1))], "int32")
        self._arguments[portable.SHAPES] = shapes
        code.variables[ROOM] = lambda: (self._room, 0)
        inputs = []
        offset = 0
        for info, value in zip(self._signature.with_pools.arguments, self.body.arguments, strict=True):
            unknown = [Variable(dim.name) if dim.is_dynamic() else max(dim.size, 1) for dim in value.dims]
            argument = code.fresh(value.dims, value.dtype, unknown)
            for axis, (dim, extent) in enumerate(zip(value.dims, unknown, strict=True)):
                if isinstance(extent, Variable) and dim.root and dim.root not in code.sizes:
                    code.variables[extent] = partial(_axis_of, argument, axis)
                    size = code.window(shapes, [offset + axis], code.fresh([DimExpr(1)], "int32"))
                    code.bind(dim.root, code.reshape(size, []), extent)
            # No result is an argument itself, so a consumer may give the arguments static types and change no more.
            self._tensors[value] = code.emit("convert", [argument], code.fresh(value.dims, value.dtype))
            inputs.append((info.name, argument))
            offset += len(value.dims)
        return inputs

    @cached_property
    def _room(self) -> HloTensor:
        return self._arguments.setdefault(portable.ROOM, self.code.fresh([DimExpr()], "bool", [ROOM]))

    def _known_arguments(self) -> dict[Value, Interval]:
        """A stream lies within its row of the page table, unless its older pages are freed."""
        if not any(cache.is_paged and cache.keep is None for cache in self._signature.caches):
            return {}
        position, *_, pages = self.body.arguments[len(self._signature.inputs) :][: len(BY_ROW) + 1]
        return {position: Interval(0, times(self.code.bounds[pages.dims[1].roots[0]], PAGE_FRAMES))}


def _axis_of(argument: HloTensor, axis: int) -> tuple[HloTensor, int]:
    return argument, axis
