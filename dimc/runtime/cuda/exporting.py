"""Gives results to other libraries, through DLPack."""

import math
import weakref
from functools import partial
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from dimc.format.dtypes import numpy_dtype
from dimc.runtime.cuda.driver import CudaContext, checked
from dimc.runtime.cuda.queue import CudaQueue
from dimc.runtime.devices.dlpack import CUDA, StridedTensor, capsule_of, row_major
from dimc.runtime.plans.results import PlannedResult, ResultReader


class _ExportedMemory:
    """Device memory that another library has been given.

    It outlives its model. It is freed and never reused, since only freeing waits for the other library's streams.
    """

    def __init__(self, context: CudaContext, size: int) -> None:
        with context:
            self.address = int(checked(cu.cuMemAlloc(max(size, 1))))
        weakref.finalize(self, context.release, partial(cu.cuMemFree, self.address)).atexit = False


class ExportingReader(ResultReader):
    """The reader of a CUDA device, which can also export results through DLPack."""

    def __init__(self, context: CudaContext) -> None:
        super().__init__(context.name)
        self.number = context.number
        self._context = context

    def export(self, result: PlannedResult, shape: tuple[int, ...], dtype: str) -> Any:
        """Copy a result for another library: contiguous, and with each truth value in a byte."""
        result.note(is_read=False)
        element = "bool" if dtype == "bool" else result.dtype
        memory = _ExportedMemory(self._context, math.prod(result.shape) * numpy_dtype(element).itemsize)
        if result.redo:
            result.on_host()
        queue = result.store.queue
        assert isinstance(queue, CudaQueue)
        with result.store.holding(result) as address:
            if address is None:
                queue.write(np.asarray(result.array, numpy_dtype(element), order="C"), memory.address)
            else:
                source = StridedTensor(address, result.shape, row_major(result.capacities), result.dtype)
                queue.copy_tensor(source, StridedTensor(memory.address, result.shape, row_major(result.shape), element))
                queue.wait()
        return capsule_of(memory.address, shape, dtype, (CUDA, self.number), memory)
