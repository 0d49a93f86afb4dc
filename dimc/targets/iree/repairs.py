"""Edits a module between IREE's late phases, to get around faults of its VM, its allocator and NVIDIA's Vulkan driver.

`process.py` runs this file, so it imports nothing of dimc.
"""

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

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
