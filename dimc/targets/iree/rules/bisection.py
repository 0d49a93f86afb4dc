"""Binary search inside a `generate`."""

from collections.abc import Callable, Sequence

from dimc.targets.common.emit.code import Ssa


def bit_length(number: Ssa) -> Ssa:
    length = number.like(0)
    for bits in (16, 8, 4, 2, 1):
        length = number.call("arith.shrui", length + bits).compare("ne", 0).select(length + bits, length)
    return length + 1


def count_leading(limit: Ssa, bits: Ssa, holds: Callable[[Ssa], Ssa]) -> Ssa:
    """Return the first number for which `holds` is false, or else `limit`. It must be false from there on.

    Each step settles one of the count's `bits`. `holds` may be asked about 0 even if `limit` is 0.
    """
    code = limit.code

    def step(number: Ssa, found: Sequence[Ssa]) -> Sequence[Ssa]:
        more = found[0] + code.index(1).call("arith.shli", bits - number - 1)
        return [(holds(more.min(limit).max(1) - 1) & more.compare("le", limit)).select(more, found[0])]

    return code.fori_loop(0, bits, 1, [code.index(0)], step)[0]
