"""What `iree-compile` does, with two repairs on the way. Run as: SOURCE -o OUTPUT FLAGS..."""

import ctypes
import sys
from typing import Any

from iree.compiler import ir
from iree.compiler.api import ctypes_dl

# Inside a region that carries no plain tensor, IREE forgets that some work has to wait for other work.
FLATTEN_REGIONS = "util.func(convert-scf-to-cf)"


def pad_blocks(module: Any) -> None:
    """IREE may give a block's argument the register of a value that the block's first op has yet to read.

    So each such block begins with an op that reads nothing.
    """
    for function in module.regions[0].blocks[0].operations[0].regions[0].blocks[0].operations:
        for block in (block for region in function.regions for block in region.blocks if len(block.arguments)):
            with ir.InsertionPoint.at_block_begin(block), function.location:
                ir.Operation.create("vm.const.i32.zero", [ir.IntegerType.get_signless(32)])


def run_phases(invocation: Any, first: bytes, last: bytes) -> bool:
    library, handle = ctypes_dl._dylib, ctypes.c_void_p(invocation._inv_p)
    library.ireeCompilerInvocationSetCompileFromPhase(handle, first)
    library.ireeCompilerInvocationSetCompileToPhase(handle, last)
    return bool(invocation.execute())


def main(source: str, _: str, output: str, *flags: str) -> bool:
    api: Any = ctypes_dl
    api._initializeGlobalCL("iree-compile", *flags)
    session = api.Session()
    with session.context:
        compiling, writing = session.invocation(), session.invocation()
        compiling.enable_console_diagnostics()
        if not (
            compiling.parse_source(api.Source.open_file(session, source))
            and run_phases(compiling, b"start", b"flow")
            and compiling.execute_text_pass_pipeline(FLATTEN_REGIONS)
            and run_phases(compiling, b"flow", b"end")
        ):
            return False
        pad_blocks(module := compiling.export_module())
        writing.enable_console_diagnostics()
        writing.import_module(module)
        with api.Output.open_file(output) as file:
            writing.output_vm_bytecode(file)
            file.keep()
    return True


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
