"""Finds which registers a function of the host's code still needs at each point."""

from collections.abc import Sequence
from dataclasses import dataclass

from dimc.format.launch_plan import HostBlock


@dataclass(frozen=True)
class Liveness:
    """For each block, the registers that are live at its entry, and those that die at each of its instructions."""

    needed: Sequence[set[int]]
    dying: Sequence[Sequence[Sequence[int]]]


def liveness(blocks: Sequence[HostBlock]) -> Liveness:
    """Compute the live registers by a backward dataflow analysis."""
    needed: list[set[int]] = [set() for _ in blocks]
    dying: list[list[list[int]]] = [[] for _ in blocks]
    has_loop = any(target <= number for number, block in enumerate(blocks) for target in _successors(block))
    has_changed = True
    while has_changed:
        has_changed = False
        for number, block in reversed([*enumerate(blocks)]):
            live = {register for target in _successors(block) for register in needed[target]}
            dying[number] = []
            for _, results, operands, *_ in reversed(block.instructions):
                dying[number].append([each for each in {*results, *operands} if each not in live])
                live.difference_update(results)
                live.update(operands)
            dying[number].reverse()
            live.difference_update(block.arguments)
            has_changed |= has_loop and live != needed[number]
            needed[number] = live
    return Liveness(needed, dying)


def _successors(block: HostBlock) -> Sequence[int]:
    _, _, _, *targets = block.instructions[-1]
    return targets
