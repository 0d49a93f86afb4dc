"""Lowers a program without ragged dims to a module that IREE compiles: the code around the rules of each op."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, ClassVar

from dimc.errors import DimcError
from dimc.format.manifest import LOOPS_KEY, Signature
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Op, Value
from dimc.ir.program import Program
from dimc.ir.traits import Trait
from dimc.targets.common.emit.code import Ssa, listed
from dimc.targets.common.emit.mlir_types import HANDLE, INDEX, ShapedType, element_type, tensor_type
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode
from dimc.targets.common.storage import Buffer, Storage
from dimc.targets.iree.lowering import entries, globals, stop_flag, work

_LOOKAHEAD = 12  # The longest chain of ops that is lowered early, so that its scalar can share a wait.

LoweringRule = Callable[["Lowering", Any, Value], SsaTensor | None]


@dataclass(frozen=True)
class LoopVariable:
    """An element of a tuple: a handle, whose axes are the element's in this order.

    With `growth`, its first axis may be wider than the element, and a loop's step appends that many timesteps to it.
    """

    handle: Ssa
    order: Sequence[int]
    growth: int | None = None


@dataclass
class ModuleBuilder:
    """What the functions of one artifact share."""

    storage: Storage
    rules: Mapping[type[Op], LoweringRule]
    new_code: Callable[[], TensorCode]
    executables: dict[str, tuple[str, str]] = field(default_factory=dict)  # The name and the text, by a kernel's body.
    # Lines of kernels that a later layer may repeat, and the count of names after them.
    fragments: dict[Hashable, tuple[Sequence[str], int]] = field(default_factory=dict)
    # For an executable, the forms that dimc's own runtime launches in its place.
    variants: dict[str, Any] = field(default_factory=dict)
    declarations: dict[str, str] = field(default_factory=dict)
    helpers: dict[str, str] = field(default_factory=dict)  # The name of each function's text.
    counters: work.Counters = field(default_factory=dict)

    has_capacities: ClassVar[bool] = False  # Whether the functions have been through the capacities pass.

    def lower(
        self,
        program: Program,
        signatures: Sequence[Signature],
        reflection: Mapping[str, str],
        taking_rows: Container[str],
    ) -> str:
        """The module's text. `reflection` is attached to the first function, where the runtime can read it.

        The functions `taking_rows` accept packed rows too, and get a second entry point.
        """
        looping = {name for name, body in program.functions.items() if _has_loop(body)}
        functions: list[str] = []
        for signature in signatures:
            name = signature.name
            keys = {} if functions else dict(reflection)
            if name in looping:
                keys[LOOPS_KEY] = "true"
            functions += self.functions(signature, program.functions[name], keys, name in taking_rows)
        functions += [f"func.func private {name}{text}" for text, name in self.helpers.items()]
        if looping:
            functions.append(stop_flag.declare())
        executables = [text for _, text in self.executables.values()]
        state = [
            globals.declare(self.storage.buffers),
            work.declare(self.counters, [name for name, _ in self.executables.values()] if self.counters else []),
        ]
        return "\n".join([*executables, *self.declarations.values(), *functions, *state])

    def functions(
        self, signature: Signature, body: Block, reflection: Mapping[str, str], takes_rows: bool
    ) -> list[str]:
        """The text of a function's entry points, and of what they call."""
        if not takes_rows:
            return [Lowering(self, body).function(signature.name, reflection)]
        shared = f"{signature.name}.body"
        handles = [HANDLE] * len(body.arguments)
        return [
            entries.padded_entry(signature, shared, reflection),
            entries.forwarding(signature.rows_entry, shared, handles, len(body.results), {}),
            Lowering(self, body).private_function(shared),
        ]


