"""Keeps attention's weights out of memory where more than one sum reads them, as its gradients and dropout do.

Each such sum becomes an op that computes the scores again, and makes weights of them with the softmax's statistics.
This is FlashAttention's backward pass. It is found from the ops alone, so it holds for any score function.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import DimExpr, with_outer_dims
from dimc.ir.graph import Block, Value, postorder
from dimc.ir.kernels import KernelTable, computes
from dimc.ir.ops.attention import SECOND
from dimc.ir.ops.contraction import PRECISIONS
from dimc.ir.patterns import is_cached, softmax_steps
from dimc.ir.types import TensorType
from dimc.passes.fuse.attention import queries_and_batch
from dimc.passes.fuse.fusion import Fusion, Refusal
from dimc.passes.fuse.groups import is_scalar_constant
from dimc.passes.fuse.positions import is_key_position, key_range
from dimc.passes.fuse.scores import Scores, is_plain_product

_STATISTICS = DimExpr(2, name="statistics")
_ONE = DimExpr(1, name="one")
_NUMBER = TensorType((), "float32")
_POSITION = TensorType((), "int32")


@dataclass(frozen=True)
class _Softmax:
    """A softmax that was matched.

    The `weights` are the softmax of the `scores`, which are an elementwise function of the `product`.
    """

    function: Block
    steps: Sequence[Value]
    product: Value
    queries: DimExpr
    keys: DimExpr
    batch: tuple[DimExpr, ...]

    @classmethod
    def of(cls, function: Block, weights: Value) -> "_Softmax | None":
        steps = softmax_steps(weights)
        if not steps or weights.dtype != "float32" or any(dim.dimension == 0 for dim in weights.dims):
            return None
        (keys,) = steps[1].op.named_dims()
        scores = Scores.behind(function, steps[-1], keys)
        if not scores or any(keys in dim.over for dim in weights.dims):
            return None
        query, key = sorted(scores.product.operands, key=lambda each: keys in each.dims)
        found = None if is_cached(key) else queries_and_batch(query, key, key, keys, *scores.product.op.named_dims())
        return cls(function, steps, scores.product, found[0], keys, found[1]) if found else None

    @property
    def weights(self) -> Value:
        return self.steps[0]

    @property
    def scores(self) -> Value:
        return self.steps[-1]

    def is_pairwise(self, value: Value) -> bool:
        return self.queries in value.dims and self.keys in value.dims

    def is_step(self, value: Value) -> bool:
        is_within = self.is_pairwise(value) and set(value.dims) <= set(self.weights.dims)
        return is_within and isinstance(value.op, ops.Elementwise | ops.Broadcast)

    def is_given(self, value: Value) -> bool:
        """Whether a kernel knows the value without loading it."""
        return is_scalar_constant(value) or is_key_position(value, self.keys) or is_key_position(value, self.queries)

    @cached_property
    def following(self) -> dict[Value, None]:
        """The product, and the elementwise ops that depend on it."""
        found = {self.product: None}
        pending = [self.product]
        while pending:
            later = [each for each in self.function.users[pending.pop()] if self.is_step(each) and each not in found]
            found |= dict.fromkeys(later)
            pending += later
        return found

    @cached_property
    def readers(self) -> list[Value]:
        """The ops that read a value in `following`, apart from the softmax's own steps."""
        users = dict.fromkeys(user for each in self.following for user in self.function.users[each])
        return [each for each in users if each not in self.following and each not in self.steps]

    @cached_property
    def forward(self) -> Value | None:
        """The reader that is plain attention, and has a kernel of its own."""
        plain = (each for each in self.readers if isinstance(each.op, ops.Dot) and each.op.dims == (self.keys,))
        return next((each for each in plain if self.weights in each.operands), None)

    def why_stored(self) -> str | None:
        inner = self.steps[1:-1]
        if any(user not in self.steps for each in inner for user in self.function.users[each]):
            return "a part of its softmax is used elsewhere"
        if any(each in self.function.returned for each in (*self.following, *inner)):
            return "its weights are a result"
        return None if all(map(self.is_sum, self.readers)) else "its weights are used elsewhere too"

    def is_sum(self, reader: Value) -> bool:
        """Whether it sums along either the keys or the queries, with any values that have features of their own."""
        match reader.op:
            case ops.Reduce("sum", dims) | ops.Dot(dims) if (self.keys in dims) != (self.queries in dims):
                others = [each for each in reader.operands if not self.is_pairwise(each)]
                features = [each.type.without(self.weights.dims) for each in others]
                is_plain = all(len(each) == 1 and each[0].dimension for each in features)
                is_within = set(dims) <= set(self.weights.dims) and all(set(dims) <= set(each.dims) for each in others)
                return is_plain and is_within and len(others) == len(reader.operands) - 1 and reader.dtype == "float32"
        return False

    def vanishes(self, value: Value) -> bool:
        """Whether the value is 0 wherever the weights are."""
        match value.op if value in self.following and value is not self.weights else None:
            case ops.Binary("mul" | "scale"):
                return any(map(self.vanishes, value.operands))
            case ops.Binary("div") | ops.Unary("neg") | ops.Cast() | ops.Broadcast():
                return self.vanishes(value.operands[0])
            case ops.Binary("add" | "sub") | ops.Select():
                return all(map(self.vanishes, value.operands[-2:]))
        return value is self.weights or (isinstance(value.op, ops.Constant) and not value.op.value.array.any())


