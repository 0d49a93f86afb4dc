"""The xla target: pure StableHLO, which whoever runs it compiles for its own device and shapes."""

from collections.abc import Mapping, Sequence

from dimc.errors import DimcError
from dimc.format.manifest import Signature, TargetInfo
from dimc.format.mesh import Mesh
from dimc.ir.program import Program
from dimc.support.extras import require_extra
from dimc.support.lazy_weights import Weight
from dimc.targets.common.storage import PanelRules, Storage
from dimc.targets.iree.kernels.table import Kernels
from dimc.targets.target import Target
from dimc.targets.xla import rules
from dimc.targets.xla.lowering import HloLowering

__all__ = ["XlaTarget", "rules", "xla_target"]


class XlaTarget(Target):
    @property
    def kernels(self) -> Kernels:
        return {}

    def storage(self, program: Program, weights: Mapping[str, Weight]) -> Storage:
        """Plan the parameters' buffers. No kernel wants panels, so each parameter has a buffer of its own."""
        return Storage(program, weights, PanelRules(width=lambda op, columns, *_: columns))

    def lower(
        self,
        program: Program,
        signatures: Sequence[Signature],
        messages: Mapping[str, Sequence[str]],
        storage: Storage,
        mesh: Mesh | None,
    ) -> str:
        """The module's text. The functions are over capacities, and `messages` are those of each one's checks."""
        functions = [
            HloLowering(each, program.functions[each.name], storage, mesh).function(messages[each.name])
            for each in signatures
        ]
        replicas = f"mhlo.num_replicas = {mesh.ranks if mesh else 1} : i32"
        return "\n".join([f"module attributes {{{replicas}}} {{", *functions, "}"])


def xla_target(arch: str | None) -> Target:
    if arch not in (None, "portable"):
        raise DimcError(f"an xla build runs on whichever device JAX has, and takes no --arch such as {arch!r}")
    require_extra("xla", "jax")
    return XlaTarget(TargetInfo("xla", "portable", ()), ())
