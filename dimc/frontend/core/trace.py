"""The tracer. It always records ops; given an evaluator, it also runs each one as it is recorded."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING

from dimc.errors import DimcError, is_ours
from dimc.format.dtypes import FLOATS
from dimc.ir import ops
from dimc.ir.builder import Builder, Scope
from dimc.ir.evaluate import Evaluator
from dimc.ir.graph import Location, Op, Value
from dimc.ir.types import Named, TensorType

if TYPE_CHECKING:
    from dimc.frontend.core.dims import Dim
    from dimc.frontend.core.parameter import Parameter
    from dimc.frontend.core.run_context import RunCtx
    from dimc.frontend.core.tensor import Tensor

_active: ContextVar[Trace | None] = ContextVar("dimc_trace", default=None)


class Trace(Builder):
    """The builder into which the ops of one exported function are recorded."""

    def __init__(
        self, parameter_names: Mapping[Parameter, str], evaluator: Evaluator | None = None, precision: str = "float32"
    ) -> None:
        """Begin a trace. `precision` is the type to which the float32 operands of contractions are rounded."""
        super().__init__()
        self.precision = precision
        self.run_ctx: RunCtx | None = None
        self.raw_tensor_may_be_none = True
        self.parameter_names = parameter_names
        self.evaluator = evaluator
        self.arrays: dict[Value, Named] = evaluator.known if evaluator else {}
        self.assigned: dict[Parameter, Value] = {}
        self.streams: object = None  # What `frontend/caches.py` keeps of the call's rows.
        self.watched: dict[Tensor, Value] = {}
        self.new_number = itertools.count(1).__next__
        self._keeps_locations = False
        self.ragged_originals: dict[Dim, Dim] = {}
        # Ragged values that have timesteps in their padding, each with the check that any op on it needs.
        self.overflowing: dict[Value, Callable[[], None]] = {}
        # What lies beyond a value's rows along a dim: a fill, or the timesteps along another dim that it was cut from.
        self.paddings: dict[tuple[Value, Dim], tuple[Value, Dim | None]] = {}
        # Dims as long as the longest row, on whose exact size no result depends.
        self.upper_bounds: set[Dim] = set()
        self.carried_dims: set[Dim] = set()  # Those that change from one step of a loop to the next.
        # The ragged dim that each dim of selected rows stands for.
        self.selected_from: dict[Dim, Dim] = {}
        # To RETURNN each pair is one dim, so a tensor with both would be an outer product that nobody meant.
        self.declared_same: list[tuple[Dim, Dim]] = []
        self.masks: dict[tuple[Value, TensorType], Tensor] = {}
        self._idle: set[Scope] = set()
        self._detach: tuple[ops.Detach, set[Value]] | None = None
        self.static_draws = 0
        # For each scan whose step is being traced, which of its rows have not finished.
        self.active_rows: list[Tensor] = []
        # Stands in for the user's line while dimc traces a function's entry and exit.
        self.fixed_location: Location | None = None

    @property
    def is_active(self) -> bool:
        return _active.get() is self

    @property
    def is_in_loop(self) -> bool:
        return any(scope.is_loop for scope in self._scopes)

    @property
    def is_eager(self) -> bool:
        """Whether each op runs once, as it is recorded. One in a loop or a branch does not."""
        return self.evaluator is not None and not self.is_in_region

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    @contextlib.contextmanager
    def keeping_locations(self) -> Iterator[None]:
        """Keep the source lines of ops in this block, so that a gradient's ops get the lines of what they
        differentiate.
        """
        self._keeps_locations = True
        try:
            yield
        finally:
            self._keeps_locations = False

    @contextlib.contextmanager
    def stepping(self, is_active: Tensor) -> Iterator[None]:
        """Note, for this block, which rows of the scan that is being traced have not finished."""
        self.active_rows.append(is_active)
        try:
            yield
        finally:
            self.active_rows.pop()

    @contextlib.contextmanager
    def detaching(self) -> Iterator[None]:
        """Stop gradients in this block: floats from before it enter its ops through a `Detach`."""
        before = self._detach
        self._detach = before or (ops.Detach(self.new_number()), set(self._homes))
        try:
            yield
        finally:
            self._detach = before

    def _detached(self, value: Value) -> Value:
        if self._detach is None or value.dtype not in FLOATS:
            return value
        op, earlier = self._detach
        return self._record(op, value) if value in earlier or isinstance(value.op, ops.ReadParameter) else value

    def emit(self, op: Op, *operands: Value) -> Value:
        for check in filter(None, map(self.overflowing.get, operands)):
            check()
        return self._record(op, *map(self._detached, operands))

    def _record(self, op: Op, *operands: Value) -> Value:
        if not self._keeps_locations:
            self.location = self.fixed_location or user_location()
        value = super().emit(op, *operands)
        for first, second in self.declared_same:
            if first in value.dims and second in value.dims:
                raise DimcError(f"{first} and {second} were declared the same, but do not line up; use rf.replace_dim")
        home = self._homes[value]
        if self.evaluator and value not in self.arrays and home not in self._idle:
            self.evaluator.is_muted = home is not self._scopes[0]
            self.arrays[value] = self.evaluator.apply(op, [self.arrays[operand] for operand in operands])
        return value

    def scope(self, *, is_loop: bool) -> Scope:
        """Create a scope whose ops are not evaluated while they are traced, but only when its region runs."""
        self._idle.add(scope := Scope(is_loop))
        return scope

    def region(self, condition: Value, expected: bool, *, is_loop: bool) -> Scope:
        """A scope for a region that runs if `condition` is as `expected`.

        If it will run, its ops are evaluated as they are traced, so that a debugger sees the values of its first step.
        It prints nothing until the loop or the branch itself is evaluated.
        """
        scope = Scope(is_loop)
        if self._scopes[-1] in self._idle or not self.evaluator or bool(self.arrays[condition].array) != expected:
            self._idle.add(scope)
        return scope


def current_trace() -> Trace:
    """The trace of the exported function that is running. Outside one, a scratch trace that computes constants."""
    return _active.get() or Trace({}, Evaluator({}))


def user_location() -> Location | None:
    frame = inspect.currentframe()
    while frame and (is_ours(frame.f_code.co_filename) or frame.f_code.co_filename == contextlib.__file__):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else None
