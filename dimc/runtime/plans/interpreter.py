"""Runs the host's code of a launch plan without a device. It only collects commands, until it needs an answer.

The interpreter's state is a value, and has no allocator: a register dies at its last use, and an allocation takes the
first gap between those that live registers point to. So equal states lead to equal commands, and a loop comes back to
a state that it has had.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from dimc.format.dtypes import Array
from dimc.format.launch_plan import HostBlock, Instruction
from dimc.runtime.plans.arithmetic import computed, signed
from dimc.runtime.plans.commands import (
    Allocation,
    Command,
    Copy,
    Download,
    Fill,
    Handle,
    Launch,
    Pointer,
    Space,
    WriteWeights,
    aligned,
)
from dimc.runtime.plans.liveness import liveness


class Returned(NamedTuple):
    results: tuple[Handle, ...]


class Refused(NamedTuple):
    message: str


class HostRequest(NamedTuple):
    """Says that the host's code has stopped for something that the runtime must do.

    `name` is an import that is to be called with the `arguments`, or "read" to wait for a download, or "print". The
    arguments of a print are a label, a tensor, and its bytes.
    """

    name: str
    arguments: tuple[Any, ...] = ()


class PendingBytes(NamedTuple):
    """Bytes that a download is yet to write. `offset` is into the outbox, but in a `HostState` into the answer."""

    offset: int
    size: int


class HostState(NamedTuple):
    """Where the host's code has paused.

    `frames` are each a function, a block, an instruction's number and the registers.
    """

    frames: tuple[tuple[str, int, int, tuple[tuple[int, Any], ...]], ...]
    stores: tuple[tuple[str, Any], ...] = ()
    staged: tuple[tuple[Pointer, bytes | PendingBytes], ...] = ()


@dataclass(frozen=True)
class Stretch:
    """The commands between two waits. The `answer`, which is parts of the outbox, decides how the code goes on."""

    commands: Sequence[Command]
    arena_size: int
    outbox_size: int
    answer: Sequence[PendingBytes]
    ending: Returned | Refused | HostRequest
    state: HostState


@dataclass
class _Frame:
    function: str
    block: int
    position: int
    registers: dict[int, Any]


@dataclass
class HostProgram:
    """The host's code of a launch plan, with its globals. `coordinates` are a rank's on its mesh."""

    functions: Mapping[str, Sequence[HostBlock]]
    coordinates: Sequence[int] = ()
    globals: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        functions = self.functions
        self.liveness = cache(lambda name: liveness(functions[name]))

    def allocations(self) -> set[Allocation]:
        """The allocations of the weights and the state."""
        return _allocations(self.globals.values())

    def start(self, function: str, arguments: Sequence[Any]) -> HostState:
        return HostState(((function, 0, 0, tuple(zip(self.functions[function][0].arguments, arguments, strict=True))),))


def _allocations(values: Iterable[Any]) -> set[Allocation]:
    pointers = (each.pointer if type(each) is Handle else each for each in values)
    return {each.allocation for each in pointers if type(each) is Pointer}


class HostInterpreter:
    """Runs the host's code from a state, given the answer that this waited for, up to the next wait."""

    def __init__(self, program: HostProgram, state: HostState, answer: bytes = b"") -> None:
        self._program = program
        self._frames = [_Frame(name, block, at, dict(registers)) for name, block, at, registers in state.frames]
        self.stores = dict(state.stores)
        self._staged: dict[Pointer, bytes | PendingBytes] = {
            pointer: answer[each.offset :][: each.size] if isinstance(each, PendingBytes) else each
            for pointer, each in state.staged
        }
        self.commands: list[Command] = []
        self._arena_size = max((each.start + each.size for each in self._live(Space.ARENA)), default=0)
        self._outbox_size = 0

    def run(self) -> Stretch:
        ending = None
        while ending is None:
            frame = self._frames[-1]
            ending = self._execute(frame, self._instruction(frame))
        frames = [
            (each.function, each.block, each.position, tuple(sorted(each.registers.items()))) for each in self._frames
        ]
        live = self._live(Space.STAGING)
        staged = {pointer: each for pointer, each in sorted(self._staged.items()) if pointer.allocation in live}
        answer = {pointer: each for pointer, each in staged.items() if isinstance(each, PendingBytes)}
        offsets = accumulate((each.size for each in answer.values()), initial=0)
        staged |= {pointer: each._replace(offset=next(offsets)) for pointer, each in answer.items()}
        state = HostState(tuple(frames), tuple(self.stores.items()), tuple(staged.items()))
        return Stretch(self.commands, self._arena_size, self._outbox_size, [*answer.values()], ending, state)

    def _instruction(self, frame: _Frame) -> Instruction:
        return self._program.functions[frame.function][frame.block].instructions[frame.position]

    def _execute(self, frame: _Frame, instruction: Instruction) -> Returned | Refused | HostRequest | None:
        """Execute one instruction, and return the reason if the program has to stop there."""
        name, _, registers, *attributes = instruction
        operands = [frame.registers[each] for each in registers]
        match name:
            case "jump":
                self._enter(frame, attributes[0], operands)
            case "branch":
                count = len(self._program.functions[frame.function][attributes[0]].arguments)
                is_taken, *others = operands
                self._enter(frame, attributes[not is_taken], others[:count] if is_taken else others[count:])
            case "call":
                self._frames.append(_Frame(attributes[0], 0, 0, {}))
                self._enter(self._frames[-1], 0, operands)
                self._drop_dead(frame)
            case "return" if len(self._frames) > 1:
                self._frames.pop()
                self._finish(self._frames[-1], operands)
            case "return":
                return self.returned(operands)
            case "check" if operands[0]:
                return Refused(attributes[0])
            case "read":
                return self._read(frame, operands[0].advanced(operands[1]), attributes[0] // 8)
            case "print":
                self._finish(frame, [])
                return HostRequest("print", (attributes[0], operands[0], self._staged.get(operands[0].pointer, b"")))
            case "import" if attributes[0] != "coordinate":
                self._finish(frame, operands[2:3])  # A collective fills its third argument.
                return HostRequest(attributes[0], tuple(operands))
            case _:
                self._finish(frame, self.results(name, operands, attributes))
        return None

    def _enter(self, frame: _Frame, block: int, arguments: Sequence[Any]) -> None:
        registers = {each: frame.registers[each] for each in self._program.liveness(frame.function).needed[block]}
        registers |= zip(self._program.functions[frame.function][block].arguments, arguments, strict=True)
        frame.block = block
        frame.position = 0
        frame.registers = registers

    def _finish(self, frame: _Frame, results: Sequence[Any]) -> None:
        frame.registers |= zip(self._instruction(frame)[1], results, strict=True)
        self._drop_dead(frame)
        frame.position += 1

    def _drop_dead(self, frame: _Frame) -> None:
        for register in self._program.liveness(frame.function).dying[frame.block][frame.position]:
            frame.registers.pop(register, None)

    def results(self, name: str, operands: Sequence[Any], attributes: Sequence[Any]) -> Sequence[Any]:
        """Carry out an instruction that does not leave its block."""
        match name, operands:
            case "constant", _:
                return attributes
            case "move", _:
                return operands
            case "select", (condition, if_true, if_false):
                return [if_true if condition else if_false]
            case "cast", (number,):
                old, new, is_signed = attributes
                return [(signed(number, old) if is_signed else number) % (1 << new)]
            case "allocate", (size,):
                return [self.allocate(size, Space.STAGING if attributes[0] else Space.ARENA)]
            case "advance", (pointer, offset):
                return [pointer.advanced(offset)]
            case "tensor", (pointer, *shape):
                return [Handle(pointer, tuple(shape), attributes[0])]
            case "buffer", (handle,):
                return [handle.pointer]
            case "size", (handle,):
                return [handle.shape[attributes[0]]]
            case "import", (axis,):
                return [self._program.coordinates[axis]]
            case "load_global", _:
                return [(self.stores if attributes[0] in self.stores else self._program.globals)[attributes[0]]]
            case "store_global", (value,):
                self.stores[attributes[0]] = value
            case "fill", (target, offset, size, pattern):
                self.commands += [Fill(target.advanced(offset), size, pattern, attributes[0])] if size else []
            case "copy", (source, start, target, offset, size):
                self._copy(source.advanced(start), target.advanced(offset), size)
            case "launch", _:
                self._launch(operands, *attributes)
            case "check", _:
                pass
            case _:
                return [computed(name, *operands, *attributes)]
        return ()

    def _copy(self, source: Pointer, target: Pointer, size: int) -> None:
        if target.allocation.space is Space.STAGING:
            self._staged[target] = PendingBytes(self._outbox_size, size)
            self.commands.append(Download(source, self._outbox_size, size))
            self._outbox_size += size
        elif size:
            self.commands.append(Copy(source, target, size))

    def _read(self, frame: _Frame, pointer: Pointer, size: int) -> HostRequest | None:
        start = max(each for each in self._staged if each.allocation == pointer.allocation and each <= pointer)
        if isinstance(contents := self._staged[start], PendingBytes):
            return HostRequest("read")
        self._finish(frame, [int.from_bytes(contents[pointer.offset - start.offset :][:size], "little")])
        return None

    def _launch(self, operands: Sequence[Any], kernel: str, workload: int, constants: int, lengths: int = 0) -> None:
        grid = tuple(operands[:3])
        numbers = tuple(operands[3 : 3 + workload + constants])
        buffers = operands[3 + len(numbers) : len(operands) - lengths]
        if all(grid):
            pointers = tuple(map(Pointer.advanced, buffers[::2], buffers[1::2]))
            bound = tuple(operands[len(operands) - lengths :])
            self.commands.append(Launch(kernel, grid, numbers[:workload], pointers, numbers[workload:], bound))

    def _live(self, space: Space) -> set[Allocation]:
        values = [*self.stores.values(), *(each for frame in self._frames for each in frame.registers.values())]
        return {each for each in _allocations(values) if each.space is space}

    def allocate(self, size: int, space: Space) -> Pointer:
        size = aligned(size)
        start = 0
        for taken in sorted(self._live(space)):
            if start + size <= taken.start:
                break
            start = taken.start + taken.size
        allocation = Allocation(space, start, size)
        if space is Space.ARENA:
            self._arena_size = max(self._arena_size, start + size)
        else:
            self._staged = {key: each for key, each in self._staged.items() if key.allocation != allocation}
        return Pointer(allocation)

    def returned(self, results: Sequence[Handle]) -> Returned:
        """Finish a call.

        Each mutable parameter stays where it is, so that a graph finds it again, and its new value is copied there.

        Whatever else is returned or stored from such a place is first set aside.
        """
        homes = {name: self._program.globals[name] for name, value in self.stores.items()}
        changed = {name: value for name, value in self.stores.items() if value != homes[name]}
        kept = self._frames[0].registers
        weights = self._program.allocations()

        def set_aside(handle: Handle) -> Handle:
            if handle.pointer.allocation not in weights:
                return handle
            copy = handle._replace(pointer=self.allocate(handle.size, Space.ARENA))
            kept[-len(kept) - 1] = copy
            self._copy(handle.pointer, copy.pointer, handle.size)
            return copy

        results = tuple(map(set_aside, results))
        for name, value in zip(changed, [*map(set_aside, changed.values())], strict=True):
            self._copy(value.pointer, homes[name].pointer, value.size)
        return Returned(results)


class Initializer(HostInterpreter):
    """Runs the code that loads the weights. `reserve` gives the address of memory that outlives it."""

    def __init__(
        self,
        program: HostProgram,
        name: str,
        reserve: Callable[[int], int],
        module: Array,
        weights: Mapping[str, Array],
    ) -> None:
        super().__init__(program, program.start(name, ()))
        self._reserve = reserve
        self._module = module
        self._weights = weights

    def allocate(self, size: int, space: Space) -> Pointer:
        return Pointer(Allocation(Space.FIXED, self._reserve(aligned(size)), aligned(size)))

    def results(self, name: str, operands: Sequence[Any], attributes: Sequence[Any]) -> Sequence[Any]:
        if name not in ("embedded", "parameter"):
            return super().results(name, operands, attributes)
        source, start, target, offset, size = operands
        contents = self._module[source:] if name == "embedded" else self._weights[source]
        self.commands.append(WriteWeights(contents[start:][:size], target.advanced(offset)))
        return ()

    def returned(self, results: Sequence[Handle]) -> Returned:
        self._program.globals |= self.stores
        return Returned(())
