"""The inner loops of the linear kernel: one tile of rows passes down a K block of a panel.

A panel is [lines, width], and a line holds one 32-bit word for each column. That word is a float, or several narrow
numbers of consecutive features. A row of the input has a run of features for each tap: a linear layer has one tap, and
a convolution one for each position in its window. A quantized run is made of groups:

    | the levels of 32 features | scale | correction |    The last two words are the group's trailer.

for each tap of the K block:
    for each group, if the inputs are quantized:
        for each line:
            load the line's vectors, and add each row's word times those to the row's sums
        scale the group's integer sums, and add them to the float sums
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from dimc.format.panels import bias_of, steps_per_line
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.mlir_types import F32, I32, vector
from dimc.targets.cpu.dot_products import DotProduct
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.linear.left_factor import LeftFactor
from dimc.targets.cpu.kernels.words.inputs import CORRECTION, SCALE, InputFormat
from dimc.targets.cpu.machine import RegisterTile

# Takes the totals, a vector of a line, and a row's factor in every lane.
MultiplyAdd = Callable[[Ssa, Ssa, Ssa], Ssa]
# Takes a tap, the start and the end of its lines, and the sums so far.
AddRun = Callable[[Size, Size, Size, Sequence[Ssa]], list[Ssa]]


def _fma(totals: Ssa, line: Ssa, factor: Ssa) -> Ssa:
    return factor.fma(line, totals)


def _line(tile: RegisterTile, start: Memory) -> list[Ssa]:
    return [(start + offset).vector() for offset in range(0, tile.width, tile.lanes)]


def _outer(add: MultiplyAdd, scalars: Sequence[Memory], vectors: Sequence[Ssa], totals: Sequence[Ssa]) -> list[Ssa]:
    pending = iter(totals)
    updated = []
    for scalar in scalars:
        factor = scalar.scalar().spread(vectors[0].type)
        updated += [add(next(pending), each, factor) for each in vectors]
    return updated


def outer_product(
    tile: RegisterTile, scalars: Sequence[Memory], line: Memory, totals: Sequence[Ssa], pairs: DotProduct | None = None
) -> list[Ssa]:
    """One step of a tile: add each row's scalar times the vectors of `line` to that row's totals.

    With `pairs`, both are words of two bfloat16s.
    """
    return _outer(pairs.add if pairs else _fma, scalars, _line(tile, line), totals)


def by_height(kernel: Kernel, tile: RegisterTile, height: Ssa, *, has_lone_row: bool = False) -> Iterator[list[Size]]:
    """Emit a branch for every second height of a tile, and yield the tile's rows inside each.

    The other heights repeat their last row, so the loop needs no mask. With `has_lone_row`, 1 always gets a branch.
    """
    heights = {0, *range(tile.rows, 0, -2), *([1] if has_lone_row else [])}
    for lower, tallest in pairwise(sorted(heights)):
        with kernel.when(height.compare("le", tallest) & height.compare("gt", lower)):
            yield [*range(tallest - 1), height - 1]


@dataclass(frozen=True)
class KBlock:
    """The lines of a panel from `start` to `stop`.

    While they are multiplied, the weights from `ahead` on are prefetched, `prefetch_stride` further for each line.
    """

    kernel: Kernel
    tile: RegisterTile
    panel: Memory
    start: Ssa
    stop: Ssa
    ahead: Memory
    prefetch_stride: Ssa

    def sums_before(self, places: Sequence[Memory]) -> list[Ssa]:
        """Load the sums of the earlier K blocks."""
        return [self.start.compare("gt", 0).select(place.vector(), 0) for place in places]

    def over_taps(self, inputs: LeftFactor, add_run: AddRun, initial: Sequence[Ssa]) -> list[Ssa]:
        """Call `add_run` for each tap of the K block, and carry the sums from one to the next.

        With one tap, a K block is a part of its run. With several, it is made of whole runs.
        """
        if inputs.taps == 1:
            return add_run(0, self.start, self.stop, initial)
        taps = self.start // inputs.run, self.stop // inputs.run
        return self.kernel.fori_loop(*taps, 1, initial, lambda tap, totals: add_run(tap, 0, inputs.run, totals))

    def prefetch(self, line: Ssa, count: int) -> None:
        (self.ahead + (line - self.start) * self.prefetch_stride).prefetch(count)


@dataclass(frozen=True)
class FloatSums:
    """Multiplies float32s, or `pairs` of bfloat16s, and keeps the sums in registers."""

    inputs: LeftFactor
    pairs: DotProduct | None
    is_by_block: bool  # Whether each K block is summed on its own, which limits a deep layer's rounding error.

    def add(self, block: KBlock, rows: Sequence[Ssa], group: Size, panel: Ssa, sums: Memory) -> list[Ssa]:
        """`rows @ block`, plus the `sums` of any earlier K blocks."""
        kernel = block.kernel
        tile = block.tile
        inputs = self.inputs
        unroll = tile.unroll_factor(inputs.run) if len(rows) == tile.rows else 1

        def add_run(tap: Size, begin: Size, end: Size, initial: Sequence[Ssa]) -> list[Ssa]:
            starts = [inputs.start(row, tap, group) for row in rows]

            def steps(feature: Ssa, totals: Sequence[Ssa]) -> Sequence[Ssa]:
                first = feature + tap * inputs.run
                block.prefetch(first, unroll * tile.width // 2)
                for step in range(unroll):
                    line = block.panel + first * tile.width + step * tile.width
                    totals = outer_product(tile, [start + feature + step for start in starts], line, totals, self.pairs)
                return totals

            return kernel.fori_loop(begin, end, unroll, initial, steps)

        places = [sums + offset for offset in range(0, len(rows) * tile.width, tile.lanes)]
        if not self.is_by_block:
            return block.over_taps(inputs, add_run, block.sums_before(places))
        own = block.over_taps(inputs, add_run, [kernel.splat(0)] * len(places))
        return [*map(Ssa.__add__, block.sums_before(places), own)]


@dataclass(frozen=True)
class IntegerSums:
    """Sums each group's integer products exactly in registers, then scales them and adds them to float sums.

    The float sums stay in registers too if there are enough, and else lie on the stack.
    """

    inputs: LeftFactor
    format: InputFormat
    dot: DotProduct
    by_group: Sequence[Memory]  # The scales and zero points of 4-bit weights. Those of 8 bits have none.

    @property
    def group_lines(self) -> int:
        return self.format.group // steps_per_line(self.format.weight_bits)

    def add(self, block: KBlock, rows: Sequence[Ssa], group: Size, panel: Ssa, sums: Memory) -> list[Ssa]:
        """Return `rows @ block`, plus the `sums` of any earlier K blocks."""
        kernel = block.kernel
        inputs = self.inputs
        run_groups = inputs.run // self.group_lines
        offsets = range(0, len(rows) * block.tile.width, block.tile.lanes)
        places = [sums + offset for offset in offsets]
        in_registers = len(rows) <= kernel.machine.rows_with_two_sums(block.tile.vectors, self.format.weight_bits)
        is_unrolled = in_registers or (self.format.sums_in_halves and len(rows) == block.tile.rows)

        def add_run(tap: Size, begin: Size, end: Size, initial: Sequence[Ssa]) -> list[Ssa]:
            starts = [inputs.start(row, tap, group) for row in rows]

            def add_group(within: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
                number = within + tap * run_groups
                levels = [start + within * self.format.words for start in starts]
                totals = self.integer_sums(block, levels, number * self.group_lines, is_unrolled=is_unrolled)
                terms = self.terms(block.tile, levels, panel * (inputs.taps * run_groups) + number, totals)
                if in_registers:
                    return [total.fma(scale, each) for (total, scale), each in zip(terms, so_far, strict=True)]
                # With a plain offset, LLVM would move the sums into registers, and then both spill and store them.
                own = replace(sums, offset=kernel.opaque(sums.offset))
                for (total, scale), offset in zip(terms, offsets, strict=True):
                    (own + offset).set_vector(total.fma(scale, (own + offset).vector()))
                return []

            return kernel.fori_loop(begin // self.group_lines, end // self.group_lines, 1, initial, add_group)

        if in_registers:
            return block.over_taps(inputs, add_run, block.sums_before(places))
        with kernel.when(block.start.compare("eq", 0)):
            for place in places:
                place.set_vector(kernel.splat(0))
        block.over_taps(inputs, add_run, [])
        return [place.vector() for place in places]

    def trailer(self, levels: Memory, word: int) -> Ssa:
        return (levels + self.format.level_words + word).scalar().spread(vector(levels.lanes, I32))

    def integer_sums(
        self, block: KBlock, levels: Sequence[Memory], first_line: Ssa, *, is_unrolled: bool
    ) -> Sequence[Ssa]:
        """Accumulate one quantization group's integer products for each row of the tile."""
        tile = block.tile
        is_biased = not self.by_group and not self.dot.is_signed
        zero = block.kernel.constant(0, vector(tile.lanes, I32))
        firsts = [self.trailer(each, CORRECTION) if is_biased else zero for each in levels]
        # Full tiles share the prefetching. One with fewer rows may be the only tile, and so does it all.
        sharers = 1 if len(levels) < tile.rows else 4 if tile.is_short else 2
        block.prefetch(first_line, self.group_lines * tile.width // sharers)
        parts = self.format.parts
        widen = self.dot.widen

        def one_line(line: Size, totals: Sequence[Ssa]) -> Sequence[Ssa]:
            words = _line(tile, block.panel + (first_line + line) * tile.width)
            for part in range(parts):
                scalars = [each + line * parts + part for each in levels]
                totals = _outer(self.dot.add, scalars, [self.bytes_of(each, part) for each in words], totals)
            return totals

        initial = [first for first in firsts for _ in range(tile.vectors)]
        totals: Sequence[Ssa] = initial
        if is_unrolled:
            for line in range(self.group_lines):
                totals = one_line(line, totals)
        else:
            totals = block.kernel.fori_loop(0, self.group_lines, 1, initial, one_line)
        return [*map(widen, totals)] if widen else totals

    def bytes_of(self, words: Ssa, part: int) -> Ssa:
        """Unpack weights for the dot product: one half of each byte for 4 bits, or signed bytes if it takes those."""
        if self.format.weight_bits == 4:
            return (words.call("arith.shrui", 4) if part else words) & words.like(0x0F0F0F0F)
        return words ^ (0x80808080 - 2**32) if self.dot.is_signed else words

    def terms(
        self, tile: RegisterTile, levels: Sequence[Memory], group: Ssa, totals: Sequence[Ssa]
    ) -> Iterator[tuple[Ssa, Ssa]]:
        """Yield each of a group's sums as a float, with its row's scale."""
        if self.by_group:
            weight_scales, zero_points = (_line(tile, each + group * tile.width) for each in self.by_group)
            zero_points = [each + bias_of(self.format.weight_bits) for each in zero_points]
        for row, each in enumerate(levels):
            scale = self.trailer(each, SCALE).convert("arith.bitcast", F32)
            for column in range(tile.vectors):
                total = totals[row * tile.vectors + column].convert("arith.sitofp", F32)
                if self.by_group:
                    negated_sum = self.trailer(each, CORRECTION).convert("arith.bitcast", F32)
                    total = zero_points[column].fma(negated_sum, total) * weight_scales[column]
                yield total, scale
