"""What several kinds of problem share."""

from collections.abc import Sequence

from dimc.ir.dims import DimExpr
from dimc.targets.common.emit.code import Size
from dimc.targets.common.emit.host import product
from dimc.targets.iree.lowering.functions import Lowering

# A dispatch takes 16 buffers. With more operands, a kernel does without its true rows and its narrow copy.
MOST_BESIDE_EXTRAS = 12


def element_count(low: Lowering, dims: Sequence[DimExpr]) -> Size:
    return product(map(low.code.extent, dims))
