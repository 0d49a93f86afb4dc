"""The dims and the numbers that PyTorch's symbolic sizes stand for."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import reduce
from typing import Any

import sympy
import torch

import dimc.frontend as rf
from dimc.errors import DimcError

Size = Any  # A SymPy expression.


def _as(dtype: str, number: Any) -> Any:
    return rf.cast(rf.convert_to_tensor(number), dtype)


def _quotient(left: Any, right: Any) -> Any:
    return _as("float32", left) / _as("float32", right)


# By the name of the expression's class.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: reduce(operator.add, terms),
    "Mul": lambda *factors: reduce(operator.mul, factors),
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloatPow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "IntTrueDiv": _quotient,
    "FloatTrueDiv": _quotient,
    "Max": lambda *terms: reduce(rf.maximum, terms),
    "Min": lambda *terms: reduce(rf.minimum, terms),
    "ToFloat": lambda x: _as("float32", x),
    "TruncToInt": lambda x: _as("int32", x),
    "FloorToInt": lambda x: _as("int32", rf.floor(x)),
    "CeilToInt": lambda x: _as("int32", rf.ceil(x)),
    "OpaqueUnaryFn_sqrt": lambda x: rf.sqrt(_as("float32", x)),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "GreaterThan": operator.ge,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "StrictLessThan": operator.lt,
    "And": lambda *terms: reduce(operator.and_, terms),
    "Or": lambda *terms: reduce(operator.or_, terms),
}
# A highly composite number. Sizes that are equal at its multiples are equal wherever the program is valid.
_GENERIC = 2**12 * 3**3 * 5**2 * 7**2 * 11 * 13


def expression(size: Any) -> Size:
    is_symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return size.node.expr if is_symbolic else sympy.sympify(size)


class SymbolicSizes:
    """The dims that stand for PyTorch's symbolic sizes.

    Each size has a list of dims, since a tensor cannot have one dim twice. `ones` are the symbols of the batch.
    """

    def __init__(self, dims: Mapping[Size, list[rf.Dim]], ones: Collection[Size]) -> None:
        self._dims = {size: [*each] for size, each in dims.items()}
        self.values: dict[Size, rf.Tensor] = {}  # The values of the symbols that `item()` has made.
        self._ones = dict.fromkeys(ones, sympy.Integer(1))

    def copy(self, replaced: Mapping[rf.Dim, rf.Dim]) -> "SymbolicSizes":
        """A copy for one call, with the caller's dims. A dim that is made from a tensor belongs to its trace."""
        dims = {size: [replaced.get(dim, dim) for dim in each] for size, each in self._dims.items()}
        return SymbolicSizes(dims, self._ones)

    def of(self, size: Any) -> Size:
        """Return one of PyTorch's sizes as an expression, with 1 for the size of the batch."""
        return expression(size).xreplace(self._ones)

    def dim(self, size: Size, taken: Iterable[rf.Dim | None] = ()) -> rf.Dim:
        """Return the first dim of that size that is not `taken`, and make a new one if there is none."""
        taken = [*taken]
        dims = self._dims.setdefault(size, [])
        if free := [each for each in dims if each not in taken]:
            return free[0]
        if size.is_number:
            dims.append(rf.Dim(int(size), name=f"d{size}" + "_" * len(dims)))
        elif dims:
            dims.append(rf.replace_dim(rf.range_over_dim(dims[0]), in_dim=dims[0])[1])
        else:
            dims.append(rf.Dim(rf.convert_to_tensor(self.number(size)), name="derived"))
        return dims[-1]

    def dims(self, shape: Iterable[Size]) -> list[rf.Dim]:
        found: list[rf.Dim] = []
        for size in shape:
            found.append(self.dim(size, found))
        return found

    def adopted(self, size: Size, dim: rf.Dim, taken: Iterable[rf.Dim | None]) -> rf.Dim:
        """Return the dim to use for one that an op has made: itself if it is known or the first of its size."""
        return dim if dim in self._dims.setdefault(size, [dim]) else self.dim(size, taken)

    def size(self, dim: rf.Dim | None) -> Size:
        if dim is None or dim.is_static():
            return sympy.Integer(dim.size if dim else 1)
        return next(size for size, dims in self._dims.items() if dim in dims)

    def number(self, size: Size) -> Any:
        """Return a size as a Python number, or if it is dynamic as a tensor with each row's own."""
        if size in (sympy.true, sympy.false):
            return bool(size)
        if size.is_number:
            return int(size) if size.is_integer else float(size)
        if size in self.values:
            return self.values[size]
        if self._dims.get(size):
            return self._dims[size][0].get_size_tensor()
        if size.is_Symbol:
            raise DimcError("a size that depends on a tensor's values cannot be translated")
        if type(size).__name__ not in _FUNCTIONS:
            raise DimcError(f"the size {size} cannot be translated")
        return _FUNCTIONS[type(size).__name__](*map(self.number, size.args))

    def generic(self, size: Size) -> int:
        """Evaluate a size with a different large number for each symbol, to tell which products of sizes are equal."""
        symbols = [each for each in self._dims if each.is_Symbol]
        return int(
            size.xreplace({each: sympy.Integer(_GENERIC * sympy.prime(at)) for at, each in enumerate(symbols, 7)})
        )
