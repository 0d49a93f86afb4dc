"""Inputs that another library holds on a GPU. They go into the arena without passing through the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from dimc.errors import DimcError
from dimc.format.dtypes import Array, numpy_dtype
from dimc.format.manifest import Signature, TensorInfo
from dimc.runtime.cuda.copies import can_convert, may_overflow
from dimc.runtime.cuda.driver import CudaContext, checked, context_of
from dimc.runtime.cuda.queue import CudaQueue
from dimc.runtime.devices.device_array import DeviceArray, Owner, is_borrowable
from dimc.runtime.devices.dlpack import StridedTensor, described, gpu_of
from dimc.runtime.plans.commands import Handle
from dimc.runtime.plans.results import ForeignInput

# Each producer orders its work before this stream, the legacy default one. A model's stream then waits for that.
_HANDOVER_STREAM = 1


class BorrowedTensor:
    """Another library's tensor on a GPU, held through DLPack."""

    def __init__(self, value: Any, name: str) -> None:
        try:
            self._capsule = value.__dlpack__(stream=_HANDOVER_STREAM)
            self.tensor = described(self._capsule)
        except (BufferError, RuntimeError, TypeError) as error:
            raise DimcError(f"{name} cannot be taken from its GPU: {error}") from None
        self.context: CudaContext = context_of(gpu_of(value) or 0)

    def on_host(self) -> Array:
        address, shape, strides, name = self.tensor
        dtype = numpy_dtype(name)
        if 0 in shape:
            return np.empty(shape, dtype)
        reaches = [(size - 1) * stride * dtype.itemsize for size, stride in zip(shape, strides, strict=True)]
        before = -sum(min(each, 0) for each in reaches)
        memory = np.empty(sum(map(abs, reaches)) + dtype.itemsize, np.uint8)
        with self.context:
            checked(cu.cuMemcpyDtoHAsync(memory.ctypes.data, address - before, memory.size, _HANDOVER_STREAM))
            checked(cu.cuStreamSynchronize(_HANDOVER_STREAM))
        return np.ndarray(shape, dtype, memory, before, [stride * dtype.itemsize for stride in strides])


@dataclass(frozen=True, eq=False)
class BorrowedInput(ForeignInput):
    """An input that is copied from other libraries' tensors on the GPU.

    It is one tensor, or a list of rows that are stacked along `axis`. Each fills its place from index 0 of every axis.
    """

    pieces: Sequence[BorrowedTensor]
    shape: tuple[int, ...]
    axis: int | None = None

    def place(self, queue: CudaQueue, handle: Handle) -> bool:
        queue.follow(_HANDOVER_STREAM)
        is_checked = may_overflow(self.pieces[0].tensor.dtype, handle.dtype)
        flag = queue.cleared_flag() if is_checked else 0
        for piece, place in zip(self.pieces, self._places(queue.in_arena(handle)), strict=True):
            queue.copy_tensor(piece.tensor, place, flag)
        return not (is_checked and queue.read(flag, (), np.dtype(np.int32)))

    def _places(self, target: StridedTensor) -> list[StridedTensor]:
        """Return the part of `target` into which each piece is copied."""
        if self.axis is None:
            return [target]
        strides = [*target.strides]
        step = strides.pop(self.axis) * numpy_dtype(target.dtype).itemsize
        addresses = (target.address + row * step for row in range(len(self.pieces)))
        return [target._replace(address=address, strides=tuple(strides)) for address in addresses]

    def on_host(self) -> Array:
        arrays = [each.on_host() for each in self.pieces]
        if self.axis is None:
            return arrays[0]
        padded = np.zeros(self.shape, arrays[0].dtype)
        for target, row in zip(np.moveaxis(padded, self.axis, 0)[:, None], arrays, strict=True):
            target[(0, *map(slice, row.shape))] = row
        return padded


def with_borrowed(
    signature: Signature, given: Mapping[str, Any], owner: Owner | None, context: CudaContext | None
) -> dict[str, Any]:
    """Replace other libraries' GPU tensors among the arguments with `DeviceArray`s that borrow them.

    Those that `owner`'s GPU cannot take as they are come to the host. So do lengths, by which the host picks the
    bucket.
    """
    inputs = {each.name: each for each in signature.inputs}
    arguments = dict(given)
    for name, value in given.items():
        if not is_borrowable(value):
            continue
        has_rows = isinstance(value, list | tuple)
        rows = [
            BorrowedTensor(each, name) if is_borrowable(each) else each for each in (value if has_rows else [value])
        ]
        info = inputs.get(name)
        held = None
        if info and all(_suits(each, rows[0], info, context) for each in rows):
            held = _of_rows(signature, info, rows) if has_rows else (BorrowedInput(rows, rows[0].tensor.shape), {})
        if info and held:
            arguments[name] = DeviceArray(held[0], owner, info.dtype, held[1])
        else:
            arrays = [each.on_host() if isinstance(each, BorrowedTensor) else each for each in rows]
            arguments[name] = arrays if has_rows else arrays[0]
    return arguments


def _suits(row: Any, first: BorrowedTensor, info: TensorInfo, context: CudaContext | None) -> bool:
    is_alike = isinstance(row, BorrowedTensor) and row.context is context and row.tensor.dtype == first.tensor.dtype
    return is_alike and can_convert(row.tensor.dtype, info.dtype)


def _of_rows(
    signature: Signature, info: TensorInfo, rows: Sequence[BorrowedTensor]
) -> tuple[BorrowedInput, dict[int, Array]] | None:
    """Borrow a list of rows, with the lengths of each ragged axis.

    None if the rows do not fit together, which the usual checks explain.
    """
    ragged = signature.ragged_dims(info)
    outer = {index for dim in ragged for index in signature.dims[dim].over} or {*info.dims[:1]}
    if (
        len(outer) != 1
        or not outer <= {*info.dims}
        or any(len(each.tensor.shape) + 1 != len(info.dims) for each in rows)
    ):
        return None
    axis = info.dims.index(outer.pop())
    sizes = np.array([[*each.tensor.shape[:axis], len(rows), *each.tensor.shape[axis:]] for each in rows], np.int32)
    if any(dim not in ragged and np.ptp(sizes[:, at]) for at, dim in enumerate(info.dims)):
        return None
    lengths = {at: sizes[:, at].copy() for at, dim in enumerate(info.dims) if dim in ragged}
    return BorrowedInput(rows, tuple(sizes.max(0).tolist()), axis), lengths
