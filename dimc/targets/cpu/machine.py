"""A vector unit, and the register tiles that follow from it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from dimc.ir.ops.contraction import Contraction
from dimc.support.host import AMX_STACK_BYTES
from dimc.targets.common.emit.mlir_types import ShapedType, vector
from dimc.targets.cpu.dot_products import DOT_PRODUCTS, INT16_PRODUCTS, DotProduct

STACK_BYTES = 2**16  # Half of what IREE gives a worker by default.
_FEW_STEPS = 8
_BUSY_SUMS = 12  # This many independent sums hide the latency of a dot product.


@dataclass(frozen=True)
class RegisterTile:
    """The accumulators of a micro-kernel, `rows` by `vectors`.

    In each step, every row's scalar multiplies the same few vectors.
    """

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def is_short(self) -> bool:
        return self.rows <= 3

    def unroll_factor(self, steps: int) -> int:
        """Return how many steps a loop takes at once.

        Only a small tile needs unrolling, to keep the loop's own instructions out of the way.
        """
        if 0 < steps < _FEW_STEPS:  # As with the three colours of an image's first layer.
            return steps
        return math.gcd(steps, 4) if self.rows * self.vectors <= 12 else 1


@dataclass(frozen=True)
class Machine:
    lanes: int
    registers: int
    instruction_sets: tuple[str, ...] = ()  # Keys of `DOT_PRODUCTS`, from the best on.
    has_amx: bool = False

    @property
    def stack_bytes(self) -> int:
        """The most stack memory that a kernel may take."""
        return AMX_STACK_BYTES if self.has_amx else STACK_BYTES

    @property
    def is_avx2(self) -> bool:
        return self.lanes == 8 and "ssse3" in self.instruction_sets

    @property
    def multiplies_bfloat16(self) -> bool:
        return self.has_amx or self.dot_product(16) is not None

    def takes_amx(self, op: Contraction) -> bool:
        """Return whether the op runs on AMX.

        It does so for any number of rows, since the vector unit would give a row other bits.
        """
        return self.has_amx and op.operand_type == "bfloat16"

    @property
    def vector(self) -> ShapedType:
        return vector(self.lanes)

    def dot_product(self, weight_bits: int) -> DotProduct | None:
        offers = (DOT_PRODUCTS[name].get(weight_bits) for name in (*self.instruction_sets, "portable"))
        return next(filter(None, offers), None)

    @property
    def int16_product(self) -> DotProduct | None:
        return next(filter(None, map(INT16_PRODUCTS.get, self.instruction_sets)), None)

    def _tile(self, vectors: int, spare: int = 0) -> RegisterTile:
        # Beside the accumulators, a step holds its vectors and one broadcast scalar. More than 8 rows gain nothing.
        return RegisterTile(min((self.registers - vectors - 1 - spare) // vectors, 8), vectors, self.lanes)

    def linear_tile(self, columns: int, avoids_padding: bool = False) -> RegisterTile:
        return _cheapest(map(self._tile, range(1, self.registers // 8 + 1)), columns, avoids_padding)

    def integer_tile(self, columns: int, weight_bits: int, avoids_padding: bool = False) -> RegisterTile:
        """Choose the tile of an integer layer. Its width is a power of two, as a group's size is."""

        def tile(vectors: int) -> RegisterTile:
            if (rows := self.rows_with_two_sums(vectors, weight_bits)) * vectors >= _BUSY_SUMS and weight_bits == 8:
                return RegisterTile(rows, vectors, self.lanes)
            return self._tile(vectors, self._integer_spare(vectors, weight_bits))

        tiles = (tile(vectors) for vectors in (1, 2, 4) if vectors <= self.registers // 8)
        return _cheapest(tiles, columns, avoids_padding)

    def _integer_spare(self, vectors: int, weight_bits: int) -> int:
        dot = self.dot_product(weight_bits)
        assert dot
        # A word of 4-bit weights is unpacked in two parts, so it and the mask for that need registers of their own.
        return dot.temporaries + (vectors + 1 if weight_bits == 4 else 0)

    def rows_with_two_sums(self, vectors: int, weight_bits: int) -> int:
        """How many rows of an integer tile can have their float sums in registers too."""
        return min((self.registers - vectors - 1 - self._integer_spare(vectors, weight_bits)) // (2 * vectors), 8)

    def amx_tile(self, width: int = 32) -> RegisterTile:
        """Return the shape of AMX's sums as a register tile: 32 rows by `width` columns."""
        return RegisterTile(32, width // self.lanes, self.lanes)

    def product_tile(self) -> RegisterTile:
        return self._tile(2)

    def attention_tile(self, temporaries: int = 0) -> RegisterTile:
        """Choose the register tile of attention.

        Queries lie across the lanes. The rows are keys for the scores, and features for the output.
        """
        if self.registers >= 32:
            return RegisterTile(8, 2, self.lanes)
        # Of two tiles with as many loads, the wider passes over the keys half as often.
        return RegisterTile(2, 4, self.lanes) if temporaries else RegisterTile(4, 3, self.lanes)

    def decode_tile(self, queries: int, most: int) -> RegisterTile:
        """Choose the register tile of decode attention.

        Features lie across the lanes. The rows are an equal share of these queries, which read the same keys.
        """
        rows = max(count for count in range(1, min(most, 7) + 1) if queries % count == 0)
        return RegisterTile(rows, min((self.registers - 4) // rows, 8), self.lanes)


def _cheapest(tiles: Iterable[RegisterTile], columns: int, avoids_padding: bool) -> RegisterTile:
    """The tile that needs the fewest operations for a row of `columns`, counting padding and loads."""

    def cost(tile: RegisterTile) -> float:
        loads_per_multiply = (tile.rows + tile.vectors) / (tile.rows * tile.vectors)
        return -(-columns // tile.width) * tile.width * (1 + loads_per_multiply / 4)

    return min(tiles, key=lambda tile: (avoids_padding and columns % tile.width > 0, cost(tile)))


SSE = Machine(lanes=4, registers=16)
AVX2 = Machine(lanes=8, registers=16)
AVX512 = Machine(lanes=16, registers=32)
NEON = Machine(lanes=4, registers=32)
