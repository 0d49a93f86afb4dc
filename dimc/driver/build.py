"""The stages between a traced program and its artifact that all targets have in common."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import BinaryIO, NamedTuple, Self

from dimc.driver.packaging import write_artifact
from dimc.driver.portable import PortableModule
from dimc.errors import DimcError
from dimc.format.assets import zipped
from dimc.format.manifest import Manifest, Signature
from dimc.frontend.rng.state import STATE_NAMES
from dimc.ir.program import Program
from dimc.passes import PassContext, run_passes
from dimc.passes.precision import rounded_weights
from dimc.passes.shard import Layout, Sharded
from dimc.passes.streams import with_timesteps_of
from dimc.support.lazy_weights import Weight
from dimc.support.logs import logged
from dimc.targets.common.contents import archive_entries, checksums
from dimc.targets.common.storage import Storage
from dimc.targets.iree.compiler import Compiled
from dimc.targets.target import Target

STAGES = ("dim", "iree", "stablehlo", "ptx", "sm_90a")

_log = logging.getLogger(__name__)


class Lowered(NamedTuple):
    text: str
    storage: Storage
    manifest: Manifest


@dataclass(frozen=True)
class Build(ABC):
    """A traced model on its way to an artifact. Each later stage is made when it is first asked for."""

    target: Target
    program: Program
    signatures: Sequence[Signature]
    weights: Mapping[str, Weight]
    report: Callable[[str], None]
    layout: Layout | None = None
    external_weights: bool = False
    precision: str = "float32"
    quantization: str | None = None
    use_cache: bool = True
    is_of_file: bool = False  # Whether the model came from a path, and not as exports.
    assets: Mapping[str, bytes] = field(default_factory=dict)

    def quantized(self, kind: str | None) -> Self:
        if kind is None:
            return self
        if self.is_stateful:
            raise DimcError("a model that writes its parameters cannot be quantized; compile its inference alone")
        self.report("checking weights")
        context = replace(self._pass_context(), quantization=kind)
        program = run_passes(self.program, ["quantize"], context)
        return replace(self, program=program, weights=context.weights, quantization=kind)

    def _pass_context(self) -> PassContext:
        quantized_dtype = "int8" if self.target.has_int8 else "float32"
        return PassContext(self.target.kernels, self.layout, self.quantization, quantized_dtype, self.weights)

    @property
    def is_stateful(self) -> bool:
        return bool(self.program.written_parameters() - set(STATE_NAMES.values()))

    @cached_property
    def stored_weights(self) -> Mapping[str, Weight]:
        """The weights as the artifact stores them, in 16 bits where that changes no result.

        A model that can save its state keeps them as they came, since it must give them back.
        """
        return self.weights if self.is_stateful else rounded_weights(self.program, self.weights)

    @cached_property
    def sharded(self) -> Sharded:
        context = self._pass_context()
        program = run_passes(self.program, ["shard"], context) if self.layout else self.program
        return Sharded(program, context.parameter_shardings)

    @cached_property
    def rank_signatures(self) -> Sequence[Signature]:
        """The signatures as one rank sees them. On a mesh, a cache's timestep is a rank's part of it."""
        return [with_timesteps_of(self.sharded.program.functions[each.name], each) for each in self.signatures]

    @cached_property
    def lowered(self) -> Lowered:
        self.report("optimising")
        return self._lower()

    @abstractmethod
    def _lower(self) -> Lowered: ...

    @abstractmethod
    def _readable(self, stage: str) -> str:
        """The lowered module's text, for the stage "iree" or "stablehlo"."""

    @abstractmethod
    def compile(self) -> Compiled | PortableModule:
        """Run every stage that has not run yet, so that no error is left for later."""

    @property
    @abstractmethod
    def embeds_weights(self) -> bool: ...

    @property
    def manifest(self) -> Manifest:
        return self.lowered.manifest

    def _manifest(self, storage: Storage) -> Manifest:
        table = storage.table(self.stored_weights, self.sharded.dim_shardings)
        mesh = self.layout.mesh if self.layout else None
        layout = str(self.layout or "")
        return Manifest(self.target.info, self.rank_signatures, table, storage.total_bytes(), mesh, layout, *self._mode)

    @property
    def _mode(self) -> tuple[str, str | None]:
        return self.precision, self.quantization

    def write(self, file: BinaryIO, external: BinaryIO | None) -> None:
        """Write the artifact. Only now are the weights read, quantized and packed."""
        compiled = self.compile()
        entries = archive_entries(self.manifest, self.stored_weights)
        with logged(_log, "writing the artifact"):
            sums = checksums(self.manifest, self.stored_weights)
            write_artifact(compiled, entries, sums, zipped(self.assets), file, external, embeds=self.embeds_weights)

    def text(self, stage: str) -> str:
        if stage not in STAGES:
            raise DimcError(f"there is no stage {stage!r}; the stages are {', '.join(STAGES)}")
        if stage == "dim":
            return self.sharded.program.text()
        return self._ptx(for_hopper=stage == "sm_90a") if stage in ("ptx", "sm_90a") else self._readable(stage)

    def _ptx(self, *, for_hopper: bool) -> str:
        raise DimcError(f"only the cuda target has PTX, and this is a build for {self.target.info.name}")
