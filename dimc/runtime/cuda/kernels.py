"""Loads a launch plan's kernels when they are first needed, and picks the variant that suits a launch."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cu

from dimc.errors import DeviceError
from dimc.format.dtypes import stored_itemsize
from dimc.format.launch_plan import HOPPER_DRIVER, KernelVariant, LaunchPlan, TensorMap
from dimc.runtime.cuda.driver import CudaContext, checked
from dimc.runtime.plans.commands import Launch

_HOPPER = 90
_MAP_BYTES = 128


class KernelLoader:
    """The kernels of one launch plan on one GPU."""

    def __init__(self, context: CudaContext, plan: LaunchPlan) -> None:
        self._context = context
        self._plan = plan
        self._is_hopper = context.capability == _HOPPER and context.driver_version >= HOPPER_DRIVER
        self._modules: dict[str, Any] = {}
        self._functions: dict[tuple[str, str], Any] = {}

    def unload(self) -> None:
        for module in self._modules.values():
            cu.cuModuleUnload(module)

    def _module(self, images: Sequence[str]) -> Any:
        """Load the best module that the device takes.

        A cubin needs its own generation of GPUs and a recent driver. Else the driver compiles the PTX behind it.
        """
        *cubins, ptx = images
        if ptx not in self._modules:
            tried = (cu.cuModuleLoadData(self._plan.images[name]) for name in cubins if self._is_hopper)
            answer = next((each for each in tried if not each[0]), None)
            try:
                self._modules[ptx] = checked(answer or cu.cuModuleLoadData(self._plan.images[ptx] + b"\0"))
            except DeviceError as error:
                raise DeviceError(
                    f"{self._context.name} cannot load its kernels: {error}\n{self._context.needs}"
                ) from None
        return self._modules[ptx]

    def _function(self, variant: KernelVariant) -> Any:
        key = variant.images[-1], variant.entry
        if key not in self._functions:
            function = checked(cu.cuModuleGetFunction(self._module(variant.images), variant.entry.encode()))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(function, limit, variant.shared_bytes))
            self._functions[key] = function
        return self._functions[key]

    def variant_for(self, launch: Launch) -> KernelVariant:
        forms = self._plan.kernels[launch.kernel]
        variants = forms.hopper if self._is_hopper and forms.hopper else forms.portable
        if len(variants) == 1:
            return variants[0]

        def cost(variant: KernelVariant) -> float:
            return math.ceil(_tiles(variant, launch) / self._context.multiprocessors) * variant.wave_cost

        return min((each for each in variants if each.rows[0] <= launch.workload[1] <= each.rows[1]), key=cost)

    def prepared(self, launch: Launch, arena: int) -> Callable[[Any], None]:
        """A function that puts the launch into a stream, and does nothing that a capture forbids."""
        variant = self.variant_for(launch)
        function = self._function(variant)
        addresses = [each.address(arena) for each in launch.buffers]
        arguments = [argument for each in variant.tensor_maps for argument in _descriptor(each, addresses, launch)]
        arguments += [*map(ctypes.c_uint64, addresses), *map(ctypes.c_uint32, launch.constants)]
        arguments += [ctypes.c_uint64() for _ in range(variant.spare)]
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self._grid(variant, launch)
        config.blockDimX, config.blockDimY, config.blockDimZ = variant.threads
        config.sharedMemBytes = variant.shared_bytes
        if variant.is_dependent:
            overlap = cu.CUlaunchAttribute()
            overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs = [overlap]
            config.numAttrs = 1

        def enqueue(stream: Any) -> None:
            pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
            config.hStream = stream
            checked(cu.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))

        return enqueue

    def _grid(self, variant: KernelVariant, launch: Launch) -> Sequence[int]:
        if not variant.tile:
            return launch.grid
        tiles = _tiles(variant, launch)
        return min(tiles, self._context.multiprocessors) if variant.is_persistent else tiles, 1, 1


def _tiles(variant: KernelVariant, launch: Launch) -> int:
    return math.prod(-(-size // side) for size, side in zip(launch.workload, variant.tile or (), strict=True))


def _descriptor(matrix: TensorMap, addresses: Sequence[int], launch: Launch) -> list[Any]:
    """The arguments that stand for a matrix in a kernel of Triton's: a tensor map by value, a shape, and strides."""
    rows = launch.workload[1] if matrix.rows is None else matrix.rows
    size = stored_itemsize(matrix.dtype)
    dtype = "uint8" if size == 1 else matrix.dtype
    tensor_map = checked(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{dtype.upper()}"),
            2,
            addresses[matrix.buffer] + matrix.offset * size,
            [cu.cuuint64_t(matrix.columns), cu.cuuint64_t(rows)],
            [cu.cuuint64_t(matrix.stride * size)],
            [cu.cuuint32_t(side) for side in reversed(matrix.box)],
            [cu.cuuint32_t(1)] * 2,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle(matrix.swizzle),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    by_value = (ctypes.c_char * _MAP_BYTES).from_buffer_copy(ctypes.string_at(tensor_map.getPtr(), _MAP_BYTES))
    return [
        by_value,
        ctypes.c_int32(rows),
        ctypes.c_int32(matrix.columns),
        ctypes.c_int64(matrix.stride),
        ctypes.c_int64(1),
    ]
