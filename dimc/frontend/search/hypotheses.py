"""What all beam searches do to their hypotheses: broadcast a state, reorder it, and weigh in a language model."""

from collections.abc import Sequence
from typing import Any

from dimc.frontend.control.nested import map_leaves
from dimc.frontend.core.arithmetic import broadcasting, where
from dimc.frontend.core.creation import convert_to_tensor
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.indexing import gather, gathered_dim
from dimc.frontend.functional.shape import expand_dims


def with_rows(leaf: Any, rows: Sequence[Dim]) -> Any:
    """Broadcast a state to the rows of the search.

    The rows come first, so that a hypothesis's features lie together.
    """
    if not isinstance(leaf, Tensor):
        return leaf
    expanded = expand_dims(leaf, [dim for dim in rows if dim not in leaf.dims])
    return expanded.copy_transpose([*rows, *expanded.remaining_dims(rows)])


def gather_state(state: Any, *, indices: Tensor, axis: Dim | None = None) -> Any:
    """`gather` of every tensor in nested state that holds `axis`. A dim over `axis` takes its lengths along."""
    along = as_dim(axis or as_tensor(indices).sparse_dim, "gather_state's axis")  # type: ignore[arg-type]

    def gathered(leaf: Any) -> Any:
        if isinstance(leaf, Dim):
            return gathered_dim(leaf, indices, along) if along in leaf.over else leaf
        return gather(leaf, indices=indices, axis=along) if isinstance(leaf, Tensor) and along in leaf.dims else leaf

    return map_leaves(gathered, state)


@broadcasting()
def weighted(log_probs: Tensor, scale: float | Tensor) -> Tensor:
    """Scale a model's log probabilities. At the scale 0, a model rules nothing out."""
    return where(convert_to_tensor(scale) == 0, 0.0, log_probs * scale)
