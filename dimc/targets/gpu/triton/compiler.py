"""Compiles Triton source to PTX, and for Hopper to machine code too. It needs no GPU."""

import hashlib
import linecache
import re
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dimc.errors import DimcError
from dimc.format.launch_plan import KernelVariant, KernelVariants
from dimc.support.files import scratch_folder
from dimc.support.host import own_cores
from dimc.targets.gpu.variants import CompiledKernels

HOPPER = 90
_ALIGNMENT = 16
_SCRATCH_POINTERS = 2  # Triton appends them to a kernel's parameters.


@dataclass(frozen=True)
class KernelParameter:
    name: str
    type: str
    is_aligned: bool = False


@dataclass(frozen=True)
class KernelSource:
    """A module with a function called `variant.entry`, and how to compile that. Compiling completes the variant."""

    text: str
    parameters: tuple[KernelParameter, ...]
    capability: int
    warps: int
    stages: int
    variant: KernelVariant


@dataclass(frozen=True)
class Ptx:
    text: str
    threads: int
    shared_bytes: int


class _SerialSource(ASTSource):  # type: ignore[misc]
    """A kernel's source that only one thread parses at a time.

    Threads take turns in Triton's front end, since `ast.parse` of CPython 3.11 is not safe for them.
    """

    _lock = threading.Lock()

    def __init__(self, text: str, entry: str, *arguments: Any) -> None:
        with self._lock:
            super().__init__(_module(text)[entry], *arguments)

    def hash(self) -> Any:
        with self._lock:
            return super().hash()

    def make_ir(self, *arguments: Any, **options: Any) -> Any:
        with self._lock:
            return super().make_ir(*arguments, **options)


@contextmanager
def _settings() -> Iterator[None]:
    with triton.knobs.compilation.scope(), triton.knobs.runtime.scope():
        triton.knobs.compilation.disable_line_info = True  # Else the PTX holds the paths of this installation.
        triton.knobs.runtime.add_stages_inspection_hook = _cubins_for_hopper
        yield


def _cubins_for_hopper(*arguments: Any) -> tuple[str, str]:
    """Assemble only Hopper's kernels.

    Any other PTX is for the driver to assemble, so running ptxas on it would only take time.
    """
    if arguments:
        _, stages, _, _, capability = arguments
        stages["cubin"] = lambda ptx, _metadata: assemble(ptx, "sm_90a") if capability == HOPPER else b""
    return "cubins for Hopper", "cubins for Hopper"


def assemble(ptx: str, arch: str = "sm_90") -> bytes:
    with scratch_folder() as folder:
        (folder / "kernel.ptx").write_text(ptx, encoding="utf-8")
        command = [triton.knobs.nvidia.ptxas.path, f"--gpu-name={arch}", "kernel.ptx", "-o", "kernel.cubin"]
        finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        if finished.returncode:
            raise _failure(finished.stderr)
        return (folder / "kernel.cubin").read_bytes()


def _failure(reason: object) -> DimcError:
    advice = "With DIMC_TRITON=0 in the environment, the build does without Triton"
    return DimcError(f"Triton could not compile this: {reason}\n{advice}")


def _compiled(source: KernelSource) -> Any:
    """Compile a kernel, with fewer stages, if its own take more shared memory than a GPU has.

    Triton keeps a cache on disk.
    """
    is_hopper = source.capability == HOPPER
    signature = {each.name: each.type for each in source.parameters}
    aligned = [position for position, each in enumerate(source.parameters) if each.is_aligned]
    hints = {(position,): [["tt.divisibility", _ALIGNMENT]] for position in aligned}
    options = {
        "num_warps": source.warps,
        "num_stages": source.stages,
        "ptx_version": 86 if is_hopper else 80,  # Those of CUDA 12.7 and 12.0.
        "enable_fp_fusion": True,
        "enable_reflect_ftz": False,
    }
    function = _SerialSource(source.text, source.variant.entry, signature, {}, hints)
    target = GPUTarget("cuda", source.capability, 32)
    try:
        kernel = triton.compile(function, target, options)
    except (triton.TritonError, RuntimeError, OSError) as error:
        raise _failure(error) from error
    assert not kernel.metadata.global_scratch_size
    if kernel.metadata.shared <= 1024 * (227 if is_hopper else 99):
        return kernel
    if source.stages == 1:
        raise _failure(f"{source.variant.entry} needs {kernel.metadata.shared} bytes of shared memory")
    return _compiled(replace(source, stages=source.stages - 1))


def _module(text: str) -> dict[str, Any]:
    """Make a Python module of generated source.

    Triton reads a function's source through `inspect`, which asks `linecache`.
    """
    file = f"<kernel {hashlib.sha256(text.encode()).hexdigest()}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope: dict[str, Any] = {"__name__": "generated"}
    exec(compile(text, file, "exec"), scope)
    return scope


def ptx_for_iree(source: KernelSource, name: str) -> Ptx:
    """Return the kernel's PTX under this name, without Triton's scratch pointers.

    IREE does not pass those, so the driver would read past its arguments.
    """
    with _settings():
        kernel = _compiled(source)
    ptx, cuts = re.subn(rf"(,\s*\.param \.u64 [^,)]*){{{_SCRATCH_POINTERS}}}\)", "\n)", kernel.asm["ptx"], count=1)
    assert cuts == 1
    ptx = re.sub(rf"(?<![.\w]){source.variant.entry}(?=\(|_param_)", name, ptx)
    return Ptx(ptx, 32 * kernel.metadata.num_warps, kernel.metadata.shared)


def compile_variants(sources: Mapping[str, Sequence[KernelSource]], has_hopper: bool) -> CompiledKernels:
    """Compile the variants of each kernel. `sources` are by the name of the executable that they replace."""
    with _settings(), ThreadPoolExecutor(len(own_cores())) as threads:
        pending = {name: [threads.submit(_compiled, each) for each in own] for name, own in sources.items()}
    images: dict[str, bytes] = {}
    variants = {}
    for name, own in sources.items():
        by_arch: dict[bool, list[KernelVariant]] = {False: [], True: []}
        for source, future in zip(own, pending[name], strict=True):
            kernel = future.result()
            forms = {"cubin": kernel.asm["cubin"], "ptx": kernel.asm["ptx"].encode()}
            stem = f"{name}.sm_{source.capability}.{source.variant.entry}"
            files = {f"{stem}.{suffix}": contents for suffix, contents in forms.items() if contents}
            images |= files
            by_arch[source.capability == HOPPER].append(_completed(source.variant, kernel.metadata, [*files]))
        variants[name] = KernelVariants(portable=by_arch[False], hopper=by_arch[True])
    return CompiledKernels(variants, images, assemble if has_hopper else None)


def _completed(variant: KernelVariant, metadata: Any, images: Sequence[str]) -> KernelVariant:
    layouts = zip(variant.tensor_maps, metadata.tensordesc_meta or (), strict=True)
    return replace(
        variant,
        images=images,
        threads=[32 * metadata.num_warps, 1, 1],
        shared_bytes=metadata.shared,
        spare=_SCRATCH_POINTERS,
        tensor_maps=[replace(each, box=meta["block_size"], swizzle=meta["swizzle"]) for each, meta in layouts],
    )
