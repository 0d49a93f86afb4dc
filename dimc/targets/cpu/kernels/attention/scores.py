"""Attention's score function and its range of keys, as the kernels read them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dimc.format.dtypes import HALVES
from dimc.ir.graph import Block, Value
from dimc.targets.common.emit.code import Size, Ssa, listed
from dimc.targets.common.emit.mlir_types import vector
from dimc.targets.common.regions import apply_region
from dimc.targets.common.views import View, view_of
from dimc.targets.cpu.kernels.functions import FUNCTIONS
from dimc.targets.cpu.kernels.kernel import Memory
from dimc.targets.iree.lowering.functions import Lowering


def captured_view(low: Lowering, value: Value) -> View:
    view = view_of(low, value)
    return replace(view, tensor=low.code.convert(view.tensor, "float32")) if value.dtype in HALVES else view


@dataclass(frozen=True)
class ByPosition:
    """One head's part of one row of a tensor, addressed by query and key. An axis that it lacks has the stride 0."""

    memory: Memory
    query_stride: Size
    key_stride: Size

    def load(self, queries: Sequence[Size], key: Size) -> Ssa:
        """Load one key's elements with a lane for each query, or a scalar if they do not depend on the query."""
        return self._lanes(self.memory + key * self.key_stride, queries, self.query_stride)

    def load_keys(self, query: Size, keys: Sequence[Size]) -> Ssa:
        """Load one query's elements with a lane for each key, or a scalar if they do not depend on the key."""
        return self._lanes(self.memory + query * self.query_stride, keys, self.key_stride)

    def _lanes(self, start: Memory, positions: Sequence[Size], stride: Size) -> Ssa:
        element = start.scalar() if stride == 0 else _vector_of([(start + at * stride).scalar() for at in positions])
        return element.compare("ne", 0) if self.memory.dtype == "bool" else element

    def bound(self, query: Size) -> Ssa:
        return (self.memory + query * self.query_stride).scalar().max(0).to_index()


@dataclass(frozen=True)
class ScoreFunction:
    region: Block
    captured: Sequence[ByPosition]

    def for_queries(self, queries: Sequence[Size]) -> Callable[[Ssa, Ssa, Sequence[Ssa]], Ssa]:
        """Return the score function for a vector of queries. It takes the product, the key and any relative term.

        What is the same for all keys is loaded now, outside their loop.
        """
        fixed = [each.load(queries, 0) if each.key_stride == 0 else None for each in self.captured]

        def score(product: Ssa, key: Ssa, relative: Sequence[Ssa]) -> Ssa:
            captured = [known or each.load(queries, key) for each, known in zip(self.captured, fixed, strict=True)]
            return apply_region(key.code, self.region, [product, key.to_int32(), *relative, *captured], FUNCTIONS)

        return score

    def for_keys(self, products: Ssa, query: Size, keys: Sequence[Ssa]) -> Ssa:
        """One query's scores, with a lane for each key."""
        positions = _vector_of([key.to_int32() for key in keys])
        captured = [each.load_keys(query, keys) for each in self.captured]
        scores = apply_region(products.code, self.region, [products, positions, *captured], FUNCTIONS)
        return scores.spread(products.type)


def larger(score: Ssa, best: Ssa) -> Ssa:
    return score.compare("gt", best).select(score, best)


def _vector_of(lanes: Sequence[Ssa]) -> Ssa:
    type = vector(len(lanes), lanes[0].element)
    return lanes[0].code.value(f"vector.from_elements {listed(lanes)} : {type}", type)
