"""The dim algebra.

A dim is a sum of terms with positive coefficients. A term is an ordered product of factors, and a factor is a root,
a quotient or a difference that stops at 0. Every operation returns this normal form, and equality compares it.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from numbers import Integral
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

from dimc.errors import DimcError

T = TypeVar("T")
DimT = TypeVar("DimT", bound="DimExpr")
_LONGEST_FACTOR = 80  # In characters.


@dataclass(frozen=True)
class Origin:
    """Says that dimc made a root to stand in for the dim named `original`.

    The kinds are "alias" (it has the same lengths), "width" (of an argument's buffer along a ragged dim) and "shard".
    """

    kind: str
    original: str


@dataclass(frozen=True, eq=False)
class Root:
    """What `DimExpr(...)` creates. Roots are equal by identity."""

    name: str
    size: int | None
    over: tuple[DimExpr, ...]
    max: int | None
    origin: Origin | None = None


@dataclass(frozen=True, eq=False)
class _Pair:
    """An expression of two sizes.

    Equal pairs are one object (hash consing), so that comparing two dims need not look inside their factors.
    """

    left: DimExpr
    right: DimExpr

    @classmethod
    def of(cls, left: DimExpr, right: DimExpr) -> Self:
        pair: Self = _PAIRS.setdefault((cls, left, right), cls(left, right))
        return pair


_PAIRS: WeakValueDictionary[tuple[type, DimExpr, DimExpr], Any] = WeakValueDictionary()


class _Quotient(_Pair):
    @property
    def is_exact(self) -> bool:
        return self.left.is_static() and self.left.size % self.right.size == 0


class _Difference(_Pair):
    """The difference of two sizes, which stops at 0."""


_Factor = Root | _Quotient | _Difference
_Term = tuple[_Factor, ...]


class DimExpr:
    """An immutable name for an axis: static, dynamic (one size per call) or ragged (one length per entry of `over`)."""

    _terms: Mapping[_Term, int]

    def __init__(
        self,
        dimension: int | None = None,
        *,
        name: str | None = None,
        over: DimExpr | Sequence[DimExpr] = (),
        max: int | None = None,
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise DimcError(f"a dim's name is a string, not {name!r}")
        size = None if dimension is None else _count(dimension, "a dim's size")
        over = as_dims(() if over is None else over, "over")
        if size is not None and (over or max is not None):
            raise DimcError(f"a static dim takes neither over= nor max=; write Dim(name={name!r}, ...) without a size")
        bound = None if max is None else _count(max, "a dim's max")
        label = name or ("dim" if size is None else f"dim{size}")
        self.__dict__["_terms"] = {(Root(label, size, with_outer_dims(over), bound),): 1}

    def __setattr__(self, name: str, value: object) -> None:
        raise DimcError("a Dim is immutable; make a new one, and move tensors to it with replace_dim")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, DimExpr) and self._terms == other._terms)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Dim({self})"

    def __str__(self) -> str:
        return f"{self.name}={self.dimension}" if self.is_static() and self.roots else self.name

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self._terms.items()))

    @cached_property
    def name(self) -> str:
        return self.render(lambda root: root.name)

    @cached_property
    def dimension(self) -> int | None:
        """The size of a static dim, and None for any other."""
        if any(root.size is None for root in self.roots):
            return None
        return self.compute(lambda root: root.size or 0, int, lambda kind, a, b: _INTEGER_OPS[kind](a, b))

    @property
    def size(self) -> int:
        """The size of a dim that must be static."""
        if self.dimension is None:
            raise DimcError(f"dim {self} has no static size; its run-time size is {self.name}.get_size_tensor()")
        return self.dimension

    @cached_property
    def over(self) -> tuple[DimExpr, ...]:
        """The dims that this one's lengths range over; empty unless it is ragged."""
        return unique(dim for root in self.roots for dim in root.over)

    @cached_property
    def roots(self) -> tuple[Root, ...]:
        found: list[Root] = []
        for term in self._terms:
            for factor in term:
                found += [factor] if isinstance(factor, Root) else [*factor.left.roots, *factor.right.roots]
        return unique(found)

    @cached_property
    def root(self) -> Root | None:
        """The root that this dim is, or None if it is derived."""
        factor = self._lone_factor()
        return factor if isinstance(factor, Root) else None

    @property
    def max(self) -> int | None:
        """The declared bound on a dynamic root's lengths."""
        return self.root.max if self.root else None

    def stands_in_as(self, kind: str) -> bool:
        """Whether this is a root with that kind of `Origin`."""
        return bool(self.root and self.root.origin and self.root.origin.kind == kind)

    def is_static(self) -> bool:
        """Whether the size is known at compile time."""
        return self.dimension is not None

    def is_dynamic(self) -> bool:
        """Whether the size is known only in a call, as that of a ragged dim is too."""
        return self.dimension is None

    def __add__(self, other: DimExpr | int) -> Self:
        if isinstance(other, Integral) and other < 0:
            return self - -int(other)
        return self._normalise([*self._terms.items(), *self._operand(other)._terms.items()])

    def __radd__(self, other: int) -> Self:
        return self + other

    def __sub__(self, other: DimExpr | int) -> Self:
        if isinstance(other, Integral) and other < 0:
            return self + -int(other)
        mine = Counter(self._terms)
        theirs = Counter(self._operand(other)._terms)
        left = self._from_terms(mine - theirs)
        right = self._from_terms(theirs - mine)
        if not left._terms or not right._terms:
            return left
        if isinstance(inner := left._lone_factor(), _Difference):
            return self._operand(inner.left) - (inner.right + right)
        return self._from_terms({(_Difference.of(left, right),): 1})

    def __rsub__(self, other: int) -> Self:
        return self._operand(other) - self

    def __mul__(self, other: DimExpr | int) -> Self:
        theirs = self._operand(other)._terms.items()
        return self._normalise([(a + b, m * n) for a, m in self._terms.items() for b, n in theirs])

    def __rmul__(self, other: int) -> Self:
        return self * other

    def __floordiv__(self, other: DimExpr | int) -> Self:
        divisor = self._operand(other)
        if not divisor.dimension:
            raise DimcError(f"cannot divide dim {self} by {divisor}: a divisor is static and positive")
        if not divisor.roots:
            return self._divide_by_number(divisor.size)
        if self == divisor:
            return self._operand(1)
        factor = divisor._lone_factor()
        if all(factor in term for term in self._terms):
            return self._normalise([(_without(term, factor), n) for term, n in self._terms.items()])
        return self._from_terms({(_Quotient.of(self, divisor),): 1})

    def ceildiv_right(self, other: DimExpr | int) -> Self:
        """Divide, and round up."""
        return (self + (self._operand(other) - 1)) // other

    def compute(self, root: Callable[[Root], T], number: Callable[[int], T], apply: Callable[[str, T, T], T]) -> T:
        """Work out the length in any domain. `apply` gets "add", "sub", "mul", "div" (of naturals) or "max"."""

        @cache
        def of_factor(factor: _Factor) -> T:
            if isinstance(factor, Root):
                return root(factor)
            left = of_dim(factor.left)
            right = of_dim(factor.right)
            if isinstance(factor, _Quotient):
                return apply("div", left, right)
            return apply("max", apply("sub", left, right), number(0))

        def of_term(term: _Term, coefficient: int) -> T:
            factors = [of_factor(factor) for factor in term]
            if coefficient != 1 or not term:
                factors.append(number(coefficient))
            return reduce(lambda a, b: apply("mul", a, b), factors)

        def of_dim(dim: DimExpr) -> T:
            terms = [of_term(term, coefficient) for term, coefficient in dim._terms.items()]
            return reduce(lambda a, b: apply("add", a, b), terms) if terms else number(0)

        return of_dim(self)

    def render(self, spell: Callable[[Root], str]) -> str:
        """The normal form as Python that evaluates to this dim again.

        A long factor gets a name first, as in `_1=time//2;_1+_1*_1`. Else nesting could take exponential space.
        """
        assignments: list[str] = []

        def grouped(dim: DimExpr) -> str:
            return of_dim(dim) if dim.root or not dim.roots else f"({of_dim(dim)})"

        @cache
        def of_pair(pair: _Pair) -> str:
            sign = "//" if isinstance(pair, _Quotient) else "-"
            text = f"{grouped(pair.left)}{sign}{grouped(pair.right)}"
            if len(text) <= _LONGEST_FACTOR:
                return text
            name = f"_{len(assignments) + 1}"
            assignments.append(f"{name}={text};")
            return name

        def of_dim(dim: DimExpr) -> str:
            def of_factor(factor: _Factor) -> str:
                if isinstance(factor, Root):
                    return spell(factor)
                return of_pair(factor) if dim._lone_factor() else f"({of_pair(factor)})"

            def of_term(term: _Term, coefficient: int) -> str:
                factors = "*".join(map(of_factor, term))
                return factors if coefficient == 1 else f"{coefficient}*{factors}"

            terms = sorted(of_term(term, n) for term, n in dim._terms.items() if term)
            constant = dim._terms.get((), 0)
            return "+".join([*terms, str(constant)] if constant or not terms else terms)

        expression = of_dim(self)
        return "".join(assignments) + expression

    def _lone_factor(self) -> _Factor | None:
        match list(self._terms.items()):
            case [((factor,), 1)]:
                return factor
        return None

    def _divide_by_number(self, divisor: int) -> Self:
        variable = {term: n for term, n in self._terms.items() if term}
        whole, constant = divmod(self._terms.get((), 0), divisor)
        divided = self._from_terms({term: n // divisor for term, n in variable.items() if n % divisor == 0}) + whole
        rest = {term: n for term, n in variable.items() if n % divisor}
        if not rest:
            return divided
        common = math.gcd(divisor, *rest.values())
        left = self._from_terms({term: n // common for term, n in rest.items()})
        constant = constant // common
        divisor = divisor // common
        inner = left._lone_factor()
        if isinstance(inner, _Quotient) and not inner.right.roots:
            return divided + (inner.left + inner.right * constant) // (inner.right * divisor)
        return divided + self._from_terms({(_Quotient.of(left + constant, self._operand(divisor)),): 1})

    @classmethod
    def _operand(cls, value: DimExpr | int) -> Self:
        return cls._from_terms(value._terms if isinstance(value, DimExpr) else {(): _count(value, "a dim's operand")})

    @classmethod
    def _from_terms(cls, terms: Mapping[_Term, int]) -> Self:
        dim = object.__new__(cls)
        dim.__dict__["_terms"] = {term: n for term, n in terms.items() if n}
        return dim

    @classmethod
    def _normalise(cls, terms: Iterable[tuple[_Term, int]]) -> Self:
        """Collect like terms, and undo exact divisions: `2*(feat//2)` and `heads*(feat//heads)` are `feat`."""
        total: Counter[_Term] = Counter()
        for term, n in terms:
            total[term] += n
        for term, n in total.items():
            for i, factor in enumerate(term):
                if not isinstance(factor, _Quotient) or not factor.is_exact:
                    continue
                if not factor.right.roots and n >= factor.right.size:
                    before = term[:i]
                    (count, left_over) = divmod(n, factor.right.size)
                elif i > 0 and term[i - 1] == factor.right._lone_factor():
                    before = term[: i - 1]
                    count = n
                    left_over = 0
                else:
                    continue
                total[term] = left_over
                undone = [(before + whole + term[i + 1 :], count * m) for whole, m in factor.left._terms.items()]
                return cls._normalise([*((+total).items()), *undone])
        return cls._from_terms(total)


_INTEGER_OPS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "max": max,
}


def _count(value: object, what: str) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not 0 <= int(value) < 2**31:
        raise DimcError(f"{what} must be an integer from 0 to 2**31 - 1, not {value!r}")
    return int(value)


def _without(term: _Term, factor: _Factor | None) -> _Term:
    position = term.index(factor)
    return term[:position] + term[position + 1 :]


def constant_dim(size: int) -> DimExpr:
    """The dim that a bare number stands for in dim arithmetic. Unlike roots, two of one size are equal."""
    return DimExpr._operand(size)


def with_origin(dim: DimT, origin: Origin) -> DimT:
    """Return a fresh root like `dim`, with this origin."""
    (root,) = dim.roots
    return dim._from_terms({(replace(root, origin=origin),): 1})


def root_dim(root: Root) -> DimExpr:
    return DimExpr._from_terms({(root,): 1})


def unique(items: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))


def with_outer_dims(dims: Sequence[DimExpr], of: Iterable[DimExpr] | None = None) -> tuple[Any, ...]:
    """`dims`, preceded by whichever dims they lack that the lengths of `of` (by default, their own) range over."""
    outer = unique(outer for dim in (dims if of is None else of) for outer in dim.over)
    return (*(dim for dim in outer if dim not in dims), *dims)


def as_dims(value: Any, what: str) -> tuple[Any, ...]:
    """One dim or several, as a tuple."""
    dims = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    for position, dim in enumerate(dims):
        if not isinstance(dim, DimExpr):
            raise DimcError(f"{what} takes Dim objects, not {dim!r}: dimc has no axis numbers, sizes or dim strings")
        if dim in dims[:position]:
            raise DimcError(f"{what} holds dim {dim} twice; give one of the two its own dim with replace_dim")
    return dims


def show(dims: Iterable[DimExpr]) -> str:
    return f"[{', '.join(map(str, dims))}]"
