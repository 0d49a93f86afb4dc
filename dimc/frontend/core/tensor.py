"""`Tensor`, and the one way in which library code applies an op to tensors."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, cast

import numpy as np

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.format.dtypes import COMPLEX, Array, from_stored
from dimc.frontend.core.refusals import LOOPS, missing_raw_tensor
from dimc.frontend.core.trace import Trace, current_trace
from dimc.ir import dims as algebra
from dimc.ir import ops
from dimc.ir.dims import as_dims, show
from dimc.ir.graph import Op, Value
from dimc.ir.types import Literal, TensorType, lookalike

if TYPE_CHECKING:
    from dimc.frontend.core.dims import Dim

Number: TypeAlias = bool | int | float | complex | np.generic

# The hidden dim of a complex tensor: its real part, then its imaginary part.
PARTS = algebra.DimExpr(2, name="parts")


def _arithmetic(kind: str) -> tuple[Callable[[Tensor, Operand], Tensor], Callable[[Tensor, Number], Tensor]]:
    return lambda a, b: rf.combine(a, kind, b), lambda a, b: rf.combine(b, kind, a)


def _comparison(kind: str) -> Callable[[Tensor, Any], Tensor]:
    def compare(a: Tensor, b: Any) -> Tensor:
        is_operand = isinstance(b, Tensor | int | float | np.generic | np.ndarray)
        return rf.compare(a, kind, b) if is_operand else cast(Tensor, NotImplemented)

    return compare


def _exclusive_or(a: Tensor, b: Operand) -> Tensor:
    for operand in map(rf.convert_to_tensor, (a, b)):
        if operand.dtype != "bool":
            raise DimcError(f"^ takes bool, as & and | do, not {operand.dtype}; for a power, write **")
    return rf.compare(a, "!=", b)


class Tensor:
    """A value in a traced function. Its axes are dims; their order matters only for a function's outputs."""

    __array_ufunc__ = None  # NumPy scalars then leave `2 * tensor` to us.

    name: str | None = None
    sparse_dim: Dim | None = None
    _feature_dim: Dim | None = None
    _trace: Trace | None = None
    _value: Value | None = None
    _is_constant = False

    def __init__(
        self,
        name: str | None = None,
        dims: Sequence[Dim] = (),
        dtype: str = "float32",
        *,
        sparse_dim: Dim | None = None,
        feature_dim: Dim | None = None,
    ) -> None:
        """Make a template: dims and a dtype, with no value."""
        self.name = name
        self.type = TensorType(as_dims(dims, "dims"), dtype)
        self.sparse_dim = sparse_dim
        self.feature_dim = feature_dim

    @staticmethod
    def holding(value: Value, trace: Trace, type: TensorType | None = None) -> Tensor:
        """Wrap a value of a trace in a tensor.

        `type` may order the value's dims differently: transposing is never an op.
        """
        tensor = object.__new__(Tensor)
        tensor.type = type or value.type
        tensor._trace = trace
        tensor._value = value
        tensor._is_constant = not trace.is_active
        return tensor

    @property
    def dims(self) -> tuple[Dim, ...]:
        return cast("tuple[Dim, ...]", self.type.dims)

    @property
    def dims_set(self) -> set[Dim]:
        return set(self.dims)

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def is_template(self) -> bool:
        return self._value is None

    @property
    def feature_dim(self) -> Dim | None:
        return self._feature_dim

    @feature_dim.setter
    def feature_dim(self, dim: Dim | None) -> None:
        self.type.require(as_dims(dim or (), "feature_dim"), "feature_dim")
        self._feature_dim = dim

    @property
    def raw_tensor(self) -> Array | None:
        """The values under `dimc.interpret`. While compiling, it can only be tested with `is None`, which it is."""
        array = self._array()
        trace = current_trace()
        if array is None and trace.is_active and not self.is_template:
            missing_raw_tensor(sys._getframe(1), may_be_none=trace.raw_tensor_may_be_none)
        return array

    @raw_tensor.setter
    def raw_tensor(self, array: object) -> None:
        raise DimcError(
            "raw_tensor cannot be assigned. Make a constant with rf.convert_to_tensor(array, dims=...), give a tensor "
            "other dims with rf.replace_dim, and set a parameter through its `initial` or with assign()"
        )

    def _array(self) -> Array | None:
        """The values, if they are known. Padding may hold anything."""
        known = self._trace.arrays.get(self._value) if self._trace and self._value else None
        if known and self.dtype in COMPLEX:
            return from_stored(np.array(known.aligned(stored_dims(self)), order="C"), self.dtype)
        return known.aligned(self.dims) if known else None

    def remaining_dims(self, remove: Dim | Sequence[Dim] | None = None) -> list[Dim]:
        """The dims other than `remove`, in their order."""
        removed = as_dims(remove or (), "remaining_dims")
        self.type.require(removed, "remaining_dims")
        return [dim for dim in self.dims if dim not in removed]

    def copy_transpose(self, dims: Sequence[algebra.DimExpr]) -> Tensor:
        """The same tensor with its dims in another order."""
        dims = as_dims(dims, "copy_transpose")
        if set(dims) != self.dims_set:
            hint = lookalike(set(dims) - self.dims_set, self.dims)
            raise DimcError(f"copy_transpose needs the dims of {self.type} in some order, not {show(dims)}{hint}")
        trace = current_trace()
        return Tensor.holding(self.value_in(trace), trace, TensorType(dims, self.dtype)).labelled_like(self)

    def copy_template(self, name: str | None = None, *, dtype: str | None = None) -> Tensor:
        """A tensor like this one, with no value."""
        return Tensor(name, self.dims, dtype or self.dtype).labelled_like(self)

    def labelled_like(self, other: Tensor, renamed: dict[Dim, Dim] | None = None) -> Tensor:
        """Take over `other`'s sparse dim and feature dim, as far as they still apply."""
        feature = other.feature_dim and (renamed or {}).get(other.feature_dim, other.feature_dim)
        self._feature_dim = feature if feature in self.dims else None
        self.sparse_dim = other.sparse_dim if self.dtype.startswith("int") else None
        return self

    def value_in(self, trace: Trace) -> Value:
        """The value that stands for this tensor in a trace."""
        if self in trace.watched:
            return trace.watched[self]
        if self._value and trace is self._trace:
            return self._value
        if not self._value or not self._trace:
            raise DimcError(f"this {self.type} is a template, and has no value; rf.zeros_like makes a tensor of it")
        if self._is_constant:
            known = self._trace.arrays[self._value]
            return trace.emit(ops.Constant(Literal.of(known.array, self._value.dtype), known.dims))
        raise DimcError(f"this {self.type} belongs to another call of an exported function; pass it as an input")

    def __repr__(self) -> str:
        array = self._array()
        values = "" if array is None else ",\n" + textwrap.indent(np.array2string(array), "  ")
        return f"{type(self).__name__}({self.type}{values})"

    def __deepcopy__(self, memo: object) -> Tensor:
        clone = object.__new__(type(self))
        clone.__dict__.update(self.__dict__)
        return clone

    def _refuse_python_value(self, *args: object, **kwargs: object) -> NoReturn:
        raise DimcError(
            f"Python cannot branch on or convert the tensor {self.type}: it has no value until the function runs. "
            f"For `if`, write rf.where(condition, a, b) or rf.cond(condition, true_fn, false_fn). {LOOPS}"
        )

    def __getitem__(self, key: object) -> NoReturn:
        raise DimcError("a tensor is indexed by dim, not by position: use rf.gather(x, indices=..., axis=dim)")

    def __iter__(self) -> NoReturn:
        raise DimcError(
            f"Python cannot loop over the tensor {self.type}; write rf.scan(spatial_dim=..., xs=..., body=...)"
        )

    __bool__ = _refuse_python_value
    __int__ = _refuse_python_value
    __float__ = _refuse_python_value
    __index__ = _refuse_python_value
    __array__ = _refuse_python_value

    __add__, __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("sub")
    __mul__, __rmul__ = _arithmetic("mul")
    __truediv__, __rtruediv__ = _arithmetic("truediv")
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv")
    __mod__, __rmod__ = _arithmetic("mod")
    __pow__, __rpow__ = _arithmetic("pow")
    __and__, __rand__ = _arithmetic("logical_and")
    __or__, __ror__ = _arithmetic("logical_or")
    __xor__ = _exclusive_or
    __rxor__ = _exclusive_or
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __hash__ = object.__hash__

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Tensor:
        return rf.neg(self)

    def __abs__(self) -> Tensor:
        return rf.abs(self)

    def __invert__(self) -> Tensor:
        return rf.logical_not(self)


Operand: TypeAlias = Tensor | Number


def apply(op: Op, *operands: Tensor) -> Tensor:
    """Record an op. The result has no sparse dim and no feature dim."""
    if COMPLEX.keys() & {as_tensor(operand).dtype for operand in operands}:
        from dimc.frontend.core.complex_numbers import apply_to_parts  # It is made of this function.

        return apply_to_parts(op, operands)
    trace = current_trace()
    type = op.infer([operand.type for operand in operands])
    return Tensor.holding(trace.emit(op, *(operand.value_in(trace) for operand in operands)), trace, type)


def stored_dims(tensor: Tensor) -> tuple[algebra.DimExpr, ...]:
    """The dims of the tensor's value."""
    return (*tensor.dims, PARTS) if tensor.dtype in COMPLEX else tensor.dims


def as_tensor(value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    hint = "; wrap it with rf.convert_to_tensor(array, dims=...)" if isinstance(value, np.ndarray | list) else ""
    if isinstance(value, tuple) and value and isinstance(value[0], Tensor):
        hint = "; an op that makes a dim returns (tensor, dim)"
    raise DimcError(f"expected a Tensor, but got {type(value).__name__}{hint}")
