"""What the driver needs from a target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from dimc.format.manifest import TargetInfo
from dimc.ir.program import Program
from dimc.support.lazy_weights import Weight
from dimc.targets.iree.kernels.table import Kernels
from dimc.targets.iree.lowering.functions import ModuleBuilder


@dataclass(frozen=True)
class Target:
    """A kind of device to build for. `info` goes into the artifact, and `flags` go to IREE's compiler."""

    info: TargetInfo
    flags: Sequence[str]

    has_int8: ClassVar[bool] = True
    has_halves: ClassVar[bool] = True
    last_passes: ClassVar[tuple[str, ...]] = ()  # After those of every build.

    @property
    def kernels(self) -> Kernels:
        raise NotImplementedError

    @property
    def generator(self) -> str:
        """What writes the kernels, with its version if that is not dimc."""
        return "dimc"

    def check(self, program: Program) -> None:
        """Refuse what the target cannot compute, and warn of what it computes slowly."""

    def module(self, program: Program, weights: Mapping[str, Weight]) -> ModuleBuilder:
        raise NotImplementedError
