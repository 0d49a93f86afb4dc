"""How each op becomes StableHLO. All targets share these rules."""

import dataclasses
import typing
from collections.abc import Callable, Mapping, Sequence

from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.graph import Op, Value
from dimc.ir.types import Scalar, TensorType
from dimc.runtime.dtypes import FLOATS, INTEGERS
from dimc.targets import workarounds
from dimc.targets.code import Ssa, quoted
from dimc.targets.lowering import Lowering, Rule, global_name
from dimc.targets.storage import without_renames
from dimc.targets.tensors import Tensor, TensorCode, element_type, product

RULES: dict[type[Op], Rule] = {}

# The kinds that StableHLO spells differently.
_NAMES = {
    "neg": "negate",
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "log1p": "log_plus_one",
    "erf": "chlo.erf",
    "round": "round_nearest_even",
    "sin": "sine",
    "cos": "cosine",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "rem": "remainder",
    "max": "maximum",
    "min": "minimum",
    "sum": "add",
}

Position = Callable[[Dim], Ssa]


def _rule(function: Rule) -> Rule:
    RULES[typing.get_type_hints(function)["op"]] = function
    return function


@_rule
def _constant(low: Lowering, op: ops.Constant, value: Value) -> Tensor:
    return low.code.literal(op.value.array, value.dtype, op.dims)


@_rule
def _iota(low: Lowering, op: ops.Iota, value: Value) -> Tensor:
    return low.code.iota(op.dim)


@_rule
def _parameter(low: Lowering, op: ops.Parameter, value: Value) -> Tensor:
    buffer, panels = low.module.storage.places[op.name]
    if not panels:
        return low.load(buffer, op.dims)
    read = _reader(low, value)
    return low.code.generate(op.dims, op.dtype, [], lambda position, _: read({dim: position(dim) for dim in op.dims}))