class FuseAttentionSums(Fusion):
    """Replaces each sum over a softmax's weights with an `AttentionSum`, except the one that is plain attention."""

    def __init__(self, old: Block, kernels: KernelTable, refusals: list[Refusal]) -> None:
        super().__init__(old, kernels, refusals)
        self._sums: dict[Value, _Softmax] = {}
        self._statistics: dict[Value, Value] = {}  # Ops with regions are never merged.
        for softmax in filter(None, (_Softmax.of(old, value) for value in old.walk())):
            if not softmax.why_stored():
                self._sums |= {each: softmax for each in softmax.readers if each is not softmax.forward}

    @staticmethod
    def may_change(function: Block) -> bool:
        readers = (function.users[value] for value in function.walk() if softmax_steps(value))
        return any(len(each) != 1 or not isinstance(each[0].op, ops.Dot) for each in readers)

    def rewrite(self, value: Value) -> Value | None:
        if not (softmax := self._sums.get(value)):
            return super().rewrite(value)
        outcome = self._by_features(softmax, value) or self._sum(softmax, value)
        if isinstance(outcome, Value):
            return outcome
        self.note(value, "sum over attention's weights", outcome)
        return super().rewrite(value)

    def _by_features(self, softmax: _Softmax, reader: Value) -> Value | None:
        """Rewrite the sum of `(g . value) * weights` over the keys, in a softmax's gradient, as `g . (weights .
        value)`.
        """
        forward = softmax.forward
        match reader:
            case Value(ops.Reduce(_, (keys,)), (Value(ops.Binary("scale"), (Value(ops.Dot()) as second, weights)),)):
                if (
                    not forward
                    or forward not in self.replacements
                    or (keys, weights) != (softmax.keys, softmax.weights)
                ):
                    return None
                assert isinstance(second.op, ops.Dot)
                match [each for each in second.operands if each not in forward.operands]:
                    case [g] if set(g.dims) == set(forward.dims) and set(second.dims) == set(weights.dims):
                        rounded = self.cast(self.cast(self.new(g), second.op.operand_type), "float32")
                        return self.emit(
                            ops.Reduce("sum", second.op.dims), self.binary("scale", rounded, self.new(forward))
                        )
        return None

    def _sum(self, softmax: _Softmax, reader: Value) -> Value | str:
        summed = reader.op.named_dims()
        keys = softmax.keys if softmax.keys in summed else softmax.queries
        weight, *others = sorted(reader.operands, key=softmax.is_pairwise, reverse=True)
        if others:
            value = self.new(others[0])
        else:
            value = self.broadcast(self.constant(1, "float32"), [*softmax.batch, keys, _ONE])
        precision = reader.op.operand_type if isinstance(reader.op, ops.Dot) else "float32"
        total = self._kernel(softmax, weight, keys, value, precision)
        rest = tuple(dim for dim in (*summed, *([] if others else [_ONE])) if dim != keys)
        return self.emit(ops.Reduce("sum", rest), total) if rest and isinstance(total, Value) else total

    def _statistics_of(self, softmax: _Softmax) -> list[Value] | str:
        """Each query's largest score, and the factor of its weights."""
        known = self._statistics.get(softmax.weights)
        if not known or not self.is_visible(known):
            outcome = self._kernel(softmax, softmax.scores, softmax.keys, None, None)
            if isinstance(outcome, str):
                return outcome
            known = outcome
            self._statistics[softmax.weights] = known
        return [self.emit(ops.Gather((_STATISTICS,)), known, self.constant(at, "int32")) for at in range(2)]

    def _kernel(
        self, softmax: _Softmax, weight: Value, keys: DimExpr, value: Value | None, precision: str | None
    ) -> Value | str:
        """The sum of `weight * value` along `keys`, or without a value the statistics of the scores `weight`."""
        queries = softmax.queries if keys == softmax.keys else softmax.keys
        inlined, seconds = _inlined(softmax, weight, lambda step: computes(self.kernels, ops.AttentionSum, step))
        products = [softmax.product, *seconds]
        precisions = {*(each.op.operand_type for each in products if isinstance(each.op, ops.Dot)), precision} - {None}
        if inlined is None or len(seconds) > 1 or weight.dtype != "float32":
            return "no kernel of the target computes every step of its weights"
        if len(precisions) > 1 or (operand_type := precisions.pop()) not in PRECISIONS:
            return "its contractions differ in precision"
        statistics = self._statistics_of(softmax) if softmax.weights in inlined else []
        if isinstance(statistics, str):
            return statistics
        score, captured = _Region(self, softmax, (keys, queries), seconds, inlined, statistics).of(weight)

        named: dict[str, Value] = {}
        for names, product in zip((("query", "key"), SECOND), products, strict=False):
            factors = map(self.new, sorted(product.operands, key=lambda each: keys in each.dims))
            named |= dict(zip(names, factors, strict=True))
        named |= {"value": value} if value else {}
        named = {name: self.broadcast(each, with_outer_dims(each.dims)) for name, each in named.items()}
        if not value or softmax.vanishes(weight):
            named |= key_range(self, softmax.scores, keys)
        (key_dim,), *second_dim = (each.op.named_dims() for each in products)
        (value_dim,) = value.type.without(softmax.weights.dims) if value else [_STATISTICS]
        fields = keys, key_dim, value_dim, 1.0, score, tuple(named), queries, (), softmax.batch
        op = ops.AttentionSum(*fields, second_dim=tuple(dim for (dim,) in second_dim), operand_type=str(operand_type))
        operands = [*named.values(), *captured]
        # A tensor that is both the key and the value is one buffer.
        return self.refusal(op, [*dict.fromkeys(operands)]) or self.emit(op, *operands)


