"""The passes. Each takes a valid program and gives a new valid program that computes the same."""

from collections.abc import Callable, Iterable
from functools import partial

from dimc.errors import DimcError, suggest
from dimc.ir.graph import Block
from dimc.ir.kernels import KernelTable
from dimc.ir.program import Program
from dimc.passes.fuse import fuse
from dimc.passes.lengths import lengths
from dimc.passes.mask import mask
from dimc.passes.pack import pack

# In the order in which they run. `fuse` and `pack` are optional, but the attention that `fuse` makes needs `pack`.
PASSES = ("fuse", "pack", "mask", "lengths")


def run_passes(program: Program, names: Iterable[str], kernels: KernelTable) -> Program:
    """`kernels` are the target's, for `fuse`."""
    functions: list[Callable[[Block], Block]] = [partial(fuse, kernels=kernels), pack, mask, lengths]
    for name in names:
        if name not in PASSES:
            raise DimcError(f"there is no pass {name!r}{suggest(name, PASSES)}; the passes are {', '.join(PASSES)}")
        program = program.map(functions[PASSES.index(name)])
    return program
