"""A typed builder of StableHLO text, on tensors whose axes are dims.

Along each dim a buffer has a capacity, which follows from the shapes of the function's arguments. So a consumer can
refine it to a number. A static dim of size 0 has one element, of garbage.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dimc.format.dtypes import FLOAT8, Array, numpy_dtype
from dimc.ir.dims import DimExpr, unique
from dimc.ir.formulas import Bound, Formula, Variable
from dimc.ir.types import MLIR_ELEMENTS, Scalar
from dimc.targets.common.emit.code import listed

Dims = Sequence[DimExpr]
OP_NAMES = {
    "sum": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "rem": "remainder",
    "pow": "power",
    "max": "maximum",
    "min": "minimum",
    "neg": "negate",
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "log1p": "log_plus_one",
    "sin": "sine",
    "cos": "cosine",
    "round": "round_nearest_even",
}
_ELEMENTS = MLIR_ELEMENTS | {"uint32": "ui32", FLOAT8: "f8E4M3FN"}
_ONE = DimExpr(1)


@dataclass(frozen=True)
class HloTensor:
    """A value in the StableHLO text, with a dim and a capacity for each axis."""

    name: str
    dims: tuple[DimExpr, ...]
    capacities: tuple[Bound, ...]
    dtype: str
    # What it was resized from. Resizing that instead lets a loop's buffer go through a step without a copy.
    source: HloTensor | None = None

    @property
    def type(self) -> str:
        axes = "".join(f"{each}x" if isinstance(each, int) else "?x" for each in self.capacities)
        return f"tensor<{axes}{_ELEMENTS[self.dtype]}>"

    @property
    def is_static(self) -> bool:
        return all(isinstance(each, int) for each in self.capacities)

    def axes(self, dims: Iterable[DimExpr]) -> list[int]:
        return [self.dims.index(dim) for dim in dims]

    def without(self, dims: Dims) -> list[DimExpr]:
        return [dim for dim in self.dims if dim not in dims]


HloOperand = HloTensor | Scalar
HloRegion = Callable[..., Sequence[HloTensor]]


def integers(numbers: Iterable[object]) -> str:
    text = listed(numbers)
    return f"array<i64: {text}>" if text else "array<i64>"


class HloBuilder:
    """Builds the body of one function. Constants and shapes go into its prologue, where every region sees them."""

    def __init__(self) -> None:
        self.capacities: dict[DimExpr, Bound] = {}  # Only the dynamic dims have an entry.
        # The argument and the axis whose extent each variable is.
        self.variables: dict[Variable, Callable[[], tuple[HloTensor, int]]] = {}
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._hoisted: dict[Hashable, HloTensor] = {}
        self._numbers = itertools.count()

    @property
    def lines(self) -> list[str]:
        return [*self._prologue, *self._lines]

    def capacity(self, dim: DimExpr) -> Bound:
        return max(dim.size, 1) if dim.is_static() else self.capacities[dim]

    def size(self, dim: DimExpr) -> HloTensor:
        """Return a dim's size as an int32 scalar. A dynamic dim's size is its capacity."""
        if dim.is_static():
            return self.constant(dim.size, "int32")
        return self.reshape(self.convert(self.map("min", self.extent(self.capacity(dim)), 2**31 - 1), "int32"), [])

    def fresh(self, dims: Dims, dtype: str, capacities: Sequence[Bound] | None = None) -> HloTensor:
        """Return a new name for a tensor that is yet to be defined."""
        own = map(self.capacity, dims) if capacities is None else capacities
        return HloTensor(f"%v{next(self._numbers)}", tuple(dims), tuple(own), dtype)

    def like(self, tensor: HloTensor, dtype: str | None = None) -> HloTensor:
        return self.fresh(tensor.dims, dtype or tensor.dtype, tensor.capacities)

    def emit_all(
        self,
        name: str,
        operands: Sequence[HloTensor],
        results: Sequence[HloTensor],
        regions: Sequence[str] = (),
        /,
        **attributes: object,
    ) -> Sequence[HloTensor]:
        defined = f"{listed(each.name for each in results)} = " if results else ""
        nested = f" ({listed(regions)})" if regions else ""
        named = listed(f"{key} = {value}" for key, value in attributes.items())
        types = f"({listed(each.type for each in operands)}) -> ({listed(each.type for each in results)})"
        used = listed(each.name for each in operands)
        self._lines.append(f'{defined}"stablehlo.{name}"({used}){nested} {{{named}}} : {types}')
        return results

    def emit(
        self, name: str, operands: Sequence[HloTensor], result: HloTensor, /, *regions: str, **attributes: object
    ) -> HloTensor:
        return self.emit_all(name, operands, [result], regions, **attributes)[0]

    def region(self, like: Sequence[HloTensor], build: HloRegion) -> str:
        arguments = [*map(self.like, like)]
        outer = self._lines
        self._lines = [f"^entry({listed(f'{each.name}: {each.type}' for each in arguments)}):"]
        self.emit_all("return", build(*arguments), [])
        text = "\n".join(["{", *self._lines, "}"])
        self._lines = outer
        return text

    def loop(
        self, first: Sequence[HloTensor], goes_on: Callable[..., HloTensor], step: HloRegion, **attributes: object
    ) -> list[HloTensor]:
        regions = [self.region(first, lambda *state: [goes_on(*state)]), self.region(first, step)]
        return [*self.emit_all("while", first, [*map(self.like, first)], regions, **attributes)]

    def combiner(self, kind: str, dtype: str) -> str:
        """The region of a reduction."""
        return self.region([self.fresh([], dtype)] * 2, lambda a, b: [self.map(kind, a, b)])

    def _hoist(self, key: Hashable, build: Callable[[], HloTensor]) -> HloTensor:
        if key not in self._hoisted:
            outer = self._lines
            self._lines = self._prologue
            self._hoisted[key] = build()
            self._lines = outer
        return self._hoisted[key]

    def constant(self, value: Array | Scalar, dtype: str, dims: Dims = ()) -> HloTensor:
        array = np.asarray(value, numpy_dtype(dtype))

        def build() -> HloTensor:
            result = self.fresh(dims, dtype)
            text = str(array.tolist()).lower() if dtype == "bool" else f'"0x{array.tobytes().hex()}"'
            return self.emit("constant", [], result, value=f"dense<{text}> : {result.type}")

        return self._hoist((array.tobytes(), dtype, tuple(dims)), build)

    def extent(self, bound: Bound) -> HloTensor:
        """A bound's value, as a vector of one int64."""

        def build() -> HloTensor:
            if isinstance(bound, Formula):
                return self.map(bound.kind, self.extent(bound.left), self.extent(bound.right))
            if not isinstance(bound, Variable):
                return self.constant(np.array([bound]), "int64", [_ONE])
            argument, axis = self.variables[bound]()
            size = self.emit("get_dimension_size", [argument], self.fresh([], "int32"), dimension=axis)
            return self.reshape(self.convert(size, "int64"), [_ONE])

        return self._hoist(("extent", bound), build)

    def shape(self, bounds: Sequence[Bound]) -> HloTensor:
        def build() -> HloTensor:
            result = self.fresh([DimExpr(len(bounds))], "int64")
            return self.emit("concatenate", [*map(self.extent, bounds)], result, dimension=0)

        return self._hoist(("shape", *bounds), build)

    def arrange(self, tensor: HloTensor, dims: Dims) -> HloTensor:
        """Return the tensor with exactly these dims in this order, repeated along those that it lacks."""
        if tensor.dims == tuple(dims):
            return tensor
        result = self.fresh(dims, tensor.dtype)
        if len(dims) == len(tensor.dims):
            return self.emit("transpose", [tensor], result, permutation=integers(tensor.axes(dims)))
        axes = integers(result.axes(tensor.dims))
        if result.is_static:
            return self.emit("broadcast_in_dim", [tensor], result, broadcast_dimensions=axes)
        shape = self.shape(result.capacities)
        return self.emit("dynamic_broadcast_in_dim", [tensor, shape], result, broadcast_dimensions=axes)

    def full(self, value: Scalar, dtype: str, dims: Dims) -> HloTensor:
        return self.arrange(self.constant(value, dtype), dims)

    def reshape(self, tensor: HloTensor, dims: Dims) -> HloTensor:
        result = self.fresh(dims, tensor.dtype)
        if result.is_static:
            return self.emit("reshape", [tensor], result)
        return self.emit("dynamic_reshape", [tensor, self.shape(result.capacities)], result)

    def resize(self, tensor: HloTensor, dims: Dims, capacities: Sequence[Bound] | None = None) -> HloTensor:
        """The same axes under other dims, each cut or padded at its end."""
        source = tensor.source or tensor
        result = self.fresh(dims, tensor.dtype, capacities)
        for ready in (tensor, source):
            if ready.capacities == result.capacities:
                return replace(ready, dims=result.dims)
        return replace(self.window(source, [0] * len(dims), result), source=source)

    def window(self, tensor: HloTensor, starts: Sequence[int], result: HloTensor) -> HloTensor:
        """Define `result` as the elements from `starts` on. It may reach beyond the tensor's end."""
        skipped = self.shape([-start for start in starts])

        def difference() -> HloTensor:
            wanted = self.shape(result.capacities)
            missing = self.emit("subtract", [wanted, self.shape(tensor.capacities)], self.like(wanted))
            return self.emit("subtract", [missing, skipped], self.like(wanted))

        added = self._hoist((tensor.capacities, tuple(starts), result.capacities), difference)
        operands = [tensor, self.constant(0, tensor.dtype), skipped, added, self.shape([0] * len(starts))]
        return self.emit("dynamic_pad", operands, result)

    def rename(self, tensor: HloTensor, renamed: Mapping[DimExpr, DimExpr]) -> HloTensor:
        return self.resize(tensor, [renamed.get(dim, dim) for dim in tensor.dims])

    def iota(self, dim: DimExpr) -> HloTensor:
        result = self.fresh([dim], "int32")
        if result.is_static:
            return self.emit("iota", [], result, iota_dimension=0)
        return self.emit("dynamic_iota", [self.shape(result.capacities)], result, iota_dimension=0)

    def aligned(self, *operands: HloOperand) -> list[HloTensor]:
        """Broadcast the operands to the same dims. A number takes the type of the last tensor."""
        tensors = [each for each in operands if isinstance(each, HloTensor)]
        dims = unique(dim for each in sorted(tensors, key=lambda each: -len(each.dims)) for dim in each.dims)
        return [
            self.arrange(each, dims) if isinstance(each, HloTensor) else self.full(each, tensors[-1].dtype, dims)
            for each in operands
        ]

    def map(self, kind: str, *operands: HloOperand) -> HloTensor:
        tensors = self.aligned(*operands)
        return self.emit(OP_NAMES.get(kind, kind), tensors, self.like(tensors[-1]))

    def compare(self, kind: str, left: HloOperand, right: HloOperand) -> HloTensor:
        tensors = self.aligned(left, right)
        direction = f"#stablehlo<comparison_direction {kind.upper()}>"
        return self.emit("compare", tensors, self.like(tensors[0], "bool"), comparison_direction=direction)

    def select(self, condition: HloTensor, if_true: HloOperand, if_false: HloOperand) -> HloTensor:
        return self.map("select", condition, if_true, if_false)

    def convert(self, tensor: HloTensor, dtype: str) -> HloTensor:
        return tensor if tensor.dtype == dtype else self.emit("convert", [tensor], self.like(tensor, dtype))

    def masked(self, tensor: HloTensor, dim: DimExpr, fill: Scalar) -> HloTensor:
        """Return the tensor with `fill` in the one element of a static dim of size 0."""
        return self.full(fill, tensor.dtype, tensor.dims) if dim.dimension == 0 and dim in tensor.dims else tensor

    def reduce(self, kind: str, tensor: HloTensor, dims: Dims, identity: Scalar) -> HloTensor:
        operands = [tensor, self.constant(identity, tensor.dtype)]
        result = self.fresh(tensor.without(dims), tensor.dtype)
        axes = integers(sorted(tensor.axes(dims)))
        return self.emit("reduce", operands, result, self.combiner(kind, tensor.dtype), dimensions=axes)

    def stack(self, tensors: Sequence[HloTensor]) -> HloTensor:
        """Stack along a new last axis."""
        aligned = self.aligned(*tensors)
        columns = [self.arrange(each, [*each.dims, _ONE]) for each in aligned]
        result = self.fresh([*aligned[0].dims, DimExpr(len(tensors))], aligned[0].dtype)
        return self.emit("concatenate", columns, result, dimension=len(aligned[0].dims))

    def gather(self, source: HloTensor, at: Mapping[DimExpr, HloTensor]) -> HloTensor:
        """Gather along some dims. An index is clamped to the buffer."""
        shared = [dim for dim in source.without([*at]) if any(dim in index.dims for index in at.values())]
        at = {**at, **{dim: self.iota(dim) for dim in shared}}
        indices = self.stack([*at.values()])
        outer = indices.dims[:-1]
        result = self.fresh([*outer, *source.without([*at])], source.dtype)
        axes = source.axes(at)
        numbers = (
            f"#stablehlo.gather<offset_dims = {[*range(len(outer), len(result.dims))]}, "
            f"collapsed_slice_dims = {sorted(axes)}, start_index_map = {axes}, index_vector_dim = {len(outer)}>"
        )
        sizes = [1 if dim in at else each for dim, each in zip(source.dims, source.capacities, strict=True)]
        if all(isinstance(each, int) for each in sizes):
            return self.emit(
                "gather", [source, indices], result, dimension_numbers=numbers, slice_sizes=integers(sizes)
            )
        return self.emit("dynamic_gather", [source, indices, self.shape(sizes)], result, dimension_numbers=numbers)

    def scatter(
        self, target: HloTensor, at: Mapping[DimExpr, HloTensor], updates: HloTensor, kind: str | None = None
    ) -> HloTensor:
        """Combine `updates` with the target, or without `kind` write them. An index outside it is dropped."""
        indices = self.stack([*at.values()])
        outer = indices.dims[:-1]
        updates = self.arrange(updates, [*outer, *target.without([*at])])
        axes = target.axes(at)
        numbers = (
            f"#stablehlo.scatter<update_window_dims = {[*range(len(outer), len(updates.dims))]}, "
            f"inserted_window_dims = {sorted(axes)}, scatter_dims_to_operand_dims = {axes}, "
            f"index_vector_dim = {len(outer)}>"
        )
        scalars = [self.fresh([], target.dtype)] * 2
        region = self.combiner(kind, target.dtype) if kind else self.region(scalars, lambda _, new: [new])
        operands = [target, indices, updates]
        return self.emit("scatter", operands, self.like(target), region, scatter_dimension_numbers=numbers)
