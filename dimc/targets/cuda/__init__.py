"""The CUDA target. Its artifacts hold PTX for any GPU from their arch on, and by default machine code for Hopper."""

import math
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata

from dimc.errors import DimcError
from dimc.format.manifest import TargetInfo
from dimc.ir import ops
from dimc.ir.program import Program
from dimc.support.lazy_weights import Weight
from dimc.targets.common.storage import Storage
from dimc.targets.cuda.lowering import CudaModuleBuilder
from dimc.targets.gpu.table import Gpu
from dimc.targets.gpu.tiled import LARGEST_FLASH_HEAD, TiledBackend
from dimc.targets.gpu.tiled.segment_reduction import lower_segment_reduce
from dimc.targets.gpu.variants import CompiledKernels
from dimc.targets.iree.kernels.table import Kernels
from dimc.targets.iree.lowering.functions import ModuleBuilder
from dimc.targets.iree.workarounds import CudaCode
from dimc.targets.target import Target

_BUILDABLE = (75, 80, 86, 89)
_HOPPER = 90
_MOST_THREADS = 1024
_LEAST_FOR_TRITON = 80  # Before that it uses no tensor cores.
_TRITON_SERIES = ("3.6.", "3.7.", "3.8.", "3.9.")
_WITHOUT_TRITON = (
    "this build uses no tensor cores; with Triton 3.6 to 3.9, which the extra dimc[cuda] installs for compiling only, "
    "linear layers and attention run on them"
)


@dataclass(frozen=True)
class CudaTarget(Target):
    """NVIDIA's GPUs. The kernels come from Triton where it can be used, and else from the MLIR back end."""

    capability: int
    has_hopper: bool

    last_passes = ("count",)

    @property
    def _may_use_triton(self) -> bool:
        return self.capability >= _LEAST_FOR_TRITON and os.environ.get("DIMC_TRITON") != "0"

    @cached_property
    def _uses_triton(self) -> bool:
        return self._may_use_triton and _has_triton()

    @cached_property
    def _gpu(self) -> Gpu:
        if not self._uses_triton:
            return Gpu(TiledBackend(), LARGEST_FLASH_HEAD, most_threads=_MOST_THREADS)
        from dimc.targets.gpu.triton.backend import TritonBackend

        backend = TritonBackend(self.capability, self.has_hopper)
        return Gpu(backend, largest_flash_head=math.inf, most_threads=_MOST_THREADS)

    @property
    def kernels(self) -> Kernels:
        return self._gpu.kernels

    @property
    def generator(self) -> str:
        return f"triton {metadata.version('triton')}" if self._uses_triton else "dimc"

    def check(self, program: Program) -> None:
        has_contraction = any(isinstance(value.op, ops.Contraction) for value in program.values())
        if has_contraction and self._may_use_triton and not self._uses_triton:
            warnings.warn(_WITHOUT_TRITON, stacklevel=1)

    def module(self, program: Program, weights: Mapping[str, Weight]) -> CudaModuleBuilder:
        storage = Storage(program, weights, self._gpu.backend.panels)
        return CudaModuleBuilder(storage, self._gpu.rules | {ops.SegmentReduce: lower_segment_reduce}, CudaCode)

    def compile_kernels(self, module: ModuleBuilder) -> CompiledKernels:
        """Compile all variants of the kernels that Triton writes."""
        if not self._uses_triton:
            return CompiledKernels()
        from dimc.targets.gpu.triton.compiler import compile_variants

        return compile_variants(module.variants, self.has_hopper)


def _has_triton() -> bool:
    """Return whether a suitable Triton is installed.

    PyTorch brings a Triton of its own, which may be of another version.
    """
    try:
        return metadata.version("triton").startswith(_TRITON_SERIES)
    except metadata.PackageNotFoundError:
        return False


def cuda_target(arch: str | None) -> Target:
    match = re.fullmatch(r"sm_(\d{2,3})[af]?", arch or f"sm_{_HOPPER}")
    if not match or int(match[1]) < _BUILDABLE[0]:
        raise DimcError(f"a CUDA --arch is a compute capability from sm_75 on, such as sm_80 or sm_90, not {arch!r}")
    wanted = int(match[1])
    # IREE 3.14 cannot compile for sm_90 or sm_100.
    built = 80 if wanted >= _HOPPER else max(each for each in _BUILDABLE if each <= wanted)
    if wanted not in (built, _HOPPER):
        warnings.warn(f"{arch} gets sm_{built} PTX, which its driver compiles at load time", stacklevel=4)
    flags = ["--iree-hal-target-device=cuda", f"--iree-cuda-target=sm_{built}"]
    return CudaTarget(TargetInfo("cuda", f"sm_{built}", []), flags, built, has_hopper=wanted == _HOPPER)
