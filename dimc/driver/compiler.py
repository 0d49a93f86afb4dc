"""`dimc.compile`: trace, run the passes, lower, and have IREE build the artifact."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import BinaryIO

import numpy as np

from dimc.driver.direct_mode import direct_key
from dimc.driver.layouts import LayoutRequest
from dimc.driver.packaging import needing_temporary_files, new_files, write_artifact
from dimc.driver.portable import PortableModule, plain_and_dense
from dimc.driver.signatures import trace_program
from dimc.driver.source import Exports, open_source, written_for
from dimc.driver.weights import Weights, resolve_weights
from dimc.errors import DimcError
from dimc.format.assets import zipped
from dimc.format.dtypes import Array
from dimc.format.manifest import REFLECTION_KEY, Manifest, Signature
from dimc.format.mesh import shard_of
from dimc.frontend.rng.state import STATE_NAMES
from dimc.ir import mlir
from dimc.ir.ops.contraction import require_precision
from dimc.ir.program import Program
from dimc.passes import PIPELINE, PassContext, run_passes
from dimc.passes.pack.interface import accept_packed_rows, repays_packed_rows
from dimc.passes.precision import rounded_weights
from dimc.passes.shard import Layout, Sharded
from dimc.runtime.artifact import StrPath
from dimc.support.logs import logged
from dimc.targets import find_target
from dimc.targets.cuda import join_ptx
from dimc.targets.iree.cache import follow, link
from dimc.targets.iree.compiler import Compiled, compile_module
from dimc.targets.lowering.storage import Storage
from dimc.targets.target import Target
from dimc.targets.xla import XlaTarget

STAGES = ("dim", "iree", "stablehlo", "ptx")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Build:
    """A traced model on its way to an artifact. Each later stage is made when it is first asked for."""

    target: Target
    program: Program
    signatures: Sequence[Signature]
    weights: Mapping[str, Array]
    report: Callable[[str], None]
    layout: Layout | None = None
    external_weights: bool = False
    precision: str = "float32"
    quantization: str | None = None
    use_cache: bool = True
    is_of_file: bool = False
    assets: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def trace(
        cls,
        exports: Exports,
        target: Target,
        weights: Weights,
        report: Callable[[str], None],
        request: LayoutRequest | None = None,
        external_weights: bool = False,
        precision: str = "float32",
    ) -> "Build":
        require_precision(precision)
        report("tracing")
        with open_source(exports) as source:
            with logged(_log, "tracing"):
                program, signatures = trace_program(source, precision)
            layout = request.resolve(program) if request else None
            report("reading weights")
            with logged(_log, "reading the weights"):
                values = resolve_weights(source, weights)
        is_of_file = isinstance(exports, str | os.PathLike)
        build = cls(target, program, signatures, values, report, layout, external_weights, precision)
        return replace(build, is_of_file=is_of_file, assets=source.assets)

    def quantized(self, kind: str | None) -> "Build":
        if kind is None:
            return self
        if self.is_stateful:
            raise DimcError("a model that writes its parameters cannot be quantized; compile its inference alone")
        self.report("rounding weights")
        context = replace(self._pass_context(), quantization=kind)
        program = run_passes(self.program, ["quantize"], context)
        return replace(self, program=program, weights=context.weights, quantization=kind)

    def _pass_context(self) -> PassContext:
        quantized_dtype = "int8" if self.target.has_int8 else "float32"
        return PassContext(self.target.kernels, self.layout, quantized_dtype=quantized_dtype, weights=self.weights)

    @property
    def is_stateful(self) -> bool:
        return bool(self.program.written_parameters() - set(STATE_NAMES.values()))

    @cached_property
    def stored_weights(self) -> Mapping[str, Array]:
        """A model that can save its state must give back its weights as they came."""
        return self.weights if self.is_stateful else rounded_weights(self.program, self.weights)

    @cached_property
    def sharded(self) -> Sharded:
        context = self._pass_context()
        program = run_passes(self.program, ["shard"], context) if self.layout else self.program
        return Sharded(program, context.parameter_shardings)

    @cached_property
    def lowered(self) -> tuple[str, Storage, Manifest]:
        self.report("optimising")
        if isinstance(self.target, XlaTarget):
            return self._lowered_for_xla(self.target)
        self.target.check(self.program)
        program, taking_rows = self._accepting_packed_rows()
        program = run_passes(program, PIPELINE, self._pass_context())
        module = self.target.module(program, self.stored_weights)
        manifest = self._manifest(module.storage)
        with logged(_log, "lowering"):
            text = module.lower(program, {REFLECTION_KEY: manifest.to_json()}, taking_rows)
        return text, module.storage, manifest

    def _lowered_for_xla(self, target: XlaTarget) -> tuple[str, Storage, Manifest]:
        program = self.sharded.program.map(plain_and_dense)
        storage = target.storage(program, self.stored_weights)
        manifest = self._manifest(storage)
        with logged(_log, "lowering"):
            return target.lower(program, self.signatures, storage, manifest.mesh), storage, manifest

    def _manifest(self, storage: Storage) -> Manifest:
        table = storage.table(self.stored_weights, self.sharded.dim_shardings)
        mesh = self.layout.mesh if self.layout else None
        layout = str(self.layout or "")
        return Manifest(self.target.info, self.signatures, table, storage.total_bytes(), mesh, layout, *self._mode)

    @property
    def _is_portable(self) -> bool:
        return isinstance(self.target, XlaTarget)

    @property
    def _mode(self) -> tuple[str, str | None]:
        return self.precision, self.quantization

    def _accepting_packed_rows(self) -> tuple[Program, list[Signature]]:
        """On a mesh every rank gets whole, padded arrays."""
        functions = dict(self.sharded.program.functions)
        candidates = [] if self.layout else [each for each in self.signatures if not each.caches]
        chosen = [each for each in candidates if repays_packed_rows(functions[each.name], each)]
        for signature in chosen:
            functions[signature.name] = accept_packed_rows(functions[signature.name], signature)
        return Program.of(functions) if chosen else self.sharded.program, chosen

    @property
    def embeds_weights(self) -> bool:
        """A rank would load a module whole, with the other ranks' shards. A portable one takes them as arguments."""
        return not self.layout and not self.external_weights and not self._is_portable

    def buffers(self) -> Iterator[tuple[str, Array]]:
        """The contents of each buffer, or of each of its shards."""
        _, storage, manifest = self.lowered
        places = [*np.ndindex(*manifest.mesh.sizes)] if manifest.mesh else [()]
        infos = {info.name: info for info in manifest.parameters}
        for buffer in (buffer for buffer in storage.buffers if not buffer.starts_at_zero):
            for key, at in {infos[buffer.members[0]].key(at): at for at in places}.items():
                shards = {name: shard_of(self.stored_weights[name], infos[name].cuts, at) for name in buffer.members}
                yield key, storage.contents(buffer, shards)

    @cached_property
    def compiled(self) -> Compiled:
        alias = self._direct_key()
        if alias and (files := follow(alias)):
            self.report("generating code: found in the cache")
            _log.info("found the traced program in the cache")
            self.target.check(self.program)
            return Compiled.of(files)
        compiled = self._compile_lowered()
        if alias and compiled.key:
            link(alias, compiled.key)
        return compiled

    def _direct_key(self) -> str | None:
        """Weights that are not embedded need the lowering's table. Exports may come from a process that has patched
        dimc, which its source files would not show."""
        if not (self.use_cache and self.embeds_weights and self.is_of_file):
            return None
        return direct_key(self.program, self.signatures, self.weights, self.target, self._mode)

    def _compile_lowered(self) -> Compiled:
        text = self.lowered[0]
        self.report("generating code")
        buffers = self.buffers() if self.embeds_weights else ()
        with needing_temporary_files(), logged(_log, "generating code with IREE"):
            return compile_module(text, buffers, self.target.flags, self.use_cache)

    @cached_property
    def _portable(self) -> PortableModule:
        text, _, manifest = self.lowered
        return PortableModule.of(text, manifest)

    def compile(self) -> Compiled | PortableModule:
        """Run every stage now, so that no error is left for later."""
        return self._portable if self._is_portable else self.compiled

    def write(self, file: BinaryIO, external: BinaryIO | None) -> None:
        buffers = None if self.embeds_weights else self.buffers()
        write_artifact(self.compile(), buffers, zipped(self.assets), file, external)

    def text(self, stage: str) -> str:
        if stage == "dim":
            return self.sharded.program.text()
        if stage == "stablehlo" and self._is_portable:
            return PortableModule.readable(self.lowered[0])
        if stage == "iree" and self._is_portable:
            raise DimcError("an xla build does not go through IREE; its text is the stage stablehlo")
        if stage in ("iree", "stablehlo"):
            return mlir.text(mlir.parse(self.lowered[0]), locations=False)
        if stage != "ptx":
            raise DimcError(f"there is no stage {stage!r}; the stages are {', '.join(STAGES)}")
        if self.target.info.name != "cuda":
            raise DimcError(f"only the cuda target has PTX, and this is a build for {self.target.info.name}")
        return join_ptx(self.compiled.ptx)


