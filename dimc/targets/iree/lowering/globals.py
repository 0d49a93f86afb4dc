"""The artifact's globals, which hold its parameters, and the functions that save and restore them.

A mutable buffer's current value is a handle. IREE would fuse mutable tensors that begin in one allocation.
"""

from collections.abc import Sequence

from dimc.format.manifest import PARAMETER_SCOPE, READ_STATE, WRITE_STATE
from dimc.ir.dims import DimExpr
from dimc.targets.common.emit.code import Ssa, listed, quoted
from dimc.targets.common.emit.mlir_types import HANDLE, element_type, tensor_type
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode
from dimc.targets.common.storage import Buffer


def _name(buffer: Buffer, kind: str) -> str:
    # The dot keeps these apart from functions, whose names are Python identifiers.
    return "@" + quoted(f"{kind}.{buffer.name}")


def _first_value(code: TensorCode, buffer: Buffer, dims: Sequence[DimExpr]) -> SsaTensor:
    if buffer.starts_at_zero:
        return code.splat(code.constant(0, element_type(buffer.dtype)), dims, buffer.dtype)
    text = f"util.global.load {_name(buffer, 'weights')} : {code.type_of(dims, buffer.dtype)}"
    return code.define(text, dims, buffer.dtype)


def _handle(code: TensorCode, buffer: Buffer) -> Ssa:
    return code.value(f"util.global.load {_name(buffer, 'state')} : {HANDLE}", HANDLE)


def load(code: TensorCode, buffer: Buffer) -> SsaTensor:
    """The buffer in its own dtype, which may be narrower than its parameter's."""
    dims = [*map(DimExpr, buffer.shape)]
    return (
        code.held_by(_handle(code, buffer), dims, buffer.dtype) if buffer.mutable else _first_value(code, buffer, dims)
    )


def storing(buffer: Buffer, handle: Ssa) -> str:
    return f"util.global.store {handle}, {_name(buffer, 'state')} : {HANDLE}"


def declare(buffers: Sequence[Buffer]) -> str:
    """Return the declarations of the parameters' globals, and the initializer of the mutable ones."""
    code = TensorCode()
    mutable = [buffer for buffer in buffers if buffer.mutable]
    for buffer in buffers:
        if not buffer.starts_at_zero:
            named = f"#flow.parameter.named<{quoted(PARAMETER_SCOPE)}::{quoted(buffer.name)}>"
            type = tensor_type(buffer.shape, element_type(buffer.dtype))
            code.line(f"util.global private {_name(buffer, 'weights')} = {named} : {type}")
    for buffer in mutable:
        code.line(f"util.global private mutable {_name(buffer, 'state')} : {HANDLE}")
    if mutable:
        with code.region("util.initializer"):
            # Nothing is updated in place, so zeros of one type can be one buffer.
            kinds = {each: (each.shape, each.dtype) if each.starts_at_zero else each for each in mutable}
            firsts = {kind: each for each, kind in kinds.items()}
            values = [_first_value(code, each, [*map(DimExpr, each.shape)]) for each in firsts.values()]
            # Handed over together, they share one allocation. If that is large, the CPU's pool does not keep it.
            handles = dict(zip(firsts, map(code.handle, values), strict=True))
            for buffer, kind in kinds.items():
                code.line(storing(buffer, code.hidden(handles[kind])))
            code.line("util.return")
        _state_functions(code, buffers, mutable)
    return "\n".join(code.lines)


def _state_functions(code: TensorCode, buffers: Sequence[Buffer], mutable: Sequence[Buffer]) -> None:
    types = listed([HANDLE] * len(buffers))
    with code.region(f"func.func @{quoted(READ_STATE)}() -> ({types})"):
        handles = [_handle(code, each) if each.mutable else code.handle(load(code, each)) for each in buffers]
        code.line(f"return {listed(handles)} : {types}")
    handles = [code.fresh(HANDLE) for _ in mutable]
    with code.region(f"func.func @{quoted(WRITE_STATE)}({listed(f'{each}: {HANDLE}' for each in handles)})"):
        code.lines += map(storing, mutable, handles)
        code.line("return")
