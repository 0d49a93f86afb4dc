"""How a matmul kernel finds the rows of each expert."""

from typing import NamedTuple

from dimc.targets.common.emit.code import Ssa
from dimc.targets.gpu.operands import Strided

# The most rows of a piece, if experts have few rows as in a decoding step, and if they have many.
SHORT_PIECE = 16
LONG_PIECE = 128


class Segments(NamedTuple):
    """The rows of a layer, grouped by their experts.

    `order` lists the rows by expert, and each expert's part of it is cut into pieces of up to `most_rows`.

    `experts`, `starts` and `counts` have an element for each piece. Their number is a bound that follows from the
    number of rows alone, so the host need not wait for it. The spare pieces are empty.
    """

    order: Strided
    experts: Strided
    starts: Strided
    counts: Strided
    pieces: Ssa
    most_rows: Ssa
