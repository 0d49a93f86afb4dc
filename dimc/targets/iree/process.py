"""Compiles a module as `iree-compile` does, and repairs IREE's faults between its phases.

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

SHARES_BUFFERS = "row_scan"  # In the name of a kernel whose threads read what others have written to a buffer.
KEEPS_NAN = "SignedZeroInfNanPreserve"

# A CPU's allocation that outgrows IREE's pool is fresh from the system. If dimc's runtime is there, it hears of each.
ALLOCA = "hal.device.queue.alloca"
REPORTING_ALLOCA = f"""
!buffer = !vm.ref<!hal.buffer>
!device = !vm.ref<!hal.device>
!fence = !vm.ref<!hal.fence>
vm.module @addition {{
  vm.import private @{ALLOCA}()
  vm.import private optional @dimc_memory.advise(%buffer: !buffer, %ready: !fence)
  vm.func private @dimc$alloca(
    %device: !device, %queue: i64, %wait: !fence, %ready: !fence, %pool: i64, %type: i32, %use: i32, %size: i64,
    %flags: i64
  ) -> !buffer {{
    %buffer = vm.call @{ALLOCA}(%device, %queue, %wait, %ready, %pool, %type, %use, %size, %flags)
      : (!device, i64, !fence, !fence, i64, i32, i32, i64, i64) -> !buffer
    %slab = vm.const.i64 {2**26}
    %is_large = vm.cmp.lt.i64.s %slab, %size : i64
    %is_heard = vm.import.resolved @dimc_memory.advise : i32
    %is_reported = vm.and.i32 %is_large, %is_heard : i32
    vm.cond_br %is_reported, ^report, ^skip
  ^report:
    vm.call @dimc_memory.advise(%buffer, %ready) : (!buffer, !fence) -> ()
    vm.br ^done
  ^skip:
    // IREE has placed its own discards by now, and a return frees no register.
    vm.discard.refs %ready : !fence
    vm.br ^done
  ^done:
    vm.return %buffer : !buffer
  }}
}}"""


def members(module: Any) -> Any:
    """The block of the VM module in a builtin one."""
    return module.regions[0].blocks[0].operations[0].regions[0].blocks[0]


def report_large_allocations(module: Any) -> None:
    """Route the module's allocations through a function that tells dimc's runtime of the large ones."""
    calls = [
        op
        for function in members(module)
        for region in function.regions
        for block in region.blocks
        for op in block
        if op.operation.name == "vm.call" and op.attributes["callee"].value == ALLOCA
    ]
    for call in calls:
        call.attributes["callee"] = ir.FlatSymbolRefAttr.get("dimc$alloca")
    if calls:
        addition = ir.Module.parse(REPORTING_ALLOCA)
        _, *new, _ = members(addition.operation)
        for op in new:
            op.move_before(members(module).operations[len(members(module).operations) - 1])


def order_buffers(shader: Any) -> None:
    """Let a workgroup's threads see each other's writes to buffers. MLIR's barrier orders only shared memory."""

    def visit(op: Any) -> Any:
        if op.name == "spirv.ControlBarrier":
            semantics = "#spirv.memory_semantics<AcquireRelease|UniformMemory|WorkgroupMemory>"
            op.attributes["memory_semantics"] = ir.Attribute.parse(semantics)
        elif op.name == "spirv.GlobalVariable" and "binding" in op.attributes:
            op.attributes["coherent"] = ir.UnitAttr.get()
        return ir.WalkResult.ADVANCE

    shader.walk(visit)


