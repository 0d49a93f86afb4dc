"""A small typed builder of MLIR text: scalars and vectors with operators, loops and branches."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache

from dimc.ir.graph import Location
from dimc.targets.common.emit.mlir_types import F32, F64, I1, I32, INDEX, ScalarType, Type


@lru_cache(maxsize=256)  # Most lines end in the same few files' names.
def quoted(text: str) -> str:
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode()) + '"'


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


@dataclass(frozen=True, eq=False)
class Ssa:
    """A value in the code being written. Operators emit `arith` ops; integers are signed."""

    code: Code
    name: str
    type: Type

    def __str__(self) -> str:
        return self.name

    @property
    def element(self) -> ScalarType:
        return self.type.element

    @property
    def is_float(self) -> bool:
        return self.element.is_float

    def like(self, other: Ssa | float) -> Ssa:
        """A number or a scalar as a value of this one's type."""
        if not isinstance(other, Ssa):
            return self.code.constant(other, self.type)
        return other.spread(self.type)

    def spread(self, type: Type) -> Ssa:
        """A scalar in every lane of a vector as wide as `type`. Anything else stays as it is."""
        if self.type.is_vector or not type.is_vector:
            return self
        wide = type.with_element(self.element)
        return self.code.value(f"vector.broadcast {self} : {self.type} to {wide}", wide)

    def _beside(self, *others: Ssa | float) -> Ssa:
        """Return this value in every lane, if one of the others is a vector."""
        vectors = [each.type for each in others if isinstance(each, Ssa) and each.type.is_vector]
        return self.spread(vectors[0]) if vectors else self

    def call(self, op: str, *others: Ssa | float) -> Ssa:
        """Emit an op whose operands and result all have one type."""
        first = self._beside(*others)
        return self.code.value(f"{op} {listed([first, *map(first.like, others)])} : {first.type}", first.type)

    def _arith(self, on_floats: str, on_integers: str, other: Ssa | float) -> Ssa:
        return self.call(f"arith.{on_floats if self.is_float else on_integers}", other)

    def __add__(self, other: Ssa | float) -> Ssa:
        return self if other == 0 and not self.is_float else self._arith("addf", "addi", other)

    def __sub__(self, other: Ssa | float) -> Ssa:
        return self._arith("subf", "subi", other)

    def __mul__(self, other: Ssa | float) -> Ssa:
        return self if other == 1 else self._arith("mulf", "muli", other)

    def __truediv__(self, other: Ssa | float) -> Ssa:
        return self.call("arith.divf", other)

    def __floordiv__(self, other: Ssa | int) -> Ssa:
        """Divide numbers that are not negative, as `%` does too."""
        return self if other == 1 else self.call("arith.divui", other)

    def __mod__(self, other: Ssa | int) -> Ssa:
        return self.call("arith.remui", other)

    def __and__(self, other: Ssa) -> Ssa:
        return self.call("arith.andi", other)

    def __or__(self, other: Ssa) -> Ssa:
        return self.call("arith.ori", other)

    def __xor__(self, other: Ssa | int) -> Ssa:
        return self.call("arith.xori", other)

    def __invert__(self) -> Ssa:
        """Negate a truth value."""
        return self ^ 1

    __radd__ = __add__
    __rmul__ = __mul__

    def ceildiv(self, other: Ssa | int) -> Ssa:
        return (self + (other - 1)) // other

    def min(self, other: Ssa | float) -> Ssa:
        return self._arith("minimumf", "minsi", other)

    def max(self, other: Ssa | float) -> Ssa:
        return self._arith("maximumf", "maxsi", other)

    def fma(self, factor: Ssa | float, addend: Ssa | float) -> Ssa:
        """`self * factor + addend`, fused where the machine can."""
        return self.call("vector.fma", factor, addend)

    def compare(self, kind: str, other: Ssa | float) -> Ssa:
        """Compare with another value. `kind` is "eq", "ne", "lt", "le", "gt" or "ge". Only "ne" is true of NaN."""
        left = self._beside(other)
        if self.is_float:
            op = f"arith.cmpf {'u' if kind == 'ne' else 'o'}{kind}"
        else:
            op = f"arith.cmpi {'' if kind in ('eq', 'ne') else 'u' if self.element == I1 else 's'}{kind}"
        return self.code.value(f"{op}, {left}, {left.like(other)} : {left.type}", left.type.with_element(I1))

    def select(self, if_true: Ssa, if_false: Ssa | float) -> Ssa:
        if_true = if_true._beside(self, if_false)
        operands = listed([self, if_true, if_true.like(if_false)])
        return self.code.value(f"arith.select {operands} : {self.type}, {if_true.type}", if_true.type)

    def convert(self, op: str, element: ScalarType) -> Ssa:
        type = self.type.with_element(element)
        return self.code.value(f"{op} {self} : {self.type} to {type}", type)

    def to_index(self) -> Ssa:
        return self.convert("arith.index_cast", INDEX)

    def to_int32(self) -> Ssa:
        """Convert an index to int32."""
        return self.convert("arith.index_cast", I32)


