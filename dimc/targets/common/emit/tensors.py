"""Writes StableHLO on tensors whose axes are dims, and upstream dialects where IREE refuses the StableHLO form.

Two conventions hold on every target. Truth values are int32. And no buffer is empty: a dim of size 0 has one element,
of garbage, because Vulkan refuses to dispatch on an empty buffer and a gather from one would read out of bounds.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dimc.format.dtypes import Array, numpy_dtype, stored_dtype
from dimc.ir.dims import DimExpr, unique
from dimc.ir.types import Scalar
from dimc.targets.common.emit.code import Size, Ssa, listed
from dimc.targets.common.emit.host import HostCode, Position
from dimc.targets.common.emit.mlir_types import HANDLE, I1, INDEX, ShapedType, Type, element_type, tensor_type


@dataclass(frozen=True, eq=False)
class SsaTensor:
    """A tensor in the code being written, with a dim for each axis."""

    ssa: Ssa
    dims: tuple[DimExpr, ...]
    dtype: str
    # A buffer that begins with this tensor, and has capacity for more along the first axis.
    backing: SsaTensor | None = None

    def __str__(self) -> str:
        return self.ssa.name

    @property
    def type(self) -> Type:
        return self.ssa.type


class TensorCode(HostCode):
    """`HostCode` that also emits ops on tensors."""

    KERNEL_ATTRIBUTES: tuple[str, ...] = ()  # They go on the functions of generated GPU kernels.

    # The limit on one op. A dispatch has a limit on its operands, and `workarounds.operands` can cut only between ops.
    MOST_PIECES = 12

    def type_of(self, dims: Iterable[DimExpr], dtype: str) -> ShapedType:
        return tensor_type(map(self.extent, dims), element_type(dtype))

    def dynamic_extents(self, dims: Iterable[DimExpr]) -> str:
        return listed(self.extent(dim) for dim in dims if dim.is_dynamic())

    def shaped_type(self, dims: Sequence[DimExpr], dtype: str) -> str:
        """A type with its dynamic sizes, as IREE's `flow` ops spell it."""
        extents = self.dynamic_extents(dims)
        return str(self.type_of(dims, dtype)) + (f"{{{extents}}}" if extents else "")

    def define(self, text: str, dims: Sequence[DimExpr], dtype: str) -> SsaTensor:
        return SsaTensor(self.value(text, self.type_of(dims, dtype)), tuple(dims), dtype)

    def unfused(self, tensor: SsaTensor) -> SsaTensor:
        """Cut a tensor off from the ops that made it.

        IREE fuses nothing across this copy, and drops it later. An optimisation barrier would make the host wait.
        """
        text = f"flow.tensor.clone {tensor} : {self.shaped_type(tensor.dims, tensor.dtype)}"
        return self.define(text, tensor.dims, tensor.dtype)

    def handle(self, tensor: SsaTensor) -> Ssa:
        """Export a tensor as a handle, which a loop can carry. IREE would copy a plain tensor in each step."""
        return self.value(
            f"hal.tensor.export {tensor} : {self.shaped_type(tensor.dims, tensor.dtype)} -> {HANDLE}", HANDLE
        )

    def held_by(self, handle: Ssa, dims: Sequence[DimExpr], dtype: str, *, consume: bool = False) -> SsaTensor:
        """The inverse of `handle`. With `consume`, an update may overwrite the buffer."""
        op = "hal.tensor.import consume" if consume else "hal.tensor.import"
        text = f"{op} {handle} : {handle.type} -> {self.shaped_type(dims, dtype)}"
        return self.define(text, dims, dtype)

    def _op(self, name: str, operands: Sequence[SsaTensor | Ssa], type: Type, attributes: str = "") -> Ssa:
        properties = f" <{{{attributes}}}>" if attributes else ""
        signature = f"({listed(operand.type for operand in operands)}) -> {type}"
        return self.value(f'"{name}"({listed(operands)}){properties} : {signature}', type)

    def stablehlo(
        self, name: str, operands: Sequence[SsaTensor | Ssa], dims: Sequence[DimExpr], dtype: str, attributes: str = ""
    ) -> SsaTensor:
        return SsaTensor(
            self._op(f"stablehlo.{name}", operands, self.type_of(dims, dtype), attributes), tuple(dims), dtype
        )

    def _vector_of(self, sizes: Iterable[Size]) -> Ssa:
        elements = [self.index(size) for size in sizes]
        type = tensor_type([len(elements)], INDEX)
        return self.value(f"tensor.from_elements {listed(elements)} : {type}", type)

    def literal(self, value: Array | Scalar, dtype: str, dims: Sequence[DimExpr] = ()) -> SsaTensor:
        contents = np.asarray(value, numpy_dtype(stored_dtype(dtype))).tobytes().hex()
        return self.define(f'stablehlo.constant dense<"0x{contents}"> : {self.type_of(dims, dtype)}', dims, dtype)

    def splat(self, scalar: Ssa, dims: Sequence[DimExpr], dtype: str) -> SsaTensor:
        return self.define(f"flow.tensor.splat {scalar} : {self.shaped_type(dims, dtype)}", dims, dtype)

    def element(self, tensor: SsaTensor, position: Sequence[Size] = ()) -> Ssa:
        """One element: inside a `generate`, a load; outside, a transfer that waits for the device."""
        where = listed(map(self.index, position))
        return self.value(f"tensor.extract {tensor}[{where}] : {tensor.type}", element_type(tensor.dtype))

    def to_host(self, scalars: Sequence[SsaTensor]) -> list[Ssa]:
        """The values of int32 scalars. They travel as one vector, so that the host waits for the device once."""
        if len(scalars) == 1:
            return [self.element(scalars[0])]
        together = self.stack(scalars)
        return [self.element(together, [cell]) for cell in range(len(scalars))]

    def stack(self, scalars: Sequence[SsaTensor | Ssa]) -> SsaTensor:
        """A vector of int32 scalars, each on the device or on the host."""
        cells = DimExpr(len(scalars))
        stacked = None
        for first in range(0, len(scalars), self.MOST_PIECES):
            stacked = self._fill_cells(stacked, cells, first, scalars[first : first + self.MOST_PIECES])
        assert stacked
        return stacked

    def _fill_cells(
        self, before: SsaTensor | None, cells: DimExpr, first: int, scalars: Sequence[SsaTensor | Ssa]
    ) -> SsaTensor:
        """The vector `before`, with `scalars` in its cells from `first` on."""
        pieces = [before, *scalars] if before else scalars
        tensors = [*dict.fromkeys(each for each in pieces if isinstance(each, SsaTensor))]

        def pick(position: Position, given: Sequence[Ssa]) -> Ssa:
            chosen, *others = (given[tensors.index(each)] if isinstance(each, SsaTensor) else each for each in pieces)
            for cell, scalar in enumerate(others, first if before else 1):
                chosen = position(cells).compare("eq", cell).select(scalar, chosen)
            return chosen

        return self.generate([cells], "int32", tensors, pick)

    def capacity(self, timesteps: Ssa, timestep_bytes: Size) -> Ssa:
        """Return the capacity to reserve for a growing buffer that needs this many timesteps."""
        return timesteps

    def limit_loop(self, dims: Sequence[DimExpr], what: str) -> None:
        """Refuse a serial loop over `dims` that the target would get wrong."""

    def iota(self, dim: DimExpr) -> SsaTensor:
        shape = [self._vector_of([self.extent(dim)])] if dim.is_dynamic() else []
        return self.stablehlo("dynamic_iota" if shape else "iota", shape, [dim], "int32", "iota_dimension = 0 : i64")

    def arrange(self, tensor: SsaTensor, dims: Sequence[DimExpr]) -> SsaTensor:
        """The tensor with exactly these dims in this order."""
        held = tuple(dim for dim in dims if dim in tensor.dims)
        if held != tensor.dims:
            order = _i64_array(map(tensor.dims.index, held))
            tensor = self.stablehlo("transpose", [tensor], held, tensor.dtype, f"permutation = {order}")
        if held == tuple(dims):
            return tensor
        mapping = f"broadcast_dimensions = {_i64_array(map(dims.index, held))}"
        if all(dim.is_static() for dim in dims):
            return self.stablehlo("broadcast_in_dim", [tensor], dims, tensor.dtype, mapping)
        mapping += f", known_nonexpanding_dimensions = {_i64_array(range(len(held)))}"
        shape = self._vector_of(map(self.extent, dims))
        return self.stablehlo("dynamic_broadcast_in_dim", [tensor, shape], dims, tensor.dtype, mapping)

    def line_up(self, operands: Sequence[SsaTensor | Scalar]) -> list[SsaTensor]:
        """The operands over the same dims, ordered as in the largest. Numbers get the dtype of the last tensor."""
        tensors = [operand for operand in operands if isinstance(operand, SsaTensor)]
        dims = unique(dim for tensor in sorted(tensors, key=lambda each: -len(each.dims)) for dim in tensor.dims)
        dtype = tensors[-1].dtype
        return [
            self.arrange(each if isinstance(each, SsaTensor) else self.literal(each, dtype), dims) for each in operands
        ]

    def map(self, name: str, *operands: SsaTensor | Scalar) -> SsaTensor:
        """Emit an elementwise op that keeps the dtype."""
        tensors = self.line_up(operands)
        type = self.type_of(tensors[0].dims, tensors[0].dtype)
        return SsaTensor(
            self._op(name if "." in name else f"stablehlo.{name}", tensors, type), tensors[0].dims, tensors[0].dtype
        )

    def _compare(self, kind: str, left: SsaTensor, right: SsaTensor) -> Ssa:
        direction = f"comparison_direction = #stablehlo<comparison_direction {kind.upper()}>"
        return self._op("stablehlo.compare", [left, right], tensor_type(map(self.extent, left.dims), I1), direction)

    def compare(self, kind: str, left: SsaTensor, right: SsaTensor | Scalar) -> SsaTensor:
        left, right = self.line_up([left, right])
        return self.stablehlo("convert", [self._compare(kind, left, right)], left.dims, "bool")

    def select(self, condition: SsaTensor, if_true: SsaTensor | Scalar, if_false: SsaTensor | Scalar) -> SsaTensor:
        condition, if_true, if_false = self.line_up([condition, if_true, if_false])
        holds = self._compare("ne", *self.line_up([condition, 0]))
        return self.stablehlo("select", [holds, if_true, if_false], if_true.dims, if_true.dtype)

    def convert(self, tensor: SsaTensor, dtype: str) -> SsaTensor:
        return tensor if tensor.dtype == dtype else self.stablehlo("convert", [tensor], tensor.dims, dtype)

    def relabel(self, tensor: SsaTensor, dims: Sequence[DimExpr]) -> SsaTensor:
        """The same buffer under other dims of the same extents."""
        type = self.type_of(dims, tensor.dtype)
        if type == tensor.type:
            backing = tensor.backing and self.relabel(tensor.backing, [tensor.backing.dims[0], *dims[1:]])
            return SsaTensor(tensor.ssa, tuple(dims), tensor.dtype, backing)
        return self.define(f"tensor.cast {tensor} : {tensor.type} to {type}", dims, tensor.dtype)

    def slice(self, tensor: SsaTensor, whole: DimExpr, part: DimExpr, start: Size = 0) -> SsaTensor:
        dims = [part if dim == whole else dim for dim in tensor.dims]
        starts = [start if dim == whole else 0 for dim in tensor.dims]
        if all(dim.is_static() for dim in (whole, *dims)) and isinstance(start, int):
            limits = [first + self.extent(dim) for first, dim in zip(starts, dims, strict=True)]
            bounds: dict[str, Any] = {"start_indices": starts, "limit_indices": limits, "strides": [1] * len(dims)}
            attributes = listed(f"{name} = {_i64_array(values)}" for name, values in bounds.items())
            return self.stablehlo("slice", [tensor], dims, tensor.dtype, attributes)
        # Not real_dynamic_slice: IREE recomputes its sizes, and then no longer sees that they are the dims' own.
        window = f"[{listed(starts)}] [{listed(map(self.extent, dims))}] {[1] * len(dims)}"
        text = f"tensor.extract_slice {tensor}{window} : {tensor.type} to {self.type_of(dims, tensor.dtype)}"
        return self.define(text, dims, tensor.dtype)

    def prefix(self, backing: SsaTensor, dim: DimExpr) -> SsaTensor:
        """The start of a buffer along its first axis, which remembers that buffer."""
        return dataclasses.replace(self.slice(backing, backing.dims[0], dim), backing=backing)

    def insert(self, target: SsaTensor, piece: SsaTensor, axis: int, start: Size) -> SsaTensor:
        starts = listed(start if each == axis else 0 for each in range(len(piece.dims)))
        window = f"[{starts}] [{listed(map(self.extent, piece.dims))}] {[1] * len(piece.dims)}"
        text = f"tensor.insert_slice {piece} into {target}{window} : {piece.type} into {target.type}"
        return self.define(text, target.dims, target.dtype)

    def concat(self, tensors: Sequence[SsaTensor], axis: int, whole: DimExpr) -> SsaTensor:
        if len(tensors) > self.MOST_PIECES:
            return self.concat_by_insertion(tensors, axis, whole)
        dims = [*tensors[0].dims[:axis], whole, *tensors[0].dims[axis + 1 :]]
        return self.stablehlo("concatenate", tensors, dims, tensors[0].dtype, f"dimension = {axis} : i64")

    def concat_by_insertion(self, tensors: Sequence[SsaTensor], axis: int, whole: DimExpr) -> SsaTensor:
        """Concatenate with a dispatch or a copy for each piece."""
        joined = self.empty([*tensors[0].dims[:axis], whole, *tensors[0].dims[axis + 1 :]], tensors[0].dtype)
        start = 0
        for piece in tensors:
            joined = self.insert(joined, piece, axis, start)
            start += piece.dims[axis].size
        return joined

    def collapse(self, tensor: SsaTensor, groups: Sequence[Sequence[DimExpr]], dims: Sequence[DimExpr]) -> SsaTensor:
        """Each group of dims flattened into its counterpart among `dims`."""
        tensor = self.arrange(tensor, [dim for group in groups for dim in group])
        if all(len(group) == 1 for group in groups):
            return self.relabel(tensor, dims)
        if all(dim.is_static() for dim in dims):
            return self.stablehlo("reshape", [tensor], dims, tensor.dtype)
        text = f"tensor.collapse_shape {tensor} {_grouping(groups)} : {tensor.type}"
        return self.define(f"{text} into {self.type_of(dims, tensor.dtype)}", dims, tensor.dtype)

    def expand(self, tensor: SsaTensor, groups: Sequence[Sequence[DimExpr]]) -> SsaTensor:
        """Each axis unflattened into a group of dims. An empty group stands for an axis of extent 1."""
        dims = [dim for group in groups for dim in group]
        if all(dim.is_static() for dim in dims):
            return self.stablehlo("reshape", [tensor], dims, tensor.dtype)
        if not all(groups):
            kept = [dim for dim, group in zip(tensor.dims, groups, strict=True) if group]
            text = f"tensor.collapse_shape {tensor} {_unit_grouping(groups)} : {tensor.type}"
            tensor = self.define(f"{text} into {self.type_of(kept, tensor.dtype)}", kept, tensor.dtype)
            groups = [group for group in groups if group]
        if all(len(group) == 1 for group in groups):
            return self.relabel(tensor, dims)
        shape = f"output_shape [{listed(map(self.extent, dims))}]"
        text = f"tensor.expand_shape {tensor} {_grouping(groups)} {shape} : {tensor.type}"
        return self.define(f"{text} into {self.type_of(dims, tensor.dtype)}", dims, tensor.dtype)

    def reduce(self, name: str, tensor: SsaTensor, dims: Sequence[DimExpr], identity: Scalar) -> SsaTensor:
        initial = self.literal(identity, tensor.dtype)
        kept = [dim for dim in tensor.dims if dim not in dims]
        axes = listed(sorted(map(tensor.dims.index, dims)))
        signature = f"({tensor.type}, {initial.type}) -> {self.type_of(kept, tensor.dtype)}"
        text = f"stablehlo.reduce({tensor} init: {initial}) applies stablehlo.{name} across dimensions = [{axes}]"
        return self.define(f"{text} : {signature}", kept, tensor.dtype)

    def cumulate(self, tensor: SsaTensor, dim: DimExpr) -> SsaTensor:
        """Emit a running sum. StableHLO has only reduce_window for this, which IREE refuses along a dynamic axis."""
        out = self.empty(tensor.dims, tensor.dtype)
        # Never read. If it were filled, IREE might do that outside the kernel, which then has nowhere to write it.
        total = self.empty([each for each in tensor.dims if each != dim], tensor.dtype)
        result = self.fresh(out.type)
        unused = self.fresh(total.type)
        types = f"{out.type}, {total.type}"
        scan = f"iree_linalg_ext.scan dimension({tensor.dims.index(dim)}) inclusive(true) ins({tensor} : {tensor.type})"
        with self.region(f"{result}, {unused} = {scan} outs({out}, {total} : {types})", f" -> {types}"):
            self._combiner(Ssa.__add__, tensor.dtype)
        return SsaTensor(result, tensor.dims, tensor.dtype)

    def scatter(
        self, combine: Callable[[Ssa, Ssa], Ssa], start: SsaTensor, places: SsaTensor, rows: SsaTensor
    ) -> SsaTensor:
        """`start`, with each of `rows` combined into the row that `places` names."""
        return self._scatter(combine, start, places, rows, "false")

    def _scatter(
        self, combine: Callable[[Ssa, Ssa], Ssa], start: SsaTensor, places: SsaTensor, rows: SsaTensor, unique: str
    ) -> SsaTensor:
        result = self.fresh(start.type)
        ins = f"ins({rows}, {places} : {rows.type}, {places.type})"
        scatter = f"iree_linalg_ext.scatter dimension_map = [0] unique_indices({unique}) {ins}"
        with self.region(f"{result} = {scatter} outs({start} : {start.type})", f" -> {start.type}"):
            self._combiner(combine, start.dtype)
        return SsaTensor(result, start.dims, start.dtype)

    def overwrite(self, target: SsaTensor, places: SsaTensor, rows: SsaTensor) -> SsaTensor:
        """`target`, with `rows` in the distinct rows that `places` names."""
        return self._scatter(lambda new, _: new, target, places, rows, "true")

    def _combiner(self, combine: Callable[[Ssa, Ssa], Ssa], dtype: str) -> None:
        a = self.fresh(element_type(dtype))
        b = self.fresh(element_type(dtype))
        self.lines.append(f"^bb0({a}: {a.type}, {b}: {b.type}):")
        self.line(f"iree_linalg_ext.yield {combine(a, b)} : {a.type}")

    def empty(self, dims: Sequence[DimExpr], dtype: str) -> SsaTensor:
        return self.define(f"tensor.empty({self.dynamic_extents(dims)}) : {self.type_of(dims, dtype)}", dims, dtype)

    def allocate(self, dims: Sequence[DimExpr], dtype: str) -> SsaTensor:
        """Allocate a buffer. Unlike two empty tensors, two allocations are never merged."""
        return self.define(f"flow.tensor.alloca : {self.shaped_type(dims, dtype)}", dims, dtype)

    def generate(
        self,
        dims: Sequence[DimExpr],
        dtype: str,
        inputs: Sequence[SsaTensor],
        body: Callable[[Position, Sequence[Ssa]], Ssa],
    ) -> SsaTensor:
        """A tensor defined element by element: `body(position_along, elements_of_inputs)`."""
        loops = listed(f"d{axis}" for axis in range(len(dims)))
        out = self.empty(dims, dtype)
        maps = listed(
            f"affine_map<({loops}) -> ({listed(f'd{dims.index(dim)}' for dim in each.dims)})>"
            for each in (*inputs, out)
        )
        ins = f" ins({listed(inputs)} : {listed(each.type for each in inputs)})" if inputs else ""
        iterators = listed(['"parallel"'] * len(dims))
        result = self.fresh(out.type)
        elements = [self.fresh(element_type(each.dtype)) for each in (*inputs, out)]
        opening = f"{result} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}}"
        with self.region(f"{opening}{ins} outs({out} : {out.type})", f" -> {out.type}"):
            self.lines.append(f"^bb0({listed(f'{each}: {each.type}' for each in elements)}):")
            at = {dim: self.value(f"linalg.index {axis} : index", INDEX) for axis, dim in enumerate(dims)}
            element = body(at.__getitem__, elements[:-1])
            self.line(f"linalg.yield {element} : {element.type}")
        return SsaTensor(result, tuple(dims), dtype)


def _i64_array(values: Iterable[int]) -> str:
    items = listed(values)
    return f"array<i64: {items}>" if items else "array<i64>"


def _grouping(groups: Sequence[Sequence[DimExpr]]) -> list[list[int]]:
    axes = iter(range(sum(map(len, groups))))
    return [[next(axes) for _ in group] for group in groups]


def _unit_grouping(groups: Sequence[Sequence[DimExpr]]) -> list[list[int]]:
    """Join the axis of each empty group to a neighbour."""
    kept = [axis for axis, group in enumerate(groups) if group]
    return [list(range(start, stop)) for start, stop in zip([0, *kept[1:]], [*kept[1:], len(groups)], strict=True)]
