"""Rewrites the planned values in packed form."""

from collections.abc import Mapping
from dataclasses import replace

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.ops.attention import PAGES, ROWS
from dimc.ir.patterns import is_cached, is_lookup, paged_timesteps
from dimc.ir.rewrite import Rewriter
from dimc.passes.pack.packing import RaggedAxes, packing_of
from dimc.passes.pack.planning import attention_axes, plan, reduced_axes
from dimc.passes.pack.running_sums import running_sum


class Pack(Rewriter):
    """Computes the values that `plan` chose on packed tokens, and converts between the two forms where they meet."""

    def __init__(self, old: Block) -> None:
        super().__init__(old)
        self._plan = plan(old)
        self._packed: dict[Value, Value] = {}

    def rewrite(self, value: Value) -> Value | None:
        op = value.op
        axes = self._plan.get(value)
        if axes is None:
            return self.unpacked(value)
        if isinstance(op, ops.Reduce) and reduced_axes(value) and axes.batch not in op.dims:
            return self.reduce_rows(op, value.operands[0], axes)
        if isinstance(op, ops.Dot | ops.Reduce | ops.Scatter | ops.Overwrite) and reduced_axes(value):
            op = replace(op, dims=(packing_of(self, axes).tokens, *(dim for dim in op.dims if dim not in axes)))
            return self.emit(op, *(self.packed(operand, axes) for operand in value.operands))
        if isinstance(op, ops.CachedAttention):
            self._packed[value] = self.paged_attention(op, value)
        elif isinstance(op, ops.Attention):
            self._packed[value] = self.attention(op, value)
        elif isinstance(op, ops.Gather) and not op.masked:
            self._packed[value] = self.gather(op, value, axes)
        elif op == ops.Cumulate(axes.time):
            self._packed[value] = running_sum(self, self.packed(value.operands[0], axes), axes, packing_of(self, axes))
        elif isinstance(op, ops.Rename) and op.new == axes.time:
            before = RaggedAxes(axes.batch, op.old)
            if packing_of(self, before) != packing_of(self, axes):
                return super().rewrite(value)
            self._packed[value] = self.packed(value.operands[0], before)
        else:
            if isinstance(op, ops.Broadcast):
                op = ops.Broadcast((packing_of(self, axes).tokens, *value.type.without(axes)))
            self._packed[value] = self.emit(op, *(self.packed(operand, axes) for operand in value.operands))
        return None

    def unpacked(self, value: Value) -> Value | None:
        """Rewrite an op whose result is not packed. A gather along packed rows still reads them where they lie."""
        if isinstance(op := value.op, ops.Attention):
            return self.lone_attention(op, value)
        if isinstance(op, ops.Gather) and not op.masked and value.operands[0] in self._packed:
            source, *indices = value.operands
            batch, time = self._plan[source]
            if time in op.axes:
                at = dict(zip(op.axes, map(self.new, indices), strict=True))
                at.setdefault(batch, self.emit(ops.Iota(batch)))
                return self.read_tokens(source, at)
        return super().rewrite(value)

    def reduce_rows(self, op: ops.Reduce, source: Value, axes: RaggedAxes) -> Value:
        packing = packing_of(self, axes)
        tokens = self.packed(source, axes)
        if others := tuple(dim for dim in op.dims if dim != axes.time):
            tokens = self.emit(ops.Reduce(op.kind, others), tokens)
        return self.emit(ops.SegmentReduce(op.kind, packing.tokens, axes.time), tokens, packing.starts, packing.counts)

    def new(self, value: Value) -> Value:
        if value not in self._packed:
            return super().new(value)
        packing = packing_of(self, self._plan[value])
        token = self.binary("add", packing.starts, self.emit(ops.Iota(self._plan[value].time)))
        return self.emit(ops.Gather((packing.tokens,), masked=False), self._packed[value], token)

    def packed(self, value: Value, axes: RaggedAxes) -> Value:
        if value in self._packed and self._plan[value] == axes:
            return self._packed[value]
        packing = packing_of(self, axes)
        indices = {
            dim: index for dim, index in zip(axes, (packing.row, packing.position), strict=True) if dim in value.dims
        }
        if not indices:
            return self.new(value)
        if isinstance(value.op, ops.Iota):
            return indices[value.op.dim]
        # Only the places of the timesteps or of the rows are repeated for each token.
        if is_cached(value) or (is_lookup(value) and indices.keys() <= set(value.operands[1].dims)):
            pool, places = value.operands
            return self.emit(value.op, self.new(pool), self.packed(places, axes))
        return self.emit(ops.Gather(tuple(indices), masked=False), self.new(value), *indices.values())

    def gather(self, op: ops.Gather, value: Value, axes: RaggedAxes) -> Value:
        """Pack a gather.

        Each token reads the source where it lies, packed or not. So windows over time need no padded copy.
        """
        (source, *indices) = value.operands
        packing = packing_of(self, axes)
        at = {
            dim: index for dim, index in zip(axes, (packing.row, packing.position), strict=True) if dim in source.dims
        }
        at |= {dim: self.packed(index, axes) for dim, index in zip(op.axes, indices, strict=True)}
        if source not in self._packed or not at.keys() >= set(self._plan[source]):
            return self.emit(ops.Gather(tuple(at), masked=False), self.new(source), *at.values())
        if self._plan[source] == axes and not set(axes) & set(op.axes):
            at = {dim: index for dim, index in at.items() if dim not in axes}
            return self.emit(ops.Gather(tuple(at), masked=False), self._packed[source], *at.values())
        return self.read_tokens(source, at)

    def read_tokens(self, source: Value, at: Mapping[DimExpr, Value]) -> Value:
        """Gather from a packed value. `at` has an index for its rows, one for its positions, and any for other dims."""
        axes = self._plan[source]
        packing = packing_of(self, axes)
        start = self.emit(ops.Gather((axes.batch,)), packing.starts, at[axes.batch])
        indices = {dim: index for dim, index in at.items() if dim not in axes}
        indices[packing.tokens] = self.binary("add", start, at[axes.time])
        return self.emit(ops.Gather(tuple(indices), masked=False), self._packed[source], *indices.values())

    def attention(self, op: ops.Attention, value: Value) -> Value:
        query_axes, key_axes = attention_axes(op)
        queries = packing_of(self, query_axes)
        keys = packing_of(self, key_axes)
        packed_along = dict.fromkeys(["query", "relative_query", "second_query"], query_axes)
        packed_along |= dict.fromkeys(["key", "value", "second_key"], key_axes)
        named = {
            name: self.packed(operand, packed_along[name]) if name in packed_along else self.new(operand)
            for name, operand in op.named(value.operands).items()
        }
        named |= zip(ROWS, (queries.starts, queries.counts, keys.starts, keys.counts), strict=True)
        return self.packed_attention(op, value, named, queries.tokens, keys.tokens)

    def paged_attention(self, op: ops.CachedAttention, value: Value) -> Value:
        """Pack attention over a paged cache.

        The keys and the values stay in their pools, so nothing says for each key where it lies.
        """
        axes, _ = attention_axes(op)
        queries = packing_of(self, axes)
        query, *factors = value.operands[: op.FACTOR_COUNT]
        keys, values = map(paged_timesteps, factors)
        assert keys and values
        named = {"query": self.packed(query, axes), "key": self.new(keys.pool), "value": self.new(values.pool)}
        named |= {name: self.new(each) for name, each in op.named(value.operands).items() if name not in named}
        start = self.broadcast(self.new(keys.start) if keys.start else self.constant(0, "int32"), [axes.batch])
        named |= zip(ROWS, (queries.starts, queries.counts, start, self.emit(ops.Length(op.keys))), strict=True)
        named |= zip(PAGES, map(self.new, (keys.pages, keys.columns)), strict=True)
        (timesteps,) = factors[0].op.named_dims()
        return self.packed_attention(op, value, named, queries.tokens, timesteps)

    def lone_attention(self, op: ops.Attention, value: Value) -> Value:
        """Pack attention that has no batch dim, as one row that is packed already."""
        one = [DimExpr(1, name="row")]
        start = self.broadcast(self.constant(0, "int32"), one)
        queries = self.broadcast(self.emit(ops.Length(op.queries)), one)
        keys = self.broadcast(self.emit(ops.Length(op.keys)), one)
        named = op.named([*map(self.new, value.operands)])
        named |= zip(ROWS, (start, queries, start, keys), strict=True)
        return self.packed_attention(op, value, named, op.queries, op.keys)

    def packed_attention(
        self, op: ops.Attention, value: Value, named: Mapping[str, Value], queries: DimExpr, keys: DimExpr
    ) -> Value:
        fields = op.attributes()
        fields.update(queries=queries, keys=keys, operand_names=tuple(named))
        del fields["batch"]
        packed = ops.PACKED_FORMS[type(op)](**fields, padded=(op.queries, op.keys))
        return self.emit(packed, *named.values(), *map(self.new, op.captured(value.operands)))
