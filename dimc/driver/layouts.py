"""Turns the user's options for a mesh into a layout, and estimates what that costs."""

import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.filesize import decimal

from dimc.errors import DimcError
from dimc.format.mesh import Mesh
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.program import Program
from dimc.passes.shard import Layout, parse_mesh, shard
from dimc.passes.shard.costs import Cost, cost_of, weight_bytes
from dimc.passes.shard.layout import tensors
from dimc.runtime.checking.samples import check_size_names

# What a dim that is given no size counts as.
DENSE_SIZE = 32
RAGGED_SIZE = 128
# Up to this many ops in all layouts together, every layout is tried. Beyond it, one rule is changed at a time.
_EXHAUSTIVE_WORK = 100_000
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


@dataclass(frozen=True)
class Plan:
    """A layout with its estimated cost on one rank. `sizes` are those that were assumed for the dynamic dims."""

    layout: Layout
    weight_bytes: int
    functions: Mapping[str, Cost]
    sizes: Mapping[str, int]

    @property
    def memory(self) -> int:
        return self.weight_bytes + max(cost.activation_bytes for cost in self.functions.values())

    @property
    def seconds(self) -> float:
        return sum(cost.seconds(self.layout.mesh) for cost in self.functions.values())


@dataclass(frozen=True)
class LayoutRequest:
    """What the user has said about a mesh and a layout, before the program is known."""

    mesh: Mesh
    layout: Layout | None  # None stands for "auto".
    sizes: Mapping[str, int]
    memory_limit: int | None

    @classmethod
    def parse(
        cls, mesh: str | None, layout: str | None, sizes: Mapping[str, int], memory_limit: int | str | None
    ) -> "LayoutRequest | None":
        if mesh is None:
            if layout is not None or memory_limit is not None:
                raise DimcError('a layout needs a mesh, such as "all:4" or "rows:2,cols:2"')
            return None
        for name, size in sizes.items():
            if not isinstance(size, int) or not 0 <= size < 2**31:
                raise DimcError(f"the size of {name} must be an integer from 0 to 2**31 - 1, not {size!r}")
        parsed = parse_mesh(mesh)
        limit = None if memory_limit is None else _bytes(memory_limit)
        if layout is None and parsed.ranks > 1:
            warnings.warn("no layout was given, so every rank does all the work", stacklevel=3)
        return cls(
            parsed, None if layout == "auto" else Layout.parse(parsed, "" if layout is None else layout), sizes, limit
        )

    def resolve(self, program: Program) -> Layout:
        """Return the user's layout or else the cheapest, and refuse one that exceeds the memory limit."""
        names = {dim.name for value in tensors(program) for dim in value.dims if dim.is_dynamic()}
        check_size_names(names, self.sizes)
        if self.layout:
            self.layout.check(program)
            for message in self.layout.idle_rules(program):
                warnings.warn(message, stacklevel=4)
        if self.layout and self.memory_limit is None:
            return self.layout
        plan = self.plan(program, self.layout) if self.layout else self._cheapest(program)
        if self.memory_limit is not None and plan.memory > self.memory_limit:
            which = "the layout" if self.layout else "no layout fits: even"
            raise DimcError(
                f"{which} {str(plan.layout)!r} needs {decimal(plan.memory)} on a rank, "
                f"more than the limit of {decimal(self.memory_limit)}"
            )
        return plan.layout

    def plan(self, program: Program, layout: Layout) -> Plan:
        sharded = shard(program, layout).program
        used: dict[str, int] = {}

        def size_of(dim: DimExpr) -> int:
            usual = RAGGED_SIZE if dim.over else DENSE_SIZE
            return used.setdefault(
                dim.name, self.sizes.get(dim.name, usual if dim.max is None else min(usual, dim.max))
            )

        costs = {name: cost_of(body, layout.mesh, size_of) for name, body in sharded.functions.items()}
        return Plan(layout, weight_bytes(sharded), costs, used)

    def _cheapest(self, program: Program) -> Plan:
        """Search for the assignment of dims to mesh axes that costs least."""
        names = _candidates(program)
        plans: dict[Sequence[str | None], Plan] = {}
        together = {frozenset(dim.name for dim in value.dims if dim.root) for value in tensors(program)}
        choices = [None, *(name for name, size in zip(self.mesh.names, self.mesh.sizes, strict=True) if size > 1)]

        def layout(axes: Sequence[str | None]) -> Layout:
            return Layout(self.mesh, [(name, axis) for name, axis in zip(names, axes, strict=False) if axis])

        def is_legal(axes: Sequence[str | None]) -> bool:
            return not any(map(layout(axes).problem, together))

        def all_legal(axes: tuple[str | None, ...] = ()) -> Iterator[tuple[str | None, ...]]:
            if len(axes) == len(names):
                yield axes
            for longer in filter(is_legal, ((*axes, axis) for axis in choices if len(axes) < len(names))):
                yield from all_legal(longer)

        def badness(axes: tuple[str | None, ...]) -> tuple[int, float, int]:
            if axes not in plans:
                plans[axes] = self.plan(program, layout(axes))
            plan = plans[axes]
            excess = 0 if self.memory_limit is None else max(plan.memory - self.memory_limit, 0)
            return excess, plan.seconds, len(plan.layout.rules)

        most = _EXHAUSTIVE_WORK // (len(program.values()) + 1)
        if len(every := [*itertools.islice(all_legal(), most + 1)]) <= most:
            return plans[min(every, key=badness)]
        best = None

        def near(axes: tuple[str | None, ...]) -> Iterator[tuple[str | None, ...]]:
            return ((*axes[:at], axis, *axes[at + 1 :]) for at in range(len(names)) for axis in choices)

        current: tuple[str | None, ...] = (None,) * len(names)
        while current != best:
            best = current
            current = min([current, *filter(is_legal, near(current))], key=badness)
        return plans[current]


def _candidates(program: Program) -> list[str]:
    """The dims that are worth a rule: those of parameters, contractions and reductions, without their aliases."""
    heavy = [value for value in program.values() if isinstance(value.op, ops.ReadParameter | ops.Dot | ops.Reduce)]
    dims = [dim for value in heavy for tensor in (value, *value.operands) for dim in tensor.dims]
    sliced = {op.whole for value in program.values() if isinstance(op := value.op, ops.Slice) and op.part.over}
    own = [dim for dim in dims if dim.root and not dim.root.origin]
    return sorted({dim.name for dim in own if dim not in sliced and dim.dimension != 1})


def _bytes(limit: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d*)?) *([kmgt]i?)?b?", str(limit).strip().lower())
    if not match:
        raise DimcError(f'a memory limit is a number of bytes, or is written like "8GB" or "512MiB", not {limit!r}')
    return int(float(match[1]) * _UNITS[match[2] or ""])
