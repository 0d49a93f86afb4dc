"""Lets a function take and give packed rows as well as padded ones, so that one body serves both entry points.

A buffer over `[batch, time, ...]` gets a first axis of its own. If that is not as long as `batch`, it is one line that
holds the rows end to end. The outputs have the form of the inputs.
"""

from collections.abc import Sequence

from dimc.format.manifest import Signature
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.rewrite import Rewriter
from dimc.ir.types import TensorType
from dimc.passes.pack.decomposition import Decompose
from dimc.passes.pack.planning import plan


def repays_packed_rows(function: Block, signature: Signature) -> bool:
    """Whether an input is only read in packed form, or an output is computed in it."""
    if not signature.packable_inputs:
        return False
    function = Decompose(function).run()
    packed = plan(function)
    arguments = [function.arguments[position] for position in signature.packable_inputs]
    cuts = [user for argument in arguments for user in function.users[argument] if isinstance(user.op, ops.Slice)]
    outputs = [_unmasked(function.results[position]) for position in signature.packable_outputs]
    is_read_packed = any(all(user in packed for user in function.users[cut]) for cut in cuts)
    return is_read_packed or any(output in packed for output in outputs)


def accept_packed_rows(function: Block, signature: Signature) -> Block:
    return _AcceptPackedRows(function, signature).run()


def packed_flag(lines: DimExpr, batch: DimExpr) -> DimExpr:
    """1 if the rows are packed, and else 0. As a dim's size the host works it out, so it costs no dispatch."""
    return 1 - (1 - ((lines - batch) + (batch - lines)))


def _unmasked(result: Value) -> Value:
    """Return a result as it was before the function's exit zeroed its padding."""
    masked = result.operands[0] if isinstance(result.op, ops.Broadcast) else result
    return masked.operands[0] if isinstance(masked.op, ops.Mask) else result


class _AcceptPackedRows(Rewriter):
    """Rewrites a function so that it also takes packed rows.

    Only the function's entry sees a buffer's own extent: to check the lengths and the indices, and to cut it.
    """

    def __init__(self, old: Block, signature: Signature) -> None:
        super().__init__(old)
        self._signature = signature
        self._batch = old.arguments[signature.packable_inputs[0]].dims[0]
        self._lines = DimExpr(name=self._batch.name)
        # The argument with the rows' lengths, by a buffer's extent.
        self._lengths: dict[DimExpr, Value] = {}
        for position in signature.packable_inputs:
            number = signature.input_lengths.index(signature.inputs[position].dims[1])
            self._lengths[old.arguments[position].dims[1]] = old.arguments[len(signature.inputs) + number]

    def argument(self, type: TensorType) -> Value:
        is_packable = not self._lengths.keys().isdisjoint(type.dims)
        return super().argument(type.replace([self._batch], [self._lines]) if is_packable else type)

    def rewrite(self, value: Value) -> Value | None:
        op = value.op
        operands = [*map(self.new, value.operands)]
        if isinstance(op, ops.Length) and op.dim in self._lengths:
            return self.capacity(op.dim)
        extent = next((dim for operand in value.operands for dim in operand.dims if dim in self._lengths), None)
        if extent is None:
            return super().rewrite(value)
        if isinstance(op, ops.Slice):
            line = self.emit(ops.Iota(self._batch))  # A gather clamps it, to the one line of packed rows.
            column = self.binary("add", self.starts(extent), self.emit(ops.Iota(op.part)))
            return self.emit(ops.Gather((self._lines, extent), masked=False), operands[0], line, column)
        operands = [self.by_line(each) if each.dims == (self._batch,) else each for each in operands]
        return self.emit(op.map_dims(lambda dim: self._lines if dim == self._batch else dim), *operands)

    def either(self, if_packed: Value, if_padded: Value) -> Value:
        """Choose one of two integers, by whether the rows came packed."""
        return self.binary("add", if_padded, self.if_packed(self.binary("sub", if_packed, if_padded)))

    def if_packed(self, number: Value) -> Value:
        return self.binary("mul", number, self.emit(ops.Length(packed_flag(self._lines, self._batch))))

    def starts(self, extent: DimExpr) -> Value:
        """Where each row begins in its line."""
        lengths = self.new(self._lengths[extent])
        ends = self.emit(ops.Cumulate(self._batch), lengths)
        return self.either(self.binary("sub", ends, lengths), self.constant(0, "int32"))

    def capacity(self, extent: DimExpr) -> Value:
        """How long each row may be."""
        return self.binary("sub", self.emit(ops.Length(extent)), self.starts(extent))

    def by_line(self, lengths: Value) -> Value:
        """How much of each line is not padding."""
        own = self.emit(ops.Gather((self._batch,), masked=False), lengths, self.emit(ops.Iota(self._lines)))
        return self.either(self.constant(2**31 - 1, "int32"), own)

    def handed_on(self, values: Sequence[Value], control: Value | None) -> list[Value]:
        results = super().handed_on(values, control)
        if values is self.old.results:
            for position in self._signature.packable_outputs:
                results[position] = self.output(self.new(_unmasked(values[position])), values[position].dims)
        return results

    def output(self, source: Value, dims: tuple[DimExpr, ...]) -> Value:
        """Return an output in the form in which the inputs came: packed, or padded with zeros."""
        batch, time, *features = dims
        lengths = self.broadcast(self.emit(ops.Length(self.original(time))), [batch])
        total = self.emit(ops.Reduce("sum", (batch,)), lengths)
        longest = self.emit(ops.Reduce("max", (batch,)), lengths)
        size = self.binary("max", self.if_packed(total), self.binary("max", longest, 0))
        extent = self.dim_for("width", size, lambda: DimExpr(name=f"{time.name}_width"))

        column = self.emit(ops.Iota(extent))
        ends = self.emit(ops.Cumulate(batch), lengths)
        row = self.either(self.emit(ops.SearchSorted(batch), ends, column), self.emit(ops.Iota(self._lines)))
        row = self.broadcast(row, [self._lines, extent])
        of_row = ops.Gather((batch,), masked=False)
        start = self.either(self.emit(of_row, self.binary("sub", ends, lengths), row), self.constant(0, "int32"))
        position = self.broadcast(self.binary("sub", column, start), row.dims)
        found = self.emit(ops.Gather((batch, time), masked=False), source, row, position)
        is_timestep = self.emit(ops.Compare("lt"), position, self.emit(of_row, lengths, row))
        zeroed = self.emit(ops.Select(), is_timestep, found, self.constant(0, source.dtype))
        return self.broadcast(zeroed, [self._lines, extent, *features])
