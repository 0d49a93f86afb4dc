"""The Vulkan target."""

from collections.abc import Mapping
from dataclasses import dataclass

from dimc.errors import DimcError
from dimc.format.manifest import TargetInfo
from dimc.ir import ops
from dimc.ir.program import Program
from dimc.support.lazy_weights import Weight
from dimc.targets.common.storage import Storage
from dimc.targets.gpu.buckets import BucketModuleBuilder
from dimc.targets.gpu.table import Gpu
from dimc.targets.gpu.tiled import LARGEST_FLASH_HEAD, TiledBackend
from dimc.targets.iree.kernels.table import Kernels
from dimc.targets.iree.workarounds import VulkanCode
from dimc.targets.target import Target

_PORTABLE_DTYPES = ("none", "tuple", "bool", "int32", "float32")
# Within these, the loops of the kernels end before lavapipe cuts them short.
_LARGEST_HEAD = 256
_LONGEST_ROW = 2**20
# A command buffer that is used again may still copy between the buffers of an earlier call.
_NO_REPLAY = "--iree-hal-memoization=false"


@dataclass(frozen=True)
class _Arch:
    """One choice of `--arch`, with the dtypes that it can use.

    A build for one kind of GPU relies on its subgroup size, so the device's name must contain one of `words`.
    """

    iree_name: str
    words: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = _PORTABLE_DTYPES


_ARCHS = {
    # Khronos's baseline profile: 32-bit types, and no subgroup operations.
    "portable": _Arch("vp_android_baseline_2022"),
    "llvmpipe": _Arch("llvmpipe", ("llvmpipe",), (*_PORTABLE_DTYPES, "int64", "float16")),
}


class _Vulkan(Target):
    has_int8 = False
    has_halves = False
    last_passes = ("count",)

    @property
    def _gpu(self) -> Gpu:
        return Gpu(
            TiledBackend(),
            LARGEST_FLASH_HEAD,
            largest_head=_LARGEST_HEAD,
            longest_row=_LONGEST_ROW,
            result_types=_ARCHS[self.info.arch].dtypes,
            inexact_steps=[ops.Unary("log1p")],
            reduces_by_block=False,
            most_iterations=VulkanCode.LONGEST_LOOP,
        )

    @property
    def kernels(self) -> Kernels:
        return self._gpu.kernels

    def check(self, program: Program) -> None:
        arguments = [argument for body in program.functions.values() for argument in body.arguments]
        for value in (*arguments, *program.values()):
            if value.dtype not in _ARCHS[self.info.arch].dtypes:
                raise DimcError(
                    f"a {self.info.arch} Vulkan build has no {value.dtype}; use float32 and int32, or another target",
                    where=str(value.location) if value.location else None,
                )

    def module(self, program: Program, weights: Mapping[str, Weight]) -> BucketModuleBuilder:
        """Begin the module of a program.

        16-bit weights are widened beforehand, since a portable shader has no 16-bit types.
        """
        return BucketModuleBuilder(
            Storage(program, weights, TiledBackend.panels, keeps_narrow=False), self._gpu.rules, VulkanCode
        )


def vulkan_target(arch: str | None) -> Target:
    arch = arch or "portable"
    if arch not in _ARCHS:
        raise DimcError(f"a Vulkan --arch is one of {', '.join(_ARCHS)}, not {arch!r}")
    flags = ["--iree-hal-target-device=vulkan", f"--iree-vulkan-target={_ARCHS[arch].iree_name}", _NO_REPLAY]
    flags.append("--iree-stream-resource-index-bits=32")  # A shader has only 128 bytes for sizes and offsets.
    return _Vulkan(TargetInfo("vulkan", arch, _ARCHS[arch].words), flags)
