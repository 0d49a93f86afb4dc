"""The kernels that dimc compiles without IREE, for a launch plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from dimc.format.launch_plan import KernelVariants


@dataclass(frozen=True)
class CompiledKernels:
    """The kernels that Triton has compiled for one module.

    `variants` are by the name of the executable that they replace. `assemble` turns PTX into a cubin for Hopper.
    """

    variants: Mapping[str, KernelVariants] = field(default_factory=dict)
    images: Mapping[str, bytes] = field(default_factory=dict)
    assemble: Callable[[str], bytes] | None = None

    def forms(self, ptx: str) -> dict[str, bytes]:
        """Return the images of one of IREE's PTX modules by file suffix, in the order in which a driver should try
        them.
        """
        return ({"cubin": self.assemble(ptx)} if self.assemble else {}) | {"ptx": ptx.encode()}