class Artifact:
    """What `dimc.compile` returns."""

    def __init__(self, build: Build) -> None:
        build.compile()
        self._build = build

    def save(self, path: StrPath) -> None:
        """Write the `.vmfb`, and any `.irpa` beside it. If that fails, older files stay whole."""
        with new_files(path, self._build.external_weights) as files:
            self._build.write(*files)

    def text(self, stage: str) -> str:
        """The program after any quantising and sharding ("dim"), as given to IREE ("iree"), or as PTX ("ptx").

        "stablehlo" is the pure StableHLO of an xla build, and for any other another name for "iree".
        """
        return self._build.text(stage)


def compile(
    exports: Exports,
    *,
    target: str = "cpu",
    arch: str | None = None,
    weights: Weights = None,
    external_weights: bool = False,
    quantize: str | None = None,
    precision: str = "float32",
    mesh: str | None = None,
    layout: str | None = None,
    sizes: Mapping[str, int] | None = None,
    memory_limit: int | str | None = None,
    cache: bool = True,
    from_: str | None = None,
) -> Artifact:
    """Compile an export, a list of exports, all the exports of a model file, or a checkpoint into one artifact.

    A checkpoint is `hf:ORG/NAME[@REVISION]`, or a folder with a config.json.
    With `from_="returnn"`, the file is a RETURNN config.

    `precision` is the type to which the float32 operands of contractions and attention are rounded.
    `quantize` is "int8" (the weights alone), "w8a8" (their inputs too) or "int4" (4-bit weights, and int8 inputs).
    `sizes` and `memory_limit` guide `layout="auto"`. Without `cache`, IREE compiles anew and nothing is kept.
    """
    exports = written_for(from_, exports, weights)
    request = LayoutRequest.parse(mesh, layout, sizes or {}, memory_limit)
    build = Build.trace(
        exports, find_target(target, arch), weights, lambda _: None, request, external_weights, precision
    )
    return Artifact(replace(build, use_cache=cache).quantized(quantize))
