"""Builds a block value by value. It shares subexpressions, hoists loop invariants, and drops dead code."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from dimc.errors import DimcError
from dimc.ir import ops
from dimc.ir.dims import DimExpr, Root, with_outer_dims
from dimc.ir.evaluate import Evaluator
from dimc.ir.graph import Argument, Block, Location, Op, Value
from dimc.ir.types import Literal, Named, Scalar, TensorType


@dataclass(eq=False)
class Scope:
    """A function or a region that is being built. What is defined or bound in it is not seen outside."""

    is_loop: bool = False
    arguments: list[Value] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    known: dict[tuple[Op, tuple[Value, ...]], Value] = field(default_factory=dict)
    # What gives each dynamic root its lengths: a `Bind`, or the first argument that holds it.
    binders: dict[Root, Value] = field(default_factory=dict)


class Builder:
    """Emits ops into a stack of scopes, which become a function and its regions."""

    def __init__(self) -> None:
        self.location: Location | None = None
        self._scopes = [Scope()]
        self._homes: dict[Value, Scope] = {}
        self._dims: dict[tuple[Hashable, Value], DimExpr] = {}

    def scope(self, *, is_loop: bool) -> Scope:
        return Scope(is_loop)

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        """Build in a region. It may be entered again until it is finished."""
        with self._among([*self._scopes, scope]):
            yield

    def before_region(self) -> AbstractContextManager[None]:
        """Build just outside of the current region."""
        return self._among(self._scopes[:-1])

    @contextmanager
    def _among(self, scopes: list[Scope]) -> Iterator[None]:
        before = self._scopes
        self._scopes = scopes
        try:
            yield
        finally:
            self._scopes = before

    def argument(self, type: TensorType) -> Value:
        value = Value(Argument(), (), type, self.location)
        scope = self._scopes[-1]
        for dim in type.dims:
            if dim.is_dynamic():
                if dim.root is None or dim.over:
                    raise DimcError(f"an argument's shape cannot give {dim} its lengths")
                scope.binders.setdefault(dim.root, value)
        scope.arguments.append(value)
        self._homes[value] = scope
        return value

    def emit(self, op: Op, *operands: Value) -> Value:
        """Add an op, unless an equal one exists or its result is known.

        It goes into the outermost scope that it can.
        """
        if not op.is_effect:
            for scope in self._scopes:
                if known := scope.known.get((op, operands)):
                    return known
        value = Value(op, operands, op.infer([operand.type for operand in operands]), self.location)
        if folded := self._constant_fold(value):
            return folded
        if isinstance(op, ops.Bind) and op.dim.root:
            if self._binder(op.dim.root):
                raise DimcError(f"dim {op.dim} has its lengths already")
            self._scopes[-1].binders[op.dim.root] = value
            self._homes[value] = self._scopes[-1]
        if named := op.named_dims():
            self.require_bound(named)
        home = self._place(value)
        self._homes[value] = home
        home.values.append(value)
        home.known[op, operands] = value
        return value

    @property
    def is_in_region(self) -> bool:
        return len(self._scopes) > 1

    def local_values(self) -> Sequence[Value]:
        """Return the values of the current scope so far."""
        return tuple(self._scopes[-1].values)

    def has_emitted(self, op: Op, *operands: Value) -> bool:
        return any((op, operands) in scope.known for scope in self._scopes)

    def _place(self, value: Value) -> Scope:
        """Return the outermost scope in which the value is the same in each step, for loop-invariant code motion."""
        if not self.is_in_region:
            for operand in value.operands:
                self._depth(operand)
            return self._scopes[0]
        needed = max(map(self._depth, self._needs(value)), default=0)
        # A widened weight outside its loop would be a second copy in memory.
        stays = value.op.is_effect or value.op.regions or (isinstance(value.op, ops.Cast) and value.dims)
        depth = len(self._scopes) - 1
        while not stays and depth > needed and self._scopes[depth].is_loop:
            depth -= 1
        return self._scopes[depth]

    def is_visible(self, value: Value) -> bool:
        """Whether the value lies in no region that has been finished."""
        return self._homes[value] in self._scopes

    def is_invariant(self, value: Value) -> bool:
        """Whether the value lies outside of all the loops that are being built."""
        return not any(scope.is_loop for scope in self._scopes[: self._depth(value) + 1])

    def _needs(self, value: Value) -> list[Value]:
        return [*value.operands, *filter(None, map(self._binder, _dynamic_roots(value.op.named_dims())))]

    def _depth(self, value: Value) -> int:
        home = self._homes.get(value, self._scopes[0])
        if home not in self._scopes:
            raise DimcError(f"this {value.type} was made inside a loop or a branch; return it from there to use it")
        return self._scopes.index(home)

    def _constant_fold(self, value: Value) -> Value | None:
        """Fold an op whose result is known.

        Arithmetic on scalar constants, idle broadcasts and settled choices would only hide patterns.
        """
        if isinstance(value.op, ops.Broadcast) and value.dims == value.operands[0].dims:
            self._depth(value.operands[0])
            return value.operands[0]
        match value:
            case Value(ops.Select(), (Value(ops.Constant(condition)) as flag, if_true, if_false)) if not flag.dims:
                if (chosen := if_true if condition.array else if_false).type == value.type:
                    self._depth(chosen)
                    return chosen
        if value.dims or not isinstance(value.op, ops.Elementwise):
            return None
        scalars = [operand.op.value for operand in value.operands if isinstance(operand.op, ops.Constant)]
        if len(scalars) == len(value.operands):
            result = Evaluator({}).apply(value.op, [Named(scalar.array, ()) for scalar in scalars])
            return self.emit(ops.Constant(Literal.of(result.array, value.dtype)))
        return None

    def finish(self, results: Sequence[Value]) -> Block:
        """Close the current scope, and return it as a block."""
        scope = self._scopes[-1]
        live = {*results, *(value for value in scope.values if value.op.is_effect)}
        for value in reversed(scope.values):
            if value in live:
                live.update(self._needs(value))
                for block in (block for region in value.op.regions for block in region.blocks):
                    live.update(block.results, *map(self._needs, block.values))
        return Block(tuple(scope.arguments), tuple(value for value in scope.values if value in live), tuple(results))

    def _binder(self, root: Root) -> Value | None:
        return next((scope.binders[root] for scope in self._scopes if root in scope.binders), None)

    def is_bound(self, dim: DimExpr) -> bool:
        return all(map(self._binder, _dynamic_roots([dim])))

    def require_bound(self, dims: Iterable[DimExpr]) -> None:
        for root in _dynamic_roots(dims):
            if not self._binder(root):
                raise DimcError(
                    f"dim {root.name} has no lengths here: a dynamic dim gets them from an input that holds it, from "
                    "Dim(lengths), or as the out_dim of replace_dim, and keeps them to the end of its loop or branch"
                )

    def dim_for(
        self, purpose: Hashable, lengths: Value, make: Callable[[], DimExpr], bind: type[ops.Bind] = ops.Bind
    ) -> DimExpr:
        """Return a fresh dim, bound wherever `lengths` can be seen. The same purpose and lengths give the same dim."""
        if (purpose, lengths) not in self._dims:
            self._dims[purpose, lengths] = make()
            with self._among(self._scopes[: self._depth(lengths) + 1]):
                self.emit(bind(self._dims[purpose, lengths]), lengths)
        return self._dims[purpose, lengths]

    def bound_lengths(self, root: Root) -> Value | None:
        """The tensor that a root was bound to; None if it is static or takes its size from an argument."""
        binder = self._binder(root)
        return binder.operands[0] if binder and binder.operands else None

    def original(self, dim: DimExpr) -> DimExpr:
        """The dim that `dim` is an alias of, or else itself. Dims with one original have the same lengths."""
        lengths = self.bound_lengths(dim.root) if dim.root else None
        return self.original(lengths.op.dim) if lengths and isinstance(lengths.op, ops.Length) else dim

    def constant(self, value: Scalar, dtype: str) -> Value:
        return self.emit(ops.Constant(Literal.of(value, dtype)))

    def binary(self, kind: str, left: Value, right: Value | Scalar) -> Value:
        return self.emit(
            ops.Binary(kind), left, right if isinstance(right, Value) else self.constant(right, left.dtype)
        )

    def cast(self, value: Value, dtype: str) -> Value:
        return value if value.dtype == dtype else self.emit(ops.Cast(dtype), value)

    def broadcast(self, value: Value, dims: Sequence[DimExpr]) -> Value:
        return self.emit(ops.Broadcast(tuple(dims)), value)

    def mask(self, value: Value, dim: DimExpr, fill: Scalar) -> Value:
        value = self.broadcast(value, with_outer_dims(value.dims, of=[dim]))
        return self.emit(ops.Mask(dim), value, self.constant(fill, value.dtype))


def _dynamic_roots(dims: Iterable[DimExpr]) -> list[Root]:
    return [root for dim in dims for root in dim.roots if root.size is None]
