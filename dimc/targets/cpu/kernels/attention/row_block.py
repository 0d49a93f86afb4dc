"""The grid, the operands and the buffers that attention's forward and backward kernels share on packed rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.ops.attention import KEY_RANGE, ROWS
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.views import Extent, view_of
from dimc.targets.cpu.kernels.attention.head_matrix import HeadMatrix
from dimc.targets.cpu.kernels.attention.query_tile import BLOCK_KEYS
from dimc.targets.cpu.kernels.attention.scores import ByPosition, captured_view
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.places import factor_view, start_of
from dimc.targets.cpu.kernels.scheduling import worker_count
from dimc.targets.cpu.machine import Machine, RegisterTile
from dimc.targets.iree.lowering.functions import Lowering

_BLOCK_QUERIES = 128
_WORKGROUPS_PER_WORKER = 12  # Rows differ in length, so the workers need several each to finish together.

ByHead = Callable[[Ssa], HeadMatrix]


class RowBlock:
    """A workgroup's part of attention: a block of one row's queries, in a few heads.

    `queries` and `heads` are each a start and an end.
    """

    def __init__(
        self, machine: Machine, low: Lowering, op: ops.PackedAttention, value: Value, name: str, tile: RegisterTile
    ) -> None:
        host = low.code
        self._op = op
        self._head_dims = value.dims[1:-1]
        self.named = op.named(value.operands)
        (self.batch,) = self.named["key_count"].dims
        self.tile = tile
        size = -(-_BLOCK_QUERIES // self.tile.width) * self.tile.width
        head_count = math.prod(dim.size for dim in self._head_dims)
        full_blocks = host.index(host.extent(op.queries)).ceildiv(size)
        groups = (worker_count(low) * _WORKGROUPS_PER_WORKER).ceildiv(full_blocks).min(head_count)
        self.grid: list[Size] = [host.index(host.size(op.padded[0])).ceildiv(size), groups, host.size(self.batch)]

        kernel = Kernel(low, machine, name)
        self.kernel = kernel
        block, group, self._row = map(kernel.workgroup, range(3))
        self._number = (self._row * kernel.size(groups) + group) * kernel.size(self.grid[0]) + block
        self.query_start, query_count, self.key_start, self.key_count = (
            (kernel.input(low[self.named[each]]) + self._row).scalar().to_index() for each in ROWS
        )
        self.queries = block * size, (block * size + size).min(query_count)
        self.heads = group * head_count // kernel.size(groups), (group + 1) * head_count // kernel.size(groups)

    def by_head(
        self, base: Memory, layout: Mapping[DimExpr, Extent], tokens: DimExpr, start: Size, features: DimExpr
    ) -> ByHead:
        """Return a function from a head's number to its matrix of this row's tokens, which begin at `start`."""
        strides = defaultdict[DimExpr, Size](int, {dim: self.kernel.stride(stride) for dim, stride in layout.items()})
        base += start * strides[tokens] + self._row * strides[self.batch]

        def matrix(head: Ssa) -> HeadMatrix:
            memory = base
            for dim in reversed(self._head_dims):
                memory = memory + head % dim.size * strides[dim]
                head = head // dim.size
            return HeadMatrix(memory, strides[tokens], strides[features], features.dimension or 0)

        return matrix

    def factor(self, name: str, tokens: DimExpr, start: Size, features: DimExpr) -> ByHead:
        low = self.kernel.low
        view = factor_view(self.kernel.machine, low, view_of(low, self.named[name]), self._op)
        return self.by_head(start_of(self.kernel, view), view.strides, tokens, start, features)

    def by_position(self, operand: Value) -> Callable[[Ssa], ByPosition]:
        view = captured_view(self.kernel.low, operand)
        queries, keys = self._op.padded
        matrices = self.by_head(start_of(self.kernel, view), view.strides, queries, 0, keys)

        def of_head(head: Ssa) -> ByPosition:
            matrix = matrices(head)
            return ByPosition(matrix.memory, matrix.token_stride, matrix.feature_stride)

        return of_head

    def bounds(self) -> dict[str, Callable[[Ssa], ByPosition]]:
        return {name: self.by_position(self.named[name]) for name in KEY_RANGE if name in self.named}

    def buffers(self, lines: Sequence[int]) -> list[Memory]:
        """Allocate a scratch buffer for each number of `lines`. A line has a lane for each query of a tile.

        They lie on the stack if they fit beside the scores, and else in a further output of the kernel.
        """
        kernel = self.kernel
        if (floats := sum(lines) * self.tile.width) <= kernel.machine.stack_bytes // 4 - BLOCK_KEYS * max(
            self.tile.width, 32
        ):  # The scores.
            scratch = kernel.stack(floats)
        else:
            scratch = kernel.output([*map(kernel.low.code.new_dim, self.grid), DimExpr(floats)]) + self._number * floats
        return [scratch + start * self.tile.width for start in accumulate([0, *lines])]
