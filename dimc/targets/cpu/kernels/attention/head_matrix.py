"""Where attention finds one head's tokens."""

from dataclasses import dataclass

from dimc.targets.common.emit.code import Size
from dimc.targets.cpu.kernels.kernel import Memory


@dataclass(frozen=True)
class HeadMatrix:
    """One head's part of one row of q, k, v or the result: tokens by features."""

    memory: Memory
    token_stride: Size
    feature_stride: Size
    features: int

    def at(self, token: Size, feature: Size) -> Memory:
        return self.memory + token * self.token_stride + feature * self.feature_stride
