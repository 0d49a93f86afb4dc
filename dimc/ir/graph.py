"""What a program is made of: ops, the values that they define, and blocks of those values."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.ir.dims import DimExpr
from dimc.ir.traits import Trait
from dimc.ir.types import Named, Scalar, TensorType

if TYPE_CHECKING:
    from dimc.ir.evaluate import Evaluator


class Location(NamedTuple):
    """The line of the user's model that a value comes from."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Reduced:
    """The role of a dim that the op reduces away. An element of `fill` changes nothing.

    `combine` is "sum", "max" or "min" if that turns the op's results on parts of the dim into its result on the whole.
    Without it, a mesh gathers the dim first.
    """

    fill: Scalar
    combine: str | None = None

    def __post_init__(self) -> None:
        if self.combine not in (None, "sum", "max", "min"):
            raise DimcError(f'partial results combine by "sum", "max" or "min", not by {self.combine!r}')


@dataclass(frozen=True)
class Whole:
    """The role of a dim of which the op needs all at once.

    It wants `fill` in the padding, or None if it never reads padding.
    """

    fill: Scalar | None = 0


Role = Reduced | Whole
Roles = Mapping[DimExpr, Role]

OPS: dict[str, type[Op]] = {}


@dataclass(frozen=True)
class Op:
    """An operation of the `dim` dialect. Its fields are its attributes, and a `Block` field is its region."""

    mnemonic: ClassVar[str]
    traits: ClassVar[Trait] = Trait.NONE

    def __init_subclass__(cls, abstract: bool = False) -> None:
        cls.mnemonic = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()
        if not abstract:
            OPS[cls.mnemonic] = cls

    def has(self, trait: Trait) -> bool:
        return trait in self.traits

    @property
    def is_effect(self) -> bool:
        """Whether the op has an effect beside its result. No pass drops, merges or reorders effects."""
        return False

    @property
    def regions(self) -> Sequence[Block]:
        """The blocks that see the values and dims around the op. A fused op's block is not one of them."""
        return ()

    def with_regions(self, regions: Sequence[Block]) -> Self:
        names = [name for name, value in self.attributes().items() if isinstance(value, Block)]
        return dataclasses.replace(self, **dict(zip(names, regions, strict=True)))

    def infer(self, operands: Sequence[TensorType]) -> TensorType:
        """The result's type. Raises a `DimcError` if the operands do not suit the op."""
        raise NotImplementedError

    def evaluate(self, operands: Sequence[Named], result: TensorType, run: Evaluator) -> Array | None:
        """The result in NumPy, its axes in the order of `result`. The operands are masked as `roles` asks."""
        raise NotImplementedError

    def roles(self, operands: Sequence[TensorType]) -> Sequence[Roles]:
        """Return, for each operand, what the op does along each dim. It is parallel in every dim that is left out."""
        return [{} for _ in operands]

    def attributes(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def named_dims(self) -> Sequence[DimExpr]:
        """The dims that the attributes mention."""
        return self._named_dims

    @cached_property
    def _named_dims(self) -> Sequence[DimExpr]:
        groups = (value if isinstance(value, tuple) else [value] for value in self.attributes().values())
        return [item for group in groups for item in group if isinstance(item, DimExpr)]

    def map_dims(self, change: Callable[[DimExpr], DimExpr]) -> Self:
        def mapped(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(mapped, value))
            return change(value) if isinstance(value, DimExpr) else value

        return dataclasses.replace(self, **{name: mapped(value) for name, value in self.attributes().items()})


@dataclass(frozen=True)
class Argument(Op, abstract=True):
    """Stands as the op of a block's arguments."""

    traits = Trait.REMATERIALIZABLE


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """One op applied to its operands, and the tensor that this defines."""

    op: Op
    operands: tuple[Value, ...]
    type: TensorType
    location: Location | None = None

    def __repr__(self) -> str:
        return f"<dim.{self.op.mnemonic}: {self.type}>"

    @property
    def dims(self) -> tuple[DimExpr, ...]:
        return self.type.dims

    @property
    def dtype(self) -> str:
        return self.type.dtype

    def roles(self) -> Sequence[Roles]:
        return self.op.roles([operand.type for operand in self.operands])

    def worked_along(self) -> set[DimExpr]:
        """The dims that the op names or has a role for."""
        return {*self.op.named_dims(), *(dim for roles in self.roles() for dim in roles)}


@dataclass(frozen=True, eq=False)
class Block:
    """The body of a function or of an op: values in the order of their definition."""

    arguments: tuple[Value, ...]
    values: tuple[Value, ...]
    results: tuple[Value, ...]

    def walk(self) -> Iterator[Value]:
        """Every value that an op defines here or in a region, after those that it reads."""
        for value in self.values:
            for region in value.op.regions:
                yield from region.walk()
            yield value

    @cached_property
    def blocks(self) -> Sequence[Block]:
        return [self, *(region for value in self.walk() for region in value.op.regions)]

    # Like `walk` and `blocks`, these take in all regions.

    @cached_property
    def home(self) -> Mapping[Value, Block]:
        return {value: block for block in self.blocks for value in (*block.arguments, *block.values)}

    @cached_property
    def returned(self) -> Counter[Value]:
        return Counter(result for block in self.blocks for result in block.results)

    @cached_property
    def captured(self) -> Sequence[Value]:
        """The values from around a region that it reads."""
        read = [*(operand for value in self.walk() for operand in value.operands), *self.returned]
        return [value for value in dict.fromkeys(read) if value not in self.home]

    @cached_property
    def users(self) -> Mapping[Value, Sequence[Value]]:
        users: dict[Value, list[Value]] = {value: [] for value in (*self.home, *self.captured)}
        for value in self.walk():
            for operand in dict.fromkeys(value.operands):
                users[operand].append(value)
        return users

    @cached_property
    def position(self) -> Mapping[Value, int]:
        return {value: position for position, value in enumerate((*self.arguments, *self.walk()))}


def postorder(root: Value, inputs: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """The values that `root` is made from, each after its `inputs`. A chain may be too long for recursion."""
    done: dict[Value, None] = {}
    pending = [root]
    while pending:
        if missing := [each for each in inputs(pending[-1]) if each not in done]:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)


def padding_to_fill(operand: TensorType, roles: Roles) -> list[tuple[DimExpr, Scalar]]:
    """The ragged dims whose padding an op would read, each with the value that it wants there.

    Working along `batch` reads the padding of every dim whose lengths range over `batch`.
    """
    fills = []
    for dim in operand.dims:
        role = next((roles[each] for each in (dim, *dim.over) if each in roles), None)
        if dim.over and role is not None and role.fill is not None:
            fills.append((dim, role.fill))
    return fills
