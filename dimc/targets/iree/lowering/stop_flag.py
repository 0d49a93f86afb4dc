"""The flag by which the runtime stops a loop. It lies in the host's memory, so reading it waits for no device."""

from dimc.format.manifest import STOP_FLAG
from dimc.targets.common.emit.code import Code, quoted
from dimc.targets.common.emit.host import HostCode
from dimc.targets.common.emit.mlir_types import BUFFER, I32

_GLOBAL = "@stop.flag"
_BYTES = 4


def check(code: HostCode) -> None:
    """Fail the call if the flag is set.

    Like any other check, it precedes the stores, so a stopped call changes nothing.
    """
    buffer = code.hidden(code.value(f"util.global.load {_GLOBAL} : {BUFFER}", BUFFER))
    start = code.index(0)
    size = code.index(_BYTES)
    flag = code.value(f"util.buffer.load {buffer}[{start} for {size}] : {BUFFER}{{{size}}} -> i32", I32)
    code.require(flag.compare("eq", 0), "the call was stopped")


def declare() -> str:
    code = Code()
    code.line(f"util.global private {_GLOBAL} : {BUFFER}")
    with code.region("util.initializer"):
        start = code.index(0)
        size = code.index(_BYTES)
        zero = code.constant(0, I32)
        buffer = code.value(f"util.buffer.alloc uninitialized : {BUFFER}{{{size}}}", BUFFER)
        code.line(f"util.buffer.store {zero}, {buffer}[{start} for {size}] : i32 -> {BUFFER}{{{size}}}")
        code.line(f"util.global.store {buffer}, {_GLOBAL} : {BUFFER}")
        code.line("util.return")
    with code.region(f"func.func @{quoted(STOP_FLAG)}() -> {BUFFER}"):
        code.line(f"return {code.value(f'util.global.load {_GLOBAL} : {BUFFER}', BUFFER)} : {BUFFER}")
    return "\n".join(code.lines)
