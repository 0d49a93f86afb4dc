"""The table of rules, and what a rule knows of the op that it translates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.pytorch.positional import Axes, Positional
from dimc.pytorch.sizes import Size, SymbolicSizes, expression

Rule = TypeVar("Rule", bound=Callable[..., Any])
# Marks an embedding's node if the call checks its ids as those of a sparse input.
CHECKED_ON_ENTRY = "dimc_checked_on_entry"
# By the name of an op, with or without that of its overload.
RULES: dict[str, Callable[..., Any]] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register the rule of some ATen ops. A rule takes an `AtenCall`, and then the op's own arguments."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def rule_of(op: Any) -> Callable[..., Any] | None:
    name = str(op).removeprefix("aten.")
    return RULES.get(name) or RULES.get(name.rpartition(".")[0])


def dtype_of(dtype: torch.dtype) -> str:
    """Return dimc's dtype for one of PyTorch's. Integers are int32, and floats are at least float32."""
    if dtype.is_complex:
        return "complex128" if dtype == torch.complex128 else "complex64"
    return {torch.bool: "bool", torch.float64: "float64"}.get(dtype, "float32" if dtype.is_floating_point else "int32")


def require(condition: object, what: str) -> None:
    if not condition:
        raise DimcError(f"{what} cannot be translated")


@dataclass(frozen=True)
class AtenCall:
    """One call of an ATen op. `example` is the op's first result, as PyTorch has traced it."""

    sizes: SymbolicSizes
    node: torch.fx.Node
    example: torch.Tensor

    @property
    def shape(self) -> list[Size]:
        return [*map(self.sizes.of, self.example.shape)]

    @property
    def dtype(self) -> str:
        return dtype_of(self.example.dtype)

    def number(self, given: Any) -> Any:
        """Return a scalar argument as a Python number, or if it depends on a dynamic size as a tensor."""
        return given if isinstance(given, bool | int | float) else self.sizes.number(expression(given))

    def axes(self, known: Axes = ()) -> Axes:
        """The result's axes, of which the last ones keep the `known` dims."""
        axes = [*[None] * (len(self.shape) - len(known)), *known]
        for at, size in enumerate(self.shape):
            axes[at] = axes[at] or (None if size == 1 else self.sizes.dim(size, axes))
        return axes

    def filled(self, value: Any) -> Positional:
        return Positional(rf.cast(rf.convert_to_tensor(self.number(value)), self.dtype), self.axes())


def per_axis(given: int | Sequence[int], count: int) -> list[int]:
    values = [given] if isinstance(given, int) else [*given]
    require(all(isinstance(each, int) for each in values), "a window that depends on a dynamic size")
    return values * (count // len(values))
