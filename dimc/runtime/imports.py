"""The functions that a sharded artifact imports. Their names and arguments are a stored format.

IREE's own collectives run on neither the CPU nor Vulkan, and take no dynamic shapes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import iree.runtime as rt

from dimc.errors import DimcError
from dimc.runtime.collectives import KINDS, Rank
from dimc.runtime.device import Device, dtype_of, never_empty
from dimc.runtime.dtypes import Array

MODULE = "dimc_mesh"


class Imports:
    """A collective gets its kind as a position in `KINDS`, and its mesh axes as the bits of a number."""

    def __init__(self, rank: Rank, device: Device) -> None:
        self._rank, self._device = rank, device
        self._failure: BaseException | None = None

    def module(self) -> Any:
        interface = rt.PyModuleInterface(MODULE, lambda _: None)
        functions = {"0i_i": self.coordinate, "0rii_r": self.all_reduce, "0rrii_r": self.exchange}
        for signature, function in functions.items():
            interface.export(function.__name__, signature, partial(self._serve, function))  # type: ignore[arg-type]
        return interface.create()

    def _serve(self, function: Callable[..., Any], _state: None, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except BaseException as error:
            self._failure = error
            raise RuntimeError("a collective failed") from None

    @contextmanager
    def unwrapping(self) -> Iterator[None]:
        """IREE turns an exception into text. This raises the exception itself."""
        try:
            yield
        except DimcError as error:
            failure, self._failure = self._failure, None
            raise failure or error from None

    def coordinate(self, axis: int) -> int:
        return self._rank.coordinates[axis]

    def all_reduce(self, tensor: Any, kind: int, axes: int) -> Any:
        return self._give(self._rank.all_reduce(KINDS[kind], _bits(axes), self._take(tensor)))

    def exchange(self, tensor: Any, boxes: Any, kind: int, axes: int) -> Any:
        """`boxes` are the starts and sizes of the tensor, and then those of the result."""
        held, wanted = self._take(boxes).reshape(2, 2, -1).astype(int)
        return self._give(self._rank.exchange(KINDS[kind], _bits(axes), self._take(tensor), held, wanted))

    def _take(self, reference: Any) -> Array:
        view = reference.deref(rt.HalBufferView)
        return self._device.download(view, dtype_of(view))

    def _give(self, array: Array) -> Any:
        return self._device.upload(never_empty(array), array.dtype.name).ref


def _bits(number: int) -> tuple[int, ...]:
    return tuple(bit for bit in range(number.bit_length()) if number >> bit & 1)
