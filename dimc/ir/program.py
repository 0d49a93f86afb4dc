"""A program: the functions of one artifact."""

from collections.abc import Callable, Mapping
from typing import Self

from dimc.ir import mlir, ops
from dimc.ir.graph import Block, Value
from dimc.ir.verify import verify


class Program:
    """Functions in the `dim` dialect, verified on construction. They print and parse as one MLIR module."""

    def __init__(self, functions: Mapping[str, Block]) -> None:
        self.functions = functions
        for body in functions.values():
            verify(body)

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(mlir.read(mlir.parse(text)))

    def text(self, *, locations: bool = True) -> str:
        return mlir.text(mlir.write(self.functions), locations=locations)

    def map(self, rewrite: Callable[[Block], Block]) -> Self:
        return type(self)({name: rewrite(body) for name, body in self.functions.items()})

    def values(self) -> list[Value]:
        return [value for body in self.functions.values() for value in body.walk()]

    def parameters(self) -> dict[str, ops.ReadParameter]:
        """Every parameter that is read or written, by name."""
        found = {}
        for value in self.values():
            if isinstance(value.op, ops.ReadParameter):
                found[value.op.name] = value.op
            elif isinstance(value.op, ops.Store):
                found[value.op.name] = ops.ReadParameter(value.op.name, value.op.dims, value.operands[0].dtype)
        return found

    def written_parameters(self) -> set[str]:
        return {value.op.name for value in self.values() if isinstance(value.op, ops.Store)}
