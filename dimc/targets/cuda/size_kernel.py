"""The kernel that computes a group of small integers.

Every thread holds every scalar. The block first makes one pass for each reduction and each running sum, and then one
for all results of one shape, in which it works out what lies between them element by element. Results and running sums
lie one after another in one buffer of int32, each at a multiple of 64 bytes.

Several blocks share the results if they are many. Each repeats the reductions, and has running sums of its own.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import I1, I32, MEMORY
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.elements import At, ElementKernel, Known
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.capacities import bucket_of

_WARP = 32
_BYTES = 4
_RESULTS_PER_BLOCK = 1024
_MOST_BLOCKS = 128
_LINE = 16  # IREE expects a tensor to begin at a multiple of this many elements.
_COMBINERS: dict[str, Callable[[Ssa, Ssa], Ssa]] = {"sum": Ssa.__add__, "max": Ssa.max, "min": Ssa.min}


def launch(low: Lowering, group: Sequence[Value], results: Collection[Value]) -> dict[Value, SsaTensor]:
    """Compute the group, whose other operands have been lowered, and return the tensors of its `results`."""
    code = low.code
    stored = sorted(
        (each for each in group if each in results or isinstance(each.op, ops.Cumulate)),
        key=lambda each: any(dim.is_dynamic() for dim in each.dims),
    )
    starts = _starts(stored, code.extent)
    scanned = _starts(_scans(group), code.extent)[-1]
    elements = code.index(_starts([each for each in stored if each in results], code.extent)[-1])
    # Each block repeats the running sums, so it has to have at least as many elements of the results.
    blocks = elements.ceildiv(_RESULTS_PER_BLOCK).min(elements // code.index(scanned).max(1)).min(_MOST_BLOCKS).max(1)
    whole = code.new_dim((blocks - 1) * scanned + starts[-1])
    buffer = _SizeKernel(low, group, stored, whole, blocks).write(results)
    # IREE would copy each slice of a tensor. A part of a buffer stays where it is.
    memory = code.value(f"hal.tensor.export {buffer} : {code.shaped_type([whole], 'int32')} -> {MEMORY}", MEMORY)
    tensors = {}
    for value, (start, end) in zip(stored, pairwise(starts), strict=True):
        if value in results:
            span = f"[{code.index(start * _BYTES)}, {code.index((code.index(end) - start) * _BYTES)}]"
            part = code.value(f"hal.buffer.subspan<{memory} : {MEMORY}>{span} : {MEMORY}", MEMORY)
            tensors[value] = code.held_by(part, value.dims, value.dtype)
    return tensors


def _scans(group: Sequence[Value]) -> list[Value]:
    return [each for each in group if isinstance(each.op, ops.Cumulate)]


def _starts(stored: Sequence[Value], extent: Callable[[DimExpr], Size]) -> list[Size]:
    """Lay values out in one buffer. Returns where each begins, and then where the last one ends."""
    starts: list[Size] = [0]
    for value in stored:
        starts.append(starts[-1] + (product(map(extent, value.dims)) + (_LINE - 1)) // _LINE * _LINE)
    return starts


def _as_int32(x: Ssa) -> Ssa:
    return x.convert("arith.extui", I32) if x.element == I1 else x


def _as_element(x: Ssa, dtype: str) -> Ssa:
    return x.compare("ne", 0) if dtype == "bool" else x


def _divided(kind: str, a: Ssa, b: Ssa) -> Ssa:
    """Divide integers as the dialect defines it. LLVM leaves the divisors 0 and -1 undefined."""
    is_zero = b.compare("eq", 0)
    is_minus_one = b.compare("eq", -1)
    divisor = (is_zero | is_minus_one).select(b.like(1), b)
    if kind == "rem":
        return is_zero.select(a, a.call("arith.remsi", divisor))
    return is_zero.select(a.like(-1), is_minus_one.select(a.like(0) - a, a.call("arith.divsi", divisor)))


class _SizeKernel(ElementKernel):
    """Emits the kernel for one group of small integers."""

    def __init__(
        self, low: Lowering, group: Sequence[Value], stored: Sequence[Value], whole: DimExpr, blocks: Ssa
    ) -> None:
        # More threads only repay their barriers where there may be thousands of elements.
        has_tokens = any(isinstance(each.op, ops.SearchSorted) or len(each.dims) > 1 for each in group)
        super().__init__(low, "sizes", 512 if has_tokens else 64, {*group})
        self._group = dict.fromkeys(group)
        self._buffer = Strided.output(low.code, [whole], "int32", [whole])
        self._blocks = blocks
        *starts, end = _starts(stored, self.extent)
        self._starts = dict(zip(stored, starts, strict=True))
        *starts, scanned = _starts(_scans(group), self.extent)
        for scan, start in zip(_scans(group), starts, strict=True):
            own = (self.number - 1) * scanned + end + start
            self._starts[scan] = self.number.compare("gt", 0).select(own, self._starts[scan])
        self._scalars: dict[Value, Ssa] = {}
        self._lane = self.thread % _WARP
        self._warp = self.thread // _WARP
        self._by_warp = self.shared_scalars(self.threads // _WARP, I32)

    def write(self, results: Collection[Value]) -> SsaTensor:
        """Emit the kernel, and return the buffer that holds all of its results."""
        shapes: dict[tuple[DimExpr, ...], list[Value]] = {}
        for value in self._group:
            if isinstance(value.op, ops.Cumulate):
                self._scan(value)
                continue
            if not value.dims:
                is_reduction = isinstance(value.op, ops.Reduce)
                self._scalars[value] = self._reduce(value) if is_reduction else self.element(value, {}, {})
            if value in results:
                shapes.setdefault(value.dims, []).append(value)
        first = self.number * self.threads + self.thread
        for dims, values in shapes.items():
            with self.loop(first, product(map(self.extent, dims)), self.size(self._blocks) * self.threads) as number:
                at = self.position(number, dims)
                known: Known = {}
                for value in values:
                    self.store(self._buffer, _as_int32(self.element(value, at, known)), number + self._starts[value])
        return self.dispatch(self._blocks, self._buffer)

    def element(self, value: Value, at: At, known: Known) -> Ssa:
        return self._scalars[value] if value in self._scalars else super().element(value, at, known)

    def _computed(self, value: Value, at: At, known: Known) -> Ssa:
        match value.op:
            case ops.Cumulate(dim):
                return self.load(self._buffer, at[dim] + self._starts[value])
            case ops.Reduce():
                return _as_element(self._fold(value, at, 0, 1), value.dtype)
            case ops.Bucket():
                return bucket_of(self.element(value.operands[0], at, known))
            case ops.Binary("div" | "rem" as kind):
                return _divided(kind, *(self.element(each, at, known) for each in value.operands))
        return super()._computed(value, at, known)

    def _fold(self, value: Value, at: At, first: Size, step: int) -> Ssa:
        """The reduction of every `step`th element from `first` on."""
        op = value.op
        assert isinstance(op, ops.Reduce)
        (source,) = value.operands
        dims = [dim for dim in source.dims if dim in op.dims]

        def add(number: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            element = self.element(source, {**at, **self.position(number, dims)}, {})
            return [_COMBINERS[op.kind](so_far[0], _as_int32(element))]

        identity = self.constant(op.identity(value.dtype), I32)
        return self.fori_loop(first, product(map(self.count, dims)), step, [identity], add)[0]

    def _shuffled(self, mode: str, x: Ssa, distance: int) -> Ssa:
        result = self.fresh(I32)
        operands = f"{x}, {self.constant(distance, I32)}, {self.constant(_WARP, I32)}"
        self.line(f"{result}, {self.fresh(I1)} = gpu.shuffle {mode} {operands} : i32")
        return result

    def _of_each_warp(self, x: Ssa) -> list[Ssa]:
        """What the last lane of each warp holds."""
        with self.when(self._lane.compare("eq", _WARP - 1)):
            self._by_warp.store(self._warp, x)
        self.barrier()
        parts = [*map(self._by_warp.load, range(self.threads // _WARP))]
        self.barrier()
        return parts

    def _reduce(self, value: Value) -> Ssa:
        assert isinstance(value.op, ops.Reduce)
        combine = _COMBINERS[value.op.kind]
        result = self._fold(value, {}, self.thread, self.threads)
        for distance in (1, 2, 4, 8, 16):
            result = combine(result, self._shuffled("xor", result, distance))
        result, *others = self._of_each_warp(result)
        for other in others:
            result = combine(result, other)
        return _as_element(result, value.dtype)

    def _scan(self, value: Value) -> None:
        """Compute a running sum within the block, a chunk at a time."""
        (dim,) = value.dims
        extent = self.extent(dim)

        def add_chunk(first: Ssa, carried: Sequence[Ssa]) -> list[Ssa]:
            number = first + self.thread
            is_inside = number.compare("lt", extent)
            total = is_inside.select(self.element(value.operands[0], {dim: self.clamped(number, dim)}, {}), 0)
            for distance in (1, 2, 4, 8, 16):
                total += self._lane.compare("ge", distance).select(self._shuffled("up", total, distance), 0)
            (so_far,) = carried
            before = so_far
            for warp, part in enumerate(self._of_each_warp(total)):
                so_far += part
                before = self._warp.compare("gt", warp).select(so_far, before)
            with self.when(is_inside):
                self.store(self._buffer, before + total, number + self._starts[value])
            return [so_far]

        self.fori_loop(0, extent, self.threads, [self.constant(0, I32)], add_chunk)
        self.barrier()
