"""A target's table of kernels: how each fused op is lowered, and what its kernel refuses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dimc.ir import ops
from dimc.ir.graph import Op, Value
from dimc.ir.types import TensorType
from dimc.targets.common.regions import is_computable
from dimc.targets.iree.lowering.functions import LoweringRule


def _refuses_nothing(op: Any, operands: Sequence[TensorType]) -> None:
    return None


@dataclass(frozen=True)
class KernelEntry:
    """A target's kernel for one fused op. All but `lower` is what the fuse pass asks; see `KernelLimits`."""

    lower: LoweringRule
    refuses: Callable[[Any, Sequence[TensorType]], str | None] = _refuses_nothing
    computes: Callable[[Value], bool] = is_computable
    leaves_residual: Callable[[Any], bool] = lambda _: False
    input_types: Mapping[str, Sequence[str]] = field(default_factory=dict)
    narrows_results: bool = True


Kernels = Mapping[type[Op], KernelEntry]


def rules_of(kernels: Kernels) -> dict[type[Op], LoweringRule]:
    """Return the lowering rule of each kernel. By the time it is lowered, attention has been packed."""
    return {ops.PACKED_FORMS.get(kind, kind): entry.lower for kind, entry in kernels.items()}


def too_many(operands: Sequence[TensorType], most: int) -> str | None:
    """Say why an op has too many operands, if it has. A dispatch takes a limited number of buffers and offsets."""
    return f"it reads {len(operands)} tensors, and the kernel takes {most}" if len(operands) > most else None


def too_few_queries(op: ops.Attention, fewest: int) -> str | None:
    if op.queries.is_static() and op.queries.size < fewest:
        return f"its {op.queries.size} queries would not fill a tile"
    return None


def unsuited_timesteps(op: ops.CachedAttention, operands: Sequence[TensorType], largest_head: int) -> str | None:
    """Why a paged attention kernel cannot read the timesteps of these keys and values."""
    if (operands[1].dims[-1], operands[2].dims[-1]) != (op.key_dim, op.value_dim):
        return "a head's features are not the last dim of its cache"
    size = max(op.key_dim.size, op.value_dim.size)
    return f"a head has {size} features, and the kernel takes {largest_head}" if size > largest_head else None
