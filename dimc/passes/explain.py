"""Says what the passes made of a program's costly ops, and why they left some alone."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.graph import Block, Location, Value
from dimc.ir.program import Program
from dimc.passes import run_passes
from dimc.passes.fuse.attention import match_attention
from dimc.passes.fuse.rows import why_not_linear
from dimc.passes.pack import plan, why_not_packed

_COSTLY = (ops.Attention, ops.Depthwise, ops.Dot, ops.Linear, ops.Normalize, ops.PrefixAttention, ops.Product)


@dataclass(frozen=True)
class Remark:
    location: Location | None
    what: str
    packing: str


def explain(program: Program, passes: Sequence[str]) -> dict[str, Counter[Remark]]:
    """For each function, how often each remark holds."""
    fuses, remarks = "fuse" in passes, {}
    for name, body in run_passes(program, ["fuse"] * fuses).functions.items():
        before = program.functions[name]
        matches = ((value.location, match_attention(before, value)) for value in before.walk() if fuses)
        found = Counter(_remarks(body, fuses))
        found.update(
            Remark(location, f"attention, not fused: {reason}", "")
            for location, reason in matches
            if isinstance(reason, str)
        )
        remarks[name] = found
    return remarks


def _remarks(function: Block, fuses: bool) -> Iterator[Remark]:
    packed = plan(function)
    for value in function.walk():
        if isinstance(value.op, _COSTLY):
            packing = "packed" if value in packed else why_not_packed(value)
            yield Remark(value.location, _described(value) if fuses else "contraction, left to IREE", packing)


def _described(value: Value) -> str:
    match op := value.op:
        case ops.Linear(tail=body) | ops.Depthwise(tail=body) | ops.Normalize(body=body):
            steps = [getattr(each.op, "kind", each.op.mnemonic) for each in body.values if each.operands]
            steps += ["argmax"] * (isinstance(op, ops.Linear) and op.argmax)
            merged = value.operands[1].op if isinstance(op, ops.Linear) else None
            siblings = f" of {len(merged.parts)} merged layers" if isinstance(merged, ops.Concat) else ""
            return f"{op.mnemonic} kernel{siblings}" + f", with {' '.join(steps)}" * bool(steps)
        case ops.Attention():
            terms = {"a causal mask": op.is_causal, "a bias": op.has_bias, "relative positions": op.distances}
            return ", with ".join(["attention kernel", *(name for name, holds in terms.items() if holds)])
        case ops.PrefixAttention():
            return "attention kernel, one query at a time"
    return f"contraction, with no tail fused: {why_not_linear(value)}"
