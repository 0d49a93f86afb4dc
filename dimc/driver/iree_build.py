"""A build that goes through IREE: dimc fuses and packs, and IREE generates the code."""

import logging
from functools import cached_property

from dimc.driver.build import Build, Lowered
from dimc.driver.direct_mode import direct_key
from dimc.errors import DimcError
from dimc.format.archive import archive_places
from dimc.format.manifest import REFLECTION_KEY, Manifest
from dimc.ir import mlir
from dimc.ir.program import Program
from dimc.passes import PIPELINE, run_passes
from dimc.passes.pack.interface import accept_packed_rows, repays_packed_rows
from dimc.support.logs import logged
from dimc.targets.common.contents import archive_entries
from dimc.targets.iree.cache import follow, link
from dimc.targets.iree.compiler import LAUNCH_PLAN, Compiled, compile_module
from dimc.targets.iree.lowering.functions import ModuleBuilder

_MANIFEST = "manifest.json"

_log = logging.getLogger(__name__)


class IreeBuild(Build):
    """Runs the passes, lowers the program and compiles it with IREE, unless the cache has the result."""

    def _lower(self) -> Lowered:
        program, module, taking_rows = self._prepared
        manifest = self._manifest(module.storage)
        with logged(_log, "lowering"):
            text = module.lower(program, self.rank_signatures, {REFLECTION_KEY: manifest.to_json()}, taking_rows)
        return Lowered(text, module.storage, manifest)

    @cached_property
    def _prepared(self) -> tuple[Program, ModuleBuilder, list[str]]:
        """The program after all passes, what lowers it, and the functions that take packed rows."""
        self.target.check(self.program)
        program, taking_rows = self._accepting_packed_rows()
        passes = (*PIPELINE, *self.target.last_passes)
        return *self._with_module(run_passes(program, passes, self._pass_context())), taking_rows

    def _with_module(self, program: Program) -> tuple[Program, ModuleBuilder]:
        return program, self.target.module(program, self.stored_weights)

    def _accepting_packed_rows(self) -> tuple[Program, list[str]]:
        """Let the functions take packed rows where they can, and name those that do.

        On a mesh every rank gets whole, padded arrays.
        """
        functions = dict(self.sharded.program.functions)
        candidates = [] if self.layout else [each for each in self.signatures if not each.caches]
        chosen = [each for each in candidates if repays_packed_rows(functions[each.name], each)]
        for signature in chosen:
            functions[signature.name] = accept_packed_rows(functions[signature.name], signature)
        return Program(functions) if chosen else self.sharded.program, [each.name for each in chosen]

    @property
    def embeds_weights(self) -> bool:
        """Whether the weights go into the module. On a mesh they do not, or each rank would load all ranks' shards."""
        return not self.layout and not self.external_weights

    def compile(self) -> Compiled:
        return self._compiled[0]

    @property
    def manifest(self) -> Manifest:
        return self._compiled[1]

    @cached_property
    def _compiled(self) -> tuple[Compiled, Manifest]:
        alias = self._direct_key()
        if alias and (files := follow(alias)):
            self.report("generating code: found in the cache")
            _log.info("found the traced program in the cache")
            self.target.check(self.program)
            return Compiled.of(files), Manifest.from_json(files[_MANIFEST].decode())
        compiled = self._compile_lowered()
        manifest = self.lowered.manifest
        if alias and compiled.key:
            link(alias, compiled.key, {LAUNCH_PLAN: compiled.launch_plan, _MANIFEST: manifest.to_json().encode()})
        return compiled, manifest

    def _direct_key(self) -> str | None:
        """Return the key that finds the compiled module from the traced program, or None if that is off or unsafe.

        Exports may come from a process that has patched dimc, which its source files would not show. And a layout tells
        dims of one name apart, which its text does not.
        """
        if not self.use_cache or not self.is_of_file or self.layout:
            return None
        mode = (*self._mode, self.embeds_weights)
        return direct_key(self.program, self.signatures, self.stored_weights, self.target, mode)

    def _compile_lowered(self) -> Compiled:
        text = self.lowered.text
        places = archive_places(archive_entries(self.lowered.manifest, self.stored_weights))
        self.report("generating code")
        try:
            with logged(_log, "generating code with IREE"):
                return compile_module(text, self.target.flags, self.use_cache, places if self.embeds_weights else None)
        except OSError as error:
            raise DimcError(f"cannot write to the temporary folder: {error.strerror}; TMPDIR chooses another") from None

    def _readable(self, stage: str) -> str:
        return mlir.text(mlir.parse(self.lowered.text), locations=False)
