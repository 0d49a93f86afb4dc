"""The NumPy backend. It runs ops as they are traced, and whole functions after any pass."""

from collections.abc import MutableMapping, Sequence

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array, numpy_dtype
from dimc.ir.dims import DimExpr, Root, with_outer_dims
from dimc.ir.graph import Block, Op, Value, padding_to_fill
from dimc.ir.ops import Binary, Control
from dimc.ir.types import Named, Scalar, TupleValue
from dimc.support.collectives import Rank


class Evaluator:
    """The state of one call: the values and lengths so far, and the parameters."""

    def __init__(self, parameters: MutableMapping[str, Array], rank: Rank | None = None) -> None:
        self.parameters = parameters
        self._rank = rank
        self.known: dict[Value, Named] = {}
        self.is_muted = False
        self.true_sizes: dict[DimExpr, int] = {}  # Only dims that are capacities have an entry.
        self._bound: dict[Root | None, Named] = {}
        self._extents: dict[DimExpr, int] = {}

    @property
    def rank(self) -> Rank:
        if not self._rank:
            raise DimcError("a sharded program runs only on a mesh")
        return self._rank

    def function(self, body: Block, arguments: Sequence[Array]) -> list[Array]:
        given = zip(arguments, body.arguments, strict=True)
        return self.arrays(body, [self.argument(array, argument.dims) for array, argument in given])

    def arrays(self, block: Block, arguments: Sequence[Named]) -> list[Array]:
        results = zip(self.block(block, arguments), block.results, strict=True)
        return [result.aligned(value.dims) for result, value in results]

    def argument(self, array: Array, dims: tuple[DimExpr, ...]) -> Named:
        """A function's argument. Its shape binds the dynamic dims that it is the first to hold."""
        for dim, size in zip(dims, array.shape, strict=True):
            if dim.is_dynamic() and dim.root not in self._bound:
                self.bind(dim, Named(np.array(size, np.int32), ()))
            if self.extent(dim) != size:
                raise DimcError(f"the arguments disagree about the size of {dim}")
        return Named(array, dims)

    def block(self, block: Block, arguments: Sequence[Named]) -> list[Named]:
        """Run a block. Its arguments may hold more dims than its types say: it is then parallel in those."""
        known = self.known
        known.update(zip(block.arguments, arguments, strict=True))
        for value in block.values:
            known[value] = self.apply(value.op, [known[operand] for operand in value.operands])
        return [known[result] for result in block.results]

    def apply(self, op: Op, operands: Sequence[Named]) -> Named:
        types = [operand.type for operand in operands]
        result = op.infer(types)
        if isinstance(op, Control):
            return TupleValue.of(op.run([operand.array for operand in operands], self))
        filled = []
        for operand, roles in zip(operands, op.roles(types), strict=True):
            for dim, fill in padding_to_fill(operand.type, roles):
                operand = self.masked(operand, dim, fill)
            filled.append(operand)
        with np.errstate(all="ignore"):  # Padding may hold anything.
            array = op.evaluate(filled, result, self)
            if array is None:
                return Named(np.zeros(()), ())
            return Named(np.asarray(array).astype(numpy_dtype(result.dtype), copy=False), result.dims)

    def bind(self, dim: DimExpr, lengths: Named) -> None:
        if dim.root in self._bound:  # In the next step of a loop.
            self._extents = {each: extent for each, extent in self._extents.items() if dim.root not in each.roots}
        self._bound[dim.root] = lengths

    def lengths(self, dim: DimExpr) -> Named:
        def number(size: int) -> Named:
            return Named(np.array(size, np.int32), ())

        lengths = dim.compute(
            lambda root: self._bound[root] if root.size is None else number(root.size),
            number,
            lambda kind, a, b: self.apply(Binary(kind), [a, b]),
        )
        return Named(lengths.aligned(dim.over), dim.over)

    def extent(self, dim: DimExpr) -> int:
        """The size of the dim's axis: for a ragged dim, its longest length."""
        if dim not in self._extents:
            lengths = self.lengths(dim)
            for outer in dim.over:
                lengths = self.masked(lengths, outer, 0)
            self._extents[dim] = int(lengths.array.max(initial=0))
        return self._extents[dim]

    def valid(self, dim: DimExpr) -> Named:
        """Which positions of the dim are not padding."""
        return Named(np.arange(self.extent(dim)) < self.lengths(dim).array[..., None], (*dim.over, dim))

    def masked(self, source: Named, dim: DimExpr, fill: Scalar | Array) -> Named:
        if not dim.over:
            return source
        dims = with_outer_dims(source.dims, of=[dim])
        filler = np.asarray(fill, source.array.dtype)
        return Named(np.where(self.valid(dim).aligned(dims), source.aligned(dims), filler), dims)
