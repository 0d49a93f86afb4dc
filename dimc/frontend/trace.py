"""The tracer. It always records ops; given an evaluator, it also runs each one as it is recorded."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING

from dimc.errors import is_ours
from dimc.ir.builder import Builder
from dimc.ir.evaluate import Evaluator
from dimc.ir.graph import Location, Op, Value
from dimc.ir.types import Named

if TYPE_CHECKING:
    from dimc.frontend.dims import Dim
    from dimc.frontend.parameter import Parameter

_active: ContextVar[Trace | None] = ContextVar("dimc_trace", default=None)


class Trace(Builder):
    def __init__(self, parameter_names: Mapping[Parameter, str], evaluator: Evaluator | None = None) -> None:
        super().__init__()
        self.parameter_names = parameter_names
        self.evaluator = evaluator
        self.arrays: dict[Value, Named] = {}
        self.assigned: dict[Parameter, Value] = {}
        self.dense_aliases: dict[Dim, Dim] = {}
        self.total_dims: dict[frozenset[Dim], Dim] = {}
        self.static_draws = 0
        # Stands in for the user's line while dimc traces a function's entry and exit.
        self.fixed_location: Location | None = None

    @property
    def is_active(self) -> bool:
        return _active.get() is self

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def emit(self, op: Op, *operands: Value) -> Value:
        self.location = self.fixed_location or _user_location()
        value = super().emit(op, *operands)
        if self.evaluator and value not in self.arrays:
            self.arrays[value] = self.evaluator.apply(op, [self.arrays[operand] for operand in operands])
        return value


def current_trace() -> Trace:
    """The trace of the exported function that is running. Outside one, a scratch trace that computes constants."""
    return _active.get() or Trace({}, Evaluator({}))


def _user_location() -> Location | None:
    frame = inspect.currentframe()
    while frame and (is_ours(frame.f_code.co_filename) or frame.f_code.co_filename == contextlib.__file__):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else None
