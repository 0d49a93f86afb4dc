"""Compiles Triton source to PTX that IREE can launch. It needs no GPU."""

import hashlib
import linecache
import re
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dimc.errors import DimcError

ENTRY = "entry"
_PTX_VERSION = 80  # That of CUDA 12.0.
_ALIGNMENT = 16


@dataclass(frozen=True)
class KernelParameter:
    name: str
    type: str
    is_aligned: bool = False


@dataclass(frozen=True)
class KernelSource:
    """A module with a function called `ENTRY`, and how to compile that."""

    text: str
    parameters: tuple[KernelParameter, ...]
    warps: int
    stages: int


@dataclass(frozen=True)
class Ptx:
    text: str
    threads: int
    shared_bytes: int


def compile_source(source: KernelSource, name: str, capability: int) -> Ptx:
    """Triton keeps what it has compiled in a cache on disk."""
    signature = {each.name: each.type for each in source.parameters}
    aligned = [position for position, each in enumerate(source.parameters) if each.is_aligned]
    hints = {(position,): [["tt.divisibility", _ALIGNMENT]] for position in aligned}
    options = {
        "num_warps": source.warps,
        "num_stages": source.stages,
        "ptx_version": _PTX_VERSION,
        "enable_fp_fusion": True,
        "enable_reflect_ftz": False,
    }
    with triton.knobs.compilation.scope(), triton.knobs.runtime.scope():
        triton.knobs.compilation.disable_line_info = True  # Else the PTX holds the paths of this installation.
        triton.knobs.runtime.add_stages_inspection_hook = _without_cubin
        function = _module(source.text)[ENTRY]
        try:
            kernel = triton.compile(
                ASTSource(function, signature, {}, hints), GPUTarget("cuda", capability, 32), options
            )
        except (triton.TritonError, RuntimeError, OSError) as error:
            advice = "With DIMC_TRITON=0 in the environment, the build does without Triton"
            raise DimcError(f"Triton could not compile this: {error}\n{advice}") from error
    # Triton appends two pointers to scratch memory. IREE passes none, so the driver would read past its arguments.
    ptx, cuts = re.subn(r"(,\s*\.param \.u64 [^,)]*){2}\)", "\n)", kernel.asm["ptx"], count=1)
    assert cuts == 1 and not kernel.metadata.global_scratch_size
    ptx = re.sub(rf"(?<![.\w]){ENTRY}(?=\(|_param_)", name, ptx)
    return Ptx(ptx, 32 * kernel.metadata.num_warps, kernel.metadata.shared)


def _module(text: str) -> dict[str, Any]:
    """Triton reads a function's source through `inspect`, which asks `linecache`."""
    file = f"<kernel {hashlib.sha256(text.encode()).hexdigest()}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope: dict[str, Any] = {"__name__": "generated"}
    exec(compile(text, file, "exec"), scope)
    return scope


def _without_cubin(_backend: Any = None, stages: dict[str, Any] | None = None, *_: Any) -> tuple[str, str]:
    """The driver assembles the PTX for the GPU at hand, so running ptxas here would only take time."""
    if stages is not None:
        stages["cubin"] = lambda _ptx, _metadata: b""
    return "no cubin", "no cubin"
