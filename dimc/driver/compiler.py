"""`dimc.compile`: trace, run the passes, lower, and have IREE build the artifact."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version

from dimc.driver.signatures import signature_of
from dimc.driver.source import Exports, open_source
from dimc.driver.weights import Weights, parameter_names, resolve_weights
from dimc.errors import DimcError
from dimc.files import replacing
from dimc.frontend.function import trace_function
from dimc.frontend.trace import Trace
from dimc.ir import mlir
from dimc.ir.program import Program
from dimc.passes import run_passes
from dimc.runtime.dtypes import Array
from dimc.runtime.manifest import REFLECTION_KEY, Manifest, Signature
from dimc.targets import find_target
from dimc.targets.cuda import join_ptx
from dimc.targets.iree import Compiled, compile_module
from dimc.targets.storage import Storage
from dimc.targets.target import Target

STAGES = ("dim", "stablehlo", "ptx")


@dataclass(frozen=True)
class Build:
    """A traced model on its way to an artifact. Each later stage is made when it is first asked for."""

    target: Target
    program: Program
    signatures: Sequence[Signature]
    weights: Mapping[str, Array]
    report: Callable[[str], None]

    @classmethod
    def trace(cls, exports: Exports, target: Target, weights: Weights, report: Callable[[str], None]) -> "Build":
        report("tracing")
        with open_source(exports) as source:
            names = parameter_names(source)
            traced = {export: trace_function(export, Trace(names)) for export in source.exports}
            report("reading weights")
            values = resolve_weights(source, weights)
        program = Program.of({export.name: function.body for export, function in traced.items()})
        signatures = [signature_of(export, function.outputs) for export, function in traced.items()]
        return cls(target, program, signatures, values, report)

    @cached_property
    def lowered(self) -> tuple[str, Storage]:
        self.report("optimising")
        self.target.check(self.program)
        program = run_passes(self.program, self.target.passes)
        module = self.target.module(program, self.weights)
        table, size = module.storage.table(self.weights), module.storage.total_bytes()
        manifest = Manifest(self.target.info, self.signatures, table, size, version("iree-base-compiler"))
        return module.lower(program, {REFLECTION_KEY: manifest.to_json()}), module.storage

    @cached_property
    def compiled(self) -> Compiled:
        text, storage = self.lowered
        self.report("generating code")
        stored = (buffer for buffer in storage.buffers if not buffer.starts_at_zero)
        buffers = ((buffer.name, storage.contents(buffer, self.weights)) for buffer in stored)
        return compile_module(text, buffers, self.target.flags)

    def text(self, stage: str) -> str:
        if stage == "dim":
            return self.program.text()
        if stage == "stablehlo":
            return mlir.text(mlir.parse(self.lowered[0]), locations=False)
        if stage != "ptx":
            raise DimcError(f"there is no stage {stage!r}; the stages are {', '.join(STAGES)}")
        if self.target.info.name != "cuda":
            raise DimcError(f"only the cuda target has PTX, and this is a build for {self.target.info.name}")
        return join_ptx(self.compiled.ptx)


class Artifact:
    """What `dimc.compile` returns."""

    def __init__(self, build: Build) -> None:
        self._build, self._vmfb = build, build.compiled.vmfb

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.vmfb`. If that fails, an older file at `path` stays whole."""
        with replacing(path) as file:
            file.write(self._vmfb)

    def text(self, stage: str) -> str:
        """The program as traced ("dim"), as given to IREE ("stablehlo"), or as CUDA code ("ptx")."""
        return self._build.text(stage)


def compile(exports: Exports, *, target: str = "cpu", arch: str | None = None, weights: Weights = None) -> Artifact:
    """Compile an export, a list of exports, or all the exports of a model file into one artifact."""
    return Artifact(Build.trace(exports, find_target(target, arch), weights, report=lambda _: None))
