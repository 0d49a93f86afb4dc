"""The kernel for a chain that gathers or has dynamic rows: rotary encodings, pooling, windows, and activations.

The result lies in the order of its leaves, or in that which its reader wants. Its last dim is the columns, and the
others are the rows. A thread has up to four columns of one row, and neighbouring threads have neighbouring columns:

    for each of the thread's columns: compute the element from the leaves of the chain, and store it
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from dimc.ir import ops
from dimc.ir.dims import DimExpr, unique
from dimc.ir.graph import Op, Value
from dimc.ir.kernels import Computes
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import view_of
from dimc.targets.gpu.launching import ceildiv
from dimc.targets.gpu.maps.chains import Chains, natural_order
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.elements import ElementKernel, Known
from dimc.targets.iree.lowering.functions import Lowering, LoweringRule

THREADS = 128
_MOST_ELEMENTS = 4  # The elements of one thread. They share the work on their row's indices.
_FEWEST_LANES = 16
_ENDS = (ops.Gather, ops.Merge, ops.Concat, ops.Reduce, ops.Unary, ops.Binary, ops.Select, ops.Cast)


def with_maps(rules: Mapping[type[Op], LoweringRule], computes: Computes) -> dict[type[Op], LoweringRule]:
    """Wrap the rules of the ops that can end a chain, so that they launch its kernel.

    IREE drops what they have written for its steps.
    """
    return {**rules, **{kind: partial(_lower, computes, rules[kind]) for kind in _ENDS}}


def _lower(computes: Computes, plainly: LoweringRule, low: Lowering, op: Op, value: Value) -> SsaTensor | None:
    chains = Chains.of(low, computes)
    inlined = chains.behind(low, value, value) if chains.ends_at(value) else set()
    is_flat = isinstance(op, ops.Merge) and view_of(low, value.operands[0]).is_flat(op.parts)
    moves_floats = isinstance(op, ops.Merge | ops.Concat) or any(
        isinstance(each.op, ops.Gather) and each.dtype == value.dtype for each in inlined
    )
    # Along a dynamic dim, IREE's neighbouring threads take different rows.
    has_rows = len(value.dims) > 1 and any(dim.is_dynamic() for dim in value.dims)
    if value not in inlined or is_flat or not (moves_floats or has_rows):
        return plainly(low, op, value)
    return MapKernel(low, "map", THREADS, inlined).launch(value, _order(low, value, inlined))


def _order(low: Lowering, value: Value, inlined: set[Value]) -> Sequence[DimExpr]:
    """Return the order of the result's dims that saves a transposition, if one would follow."""
    if value in low.body.returned:
        return value.dims
    natural = natural_order(low, value, inlined)
    match low.body.users[value]:
        case [Value(ops.Broadcast(dims)) as user] if user in low.body.returned and len(dims) == len(natural):
            return dims
        case [Value(ops.FusedLinear(dims=depth), (source, *_))] if source is value:
            return unique([*(dim for dim in natural if dim not in depth), *depth])
    return natural


class MapKernel(ElementKernel):
    """A kernel that maps the elements of one or more tensors. `workgroups` counts those given out so far."""

    workgroups: Size = 0

    def launch(self, value: Value, dims: Sequence[DimExpr]) -> SsaTensor:
        out = Strided.output(self.low.code, dims, value.dtype, *([dim] for dim in dims))
        # Padding may hold anything, unless a mask has filled it. The result of arithmetic is no mask.
        is_arithmetic = isinstance(value.op, ops.Unary | ops.Binary)
        true_rows = Strided.of_true_size(self.low, dims[:1]) if is_arithmetic else None
        for at, (element,) in self.elements([value], dims, true_rows):
            self.store(out, element, *map(at.__getitem__, dims))
        return self.dispatch(self.workgroups, out)

    def elements(
        self, values: Sequence[Value], dims: Sequence[DimExpr], true_rows: Strided | None = None
    ) -> Iterator[tuple[dict[DimExpr, Ssa], list[Ssa]]]:
        """Yield each of the thread's positions with the values' elements there, inside a branch that skips spare
        threads.

        Along the first dim, the positions from `true_rows` on are left out.
        """
        host = self.low.code
        *rows, columns = sorted(dims, key=lambda dim: dim.dimension != 1)
        count = min(max((columns.dimension or THREADS) // _FEWEST_LANES, 1), _MOST_ELEMENTS)
        lanes = ceildiv(host.extent(columns), count)
        threads = product(map(host.extent, rows)) * lanes
        number = (self.number - self.size(self.workgroups)) * THREADS + self.thread
        end = self.size(threads)
        if true_rows and rows[:1] == [dims[0]]:
            counted = self.load_count(true_rows, self.index(self.extent(dims[0])), 0)
            end = counted * product(map(self.extent, rows[1:])) * self.size(lanes)
        with self.when(number.compare("ge", 0) & number.compare("lt", end)):
            row = self.position(number // self.size(lanes), rows)
            own = [number % self.size(lanes) + self.size(lanes) * each for each in range(count)]
            places = [{**row, columns: self.clamped(column, columns)} for column in own]
            known: Known = {}
            elements = [[self.element(each, at, known) for each in values] for at in places]
            for column, at, element in zip(own, places, elements, strict=True):
                with self.when(column.compare("lt", self.extent(columns))):
                    yield at, element
        self.workgroups += ceildiv(threads, THREADS)
