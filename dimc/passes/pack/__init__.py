"""Drops the padding: `[batch, time]` becomes one dim of real tokens, row after row.

Packing starts at the ops whose cost grows with the tokens, and spreads both ways through every op that is parallel in
both dims. Reductions, running sums and gathers along `time` work on the packed rows too. A value that is needed in the
other form is packed or unpacked by one gather.
"""

from dimc.ir.graph import Block
from dimc.passes.pack.decomposition import Decompose
from dimc.passes.pack.rewriting import Pack


def pack(function: Block) -> Block:
    return Pack(Decompose(function).run()).run()
