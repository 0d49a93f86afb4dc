"""Compiles a module as `iree-compile` does, but phase by phase, so that dimc can check and edit it in between.

Run as: SOURCE -o OUTPUT FLAGS...

OUTPUT.json gets the source lines of each kernel. If a dispatch has more operands than the device takes, there is no
OUTPUT, and OUTPUT.excess describes each such dispatch. If IREE would mix up a dispatch's results, there is
OUTPUT.repeats instead. For a GPU, OUTPUT.host gets the host's code, which `host_code.py` beside this file reads. For
Vulkan, OUTPUT.recorder gets the module that `recorder.py` writes.

If there is a SOURCE.places, OUTPUT lacks only its weights, which belong at its end. That file has their total size and
where each key starts among them, as JSON. Without it, the module asks its runtime for each parameter.
"""

import ctypes
import json
import re
import runpy
import shutil
import sys
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from iree.compiler import ir, passmanager
from iree.compiler.api import ctypes_dl
from iree.compiler.dialects._ods_common import _cext

# Inside a region that carries no plain tensor, IREE drops fills, and forgets that some work has to wait for the rest.
FLATTEN_REGIONS = "util.func(convert-scf-to-cf)"

LOWER_GRIDS = "builtin.module(hal.executable(hal.executable.variant(lower-affine)))"

# This pass hands a dispatch's first result to the users of any result that repeats an earlier one.
MERGING_PASS = "iree-dispatch-creation-fuse-encoding-ops-into-dispatch-regions-pass"

# The most 32-bit constants and bindings of a dispatch. Vulkan guarantees 128 bytes of push constants.
LIMITS = {"local": (64, 32), "cuda": (64, 16), "vulkan": (32, 16)}


def kernel_lines(module: Any, source: str) -> dict[str, list[str]]:
    """Return each kernel's source lines, in a module whose functions have no nested regions."""
    places: dict[str, set[tuple[str, int]]] = {}
    functions = (each for each in module.regions[0].blocks[0].operations if each.operation.name.startswith("util."))
    for block in (block for function in functions for region in function.regions for block in region.blocks):
        for op in block.operations:
            if op.operation.name == "flow.dispatch":
                # What follows " at " is the line of the function into which the op was inlined.
                found = re.findall(r'(?<! at )"(?:[^"]*/)?([^"/]+)":(\d+):0', str(op.location))
                own = places.setdefault(ir.SymbolRefAttr(op.attributes["entry_points"][0]).value[-1], set())
                own.update((file, int(line)) for file, line in found if file != source)
    return {kernel: [f"{unescaped(file)}:{line}" for file, line in sorted(own)] for kernel, own in places.items()}


def device_of(flags: Sequence[str]) -> str:
    return next(flag.partition("=")[2] for flag in flags if flag.startswith("--iree-hal-target-device="))


def oversized_dispatches(module: Any, flags: Sequence[str]) -> list[dict[str, str]]:
    """Find the dispatches with more constants or buffers than the device takes.

    The module is in the `stream` dialect, where operands have been packed into 32-bit constants.
    """
    most_constants, most_bindings = LIMITS[device_of(flags)]
    found = []

    def visit(op: Any) -> Any:
        if op.name == "stream.cmd.dispatch":
            _, constants, bindings, *_ = op.attributes["operandSegmentSizes"]
            if constants > most_constants or bindings > most_bindings:
                needs = f"{constants} constants and {bindings} buffers"
                reason = f"needs {needs}, and the target takes {most_constants} and {most_bindings}"
                found.append({"kernel": op.attributes["entry_points"][0].value[-1], "reason": reason})
        return ir.WalkResult.SKIP if op.name.endswith(".executable") else ir.WalkResult.ADVANCE

    module.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def repeats_a_result(folder: Path) -> bool:
    """Return whether a dispatch returns one value twice, which `MERGING_PASS` would get wrong.

    No phase ends before that pass, so this reads the functions as they were printed there.
    """
    for path in folder.rglob("*.mlir"):
        for returned in re.findall(r"flow\.return (%[^:]*) :", path.read_text(encoding="utf-8", errors="replace")):
            first, *others = returned.split(", ")
            if any(others.count(each) > 1 for each in others if each != first):
                return True
    return False


def unescaped(text: str) -> str:
    return urllib.parse.unquote(text.replace("%", "%25").replace("\\", "%"))