def _inlined(
    softmax: _Softmax, weight: Value, is_computed: Callable[[Value], bool]
) -> tuple[list[Value] | None, list[Value]]:
    """The steps to `weight` that a kernel has to compute or that save a pairwise tensor, and any further products."""

    def sources(value: Value) -> Sequence[Value]:
        if value is softmax.weights:
            return [softmax.scores]
        is_open = softmax.is_step(value) or is_of_positions(value)
        return (
            [each for each in value.operands if softmax.is_pairwise(each) or is_of_positions(each)] if is_open else ()
        )

    @cache
    def is_of_positions(value: Value) -> bool:
        is_arithmetic = isinstance(value.op, ops.Elementwise) and value.dtype == "int32" and is_computed(value)
        return is_arithmetic and all(softmax.is_given(each) or is_of_positions(each) for each in value.operands)

    def is_product(value: Value) -> bool:
        is_whole = set(value.dims) == set(softmax.weights.dims)
        return is_whole and is_plain_product(value, softmax.keys) and is_plain_product(value, softmax.queries)

    order = postorder(weight, sources)
    products = [*filter(is_product, order)]
    free = {*products}
    needed = {*products}
    for step in (each for each in order if softmax.is_step(each) or is_of_positions(each)):
        if not needed.isdisjoint(sources(step)):
            needed.add(step)
        if (isinstance(step.op, ops.Broadcast) or is_computed(step)) and (step in needed or free >= {*sources(step)}):
            free.add(step)
    steps = [each for each in order if each in free and each not in products]
    return steps if needed <= free else None, [each for each in products if each is not softmax.product]


class _Region(Builder):
    """Builds the score function of an attention sum."""

    def __init__(
        self,
        outer: Fusion,
        softmax: _Softmax,
        tokens: Sequence[DimExpr],
        seconds: Sequence[Value],
        inlined: Sequence[Value],
        statistics: Sequence[Value],
    ) -> None:
        """`tokens` are the op's keys and queries."""
        super().__init__()
        self._outer = outer
        self._softmax = softmax
        self._inlined = inlined
        self._statistics = statistics
        self._inside = {softmax.product: self.argument(_NUMBER)}
        self._positions = {dim: self.argument(_POSITION) for dim in tokens}
        self._inside |= {each: self.argument(_NUMBER) for each in seconds}
        self._captured: dict[Value, Value] = {}

    def of(self, weight: Value) -> tuple[Block, list[Value]]:
        """The region, and the values of the new function that it captures."""
        for step in postorder(weight, self._sources):
            if step in self._inlined:
                self.location = step.location
                self._inside[step] = self._computed(step, [*map(self._read, self._sources(step))])
        return self.finish([self._read(weight)]), [*self._captured]

    def _sources(self, value: Value) -> Sequence[Value]:
        if value not in self._inlined:
            return ()
        return [self._softmax.scores] if value is self._softmax.weights else value.operands

    def _computed(self, step: Value, operands: Sequence[Value]) -> Value:
        if step is self._softmax.weights:
            largest, factor = map(self._capture, self._statistics)
            return self.binary("mul", self.emit(ops.Unary("exp"), self.binary("sub", operands[0], largest)), factor)
        return operands[0] if isinstance(step.op, ops.Broadcast) else self.emit(step.op, *operands)

    def _read(self, value: Value) -> Value:
        if is_scalar_constant(value):
            return self.emit(value.op)
        position = next((own for dim, own in self._positions.items() if is_key_position(value, dim)), None)
        return position or self._inside.get(value) or self._capture(self._outer.new(value))

    def _capture(self, value: Value) -> Value:
        if value not in self._captured:
            self._captured[value] = self.argument(TensorType((), value.dtype))
        return self._captured[value]
