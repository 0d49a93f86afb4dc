"""The CUDA target. Artifacts hold PTX, which the driver compiles for the GPU at hand."""

import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.format.manifest import TargetInfo
from dimc.ir import ops
from dimc.ir.program import Program
from dimc.targets.common.storage import Storage
from dimc.targets.gpu import scalars
from dimc.targets.gpu.table import PANELS, Gpu
from dimc.targets.gpu.tiled import LARGEST_FLASH_HEAD, TiledBackend
from dimc.targets.iree.kernels.table import Kernels
from dimc.targets.iree.lowering.functions import ModuleBuilder
from dimc.targets.iree.workarounds import CudaCode
from dimc.targets.target import Target

_BUILDABLE = (75, 80, 86, 89)
_LEAST_FOR_TRITON = 80  # Before that it uses no tensor cores.
_TRITON_SERIES = "3.9."
_WITHOUT_TRITON = (
    "this build uses no tensor cores; with the extra dimc[cuda], which installs Triton 3.9 for compiling only, "
    "linear layers and attention run on them"
)


@dataclass(frozen=True)
class _Cuda(Target):
    capability: int

    @property
    def _may_use_triton(self) -> bool:
        return self.capability >= _LEAST_FOR_TRITON and os.environ.get("DIMC_TRITON") != "0"

    @cached_property
    def _gpu(self) -> Gpu:
        if not self._may_use_triton or not _has_triton():
            return Gpu(TiledBackend(), LARGEST_FLASH_HEAD)
        from dimc.targets.gpu.triton.backend import TritonBackend

        return Gpu(TritonBackend(self.capability), largest_flash_head=math.inf)

    @property
    def kernels(self) -> Kernels:
        return self._gpu.kernels

    @property
    def generator(self) -> str:
        return f"triton {metadata.version('triton')}" if self._may_use_triton and _has_triton() else "dimc"

    def check(self, program: Program) -> None:
        has_contraction = any(isinstance(value.op, ops.Contraction) for value in program.values())
        if has_contraction and self._may_use_triton and not _has_triton():
            warnings.warn(_WITHOUT_TRITON, stacklevel=1)

    def module(self, program: Program, weights: Mapping[str, Array]) -> ModuleBuilder:
        return ModuleBuilder(Storage(program, weights, PANELS), self._gpu.rules, CudaCode, scalars.to_host)


def _has_triton() -> bool:
    """PyTorch brings a Triton of its own, which may be of another version."""
    try:
        return metadata.version("triton").startswith(_TRITON_SERIES)
    except metadata.PackageNotFoundError:
        return False


def cuda_target(arch: str | None) -> Target:
    match = re.fullmatch(r"sm_(\d{2,3})[af]?", arch or "sm_80")
    if not match or int(match[1]) < _BUILDABLE[0]:
        raise DimcError(f"a CUDA --arch is a compute capability from sm_75 on, such as sm_80 or sm_90, not {arch!r}")
    wanted = int(match[1])
    # IREE 3.14 cannot compile for sm_90 or sm_100.
    built = 80 if wanted >= 90 else max(each for each in _BUILDABLE if each <= wanted)
    if built != wanted:
        warnings.warn(f"{arch} gets sm_{built} PTX, which its driver compiles at load time", stacklevel=4)
    flags = ["--iree-hal-target-device=cuda", f"--iree-cuda-target=sm_{built}"]
    return _Cuda(TargetInfo("cuda", f"sm_{built}", []), flags, built)


def join_ptx(modules: Sequence[str]) -> str:
    """Several PTX modules as one that `ptxas` accepts: one header, and each module's own symbols kept apart."""
    header = re.compile(r"^\.(?:version|target|address_size)\b.*\n", re.MULTILINE)
    declared = re.compile(
        r"^(?:\.\w+ +)*\.(?:func|global|shared|const)\b(?:\s*\([^)]*\))?[^(\[;=]*?([\w$]+)\s*[(\[;=]", re.MULTILINE
    )
    # The headers differ only in their versions, and the newest serves all.
    parts = [max(("".join(header.findall(module)) for module in modules), default="")]
    for number, module in enumerate(modules):
        body = header.sub("", module.rstrip("\0"))
        for symbol in set(declared.findall(body)):
            body = re.sub(rf"(?<![\w$]){re.escape(symbol)}(?![\w$])", f"{symbol}_{number}", body)
        parts.append(body)
    return "".join(parts)
