"""A vector unit, and the register tiles that follow from it."""

from dataclasses import dataclass

from dimc.targets.emit.mlir_types import ShapedType, vector


@dataclass(frozen=True)
class RegisterTile:
    """`rows` by `vectors` accumulators. In each step, every row's scalar multiplies the same few vectors."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


@dataclass(frozen=True)
class Machine:
    lanes: int
    registers: int

    @property
    def vector(self) -> ShapedType:
        return vector(self.lanes)

    def _tile(self, vectors: int) -> RegisterTile:
        # Beside the accumulators, a step holds its vectors and one broadcast scalar. More than 8 rows gain nothing.
        return RegisterTile(min((self.registers - vectors - 1) // vectors, 8), vectors, self.lanes)

    def linear_tile(self, columns: int) -> RegisterTile:
        """The tile that needs the fewest operations for a row of `columns`, counting padding and loads."""

        def cost(tile: RegisterTile) -> float:
            loads_per_multiply = (tile.rows + tile.vectors) / (tile.rows * tile.vectors)
            return -(-columns // tile.width) * tile.width * (1 + loads_per_multiply / 4)

        return min(map(self._tile, range(1, self.registers // 8 + 1)), key=cost)

    def product_tile(self) -> RegisterTile:
        return self._tile(2)

    def attention_tile(self) -> RegisterTile:
        """Queries lie across the lanes. The rows are keys for the scores, and features for the output."""
        return RegisterTile(self.registers // 4, 2, self.lanes)


SSE = Machine(lanes=4, registers=16)
AVX2 = Machine(lanes=8, registers=16)
AVX512 = Machine(lanes=16, registers=32)
NEON = Machine(lanes=4, registers=32)
