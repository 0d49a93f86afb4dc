"""The entry points of a function whose one body takes padded rows and packed ones."""

from collections.abc import Mapping

from dimc.format.manifest import Signature
from dimc.targets.common.emit.code import Code, Ssa, listed, quoted
from dimc.targets.common.emit.host import HostCode
from dimc.targets.common.emit.mlir_types import HANDLE, INDEX, ShapedType

SHARED = " attributes {inlining_policy = #util.inline.never}"


def reflecting(reflection: Mapping[str, str]) -> str:
    """The attributes of a function that tell the runtime about it."""
    entries = listed(f"{quoted(key)} = {quoted(text)}" for key, text in reflection.items())
    return f" attributes {{iree.reflection = {{{entries}}}}}" if entries else ""


def _size(code: Code, handle: Ssa, axis: int) -> Ssa:
    return code.value(f"hal.buffer_view.dim<{handle} : {HANDLE}>[{axis}] : index", INDEX)


def imported(code: Code, handle: Ssa, type: ShapedType, *, consume: bool = False) -> Ssa:
    """With `consume`, an update may overwrite the buffer."""
    sizes = listed(_size(code, handle, axis) for axis, size in enumerate(type.shape) if not isinstance(size, int))
    op = "hal.tensor.import consume" if consume else "hal.tensor.import"
    return code.value(f"{op} {handle} : {HANDLE} -> {type}" + (f"{{{sizes}}}" if sizes else ""), type)


def padded_entry(signature: Signature, reflection: Mapping[str, str]) -> str:
    """It checks that no buffer is packed, and calls the entry point for rows."""
    code = HostCode()
    arguments = [code.fresh(HANDLE) for _ in signature.arguments]
    results = [code.fresh(HANDLE) for _ in signature.results]
    takes = listed([HANDLE] * len(arguments))
    gives = listed([HANDLE] * len(results))
    parameters = listed(f"{argument}: {HANDLE}" for argument in arguments)
    with code.region(f"func.func @{quoted(signature.name)}({parameters}) -> ({gives}){reflecting(reflection)}"):
        first = signature.packable_inputs[0]
        batch, time, *_ = signature.inputs[first].dims
        lengths = arguments[len(signature.inputs) + signature.input_lengths.index(time)]
        is_padded = _size(code, arguments[first], 0).compare("eq", _size(code, lengths, 0))
        code.require(is_padded, f"the arguments disagree about the size of {signature.dims[batch].name}")
        # The call must wait for the check, and IREE's scheduler orders by data alone.
        arguments[first] = code.after_effects(arguments[first])
        call = f"func.call @{quoted(signature.rows_entry)}({listed(arguments)}) : ({takes}) -> ({gives})"
        code.line(f"{listed(results)} = {call}" if results else call)
        code.line(f"return {listed(results)} : {gives}" if results else "return")
    return "\n".join(code.lines)