class Lowering:
    """Lowers one function. `lowering[value]` is the tensor that a value has become, its dims in any order."""

    def __init__(self, module: ModuleBuilder, body: Block) -> None:
        self.module = module
        self.body = body
        self.code = module.new_code()
        self._tensors: dict[Value, SsaTensor] = {}
        self._on_host: dict[Value, Ssa] = {}  # The scalars that the host has fetched.
        self._for_host: Sequence[Value] = ()  # Those that it needs in the present block.
        self._in_turn: Sequence[Value] = ()  # The values of that block, if they are lowered in order.
        self._state: dict[Buffer, SsaTensor] = {}  # The mutable parameters, which are loaded first of all.
        self.work = work.Work()
        # Tensors in the forms in which kernels read them, so that each form is made once.
        self.copies: dict[tuple[Ssa, Hashable], SsaTensor] = {}
        self.pools: dict[Value, SsaTensor] = {}  # The arguments that may be overwritten.
        self._pool_sizes: dict[DimExpr, list[Ssa]] = {}  # Whether each agrees with the first.
        self.tuples: dict[Value, Sequence[LoopVariable]] = {}
        self.true_sizes: dict[DimExpr, Value] = {}  # Of dims that are capacities.

    def __getitem__(self, value: Value) -> SsaTensor:
        return self._tensors[value]

    def has(self, value: Value) -> bool:
        return value in self._tensors

    def define(self, tensors: Mapping[Value, SsaTensor]) -> None:
        self._tensors |= tensors

    def following(self, value: Value) -> Sequence[Value]:
        """The later values in the same branch of the host's code. A rule may define only these beside its own."""
        return self._in_turn[self._in_turn.index(value) + 1 :] if value in self._in_turn else ()

    def operands(self, value: Value) -> list[SsaTensor]:
        return [self[operand] for operand in value.operands]

    def function(self, name: str, reflection: Mapping[str, str]) -> str:
        types = [HANDLE if self._is_pool(each) else _interface_type(each) for each in self.body.arguments]
        arguments = [*map(self.code.fresh, types)]
        with entries.function(self.code, name, arguments, len(self.body.results), reflection):
            self._run(arguments)
        return "\n".join(self.code.lines)

    def _is_pool(self, argument: Value) -> bool:
        """Whether an argument is a cache's pool, and so is updated in place."""
        return any(
            isinstance(each.op, ops.Overwrite) and each.operands[0] is argument for each in self.body.users[argument]
        )

    def private_function(self, name: str, further: Sequence[Ssa] = ()) -> str:
        """Write a function that several entry points call. It takes handles, and then the `further` arguments."""
        arguments = [self.code.fresh(HANDLE) for _ in self.body.arguments]
        with entries.function(self.code, name, [*arguments, *further], len(self.body.results), is_shared=True):
            self._run(arguments)
        return "\n".join(self.code.lines)

    def _run(self, arguments: Sequence[Ssa]) -> None:
        code = self.code
        for value, argument in zip(self.body.arguments, arguments, strict=True):
            code.location = value.location
            imported = partial(entries.imported, code, argument, _interface_type(value))
            self._tensors[value] = self._enter(value, imported() if argument.type == HANDLE else argument)
            if self._is_pool(value):  # Imported apart, since IREE would copy a tensor that is also read.
                self.pools[value] = SsaTensor(imported(consume=True), value.dims, value.dtype)
        # One check for all pools, since IREE's time grows with the branches times the values that live across them.
        for dim, agreements in self._pool_sizes.items():
            self._require_agreement(dim, reduce(Ssa.__and__, agreements))
        # IREE ends a batch of work at each import, and plans memory only within a batch.
        used = [value.op.name for value in self.body.walk() if isinstance(value.op, ops.ReadParameter)]
        buffers = [self.module.storage.places[name][0] for name in used]
        self._state = {buffer: globals.load(code, buffer) for buffer in buffers if buffer.mutable}
        entries.give(code, self.results())

    def results(self) -> list[Ssa]:
        """Lower the function's body, and return the handles of its results."""
        self.block(self.body)
        return [*self.handles(dict(enumerate(self.body.results))).values()]

    def handles(self, results: Mapping[int, Value]) -> dict[int, Ssa]:
        """Return the handles of some of the function's results.

        All are exported before the first branch, which would end IREE's batch.
        """
        exported = {at: self.code.handle(self.code.arrange(self[value], value.dims)) for at, value in results.items()}
        return {at: self._leave(results[at], handle) for at, handle in exported.items()}

    def block(self, block: Block, wanted: Sequence[Value] = (), known: Mapping[Value, Ssa] | None = None) -> list[Ssa]:
        """Lower a block's values, of which the host already has the `known`. Returns the `wanted` on the host."""
        with self.inside(block, wanted, known):
            self._in_turn = block.values
            for value in block.values:
                self.lower(value)
            return self.fetch(wanted)

    @contextmanager
    def inside(
        self, block: Block, wanted: Sequence[Value] = (), known: Mapping[Value, Ssa] | None = None
    ) -> Iterator[None]:
        """Enter a block. What is fetched or copied in it is forgotten afterwards, since it is out of scope."""
        outside = (self._on_host, self._for_host, self.work, self.copies, self.true_sizes, self._in_turn)
        self._in_turn = ()
        self.true_sizes = dict(self.true_sizes)
        self.copies = dict(self.copies)
        self.work = work.Work()
        scalars = [each.operands[0] for each in block.values if _waits_for_the_device(each.op)]
        self._on_host = {**self._on_host, **(known or {})}
        self._for_host = [*dict.fromkeys([*scalars, *wanted])]
        yield
        self.work.record(self.code, self.module.counters)
        self._on_host, self._for_host, self.work, self.copies, self.true_sizes, self._in_turn = outside

    def call(self, body: TensorCode, parameters: Sequence[Ssa], result: Ssa, arguments: Sequence[Ssa]) -> Ssa:
        """Call a function of the host's with this body. The module gets it unless it has the same one already."""
        signature = f"({listed(f'{each}: {each.type}' for each in parameters)}) -> {result.type}{entries.SHARED}"
        text = "\n".join([f"{signature} {{", *body.lines, f"return {result} : {result.type}", "}"])
        name = self.module.helpers.setdefault(text, f'@"dimc$helper.{len(self.module.helpers)}"')
        types = f"({listed(each.type for each in arguments)}) -> {result.type}"
        return self.code.value(f"func.call {name}({listed(arguments)}) : {types}", result.type)

    def holds(self, flag: Value) -> Ssa:
        return self.on_host(flag).compare("ne", 0)

    def lower(self, value: Value) -> None:
        if value in self._tensors or self.module.storage.is_read_in_panels(self.body, value):
            return
        self.code.location = value.location
        try:
            if any(dim.dimension == 0 for dim in value.dims):
                result: SsaTensor | None = self.code.arrange(self.code.literal(0, value.dtype), value.dims)
            elif type(value.op) not in self.module.rules:
                raise DimcError(f"dim.{value.op.mnemonic} has no lowering rule for this target")
            else:
                result = self.module.rules[type(value.op)](self, value.op, value)
        except DimcError as error:
            error.where = error.where or (str(value.location) if value.location else None)
            raise
        if result:
            self._tensors[value] = result

    def _enter(self, value: Value, argument: Ssa) -> SsaTensor:
        """Bind or check the sizes, which IREE does not compare, and put one element in place of an empty buffer."""
        code = self.code
        sizes = []
        for axis, dim in enumerate(value.dims):
            if dim.is_dynamic():
                size = code.value(f"tensor.dim {argument}, {code.index(axis)} : {argument.type}", INDEX)
                sizes.append(size)
                known = code.root_sizes.setdefault(dim.roots[0], size)
                if known is size:
                    code.require(size.compare("lt", 2**31), f"the size of {dim} does not fit in int32")
                elif self._is_pool(value):
                    self._pool_sizes.setdefault(dim, []).append(size.compare("eq", known))
                else:
                    self._require_agreement(dim, size.compare("eq", known))
        if self._is_pool(value) or not (is_empty := code.is_empty(value.dims)):
            return SsaTensor(argument, value.dims, value.dtype)

        def garbage() -> SsaTensor:
            return code.splat(code.constant(0, element_type(value.dtype)), value.dims, value.dtype)

        def given() -> Ssa:
            return entries.exported(code, argument, sizes)

        if any(dim.dimension == 0 for dim in value.dims):
            return garbage()
        # IREE would copy a plain tensor that comes out of a branch.
        return code.held_by(
            code.either(is_empty, HANDLE, lambda: code.handle(garbage()), given), value.dims, value.dtype
        )

    def _require_agreement(self, dim: DimExpr, agrees: Ssa) -> None:
        self.code.require(agrees, f"the arguments disagree about the size of {dim}")

    def _leave(self, value: Value, handle: Ssa) -> Ssa:
        """The result's handle, or where it is empty, one without the element of garbage."""
        code = self.code
        if isinstance(value.op, ops.Overwrite) or not (is_empty := code.is_empty(value.dims)):
            return handle

        def nothing() -> Ssa:
            return entries.empty_handle(code, [*map(code.size, value.dims)], value.dtype)

        return code.either(is_empty, HANDLE, nothing, lambda: handle)

    def load(self, buffer: Buffer) -> SsaTensor:
        return self._state.get(buffer) or globals.load(self.code, buffer)

    def fetch(self, scalars: Sequence[Value]) -> list[Ssa]:
        """Bring several scalars to the host, with one wait for the device."""
        self._for_host = [*dict.fromkeys([*self._for_host, *scalars])]
        return [*map(self.on_host, scalars)]

    def is_fetched(self, scalar: Value) -> bool:
        return scalar in self._on_host

    def on_host(self, scalar: Value) -> Ssa:
        """A scalar's value for the host's own code, which has to wait for the device to compute it.

        One wait also fetches the scalars that later checks and bindings will need, if they can be computed by now.
        """
        if scalar not in self._on_host:
            location = self.code.location
            ready = [each for each in self._for_host if each not in self._on_host and self._lower_early(each)]
            self.code.location = location
            self._on_host.update(zip(ready, self.code.to_host([*map(self.__getitem__, ready)]), strict=True))
        return self._on_host[scalar]

    def _lower_early(self, value: Value, depth: int = _LOOKAHEAD) -> bool:
        if value not in self._tensors and value not in self.tuples:
            roots = [root for dim in value.op.named_dims() for root in dim.roots if root.size is None]
            if not depth or not value.op.has(Trait.SPECULATABLE) or not all(map(self.code.root_sizes.get, roots)):
                return False
            if not all(self._lower_early(operand, depth - 1) for operand in value.operands):
                return False
            self.lower(value)
        return True


def _waits_for_the_device(op: Op) -> bool:
    return isinstance(op, ops.Bind | ops.Check | ops.Control | ops.Raise) and not isinstance(op, ops.Reserve)


def _has_loop(body: Block) -> bool:
    return any(isinstance(value.op, ops.While) for value in body.walk())


def _interface_type(value: Value) -> ShapedType:
    return tensor_type([dim.dimension for dim in value.dims], element_type(value.dtype))
