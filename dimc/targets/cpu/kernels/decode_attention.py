"""The attention kernel for one query at a time, as in a decoding step.

Features lie across the vector lanes, so keys and values stream from wherever they are, a cache included. Keys pass in
blocks through an online softmax.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.ir.ops.attention import KEY_RANGE
from dimc.targets.cpu.kernels.functions import exp2
from dimc.targets.cpu.kernels.gather import tabulated
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.linear.narrow_inputs import NarrowOutput
from dimc.targets.cpu.kernels.places import located
from dimc.targets.cpu.kernels.scores import ByPosition, ScoreFunction, captured_view
from dimc.targets.cpu.machine import Machine
from dimc.targets.emit.code import Size, Ssa
from dimc.targets.emit.host import product
from dimc.targets.emit.mlir_types import F32
from dimc.targets.emit.rounding import needs_rounding, rounded
from dimc.targets.emit.summation import most_terms
from dimc.targets.emit.tensors import SsaTensor
from dimc.targets.kernels.gathered import Indirect
from dimc.targets.kernels.memo import memoized
from dimc.targets.kernels.softmax import FIRST_MAXIMUM, LOG2_E
from dimc.targets.kernels.views import View, view_of
from dimc.targets.lowering.functions import Lowering
from dimc.targets.lowering.work import Amount

_BLOCK_KEYS = 256
_MOST_WORKGROUPS = 64
_VECTORS_AT_ONCE = 8
_SPAN_KEYS = 64 * _BLOCK_KEYS  # Each span is summed on its own.
_WIDEST_SPAN_SUMS = 8192  # They lie on the stack.


@dataclass(frozen=True)
class _Rows:
    """Contiguous features for each key. With `frames`, they lie further on by that times `frame_stride`."""

    start: ByPosition
    features: int
    frames: ByPosition | None
    frame_stride: Size

    def at(self, key: Size) -> Memory:
        place = self.start.memory + key * self.start.key_stride
        if not self.frames:
            return place
        return place + (self.frames.memory + key * self.frames.key_stride).scalar().to_index() * self.frame_stride


def lower(machine: Machine, low: Lowering, op: ops.DecodeAttention, value: Value) -> SsaTensor:
    host = low.code
    rows = value.dims[:-1]
    named = op.named(value.operands)
    features = {"query": op.key_dim, "key": op.key_dim, "value": op.value_dim}
    indirect = {name: Indirect.of_frames(low, value, named[name], dim) for name, dim in features.items()}

    def contiguous(name: str) -> View:
        operand = named[name]
        view = found.view if (found := indirect[name]) else view_of(low, operand)
        if not found and view.strides[features[name]] != 1:
            view = View.whole(host.arrange(low[operand], [*operand.type.without([features[name]]), features[name]]))
        return view

    factors = {name: contiguous(name) for name in features}
    limits = {name: view_of(low, named[name]) for name in ("key_count", *KEY_RANGE) if name in named}
    captured = [captured_view(low, each) for each in op.captured(value.operands)]
    queries = host.index(product(map(host.width, rows)))
    together = queries.ceildiv(_MOST_WORKGROUPS)

    kernel = Kernel(low, machine, "prefix_attention")
    out = kernel.output(value.dims)
    narrow = NarrowOutput.if_wanted(kernel, value, value.dims)
    scores = kernel.stack(_BLOCK_KEYS)
    has_spans = most_terms([op.keys]) > _SPAN_KEYS and op.value_dim.size <= _WIDEST_SPAN_SUMS
    earlier = kernel.stack(op.value_dim.size + machine.lanes) if has_spans else None
    first = kernel.workgroup(0) * kernel.size(together)
    with kernel.loop(first, (first + kernel.size(together)).min(kernel.size(queries))) as number:

        def by_key(views: Sequence[View]) -> list[ByPosition]:
            places = zip(located(kernel, views, rows, number), views, strict=True)
            return [ByPosition(place, 0, kernel.stride(view.strides.get(op.keys, 0))) for place, view in places]

        def vectors(name: str) -> _Rows:
            (start,) = by_key([factors[name]])
            if needs_rounding(start.memory.dtype, op):  # As it is loaded, since a copy would be of the whole cache.
                start = replace(start, memory=replace(start.memory, rounded_to=op.operand_type))
            if not (found := indirect[name]):
                return _Rows(start, features[name].size, None, 0)
            (frames,) = by_key([View.whole(tabulated(machine, low, found.table))])
            return _Rows(start, features[name].size, frames, kernel.stride(found.frame_stride))

        query, keys, values = map(vectors, features)
        bounds = {name: each.bound(0) for name, each in zip(limits, by_key([*limits.values()]), strict=True)}
        count = bounds["key_count"].min(kernel.size(host.size(op.keys)))  # In padding, it may be anything.
        function = ScoreFunction(op.score, by_key(captured))
        own = _DecodeQuery(
            kernel, op, function, query.start.memory, keys, values, out + number * values.features, scores, earlier
        )
        own.attend(bounds.get("first_key", 0), bounds.get("end_key", count).min(count), count.compare("gt", 0))
        if narrow:
            narrow.write(own.out, number * values.features, values.features)
    flops = Amount(2 * (op.key_dim.size + op.value_dim.size), [*rows, op.keys])
    written = kernel.dispatch([queries.ceildiv(together)], flops)
    return narrow.keep_for(written) if narrow else written


@dataclass(frozen=True)
class _DecodeQuery:
    kernel: Kernel
    op: ops.DecodeAttention
    function: ScoreFunction
    query: Memory
    keys: _Rows
    values: _Rows
    out: Memory
    scores: Memory
    earlier: Memory | None  # The sums of earlier spans of keys.

    def pieces(self, features: int) -> list[tuple[int, Ssa | None]]:
        """Where each vector of the features begins, and its mask if it is not whole."""
        lanes = self.kernel.machine.lanes
        return [
            (at, self.kernel.first_lanes(features - at) if features - at < lanes else None)
            for at in range(0, features, lanes)
        ]

    def power(self, score: Ssa, largest: Ssa) -> Ssa:
        return exp2((score - largest) * LOG2_E)

    @memoized
    def attend(self, first_key: Size, end_key: Ssa, has_keys: Ssa) -> None:
        kernel = self.kernel
        largest = kernel.splat(FIRST_MAXIMUM)
        if self.earlier:
            _, totals = self.sum_spans(self.earlier, kernel.index(first_key), end_key, largest)
        else:
            _, totals = self.sum_keys(first_key, end_key, largest)
        factor = has_keys.select(kernel.constant(1, F32) / kernel.across_lanes("add", totals), 0)
        for at, mask in self.pieces(self.values.features):
            (self.out + at).set_vector((self.out + at).vector(mask) * factor, mask)

    def sum_spans(self, earlier: Memory, first_key: Ssa, end_key: Ssa, largest: Ssa) -> list[Ssa]:
        """`sum_keys` for very many."""
        kernel = self.kernel

        def add_span(start: Ssa, state: Sequence[Ssa]) -> list[Ssa]:
            new_largest, total = self.sum_keys(start, (start + _SPAN_KEYS).min(end_key), state[0])
            decay = self.power(state[0], new_largest)
            with (
                kernel.when((end_key - first_key).compare("gt", _SPAN_KEYS)),
                kernel.loop(0, self.values.features, kernel.machine.lanes) as at,
            ):
                mask = kernel.first_lanes(kernel.index(self.values.features) - at)
                so_far = start.compare("gt", first_key).select((earlier + at).vector(), 0)
                sums = so_far.fma(decay, (self.out + at).vector(mask))
                (earlier + at).set_vector(sums)
                (self.out + at).set_vector(sums, mask)
            return [new_largest, state[1].fma(decay, total)]

        return kernel.fori_loop(first_key, end_key.max(first_key + 1), _SPAN_KEYS, [largest, kernel.splat(0)], add_span)

    def sum_keys(self, first_key: Size, end_key: Ssa, largest: Ssa) -> list[Ssa]:
        """Fill `out` for these keys. Returns the largest score so far, and the totals of these keys' weights."""
        kernel = self.kernel
        pieces = self.pieces(self.values.features)
        for at, mask in pieces:
            (self.out + at).set_vector(kernel.splat(0), mask)

        def block(first: Ssa, carried: Sequence[Ssa]) -> list[Ssa]:
            size = (end_key - first).min(_BLOCK_KEYS)
            (largest, total) = carried
            new_largest = self.score(first, size, largest)
            decay = self.power(largest, new_largest)
            total = total * decay + self.exponentiate(size, new_largest)
            for start in range(0, len(pieces), _VECTORS_AT_ONCE):
                self.add_values(first, size, pieces[start : start + _VECTORS_AT_ONCE], decay)
            return [new_largest, total]

        return kernel.fori_loop(first_key, end_key, _BLOCK_KEYS, [largest, kernel.splat(0)], block)

    def score(self, first: Ssa, size: Ssa, largest: Ssa) -> Ssa:
        """Fill `scores` for a block of keys, and return the largest so far in every lane."""
        kernel = self.kernel
        pieces = self.pieces(self.keys.features)
        query = [(self.query + at).vector(mask) for at, mask in pieces]
        function = self.function.for_queries([0])

        def one_key(number: Ssa, best: Sequence[Ssa]) -> list[Ssa]:
            key = self.keys.at(first + number)
            products = kernel.splat(0)
            for factor, (at, mask) in zip(query, pieces, strict=True):
                products = factor.fma((key + at).vector(mask), products)
            score = function(kernel.across_lanes("add", products) * self.op.scale, first + number, [])
            (self.scores + number).set_scalar(score)
            return [score.compare("gt", best[0]).select(score, best[0])]

        (best,) = kernel.fori_loop(0, size, 1, [kernel.across_lanes("maximumf", largest)], one_key)
        return best.spread(largest.type)

    def exponentiate(self, size: Ssa, largest: Ssa) -> Ssa:
        """Turn `scores` into weights, and return their sums by lane."""

        def step(at: Ssa, total: Sequence[Ssa]) -> list[Ssa]:
            weights = self.kernel.first_lanes(size - at).select(self.power((self.scores + at).vector(), largest), 0)
            (self.scores + at).set_vector(rounded(weights, self.op.operand_type))
            return [total[0] + weights]

        return self.kernel.fori_loop(0, size, self.kernel.machine.lanes, [self.kernel.splat(0)], step)[0]

    def add_values(self, first: Ssa, size: Ssa, pieces: Sequence[tuple[int, Ssa | None]], decay: Ssa) -> None:
        def step(number: Ssa, totals: Sequence[Ssa]) -> list[Ssa]:
            row = self.values.at(first + number)
            weight = (self.scores + number).scalar()
            return [
                (row + at).vector(mask).fma(weight, total) for (at, mask), total in zip(pieces, totals, strict=True)
            ]

        sums = self.kernel.fori_loop(0, size, 1, [self.kernel.splat(0)] * len(pieces), step)
        for (at, mask), own in zip(pieces, sums, strict=True):
            (self.out + at).set_vector((self.out + at).vector(mask).fma(decay, own), mask)
