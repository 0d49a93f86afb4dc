"""Python functions that an artifact imports."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import iree.runtime as rt

from dimc.errors import DimcError
from dimc.runtime.devices.hal import IREE_ERRORS


class Callbacks:
    """The Python functions that one VM context calls.

    IREE turns an exception into text, so this keeps the exception itself.
    """

    def __init__(self) -> None:
        self._failure: BaseException | None = None

    def create_module(self, name: str, functions: Mapping[str, Callable[..., Any]]) -> Any:
        """Make a VM module of Python functions. `functions` are by their calling conventions."""
        interface = rt.PyModuleInterface(name, lambda _: None)
        for signature, function in functions.items():
            interface.export(function.__name__, signature, partial(self._serve, function))
        return interface.create()

    def memory_module(self, on_allocation: Callable[[Any], None]) -> Any:
        """The module that an artifact tells of each buffer that is too large for the pool."""

        def advise(buffer: Any, ready: Any) -> None:
            ready.deref(rt.HalFence).wait()
            on_allocation(buffer.deref(rt.HalBuffer))

        return self.create_module("dimc_memory", {"0rr_v": advise})

    def _serve(self, function: Callable[..., Any], _state: None, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except BaseException as error:
            self._failure = error
            raise RuntimeError(f"{function.__name__} failed") from None

    @contextmanager
    def unwrapping(self) -> Iterator[None]:
        """If a function failed in this block, raise its own exception."""
        try:
            yield
        except (DimcError, *IREE_ERRORS):
            if self._failure is None:
                raise
            try:
                raise self._failure from None
            finally:
                self._failure = None
