"""Brings an artifact's weights to the device."""

from collections.abc import Mapping

from dimc.format.dtypes import Array
from dimc.format.launch_plan import LaunchPlan
from dimc.runtime.plans.commands import Allocation, Copy, Handle, Pointer, Space, aligned
from dimc.runtime.plans.interpreter import HostProgram, Initializer
from dimc.runtime.plans.memory import DeviceBlock
from dimc.runtime.plans.queue import CommandQueue


def initialize(
    program: HostProgram, plan: LaunchPlan, queue: CommandQueue, module: Array, weights: Mapping[str, Array]
) -> None:
    """Give the program its globals. `module` has the embedded weights, and `weights` are the others."""
    blocks: list[DeviceBlock] = []

    def reserve(size: int) -> int:
        blocks.append(queue.memory.allocate(size))
        return blocks[-1].address

    for name in plan.initializers:
        queue.run_once(Initializer(program, name, reserve, module, weights).run().commands)
    _separate_state(program, queue)
    kept = {each.start for each in program.allocations()}
    for block in (block for block in blocks if block.address not in kept):
        queue.memory.free(block)


def _separate_state(program: HostProgram, queue: CommandQueue) -> None:
    """Mutable parameters begin as weights, or as zeros that they share. Each is copied to a place of its own."""
    state = {name: each for name, each in program.globals.items() if isinstance(each, Handle)}
    if not state:
        return
    block = queue.memory.allocate(sum(aligned(each.size) for each in state.values()))
    home = Pointer(Allocation(Space.FIXED, block.address, block.size))
    copies = []
    for name, first in state.items():
        copies.append(Copy(first.pointer, home, first.size))
        program.globals[name] = first._replace(pointer=home)
        home = home.advanced(aligned(first.size))
    queue.run_once(copies)
