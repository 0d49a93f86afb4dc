"""Capacities for a GPU, where all calls in one bucket make the same launches. `dimc.format.buckets` has the convention.

A size that only the device can know is rounded up to its bucket there, and the host waits for that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from dimc.format.buckets import Convention
from dimc.format.manifest import Signature
from dimc.ir import ops
from dimc.ir.dims import DimExpr, unique
from dimc.ir.formulas import Bound, Variable
from dimc.ir.graph import Block, Value, postorder
from dimc.ir.lookahead import early_sizes, given_state
from dimc.ir.traits import Trait
from dimc.ir.types import TensorType
from dimc.ir.uses import exclusive_work
from dimc.passes.capacities.analysis import stream_positions
from dimc.passes.capacities.bucket_bounds import find_bucket_bounds
from dimc.passes.capacities.intervals import ANYTHING, Interval
from dimc.passes.capacities.rewriting import Capacities
from dimc.passes.pack.interface import packed_flag

_MASK_BITS = 31
_SIZE = TensorType((), "int32")


def with_buckets(function: Block, signature: Signature) -> tuple[Block, Convention]:
    rewriter = _Buckets(function, signature)
    padded = rewriter.run()
    return padded, replace(rewriter.convention(), optional=_optional_outputs(padded, signature))


def _optional_outputs(function: Block, signature: Signature) -> list[int]:
    """The large outputs that have work of their own. One that was left out is computed by repeating the call."""
    has_effects = any(isinstance(each.op, ops.Print | ops.Store | ops.Collective) for each in function.walk())
    if has_effects or signature.caches or len(signature.outputs) == 1:
        return []
    outputs = enumerate(function.results[: min(len(signature.outputs), _MASK_BITS)])
    large = [at for at, value in outputs if len(value.dims) > 1 and any(dim.is_dynamic() for dim in value.dims)]
    work = exclusive_work(function, large)

    def is_worth_it(position: int) -> bool:
        """Whether leaving the output out saves enough to risk a second call. A vector for each row does so only if a
        layer computes it.
        """
        own = [value.op for value in work[position] if not value.op.has(Trait.NO_ALLOCATION)]
        is_wide = len(function.results[position].dims) > 2
        return bool(own) if is_wide else any(isinstance(op, ops.Contraction) for op in own)

    return [*filter(is_worth_it, large)]


class _Buckets(Capacities):
    """Rewrites a function over the capacities of a bucket. It also takes the true sizes, and returns a report of its
    status and its results' sizes.
    """

    def __init__(self, old: Block, signature: Signature) -> None:
        super().__init__(old)
        self._signature = signature
        first = len(signature.with_pools.inputs)
        self._lengths = dict(zip(signature.input_lengths, range(first, len(old.arguments)), strict=True))
        # The lengths of a dim over a ragged one have padding of their own.
        self._measured = [
            at for at in self._lengths.values() if not signature.ragged_dims(signature.with_pools.arguments[at])
        ]
        self._given = unique(dim for argument in old.arguments for dim in argument.dims if self.is_padded(dim))
        self._reported = unique(
            dim for result in old.results for dim in result.dims if self.is_padded(dim) and dim not in self._given
        )
        self._checked: dict[tuple[Value, Bound], Value] = {}
        self._carried: dict[Value, Value] = {}

    def convention(self) -> Convention:
        numbers = {dim: number for number, dim in enumerate([*self._given, *self._reported])}

        def axes(values: Sequence[Value]) -> list[list[int | None]]:
            return [[*map(numbers.get, value.dims)] for value in values]

        arguments = axes(self.old.arguments)
        return Convention(self._measured, len(self._given), arguments, axes(self.old.results), [*self.messages])

    def enter(self) -> None:
        """Declare the arguments that bring the true sizes, and bound every dim by the buckets."""
        arguments = self.old.arguments
        known = dict.fromkeys((arguments[position] for position in self._lengths.values()), ANYTHING)
        totals: dict[Value, Bound] = {}
        for position in self._measured:
            name = self._signature.with_pools.arguments[position].name
            longest = Variable(f"{name}_longest")
            total = Variable(f"{name}_total")
            self.variables |= {each: DimExpr(name=each.name) for each in (longest, total)}
            # A tensor without elements, which only brings its sizes.
            self.argument(TensorType((self.variables[longest], self.variables[total], DimExpr(0)), "int32"))
            known[arguments[position]] = Interval(0, longest)
            totals[arguments[position]] = total
        for dim in self._given:
            self.adopt(dim, Variable(dim.name), self.argument(_SIZE))
        for dim in self.exact:
            self.adopt(dim, Variable(dim.name), self.emit(ops.Length(dim)))
        known |= stream_positions(self.old, self._signature, self.bounds)
        self._ranges = find_bucket_bounds(self.old, self.bounds, known, totals, self._flags())

    def _flags(self) -> dict[DimExpr, Variable]:
        if not self._signature.packable_inputs:
            return {}
        position = self._signature.packable_inputs[0]
        lines = self.old.arguments[position].dims[0]
        (batch,) = self.old.arguments[self._lengths[self._signature.inputs[position].dims[1]]].dims
        if lines == batch:
            return {}
        variable = Variable("is_packed")
        self.variables[variable] = packed_flag(lines, batch)
        return {self.variables[variable]: variable}

    def bind(self, dim: DimExpr, value: Value) -> None:
        (old_size,) = value.operands
        size = self.new(old_size)
        if variable := self._ranges.fetched.get(value):
            size = self.unless_failed(size)
            self.emit(ops.Bind(dim), self._carried.get(old_size) or self.emit(ops.Bucket(), size))
            self.adopt(dim, variable, size)
            return
        bound = self._ranges.binds[value]
        known = self._checked.get((size, bound))
        if known and self.has_emitted(known.op, *known.operands):  # As for the keys of each layer's attention.
            self.bind_within(dim, known, bound)
        else:
            self.check_bound(dim, size, bound)
            self._checked[size, bound] = self.unless_failed(size)
            self.bind_within(dim, self._checked[size, bound], bound)

    def further_state(self, loop: Value, state: Sequence[Value]) -> Mapping[Value, Value]:
        """Carry the buckets of the next step in the loop's state, so that the host fetches them together with the
        loop's flag.
        """
        (body,) = loop.op.regions
        fetched = {value.operands[0] for value in body.values if value in self._ranges.fetched}
        sizes = [size for size in early_sizes(body, loop.operands) if size in fetched]
        following = map(self._rebuilt, given_state(body, sizes, state))
        return {size: self.emit(ops.Bucket(), each) for size, each in zip(sizes, following, strict=True)}

    def _rebuilt(self, root: Value) -> Value:
        for value in postorder(root, lambda each: () if each in self.replacements else each.operands):
            if value not in self.replacements and (replacement := self.rewrite(value)):
                self.replacements[value] = replacement
        return self.new(root)

    def carry(self, value: Value, carried: Value) -> None:
        self._carried[value] = carried

    def rewrite(self, value: Value) -> Value | None:
        op = value.op
        if isinstance(op, ops.Print | ops.Store | ops.Collective):
            self._raise_if_failed()
        if isinstance(op, ops.Print):
            return self.emit(op, self._cut_to_size(value.operands[0]))
        if isinstance(op, ops.Collective):
            self.declare_sizes([*value.operands[0].dims, *op.new])
        elif isinstance(op, ops.FusedLinear | ops.RowReduction):
            self.declare_sizes(value.dims[:1])
        elif isinstance(op, ops.PackedAttention):
            self.declare_sizes(op.distances)
        return super().rewrite(value)

    def _raise_if_failed(self) -> None:
        """Raise any failed check now, before an effect outside of the device that cannot be taken back."""
        if self.may_have_failed:
            self.emit(ops.Raise(tuple(self.messages)), self.status)
            self.status = self.constant(0, "int32")

    def _cut_to_size(self, old: Value) -> Value:
        value = self.broadcast(self.new(old), self.new_dims(old.dims))
        for dim in filter(self.is_padded, old.dims):
            exact = self.dim_for(("printed", dim), self.size(dim), DimExpr)
            value = self.emit(ops.Slice(self.capacity(dim), exact), value)
        return value

    def leave(self, results: Sequence[Value]) -> list[Value]:
        entries = [self.status, *map(self.size, self._reported)]
        cells = DimExpr(len(entries), name="report")
        report = self.broadcast(entries[0], [cells])
        for cell, entry in enumerate(entries[1:], 1):
            is_own = self.emit(ops.Compare("eq"), self.emit(ops.Iota(cells)), self.constant(cell, "int32"))
            report = self.emit(ops.Select(), is_own, entry, report)
        return [*results, report]
