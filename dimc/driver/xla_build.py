"""A build for the xla target, which leaves fusion and code generation to whoever runs it."""

import logging
from functools import cached_property

from dimc.driver.build import Build, Lowered
from dimc.driver.portable import PortableModule
from dimc.errors import DimcError
from dimc.ir.program import Program
from dimc.passes import XLA_PIPELINE, PassContext, run_passes
from dimc.passes.capacities.portable import with_portable_capacities
from dimc.support.logs import logged
from dimc.targets.xla import XlaTarget

_log = logging.getLogger(__name__)


class XlaBuild(Build):
    """A build whose result is portable StableHLO."""

    target: XlaTarget

    def _lower(self) -> Lowered:
        mesh = self.layout.mesh if self.layout else None
        plain = run_passes(self.sharded.program, XLA_PIPELINE, PassContext({}))
        functions = {}
        messages = {}
        for signature in self.rank_signatures:
            dense = plain.functions[signature.name]
            functions[signature.name], messages[signature.name] = with_portable_capacities(dense, signature, mesh)
        program = Program(functions)
        storage = self.target.storage(program, self.stored_weights)
        manifest = self._manifest(storage)
        with logged(_log, "lowering"):
            text = self.target.lower(program, self.rank_signatures, messages, storage, mesh)
        return Lowered(text, storage, manifest)

    @property
    def embeds_weights(self) -> bool:
        """False, since its functions take the weights as arguments."""
        return False

    def compile(self) -> PortableModule:
        return self._compiled

    @cached_property
    def _compiled(self) -> PortableModule:
        return PortableModule.of(self.lowered.text, self.lowered.manifest)

    def _readable(self, stage: str) -> str:
        if stage == "iree":
            raise DimcError("an xla build does not go through IREE; its text is the stage stablehlo")
        return PortableModule.readable(self.lowered.text)
