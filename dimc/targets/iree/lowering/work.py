"""Counts the arithmetic and the memory traffic of each kernel, for `dimc profile`.

Sizes are known only at run time, so the host adds them up. It does that at the end of a block, where it waits anyway.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from dimc.format.manifest import READ_WORK
from dimc.ir.dims import DimExpr
from dimc.targets.common.emit.code import Code, listed, quoted
from dimc.targets.common.emit.host import HostCode, product
from dimc.targets.common.emit.mlir_types import I64

_MEASURES = ("flops", "bytes")


@dataclass(frozen=True)
class Amount:
    """`factor` times the sizes of `dims`, divided by the size of `per`."""

    factor: int
    dims: Sequence[DimExpr]
    per: DimExpr | None = None


# For each kernel and measure, a global for each block. IREE would move a load past a loop that stores the same one.
Counters = dict[tuple[str, str], list[str]]


@dataclass
class Work:
    """The work of one block."""

    _terms: dict[tuple[str, str], Counter[tuple[tuple[DimExpr, ...], DimExpr | None]]] = field(default_factory=dict)

    def add(self, kernel: str, flops: Sequence[Amount], traffic: Sequence[Amount]) -> None:
        for measure, amounts in zip(_MEASURES, (flops, traffic), strict=True):
            terms = self._terms.setdefault((kernel, measure), Counter())
            for amount in amounts:
                dynamic = tuple(dim for dim in amount.dims if dim.is_dynamic())
                terms[dynamic, amount.per] += amount.factor * math.prod(
                    dim.size for dim in amount.dims if dim.is_static()
                )

    def record(self, code: HostCode, counters: Counters) -> None:
        for key, terms in self._terms.items():
            own = counters.setdefault(key, [])
            own.append(name := "@" + quoted(".".join([*key, str(len(own))])))
            total = code.value(f"util.global.load {name} : i64", I64)
            for (dims, per), factor in terms.items():
                amount = code.index(product([factor, *map(code.size, dims)])) // (code.extent(per) if per else 1)
                total += amount.convert("arith.index_cast", I64)
            code.line(f"util.global.store {total}, {name} : i64")


def declare(counters: Counters, kernels: Sequence[str]) -> str:
    """The globals, and a function that returns their totals: FLOPs and bytes of `dimc.KIND.0`, then of the next."""
    code = Code()
    groups = [counters[kernel, measure] for kernel in kernels for measure in _MEASURES]
    for name in (name for group in groups for name in group):
        code.line(f"util.global private mutable {name} = 0 : i64")
    if types := listed([I64] * len(groups)):
        with code.region(f"func.func @{quoted(READ_WORK)}() -> ({types})"):
            totals = [sum(code.value(f"util.global.load {name} : i64", I64) for name in group) for group in groups]
            code.line(f"return {listed(totals)} : {types}")
    return "\n".join(code.lines)