Size = Ssa | int


class Code:
    """The lines of MLIR that are being written. Its methods append ops, and return their values."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.location: Location | None = None
        self.name_count = 0

    def fresh(self, type: Type) -> Ssa:
        self.name_count += 1
        return Ssa(self, f"%{self.name_count}", type)

    def line(self, text: str) -> None:
        where = f" loc({quoted(self.location.file)}:{self.location.line}:0)" if self.location else ""
        self.lines.append(text + where)

    def value(self, text: str, type: Type) -> Ssa:
        result = self.fresh(type)
        self.line(f"{result} = {text}")
        return result

    @contextmanager
    def region(self, opening: str, closing: str = "", *, is_last: bool = True) -> Iterator[None]:
        self.lines.append(f"{opening} {{")
        yield
        (self.line if is_last else self.lines.append)(f"}}{closing}")  # An op has one location, at its end.

    def constant(self, value: float, type: Type = INDEX) -> Ssa:
        element = type.element
        if element == F32:  # In hexadecimal, which also spells infinity.
            text = f"0x{struct.pack('>f', value).hex()}"
        elif element == F64:
            text = f"0x{struct.pack('>d', value).hex()}"
        else:
            text = repr(float(value)) if element.is_float else str(int(value))
        return self.value(f"arith.constant {text if element == type else f'dense<{text}>'} : {type}", type)

    def index(self, size: Size) -> Ssa:
        return size if isinstance(size, Ssa) else self.constant(size)

    @contextmanager
    def loop(self, start: Size, stop: Size, step: Size = 1) -> Iterator[Ssa]:
        position = self.fresh(INDEX)
        with self.region(f"scf.for {position} = {self.index(start)} to {self.index(stop)} step {self.index(step)}"):
            yield position

    def fori_loop(
        self,
        start: Size,
        stop: Size,
        step: Size,
        initial: Sequence[Ssa],
        body: Callable[[Ssa, Sequence[Ssa]], Sequence[Ssa]],
    ) -> list[Ssa]:
        """Emit a loop that carries values: `body(position, values)` gives the next ones."""
        if not initial:
            with self.loop(start, stop, step) as position:
                return [*body(position, [])]
        position = self.fresh(INDEX)
        types = listed(value.type for value in initial)
        carried = [self.fresh(value.type) for value in initial]
        results = [self.fresh(value.type) for value in initial]
        bounds = f"{position} = {self.index(start)} to {self.index(stop)} step {self.index(step)}"
        starts = listed(f"{inner} = {outer}" for inner, outer in zip(carried, initial, strict=True))
        with self.region(f"{listed(results)} = scf.for {bounds} iter_args({starts}) -> ({types})"):
            self.line(f"scf.yield {listed(body(position, carried))} : {types}")
        return results

    def when(self, condition: Ssa) -> AbstractContextManager[None]:
        return self.region(f"scf.if {condition}")

    def either(self, condition: Ssa, type: Type, if_true: Callable[[], Ssa], if_false: Callable[[], Ssa]) -> Ssa:
        result = self.fresh(type)
        with self.region(f"{result} = scf.if {condition} -> {type}", is_last=False):
            self.line(f"scf.yield {if_true()} : {type}")
        with self.region("else"):
            self.line(f"scf.yield {if_false()} : {type}")
        return result
