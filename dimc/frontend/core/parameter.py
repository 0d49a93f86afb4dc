"""Parameters: tensors whose values come from the weights."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.format.dtypes import Array, numpy_dtype
from dimc.frontend.core.creation import convert_to_tensor, dtype_name, full
from dimc.frontend.core.default_dtypes import get_default_float_dtype
from dimc.frontend.core.dims import Dim, as_dims
from dimc.frontend.core.tensor import Operand, Tensor
from dimc.frontend.core.trace import Trace, current_trace
from dimc.frontend.init import ParamInit
from dimc.ir import ops
from dimc.ir.dims import show
from dimc.ir.graph import Value
from dimc.ir.types import TensorType

_copies_share = ContextVar("dimc_copies_share", default=False)


class Parameter(Tensor):
    """A tensor with static dims, named by its attribute path from the exported model.

    `initial` (a number, an array, a constant tensor or one of `rf.init`) is its value when no weights are given, and
    also when the weights leave out a parameter that is `non_critical_for_restore`.
    """

    def __init__(
        self,
        dims_or_tensor: Sequence[Dim] | Tensor | None = None,
        dtype: str | None = None,
        *,
        dims: Sequence[Dim] | None = None,
        sparse_dim: Dim | None = None,
        trainable: bool | None = None,
        auxiliary: bool = False,
        non_critical_for_restore: bool = False,
        weight_decay: float | None = None,
        initial: Any = None,
        raw_tensor: Array | None = None,
        device: str | None = None,
    ) -> None:
        if isinstance(dims_or_tensor, Tensor):
            initial = dims_or_tensor
            dims = dims or dims_or_tensor.dims
            dtype = dtype or initial.dtype
            sparse_dim = sparse_dim or initial.sparse_dim
        elif dims is None:
            dims = dims_or_tensor
        if dims is None:
            raise DimcError("a Parameter needs its dims")
        dims = as_dims(dims, "a Parameter")
        if any(dim.is_dynamic() for dim in dims):
            raise DimcError(f"a Parameter's dims are static, unlike {show(dims)}")
        dtype = dtype_name(dtype or ("int32" if sparse_dim else get_default_float_dtype()))
        super().__init__(None, dims, dtype, sparse_dim=sparse_dim)
        self.initial = initial if raw_tensor is None else raw_tensor
        self.trainable = trainable
        self.auxiliary = auxiliary
        self._weight_decay = weight_decay
        self.non_critical_for_restore = non_critical_for_restore
        self._state_variables: dict[str, Parameter] = {}

    def __copy__(self) -> Tensor:
        return self.__deepcopy__(None)

    def __deepcopy__(self, memo: object) -> Tensor:
        if _copies_share.get():
            return self
        clone = super().__deepcopy__(memo)
        vars(clone)["_state_variables"] = {}
        return clone

    @property
    def weight_decay(self) -> float:
        """The parameter's own weight decay. Once it is given, it replaces an optimiser's, even if it is 0."""
        return self._weight_decay or 0.0

    @weight_decay.setter
    def weight_decay(self, decay: float | None) -> None:
        self._weight_decay = decay

    def _array(self) -> Array | None:
        trace = current_trace()
        known = trace.arrays.get(self.value_in(trace)) if trace.is_active else None
        return known.aligned(self.dims) if known else None

    @property
    def is_template(self) -> bool:
        return False

    def value_in(self, trace: Trace) -> Value:
        if not trace.is_active:
            raise DimcError("a parameter has a value only inside an exported function; compute with it in __call__")
        if self not in trace.parameter_names:
            raise DimcError(
                f"the parameter {self.type} has no name: make it or its layer an attribute of a Module, "
                "and pass that to dimc.export as model="
            )
        return trace.assigned.get(self) or trace.emit(
            ops.ReadParameter(trace.parameter_names[self], self.dims, self.dtype)
        )

    def to(self, *, device: str | None = None, dtype: str | None = None) -> None:
        """Give the parameter another dtype, before any export uses it."""
        self.type = TensorType(self.dims, dtype_name(dtype or self.dtype))

    def assign(self, value: Operand) -> None:
        """Set the value for the rest of this call and for later calls of the loaded model."""
        trace = current_trace()
        self.value_in(trace)
        if isinstance(value, Tensor):
            self.type.require(value.dims, "a value assigned to a parameter")
        tensor = convert_to_tensor(value, dims=self.dims if isinstance(value, np.ndarray) else None, dtype=self.dtype)
        trace.assigned[self] = rf.stop_gradient(full(dims=self.dims, fill_value=tensor)).value_in(trace)

    def assign_add(self, value: Operand) -> None:
        """`assign(self + value)`."""
        self.assign(self + value)


@contextmanager
def set_parameter_copy_behavior_ctx(mode: str) -> Iterator[None]:
    """In this `with` block, a copy of a module has the same parameters ("share"), or as usual its own ("copy_init")."""
    if mode not in ("copy_init", "share"):
        raise DimcError(f'the mode is "copy_init" or "share", not {mode!r}')
    token = _copies_share.set(mode == "share")
    try:
        yield
    finally:
        _copies_share.reset(token)


def state_variable(owner: Parameter, name: str, dims: Sequence[Dim], dtype: str) -> Parameter:
    """Training state that belongs to a parameter, and begins at 0."""
    return owner._state_variables.setdefault(
        name, Parameter(dims, dtype, auxiliary=True, non_critical_for_restore=True)
    )


def state_variables(owner: Parameter) -> Mapping[str, Parameter]:
    return owner._state_variables


def initial_value(parameter: Parameter, name: str, seed: int = 0) -> Array:
    """Return a parameter's value when no weights are given.

    Random values are seeded by the name too, so that one parameter's do not depend on the others.
    """
    initial = parameter.initial
    shape = tuple(dim.size for dim in parameter.dims)
    if isinstance(initial, ParamInit):
        initial = initial.sample(shape, np.random.default_rng([zlib.crc32(name.encode()), seed]))
    elif isinstance(initial, Tensor):
        initial = full(dims=parameter.dims, fill_value=initial).raw_tensor
    array = np.asarray(0 if initial is None else initial)
    if array.shape not in ((), shape):
        raise DimcError(f"parameter {name} has shape {shape}, but its initial value has shape {array.shape}")
    return np.broadcast_to(array, shape).astype(numpy_dtype(parameter.dtype))
