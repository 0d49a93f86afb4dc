"""Keeps a loop's KV caches in the 16-bit type to which attention would round them anyway. No result changes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dimc.format.dtypes import HALVES
from dimc.ir import ops
from dimc.ir.graph import Block, Value
from dimc.ir.kernels import KernelTable, refusal
from dimc.ir.traits import Trait
from dimc.passes.fuse.fusion import Fusion, Refusal, operand_types


class NarrowCaches(Fusion):
    """Narrows each element of a loop's state that only decode attention reads, and only in one 16-bit type."""

    def __init__(self, old: Block, kernels: KernelTable, refusals: list[Refusal]) -> None:
        super().__init__(old, kernels, refusals)
        self._gets: dict[Value, str] = {}
        self._elements: dict[tuple[Value | None, int], str] = {}  # Of each loop's state.
        for loop in (each for each in old.walk() if isinstance(each.op, ops.While)):
            (body,) = loop.op.regions
            gets = [(get, get.op) for state in (loop, *body.arguments) for get in old.users[state]]
            for index in range(len(loop.operands)):
                own = [get for get, op in gets if isinstance(op, ops.Get) and op.index == index]
                if dtype := self._narrow_type(own, body.results[index]):
                    self._gets |= dict.fromkeys(own, dtype)
                    self._elements[loop, index] = dtype

    @staticmethod
    def may_change(function: Block) -> bool:
        return not operand_types(function).isdisjoint(HALVES)

    def _holders(self, value: Value) -> Iterator[Value]:
        """The value, and all that is made of it by appending, reordering and viewing."""
        yield value
        for user in self.old.users[value]:
            if user.operands[0] is value and (user.op.has(Trait.VIEW) or isinstance(user.op, ops.Append | ops.Gather)):
                yield from self._holders(user)

    def _narrow_type(self, gets: Sequence[Value], following: Value) -> str | None:
        """Return the 16-bit type in which a loop may keep a cache, if there is one.

        `following` is what the step hands on.
        """
        holders = {each for get in gets for each in self._holders(get)}
        is_private = all(self.old.returned[each] == (each is following) for each in holders)
        is_private &= all(holders.isdisjoint(each.operands[1:]) for each in holders)
        if following not in holders or following.dtype != "float32" or not is_private:
            return None
        readers = {user for each in holders for user in self.old.users[each]} - holders
        match [*{self._type_read(reader, holders) for reader in readers}]:
            case [dtype] if dtype in HALVES:
                return dtype
        return None

    def _type_read(self, reader: Value, holders: set[Value]) -> str:
        op = reader.op
        if not isinstance(op, ops.DecodeAttention) or not holders.isdisjoint(reader.operands[op.FACTOR_COUNT :]):
            return "float32"
        types = [
            replace(each.type, dtype=op.operand_type) if each in holders else each.type for each in reader.operands
        ]
        return "float32" if refusal(self.kernels, op, types) else op.operand_type

    def handed_on(self, values: Sequence[Value], control: Value | None) -> list[Value]:
        state = enumerate(super().handed_on(values, control))
        return [self.cast(value, self._elements.get((control, index), value.dtype)) for index, value in state]

    def rewrite(self, value: Value) -> Value | None:
        operands = [*map(self.new, value.operands)]
        if isinstance(value.op, ops.Get) and value in self._gets:
            return self.emit(replace(value.op, dtype=self._gets[value]), *operands)
        if isinstance(value.op, ops.Append):
            operands[1] = self.cast(operands[1], operands[0].dtype)
        return self.emit(value.op, *operands)
