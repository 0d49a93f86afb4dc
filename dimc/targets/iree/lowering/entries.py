"""Functions of the host that take and give handles, and the entry points that only call another."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from dimc.format.manifest import Signature
from dimc.ir.dims import DimExpr
from dimc.targets.common.emit.code import Code, Size, Ssa, listed, quoted
from dimc.targets.common.emit.host import HostCode
from dimc.targets.common.emit.mlir_types import HANDLE, INDEX, ShapedType, Type, element_type, tensor_type

# MLIR's inliner heeds the first, and IREE's the second.
SHARED = " attributes {no_inline, noinline}"


@contextmanager
def function(
    code: Code,
    name: str,
    arguments: Sequence[Ssa],
    results: int,
    reflection: Mapping[str, str] | None = None,
    *,
    is_shared: bool = False,
) -> Iterator[None]:
    """Emit a function in this block.

    The runtime can read `reflection`. A shared function is private, or IREE would copy it into each caller.
    """
    entries = listed(f"{quoted(key)} = {quoted(text)}" for key, text in (reflection or {}).items())
    attributes = SHARED if is_shared else f" attributes {{iree.reflection = {{{entries}}}}}" if entries else ""
    parameters = listed(f"{argument}: {argument.type}" for argument in arguments)
    head = f"func.func {'private ' if is_shared else ''}@{quoted(name)}({parameters})"
    with code.region(f"{head} -> ({listed([HANDLE] * results)}){attributes}"):
        yield


def give(code: Code, handles: Sequence[Ssa]) -> None:
    code.line(f"return {listed(handles)} : {listed([HANDLE] * len(handles))}" if handles else "return")


def call(code: Code, name: str, arguments: Sequence[Ssa], results: int) -> list[Ssa]:
    handles = [code.fresh(HANDLE) for _ in range(results)]
    types = f"({listed(each.type for each in arguments)}) -> ({listed([HANDLE] * results)})"
    text = f"func.call @{quoted(name)}({listed(arguments)}) : {types}"
    code.line(f"{listed(handles)} = {text}" if handles else text)
    return handles


def size_of(code: Code, handle: Ssa, axis: int) -> Ssa:
    return code.value(f"hal.buffer_view.dim<{handle} : {HANDLE}>[{axis}] : index", INDEX)


def dims_of(code: HostCode, handle: Ssa, like: Sequence[DimExpr]) -> list[DimExpr]:
    """The static ones among these dims, and for each other a fresh one that is as wide as the handle's axis."""
    return [dim if dim.is_static() else code.new_dim(size_of(code, handle, axis)) for axis, dim in enumerate(like)]


def imported(code: Code, handle: Ssa, type: ShapedType, *, consume: bool = False) -> Ssa:
    """Import a buffer as a tensor. With `consume`, an update may overwrite the buffer."""
    sizes = listed(size_of(code, handle, axis) for axis, size in enumerate(type.shape) if not isinstance(size, int))
    op = "hal.tensor.import consume" if consume else "hal.tensor.import"
    return code.value(f"{op} {handle} : {HANDLE} -> {type}" + (f"{{{sizes}}}" if sizes else ""), type)


def exported(code: Code, tensor: Ssa, sizes: Sequence[Size]) -> Ssa:
    """Export a tensor as a buffer. `sizes` are those of its dynamic axes."""
    return code.value(f"hal.tensor.export {tensor} : {_with_sizes(tensor.type, sizes)} -> {HANDLE}", HANDLE)


def empty_handle(code: Code, shape: Sequence[Size], dtype: str) -> Ssa:
    """A tensor that has no elements, and so no element of garbage either."""
    type = tensor_type(shape, element_type(dtype))
    sizes = [size for size in shape if isinstance(size, Ssa)]
    return exported(code, code.value(f"flow.tensor.empty : {_with_sizes(type, sizes)}", type), sizes)


def _with_sizes(type: Type, sizes: Sequence[Size]) -> str:
    return f"{type}{{{listed(sizes)}}}" if sizes else str(type)


def forwarding(name: str, callee: str, takes: Sequence[Type], results: int, reflection: Mapping[str, str]) -> str:
    code = Code()
    arguments = [*map(code.fresh, takes)]
    with function(code, name, arguments, results, reflection):
        give(code, call(code, callee, arguments, results))
    return "\n".join(code.lines)


def padded_entry(signature: Signature, callee: str, reflection: Mapping[str, str]) -> str:
    """Emit the entry point for padded inputs.

    It checks that no buffer is packed, and calls the function that takes both forms.
    """
    code = HostCode()
    arguments = [code.fresh(HANDLE) for _ in signature.arguments]
    with function(code, signature.name, arguments, len(signature.results), reflection):
        first = signature.packable_inputs[0]
        batch, time, *_ = signature.inputs[first].dims
        lengths = arguments[len(signature.inputs) + signature.input_lengths.index(time)]
        is_padded = size_of(code, arguments[first], 0).compare("eq", size_of(code, lengths, 0))
        code.require(is_padded, f"the arguments disagree about the size of {signature.dims[batch].name}")
        # The call must wait for the check, and IREE's scheduler orders by data alone.
        arguments[first] = code.after_effects(arguments[first])
        give(code, call(code, callee, arguments, len(signature.results)))
    return "\n".join(code.lines)
