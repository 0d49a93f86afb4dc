"""The CUDA target. Artifacts hold PTX, which the driver compiles for the GPU at hand."""

import re
import warnings
from collections.abc import Mapping, Sequence

from dimc.errors import DimcError
from dimc.ir import ops
from dimc.ir.program import Program
from dimc.runtime.dtypes import Array
from dimc.runtime.manifest import TargetInfo
from dimc.targets import tensor_cores
from dimc.targets.lowering import Module
from dimc.targets.rules import RULES
from dimc.targets.storage import Storage
from dimc.targets.target import Target
from dimc.targets.workarounds import CudaCode

_BUILDABLE = (75, 80, 86, 89)


class _Cuda(Target):
    def module(self, program: Program, weights: Mapping[str, Array]) -> Module:
        return Module(Storage(program, weights), RULES | {ops.Dot: tensor_cores.lower_dot}, CudaCode)


def cuda_target(arch: str | None) -> Target:
    match = re.fullmatch(r"sm_(\d{2,3})[af]?", arch or "sm_80")
    if not match or int(match[1]) < _BUILDABLE[0]:
        raise DimcError(f"a CUDA --arch is a compute capability from sm_75 on, such as sm_80 or sm_90, not {arch!r}")
    wanted = int(match[1])
    # IREE 3.14 cannot compile for sm_90 or sm_100.
    built = 80 if wanted >= 90 else max(each for each in _BUILDABLE if each <= wanted)
    if built != wanted:
        warnings.warn(f"{arch} gets sm_{built} PTX, which its driver compiles at load time", stacklevel=4)
    return _Cuda(
        TargetInfo("cuda", f"sm_{built}", []), ["--iree-hal-target-device=cuda", f"--iree-cuda-target=sm_{built}"]
    )


def join_ptx(modules: Sequence[str]) -> str:
    """Several PTX modules as one that `ptxas` accepts: one header, and each module's own symbols kept apart."""
    header = re.compile(r"^\.(?:version|target|address_size)\b.*\n", re.MULTILINE)
    declared = re.compile(
        r"^(?:\.\w+ +)*\.(?:func|global|shared|const)\b(?:\s*\([^)]*\))?[^(\[;=]*?([\w$]+)\s*[(\[;=]", re.MULTILINE
    )
    parts = ["".join(header.findall(modules[0]))] if modules else []
    for number, module in enumerate(modules):
        body = header.sub("", module.rstrip("\0"))
        for symbol in set(declared.findall(body)):
            body = re.sub(rf"(?<![\w$]){re.escape(symbol)}(?![\w$])", f"{symbol}_{number}", body)
        parts.append(body)
    return "".join(parts)