def _reader(low: Lowering, value: Value) -> Callable[[Mapping[Dim, Ssa]], Ssa]:
    """Reads one element of a value. A parameter that is stored in panels is read where it lies."""
    code, origin = low.code, without_renames(value).op
    buffer, panels = low.module.storage.places[origin.name] if isinstance(origin, ops.Parameter) else (None, None)
    if not buffer or not panels:
        return lambda at: code.element(low[value], [at[dim] for dim in low[value].dims])
    stored, depth_dims = low.load(buffer), [value.dims[axis] for axis in panels.depth_axes]

    def read(at: Mapping[Dim, Ssa]) -> Ssa:
        def flat(dims: Sequence[Dim]) -> Ssa:
            position = code.index(0)
            for dim in dims:
                position = position * code.width(dim) + at[dim]
            return position

        column = flat(value.type.without(depth_dims)) + panels.first_column
        return code.element(stored, [column // panels.width, flat(depth_dims), column % panels.width])

    return read


@_rule
def _bind(low: Lowering, op: ops.Bind, value: Value) -> None:
    low.code.bind(op.dim, low.on_host(value.operands[0]).max(0).to_index())


@_rule
def _length(low: Lowering, op: ops.Length, value: Value) -> Tensor:
    return low.code.from_host(low.code.index(low.code.size(op.dim)), "int32")


@_rule
def _check(low: Lowering, op: ops.Check, value: Value) -> None:
    low.code.require(low.on_host(value.operands[0]).compare("ne", 0), op.message)


@_rule
def _print(low: Lowering, op: ops.Print, value: Value) -> None:
    (source,) = value.operands
    tensor = low.code.arrange(low[source], source.dims)
    low.code.effect(
        f"flow.tensor.trace {quoted(op.label)} = [{tensor} : {low.code.shaped_type(source.dims, source.dtype)}]"
    )


@_rule
def _store(low: Lowering, op: ops.Store, value: Value) -> None:
    tensor, (buffer, _) = low.code.arrange(low[value.operands[0]], op.dims), low.module.storage.places[op.name]
    low.code.effect(f"util.global.store {tensor}, {global_name(buffer)} : {tensor.type}")


@_rule
def _unary(low: Lowering, op: ops.Unary, value: Value) -> Tensor:
    (source,) = low.operands(value)
    if op.kind == "not":
        return low.code.map("xor", source, 1)
    if op.kind in ("sin", "cos") and source.dtype == "float32":
        return workarounds.bounded_wave(low.code, _NAMES[op.kind], source)
    return low.code.map(_NAMES.get(op.kind, op.kind), source)


@_rule
def _binary(low: Lowering, op: ops.Binary, value: Value) -> Tensor:
    if op.kind == "pow":
        return workarounds.signed_power(low.code, *low.operands(value))
    return low.code.map(_NAMES.get(op.kind, op.kind), *low.operands(value))


@_rule
def _compare(low: Lowering, op: ops.Compare, value: Value) -> Tensor:
    return low.code.compare(op.kind, *low.operands(value))


@_rule
def _select(low: Lowering, op: ops.Select, value: Value) -> Tensor:
    return low.code.select(*low.operands(value))


@_rule
def _cast(low: Lowering, op: ops.Cast, value: Value) -> Tensor:
    (source,) = low.operands(value)
    if op.dtype == "bool":
        return low.code.compare("ne", source, 0)
    if source.dtype in FLOATS and op.dtype in INTEGERS:
        return workarounds.saturating_convert(low.code, source, op.dtype)
    if {source.dtype, op.dtype} == {"float16", "bfloat16"}:
        source = low.code.convert(source, "float32")
    return low.code.convert(source, op.dtype)


def _unless_empty(code: TensorCode, tensor: Tensor, dims: Sequence[Dim], instead: Scalar) -> Tensor:
    """What was folded or read along an empty dim came from its one slot of garbage."""
    is_empty = code.is_empty(dims)
    return code.select(code.from_host(is_empty, "bool"), instead, tensor) if is_empty else tensor


@_rule
def _reduce(low: Lowering, op: ops.Reduce, value: Value) -> Tensor:
    identity = op.identity(value.dtype)
    reduced = low.code.reduce(_NAMES[op.kind], low[value.operands[0]], op.dims, identity)
    return _unless_empty(low.code, reduced, op.dims, identity)


@_rule
def _cumulate(low: Lowering, op: ops.Cumulate, value: Value) -> Tensor:
    """StableHLO has only reduce_window for this, which IREE refuses along a dynamic axis."""
    code, (source,) = low.code, low.operands(value)
    code.limit_loop([op.dim], "a running sum")
    out = code.empty(source.dims, source.dtype)
    total = code.arrange(code.literal(0, source.dtype), [dim for dim in source.dims if dim != op.dim])
    result, unused = code.fresh(out.type), code.fresh(total.type)
    before, element = (code.fresh(element_type(source.dtype)) for _ in range(2))
    scan = f"iree_linalg_ext.scan dimension({source.dims.index(op.dim)}) inclusive(true) ins({source} : {source.type})"
    types = f"{out.type}, {total.type}"
    with code.region(f"{result}, {unused} = {scan} outs({out}, {total} : {types})", f" -> {types}"):
        code.lines.append(f"^bb0({before}: {before.type}, {element}: {element.type}):")
        code.line(f"iree_linalg_ext.yield {before + element} : {element.type}")
    return dataclasses.replace(source, ssa=result)


@_rule
def _dot(low: Lowering, op: ops.Dot, value: Value) -> Tensor:
    """IREE takes a dynamic dot_general only as a product of true matrices, with one dim of each kind."""
    code, (left, right) = low.code, low.operands(value)
    shared, rows, columns = op.groups(left.dims, right.dims)
    if any(all(dim.dimension == 1 for dim in group) for group in (rows, columns, op.dims)):
        # The products are then no more than the elements of one operand, or of the result.
        products = code.map("multiply", left, right)
        return _unless_empty(code, code.reduce("add", products, op.dims, 0), op.dims, 0) if op.dims else products
    code.limit_loop(op.dims, "a matmul")
    batch = [shared] if shared else []
    flat = {group: code.new_dim(product(map(code.width, group))) for group in (*batch, rows, columns, op.dims)}
    left, right = (
        code.collapse(tensor, groups, [flat[group] for group in groups])
        for tensor, groups in ((left, [*batch, rows, op.dims]), (right, [*batch, op.dims, columns]))
    )
    dims = [flat[group] for group in (*batch, rows, columns)]
    axes = "batching_dims = [0] x [0], contracting_dims = [2] x [1]" if shared else "contracting_dims = [1] x [0]"
    signature = f"({left.type}, {right.type}) -> {code.type_of(dims, value.dtype)}"
    result = code.define(f"stablehlo.dot_general {left}, {right}, {axes} : {signature}", dims, value.dtype)
    return _unless_empty(code, code.expand(result, [*batch, rows, columns]), op.dims, 0)


@_rule
def _broadcast(low: Lowering, op: ops.Broadcast, value: Value) -> Tensor:
    return low.code.arrange(low[value.operands[0]], op.dims)


@_rule
def _rename(low: Lowering, op: ops.Rename, value: Value) -> Tensor:
    (source,) = low.operands(value)
    return low.code.relabel(source, [op.new if dim == op.old else dim for dim in source.dims])


@_rule
def _merge(low: Lowering, op: ops.Merge, value: Value) -> Tensor:
    (source,) = low.operands(value)
    dims = TensorType(source.dims, source.dtype).replace(op.parts, [op.whole]).dims
    return low.code.collapse(source, [op.parts if dim == op.whole else [dim] for dim in dims], dims)


@_rule
def _split(low: Lowering, op: ops.Split, value: Value) -> Tensor:
    (source,) = low.operands(value)
    return low.code.expand(source, [op.parts if dim == op.whole else [dim] for dim in source.dims])


@_rule
def _slice(low: Lowering, op: ops.Slice, value: Value) -> Tensor:
    return low.code.slice(low[value.operands[0]], op.whole, op.part, op.start)


@_rule
def _concat(low: Lowering, op: ops.Concat, value: Value) -> Tensor:
    pieces = [
        low.code.arrange(tensor, value.type.replace([op.whole], [part]).dims)
        for tensor, part in zip(low.operands(value), op.parts, strict=True)
        if part.size
    ]
    return low.code.concat(pieces, value.dims.index(op.whole), op.whole)


@_rule
def _gather(low: Lowering, op: ops.Gather, value: Value) -> Tensor:
    """IREE refuses a StableHLO gather whose slices have a dynamic size."""
    code, (source, *indices) = low.code, value.operands
    read, last = _reader(low, source), {axis: code.index(code.width(axis)) - 1 for axis in op.axes}

    def element(position: Position, given: Sequence[Ssa]) -> Ssa:
        at = {axis: index.max(0).to_index().min(last[axis]) for axis, index in zip(op.axes, given, strict=True)}
        return read({dim: at.get(dim) or position(dim) for dim in source.dims})

    gathered = code.generate(value.dims, value.dtype, [low[index] for index in indices], element)
    return _unless_empty(code, gathered, op.axes, 0) if op.masked else gathered


@_rule
def _search(low: Lowering, op: ops.Search, value: Value) -> Tensor:
    """A binary search, which settles one bit of the count in each step."""
    code, (ordered, wanted) = low.code, low.operands(value)
    size = code.index(code.size(ordered.dims[0]))
    steps = (code.constant(32, "i32") - size.convert("arith.index_cast", "i32").call("math.ctlz")).to_index()

    def element(position: Position, given: Sequence[Ssa]) -> Ssa:
        def step(number: Ssa, found: Sequence[Ssa]) -> Sequence[Ssa]:
            more = found[0] + code.index(1).call("arith.shli", steps - number - 1)
            is_below = code.element(ordered, [more.min(size) - 1]).compare("le", given[0])
            return [(is_below & more.compare("le", size)).select(more, found[0])]

        return code.fold(0, steps, 1, [code.index(0)], step)[0].convert("arith.index_cast", "i32")

    return code.generate(wanted.dims, "int32", [wanted], element)
