"""Says what the passes made of a program's costly ops, and why they left some alone."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.graph import Block, Location, Value
from dimc.ir.kernels import KernelTable
from dimc.ir.program import Program
from dimc.passes.fuse import fuse
from dimc.passes.fuse.fusion import Refusal
from dimc.passes.fuse.rows import why_not_linear
from dimc.passes.pack.planning import plan, why_not_packed


@dataclass(frozen=True)
class Remark:
    location: Location | None
    what: str
    packing: str


def explain(program: Program, kernels: KernelTable, quantization: str | None = None) -> dict[str, Counter[Remark]]:
    """Return, for each function, how often each remark holds."""
    remarks = {}
    for name, body in program.functions.items():
        refusals: list[Refusal] = []
        remarks[name] = Counter(_remarks(fuse(body, kernels, quantization, refusals)))
        remarks[name].update(
            Remark(each.location, f"{each.pattern}, not fused: {each.reason}", "") for each in refusals
        )
    return remarks


def _remarks(function: Block) -> Iterator[Remark]:
    packed = plan(function)
    for value in function.walk():
        if isinstance(value.op, ops.Contraction | ops.RowReduction):
            packing = "packed" if value in packed else why_not_packed(value)
            yield Remark(value.location, _described(value), packing)


def _described(value: Value) -> str:
    """Say which kernel computes a value, and what was fused into it."""
    op = value.op
    match op:
        case ops.FusedLinear():
            weight = value.operands[1].op
            siblings = f" of {len(weight.parts)} merged layers" if isinstance(weight, ops.Concat) else ""
            kernel = f"linear kernel{siblings}" if op.groups == 1 else f"linear kernel in {op.groups} groups"
            kernel = f"linear kernel in segments of {op.blocks} experts" if op.experts else kernel
            steps = [*_steps(op.epilogue), "argmax"] if op.argmax else _steps(op.epilogue)
        case ops.Depthwise():
            kernel = "depthwise kernel"
            steps = _steps(op.epilogue)
        case ops.RowReduction():
            kernel = "row reduction kernel"
            steps = _steps(op.body)
        case ops.AnyAttention():
            kernel = _attention_kernel(op)
            steps = _steps(op.score)
        case _:
            return f"contraction, with no epilogue fused: {why_not_linear(value)}"
    if isinstance(op, ops.Contraction) and op.operand_type != "float32":
        kernel += f", on {op.operand_type} operands"
    return f"{kernel}, with {' '.join(steps)}" if steps else kernel


def _attention_kernel(op: ops.AnyAttention) -> str:
    phrases = ["attention kernel"]
    if isinstance(op, ops.AnyAttentionSum):
        phrases.append("for its softmax's statistics" if op.gives_statistics else "computing its weights again")
    if isinstance(op, ops.DecodeAttention):
        phrases.append("one query at a time")
    if "first_key" in op.operand_names or "end_key" in op.operand_names:
        phrases.append("skipping hidden keys")
    if "relative_table" in op.operand_names:
        phrases.append("with relative positions")
    return ", ".join(phrases)


def _steps(region: Block) -> list[str]:
    return [getattr(each.op, "kind", each.op.mnemonic) for each in region.values if each.operands]
