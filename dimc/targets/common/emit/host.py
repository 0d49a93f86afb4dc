"""Writes what the host does in a function: working out sizes, and running effects, loops and branches in order."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from dimc.ir.dims import DimExpr, Root
from dimc.targets.common.emit.code import Code, Size, Ssa, listed, quoted
from dimc.targets.common.emit.mlir_types import HANDLE, I1, I32, Type

_INVALID_ARGUMENT = 3  # IREE's status code.

# Inside a `generate`, the element's position along a dim.
Position = Callable[[DimExpr], Ssa]


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


class HostCode(Code):
    """`Code` for the host, which knows the sizes of dims and keeps effects in order."""

    def __init__(self) -> None:
        super().__init__()
        self.root_sizes: dict[Root, Ssa] = {}
        self._token: Ssa | None = None
        self.branch_depth = 0
        self._sizes: dict[DimExpr, tuple[Size, Size]] = {}
        self._numbered: dict[str, Ssa] = {}

    def value(self, text: str, type: Type) -> Ssa:
        """Emit an op with value numbering, since each layer works out the same sizes and shares of work again."""
        if not text.startswith("arith."):
            return super().value(text, type)
        return self.invariant(text, type)

    def invariant(self, text: str, type: Type) -> Ssa:
        """Emit an op that gives the same whenever it runs."""
        if text not in self._numbered:
            self._numbered[text] = super().value(text, type)
        return self._numbered[text]

    def size(self, dim: DimExpr) -> Size:
        """The dim's true size."""
        return self._size_and_extent(dim)[0]

    def extent(self, dim: DimExpr) -> Size:
        """The size of the dim's axis in buffers: at least 1."""
        return self._size_and_extent(dim)[1]

    def _size_and_extent(self, dim: DimExpr) -> tuple[Size, Size]:
        if dim.is_static():
            return dim.size, max(dim.size, 1)
        if dim not in self._sizes:
            ops = {"add": Ssa.__add__, "sub": Ssa.__sub__, "mul": Ssa.__mul__, "div": Ssa.__floordiv__, "max": Ssa.max}
            size = dim.compute(
                lambda root: self.root_sizes[root] if root.size is None else self.constant(root.size),
                self.constant,
                lambda kind, left, right: ops[kind](left, right),
            )
            self._sizes[dim] = size, size.max(1)
        return self._sizes[dim]

    def new_dim(self, size: Size) -> DimExpr:
        dim = DimExpr(size if isinstance(size, int) else None)
        if isinstance(size, Ssa):
            self.root_sizes[dim.roots[0]] = size
        return dim

    def flat_dim(self, dims: Iterable[DimExpr]) -> DimExpr:
        return self.new_dim(product(map(self.extent, dims)))

    def flat_position(self, dims: Iterable[DimExpr], position: Position) -> Ssa:
        return reduce(lambda flat, dim: flat * self.extent(dim) + position(dim), dims, self.index(0))

    @contextmanager
    def region(self, opening: str, closing: str = "", *, is_last: bool = True) -> Iterator[None]:
        """Emit a region. A value that is first worked out inside a region cannot be used after it."""
        outside = dict(self._sizes), dict(self.root_sizes), dict(self._numbered), self._token
        with super().region(opening, closing, is_last=is_last):
            yield
        self._sizes, self.root_sizes, self._numbered, self._token = outside

    def is_empty(self, dims: Iterable[DimExpr]) -> Ssa | None:
        """Whether one of the dims has size 0, or None if none can."""
        tests = [self.index(self.size(dim)).compare("eq", 0) for dim in dims if not dim.dimension]
        return reduce(Ssa.__or__, tests) if tests else None

    def hidden(self, ssa: Ssa) -> Ssa:
        """The same value, of which IREE's optimiser knows nothing."""
        return self.value(f"util.optimization_barrier {ssa} : {ssa.type}", ssa.type)

    def effect(self, text: str) -> None:
        """Emit an op that must run in its turn.

        IREE's scheduler orders by data alone, so each effect needs the last one's token, which is always true.
        """

        def run() -> Ssa:
            self.line(text)
            return self.hidden(self.constant(1, I1))

        self._token = self.either(self._token, I1, run, lambda: self.constant(0, I1)) if self._token else run()

    def repeat(self, goes_on: Ssa, first: Sequence[Ssa], body: Callable[[Sequence[Ssa]], Sequence[Ssa]]) -> list[Ssa]:
        """Emit a while loop. `body(values)` gives whether to go on, and then the next values."""
        start = [goes_on, *first, self._token or self.constant(1, I1)]
        tested = [self.fresh(each.type) for each in start]
        carried = [self.fresh(each.type) for each in start]
        results = [self.fresh(each.type) for each in start]
        types = listed(each.type for each in start)
        initial = listed(map("{} = {}".format, tested, start))
        with self.region(f"{listed(results)} = scf.while ({initial}) : ({types}) -> ({types})"):
            self.line(f"scf.condition({tested[0]}) {listed(tested)} : {types}")
            self.lines += ["} do {", f"^bb0({listed(f'{each}: {each.type}' for each in carried)}):"]
            self._token = carried[-1]
            self.line(f"scf.yield {listed([*body(carried[1:-1]), self._token])} : {types}")
        _, *values, self._token = results
        return values

    def branch(self, condition: Ssa, count: int, *sides: Callable[[], Sequence[Ssa]]) -> list[Ssa]:
        """The `count` handles that one of two sides gives."""
        before = self._token or self.constant(1, I1)
        types = [*[HANDLE] * count, I1]
        results = [self.fresh(type) for type in types]
        self.branch_depth += 1
        for opening, side in zip(
            (f"{listed(results)} = scf.if {condition} -> ({listed(types)})", "else"), sides, strict=True
        ):
            with self.region(opening, is_last=opening == "else"):
                self._token = before
                self.line(f"scf.yield {listed([*side(), self._token])} : {listed(types)}")
        self.branch_depth -= 1
        *values, self._token = results
        return values

    def require(self, condition: Ssa, message: str) -> None:
        # Not cf.assert, which IREE drops when it optimises. And it refuses a status that it knows to be 0.
        status = self.hidden(condition).select(self.constant(0, I32), _INVALID_ARGUMENT)
        self.effect(f"util.status.check_ok {status}, {quoted(message)}")

    def require_status(self, status: Ssa, messages: Sequence[str]) -> None:
        for number, message in enumerate(messages, 1):
            self.require(status.compare("ne", number), message)

    def after_effects(self, ssa: Ssa) -> Ssa:
        """The same value, once the effects so far have run."""
        return self.either(self._token, ssa.type, lambda: ssa, lambda: self.hidden(ssa)) if self._token else ssa

    def bind(self, dim: DimExpr, size: Ssa) -> None:
        """Give a dim its size.

        Whatever uses the size waits for the checks so far, which may be all that keeps it within its buffers.
        """
        self.root_sizes[dim.roots[0]] = self._token.select(size, 0) if self._token else size