def repair_shaders(module: Any) -> None:
    """Repair the shaders for NVIDIA's driver.

    It reads stale values beside a NonWritable buffer, and loses a NaN unless it is told to keep it.
    """
    shaders = []

    def visit(op: Any) -> Any:
        if op.name == "spirv.module":
            shaders.append(op)
        return ir.WalkResult.SKIP if op.name in ("spirv.module", "util.func") else ir.WalkResult.ADVANCE

    module.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    for shader in shaders:
        needs = str(shader.attributes["vce_triple"])
        with_controls = needs.replace("], [", f", {KEEPS_NAN}], [SPV_KHR_float_controls, ").replace(", ]", "]")
        shader.attributes["vce_triple"] = ir.Attribute.parse(with_controls)
        block = shader.regions[0].blocks[0]
        if any(SHARES_BUFFERS in str(op.attributes["fn"]) for op in block if op.operation.name == "spirv.EntryPoint"):
            order_buffers(shader)
        for op in [*block]:
            if "non_writable" in op.attributes:
                del op.attributes["non_writable"]
            if op.operation.name == "spirv.EntryPoint":
                for bits in (16, 32) if "Float16" in needs else (32,):
                    attributes = {
                        "fn": op.attributes["fn"],
                        "execution_mode": ir.Attribute.parse(f"#spirv.execution_mode<{KEEPS_NAN}>"),
                        "values": ir.Attribute.parse(f"[{bits} : i32]"),
                    }
                    at = ir.InsertionPoint(block)
                    ir.Operation.create("spirv.ExecutionMode", attributes=attributes, loc=op.location, ip=at)


def repair_registers(module: Any) -> None:
    """Avoid two faults of the register allocator of IREE's VM, in each function."""
    for function in members(module):
        with function.location:
            blocks = [block for region in function.regions for block in region.blocks]
            widen_arguments(blocks)
            pad_blocks(blocks)


def widen_arguments(blocks: Sequence[Any]) -> None:
    """Widen the 32-bit arguments of blocks that also have 64-bit ones.

    At a branch, IREE moves 32-bit and 64-bit values as if their registers could not overlap.

    So a block that takes both gets all as 64 bits.
    """
    narrow = ir.IntegerType.get_signless(32)
    wide = ir.IntegerType.get_signless(64)
    mixed = {block for block in blocks[1:] if {narrow, wide} <= set(block.arguments.types)}
    for branch in (block.operations[len(block.operations) - 1] for block in blocks):
        targets = [(target in mixed, argument) for target in branch.successors for argument in target.arguments]
        for position, (is_mixed, argument) in enumerate(targets, len(branch.operands) - len(targets)):
            if is_mixed and argument.type == narrow:
                widened = ir.Operation.create(
                    "vm.ext.i32.i64.u", [wide], [branch.operands[position]], ip=ir.InsertionPoint(branch)
                )
                branch.operands[position] = widened.result
    for block in (block for block in blocks if block in mixed):
        for argument in (argument for argument in block.arguments if argument.type == narrow):
            argument.set_type(wide)
            cut = ir.Operation.create(
                "vm.trunc.i64.i32", [narrow], [argument], ip=ir.InsertionPoint.at_block_begin(block)
            )
            argument.replace_all_uses_except(cut.result, cut)


def pad_blocks(blocks: Sequence[Any]) -> None:
    """Begin each block that has arguments with an op that reads nothing.

    IREE may give a block's argument the register of a value that the block's first op has yet to read.
    """
    for block in (block for block in blocks if len(block.arguments)):
        ir.Operation.create(
            "vm.const.i32.zero", [ir.IntegerType.get_signless(32)], ip=ir.InsertionPoint.at_block_begin(block)
        )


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
    repair_registers(recorder)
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
        reader = host_code_reader(module, device_of(flags)) if device_of(flags) != "local" else None
        repair_shaders(module)
        if (
            reader
            and device_of(flags) == "vulkan"
            and not write_recorder(session, module, reader, f"{output}.recorder")
        ):
            return False
        if not continue_phases(compiling, module, b"executable-targets", b"end"):
            return False
        if not reader:
            report_large_allocations(module)
        repair_registers(module)
        embedding.put_stand_in_last(members(module))
        writing.import_module(module)
        with api.Output.open_file(output) as file:
            writing.output_vm_bytecode(file)
            file.keep()
        written = Path(output).read_bytes()
        constants = embedding.rodata(members(module))
        if reader:
            Path(f"{output}.host").write_text(json.dumps(reader.plan(embedding.constant_starts(written, constants))))
        if places:
            Path(output).write_bytes(embedding.without_stand_in(written, constants, places["total"]))
    return True


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
