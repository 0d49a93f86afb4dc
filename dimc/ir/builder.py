"""Builds a block value by value, with common subexpressions shared and dead code left out."""

from collections.abc import Iterable, Sequence

from dimc.errors import DimcError
from dimc.ir import ops
from dimc.ir.dims import Dim, Root, with_outer_dims
from dimc.ir.evaluate import Evaluator
from dimc.ir.graph import Argument, Block, Location, Op, Value
from dimc.ir.types import Literal, Named, Scalar, TensorType


class Builder:
    def __init__(self) -> None:
        self.location: Location | None = None
        self._arguments: list[Value] = []
        self._values: list[Value] = []
        self._known: dict[tuple[Op, tuple[Value, ...]], Value] = {}
        # What gives each dynamic root its lengths: a `Bind`, or the first argument that holds it.
        self._binders: dict[Root, Value] = {}
        self._originals: dict[Dim, Dim] = {}

    def argument(self, type: TensorType) -> Value:
        value = Value(Argument(), (), type, self.location)
        for dim in type.dims:
            if dim.is_dynamic():
                if dim.root is None or dim.over:
                    raise DimcError(f"an argument's shape cannot give {dim} its lengths")
                self._binders.setdefault(dim.root, value)
        self._arguments.append(value)
        return value

    def emit(self, op: Op, *operands: Value) -> Value:
        if not op.is_effect and (known := self._known.get((op, operands))):
            return known
        value = Value(op, operands, op.infer([operand.type for operand in operands]), self.location)
        if folded := self._fold(value):
            return folded
        if isinstance(op, ops.Bind) and op.dim.root:
            if op.dim.root in self._binders:
                raise DimcError(f"dim {op.dim} has its lengths already")
            self._binders[op.dim.root] = value
            if isinstance(source := operands[0].op, ops.Length):
                self._originals[op.dim] = self.original(source.dim)
        self.require_bound(op.named_dims())
        self._values.append(value)
        self._known[op, operands] = value
        return value

    def _fold(self, value: Value) -> Value | None:
        """Arithmetic on scalar constants and idle broadcasts would only hide patterns from the passes."""
        if isinstance(value.op, ops.Broadcast) and value.dims == value.operands[0].dims:
            return value.operands[0]
        scalars = [operand.op.value for operand in value.operands if isinstance(operand.op, ops.Constant)]
        if isinstance(value.op, ops.Elementwise) and not value.dims and len(scalars) == len(value.operands):
            result = Evaluator({}).apply(value.op, [Named(scalar.array, ()) for scalar in scalars])
            return self.emit(ops.Constant(Literal.of(result.array, value.dtype)))
        return None

    def finish(self, results: Sequence[Value]) -> Block:
        live = {*results, *(value for value in self._values if value.op.is_effect)}
        for value in reversed(self._values):
            if value in live:
                live.update(value.operands)
                live.update(self._binders[root] for root in _dynamic_roots(value.op.named_dims()))
        return Block(tuple(self._arguments), tuple(value for value in self._values if value in live), tuple(results))

    def is_bound(self, dim: Dim) -> bool:
        return all(root in self._binders for root in _dynamic_roots([dim]))

    def require_bound(self, dims: Iterable[Dim]) -> None:
        for root in _dynamic_roots(dims):
            if root not in self._binders:
                raise DimcError(
                    f"dim {root.name} has no lengths in this function: a dynamic dim gets them from an input that "
                    "holds it, from Dim(lengths), or as the out_dim of replace_dim"
                )

    def bound_lengths(self, root: Root) -> Value | None:
        """The tensor that a root was bound to; None if it is static or takes its size from an argument."""
        binder = self._binders.get(root)
        return binder.operands[0] if binder and binder.operands else None

    def original(self, dim: Dim) -> Dim:
        """The dim that `dim` is an alias of, or else itself. Dims with one original have the same lengths."""
        return self._originals.get(dim, dim)

    def constant(self, value: Scalar, dtype: str) -> Value:
        return self.emit(ops.Constant(Literal.of(value, dtype)))

    def binary(self, kind: str, left: Value, right: Value | Scalar) -> Value:
        return self.emit(
            ops.Binary(kind), left, right if isinstance(right, Value) else self.constant(right, left.dtype)
        )

    def broadcast(self, value: Value, dims: Sequence[Dim]) -> Value:
        return self.emit(ops.Broadcast(tuple(dims)), value)

    def mask(self, value: Value, dim: Dim, fill: Scalar) -> Value:
        value = self.broadcast(value, with_outer_dims(value.dims, of=[dim]))
        return self.emit(ops.Mask(dim), value, self.constant(fill, value.dtype))


def _dynamic_roots(dims: Iterable[Dim]) -> list[Root]:
    return [root for dim in dims for root in dim.roots if root.size is None]
