"""The workarounds that only the CPU needs."""

from collections.abc import Sequence

from dimc.ir.dims import DimExpr
from dimc.ir.types import Scalar
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.mlir_types import HANDLE, I32, MEMORY
from dimc.targets.common.emit.summation import is_long_sum
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode


class CpuCode(TensorCode):
    """Emits tensor ops so that they avoid IREE's faults on the CPU."""

    # IREE's allocator has a pool of slabs. It looks for free space in five of them, and else adds one, for good.
    SLAB_BYTES = 2**26
    LARGE_BYTES = 2**22

    def capacity(self, timesteps: Ssa, timestep_bytes: Size) -> Ssa:
        """Choose the capacity of a growing buffer.

        A large cache outgrows a slab, and so stays out of the pool. Its untouched pages take no memory.
        """
        beyond_slab = self.index(self.SLAB_BYTES) // timestep_bytes + 1
        return (
            (timesteps * timestep_bytes).compare("ge", self.LARGE_BYTES).select(timesteps.max(beyond_slab), timesteps)
        )

    def to_host(self, scalars: Sequence[SsaTensor]) -> list[Ssa]:
        """Read int32 scalars where they lie. IREE would copy each of them twice, with a barrier after each copy."""
        if len(scalars) == 1:
            return super().to_host(scalars)
        handle = self.handle(self.stack(scalars))
        buffer = self.value(f"hal.buffer_view.buffer<{handle} : {HANDLE}> : {MEMORY}", MEMORY)
        offsets = [self.index(4 * cell) for cell in range(len(scalars))]
        return [self.value(f"hal.buffer.load<{buffer} : {MEMORY}>[{offset}] : i32", I32) for offset in offsets]

    def reduce(self, name: str, tensor: SsaTensor, dims: Sequence[DimExpr], identity: Scalar) -> SsaTensor:
        """Reduce, with long sums in float64. IREE adds in one chain, which drifts in float32."""
        if not is_long_sum(name, tensor, dims):
            return super().reduce(name, tensor, dims, identity)
        return self.convert(super().reduce(name, self.convert(tensor, "float64"), dims, identity), "float32")