def run_phases(invocation: Any, first: bytes, last: bytes) -> bool:
    """Run a range of IREE's phases.

    It leaves verifying to its caller. Doing that after each pass would take a quarter of the time.
    """
    library = ctypes_dl._dylib
    handle = ctypes.c_void_p(invocation._inv_p)
    library.ireeCompilerInvocationSetVerifyIR(handle, False)
    library.ireeCompilerInvocationSetCompileFromPhase(handle, first)
    library.ireeCompilerInvocationSetCompileToPhase(handle, last)
    return bool(invocation.execute())


def continue_phases(invocation: Any, module: Any, first: bytes, last: bytes) -> bool:
    invocation.import_module(module)
    return run_phases(invocation, first, last) and is_valid(module)


def is_valid(module: Any) -> bool:
    try:
        return bool(module.verify())
    except ir.MLIRError as error:
        print(error, file=sys.stderr)
        return False


def sibling(name: str) -> Any:
    """Load the script of this name that lies beside this one."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name(f"{name}.py"))))


def host_code_reader(module: Any, device: str) -> Any:
    """Return a reader of a module whose executables have been translated, and so say how to work out their grids."""
    passmanager.PassManager.parse(LOWER_GRIDS).run(module)
    return sibling("host_code").HostCodeReader(module, has_lengths=device == "vulkan")


def write_recorder(session: Any, module: Any, reader: Any, path: str) -> bool:
    recorder = ir.Module.parse(sibling("recorder").recorder_text(module, reader.operand_counts)).operation.clone()
    compiling, writing = (session.invocation() for _ in range(2))
    compiling.enable_console_diagnostics()
    if not continue_phases(compiling, recorder, b"executable-targets", b"end"):
        return False
    sibling("repairs").repair_registers(recorder)
    writing.import_module(recorder)
    with ctypes_dl.Output.open_file(path) as file:
        writing.output_vm_bytecode(file)
        file.keep()
    return True


def main(source: str, _: str, output: str, *flags: str) -> bool:
    """Compile a module phase by phase, and write it with the files that describe it."""
    api: Any = ctypes_dl
    # Else each handle of an op would search the disk for its dialect's module.
    _cext.globals.dialect_search_modules = []
    printed = Path(output).with_name("regions")
    shutil.rmtree(printed, ignore_errors=True)
    printing = [f"--mlir-print-ir-before={MERGING_PASS}", f"--mlir-print-ir-tree-dir={printed}"]
    printing += ["--mlir-elide-elementsattrs-if-larger=8", "--mlir-elide-resource-strings-if-larger=8"]
    api._initializeGlobalCL("iree-compile", *printing, *flags)
    embedding = sibling("embedding")
    repairs = sibling("repairs")
    places = json.loads(path.read_bytes()) if (path := Path(f"{source}.places")).exists() else None
    session = api.Session()
    with session.context:
        invocations = [session.invocation() for _ in range(5)]
        starting, scheduling, translating, compiling, writing = invocations
        for each in invocations:
            each.enable_console_diagnostics()
        if not (
            starting.parse_source(api.Source.open_file(session, source))
            and run_phases(starting, b"start", b"flow")
            and starting.execute_text_pass_pipeline(FLATTEN_REGIONS)
        ):
            return False
        if repeats_a_result(printed):
            Path(f"{output}.repeats").touch()
            return False
        Path(f"{output}.json").write_text(json.dumps(kernel_lines(module := starting.export_module(), source)))
        if not is_valid(module) or not continue_phases(scheduling, module, b"flow", b"stream"):
            return False
        if oversized := oversized_dispatches(module, flags):
            Path(f"{output}.excess").write_text(json.dumps(oversized))
            return False
        if places:
            embedding.load_from_stand_in(module, places["starts"], places["total"])
        if not continue_phases(translating, module, b"stream", b"executable-targets"):
            return False
        device = device_of(flags)
        reader = host_code_reader(module, device) if device != "local" else None
        repairs.repair_shaders(module)
        if device == "vulkan" and not write_recorder(session, module, reader, f"{output}.recorder"):
            return False
        if not continue_phases(compiling, module, b"executable-targets", b"end"):
            return False
        if not reader:
            repairs.report_large_allocations(module)
        repairs.repair_registers(module)
        embedding.put_stand_in_last(repairs.members(module))
        writing.import_module(module)
        with api.Output.open_file(output) as file:
            writing.output_vm_bytecode(file)
            file.keep()
        written = Path(output).read_bytes()
        constants = embedding.rodata(repairs.members(module))
        if reader:
            Path(f"{output}.host").write_text(json.dumps(reader.plan(embedding.constant_starts(written, constants))))
        if places:
            Path(output).write_bytes(embedding.without_stand_in(written, constants, places["total"]))
    return True


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
