"""The user's mesh and rules, and the shardings that they ask of each tensor."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from dimc.errors import DimcError, suggest
from dimc.format.mesh import DimSharding, Mesh
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.program import Program

# How a tensor is spread. A ragged dim also changes with the shardings of the dims that its lengths range over.
TensorSharding = dict[DimExpr, DimSharding]
_MOST_AXES = 16
_MOST_RANKS = 2**20


def _pairs(text: object, what: str, example: str) -> list[tuple[str, str]]:
    items = [item.strip() for item in re.split("[,;]", text) if item.strip()] if isinstance(text, str) else [""]
    matches = [re.fullmatch(r"([^:]*[^:\s])\s*:\s*([^:\s]+)", item) for item in items]
    if not all(matches):
        raise DimcError(f'a {what} is written like "{example}", not {text!r}')
    return [(match[1], match[2]) for match in matches if match]


def parse_mesh(text: str) -> Mesh:
    pairs = _pairs(text, "mesh", "rows:2,cols:4")
    names = [name for name, _ in pairs]
    for name, size in pairs:
        if not re.fullmatch(r"0*[1-9][0-9]{0,8}", size):
            raise DimcError(f"the size of mesh axis {name} must be an integer from 1 on, not {size!r}")
        if names.count(name) > 1:
            raise DimcError(f"the mesh has two axes named {name}")
    mesh = Mesh(names, [int(size) for _, size in pairs])
    if not 1 <= len(names) <= _MOST_AXES or mesh.ranks > _MOST_RANKS:
        raise DimcError(f"a mesh has 1 to {_MOST_AXES} axes and at most {_MOST_RANKS} ranks, unlike {text!r}")
    return mesh


def tensors(program: Program) -> Iterator[Value]:
    for body in program.functions.values():
        yield from (*body.arguments, *body.walk())


@dataclass(frozen=True)
class Layout:
    """Each rule shards every root dim of one name along a mesh axis."""

    mesh: Mesh
    rules: Sequence[tuple[str, str]]

    @classmethod
    def parse(cls, mesh: Mesh, text: str) -> "Layout":
        return cls(mesh, list(dict.fromkeys(_pairs(text, "layout", "batch:rows,hidden:cols"))))

    def __str__(self) -> str:
        return ",".join(f"{name}:{axis}" for name, axis in self.rules)

    def check(self, program: Program) -> None:
        for value in tensors(program):
            if problem := self.problem([dim.name for dim in value.dims if dim.root]):
                raise DimcError(f"{problem}, in {value.type}", where=str(value.location) if value.location else None)
        for name, _ in self.rules:
            if problem := self.problem([name]):
                raise DimcError(problem)

    def problem(self, names: Collection[str]) -> str | None:
        """Why no tensor can have dims of these names."""
        rules = [rule for rule in self.rules if rule[0] in names]
        known = self.mesh.names
        for position, (name, axis) in enumerate(rules):
            if axis not in known:
                return f"the mesh {self.mesh} has no axis {axis!r}{suggest(axis, known)} to split {name} over"
            for earlier, its_axis in rules[:position]:
                if earlier == name:
                    return f"the layout splits {name} over two mesh axes, {its_axis} and {axis}"
                if its_axis == axis:
                    return f"the layout splits two dims, {earlier} and {name}, over the one mesh axis {axis}"
        return None

    def idle_rules(self, program: Program) -> list[str]:
        """A warning for each rule that matches no dim."""
        names = sorted({root.name for value in tensors(program) for dim in value.dims for root in dim.roots})
        return [
            f"the rule {name}:{axis} matches no dim; the nearest names are "
            + (", ".join(difflib.get_close_matches(name, names, cutoff=0)) or "none")
            for name, axis in self.rules
            if name not in names
        ]

    def dim_sharding(self, dim: DimExpr) -> DimSharding | None:
        """What the rules ask of a root, or of a dim that is derived from one."""
        for name, axis_name in self.rules:
            count = self.mesh.sizes[axis := self.mesh.names.index(axis_name)]
            if count > 1 and dim.dimension != 0 and any(root.name == name for root in dim.roots):
                return DimSharding(axis, dim.size, -(-dim.size // count)) if dim.is_static() else DimSharding(axis)
        return None


def extended(sharding: TensorSharding, more: Iterable[tuple[DimExpr, DimSharding | None]]) -> TensorSharding:
    """Extend a sharding with those of the further shardings whose dim and mesh axis are still free."""
    sharding = dict(sharding)
    for dim, dim_sharding in more:
        if dim_sharding and dim not in sharding and all(dim_sharding.axis != each.axis for each in sharding.values()):
            sharding[dim] = dim_sharding
    return sharding


def within(sharding: TensorSharding, dims: Sequence[DimExpr]) -> TensorSharding:
    """The shardings that bear on a tensor over `dims`."""
    return {
        dim: dim_sharding
        for dim, dim_sharding in sharding.items()
        if any(dim == each or dim in each.over for each in dims)
    }
