"""A program: the functions of one artifact, held in one MLIR module."""

from collections.abc import Callable, Mapping
from typing import Self

from dimc.ir import mlir, ops
from dimc.ir.graph import Block, Value
from dimc.ir.verify import verify


class Program:
    """An MLIR module in the `dim` dialect. `functions` is a read-only view of it, verified on construction."""

    def __init__(self, module: mlir.MlirModule) -> None:
        self._module = module
        self.functions: Mapping[str, Block] = mlir.read(module)
        for body in self.functions.values():
            verify(body)

    @classmethod
    def of(cls, functions: Mapping[str, Block]) -> Self:
        return cls(mlir.write(functions))

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(mlir.parse(text))

    def text(self, *, locations: bool = True) -> str:
        return mlir.text(self._module, locations=locations)

    def map(self, rewrite: Callable[[Block], Block]) -> Self:
        return self.of({name: rewrite(body) for name, body in self.functions.items()})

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
