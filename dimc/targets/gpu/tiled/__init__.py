"""Tiled kernels in MLIR, for Vulkan and for CUDA without Triton.

They keep to what every Vulkan device has: 128 threads and 16 KB of shared memory in a workgroup, 65,535 workgroups
along an axis, and no subgroup operations. They load single elements from global memory, and so need no alignment.
"""

import math

from dimc.ir import ops
from dimc.targets.common.storage import PanelRules
from dimc.targets.gpu.launching import fitted
from dimc.targets.gpu.tiled import (
    attention_sum,
    decode_attention,
    flash_attention,
    matmul,
    paged_attention,
    row_reduction,
)

_PANEL_WIDTH = 64
LARGEST_FLASH_HEAD = flash_attention.LARGEST_HEAD


def _panel_width(op: ops.FusedLinear, columns: int, *_: object) -> int:
    """Return the width of a weight's panels. An expert's panels end where its columns do."""
    return math.gcd(columns, _PANEL_WIDTH) if op.experts else fitted(columns, _PANEL_WIDTH)


class TiledBackend:
    """The back end that writes its kernels in MLIR."""

    panels = PanelRules(_panel_width)
    stores_halves = False
    quantize_rows = None
    twin_sums = None

    matmul = staticmethod(matmul.launch)
    flash_attention = staticmethod(flash_attention.launch)
    attention_sum = staticmethod(attention_sum.launch)
    decode_attention = staticmethod(decode_attention.launch)
    paged_attention = staticmethod(paged_attention.launch)
    row_reduction = staticmethod(row_reduction.launch)

    def argmax_run(self, op: ops.FusedLinear, columns: int) -> int:
        return matmul.ARGMAX_RUN

    def takes_twins(self, columns: int, depth: int) -> bool:
        return False
