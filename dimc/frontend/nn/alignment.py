"""Alignments: of labels to frames under CTC, and of two sequences by their edits."""

import math

from dimc.frontend.control.scan import scan
from dimc.frontend.core.arithmetic import broadcasting, maximum, minimum, where
from dimc.frontend.core.creation import cast, full
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.effects import assert_
from dimc.frontend.core.index_arithmetic import as_index, dim_with, in_place_of, positions
from dimc.frontend.core.ragged import with_lengths_of
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.core.trace import current_trace
from dimc.frontend.functional.differentiation import stop_gradient
from dimc.frontend.functional.indexing import gather
from dimc.frontend.functional.reductions import cumsum, reduce_argmax, reduce_max, reduce_sum
from dimc.frontend.functional.scattering import scatter
from dimc.frontend.functional.sequences import reverse_sequence, shift_right
from dimc.frontend.functional.shape import set_sparse_dim
from dimc.frontend.nn.losses import CtcTrellis
from dimc.ir.dims import unique, with_outer_dims


@broadcasting()
def ctc_best_path(
    *,
    logits: Tensor,
    logits_normalized: bool = False,
    targets: Tensor,
    input_spatial_dim: Dim,
    targets_spatial_dim: Dim,
    blank_index: int,
    label_loop: bool = True,
) -> Tensor:
    """Each frame's label or blank in the most probable alignment of `targets`, by Viterbi's algorithm.

    It takes the arguments of `ctc_loss`. A row that is too short for its targets is all blank.
    """
    time = input_spatial_dim
    trellis = CtcTrellis(
        stop_gradient(logits), logits_normalized, targets, time, targets_spatial_dim, blank_index, label_loop
    )

    def advance(frame: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
        stay, one, two = trellis.arrivals(best)
        near = maximum(stay, one)
        return where(two > near, 2, cast(one > stay, "int32")), maximum(near, two) + frame

    def retreat(moves: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return state, state - gather(moves, indices=state, axis=trellis.states)

    # The first scan notes by how many states each best path has moved, and the second follows that back.
    template = trellis.start.copy_template(dtype="int32")
    moves, best, _ = scan(spatial_dim=time, xs=trellis.emissions, initial=trellis.start, ys=template, body=advance)
    endings = trellis.endings(best)
    last = reduce_argmax(endings, axis=trellis.states)
    backwards, _, _ = scan(spatial_dim=time, xs=reverse_sequence(moves, axis=time), initial=last, ys=last, body=retreat)
    path = gather(trellis.symbols, indices=reverse_sequence(backwards, axis=time), axis=trellis.states)
    path = where(reduce_max(endings, axis=trellis.states) > -math.inf, path, trellis.blank)
    return set_sparse_dim(in_place_of(logits, path, {trellis.classes: []}), trellis.classes)


def ctc_durations_from_path(
    *,
    path: Tensor,
    path_spatial_dim: Dim,
    blank_index: int,
    targets_spatial_dim: Dim | None = None,
    out_spatial_dim: Dim | None = None,
    check_dims: bool = True,
    stop_on_failed_check: bool = True,
) -> tuple[Tensor, Dim]:
    """The frames that a path spends in each of its states, and their dim: n labels, and n + 1 blanks around them."""
    is_label = path != blank_index
    begins = cast(is_label & (path != shift_right(path, axis=path_spatial_dim, pad_value=blank_index)), "int32")
    count = reduce_sum(begins, axis=path_spatial_dim)
    labels = _counted_dim(count, targets_spatial_dim, check_dims, stop_on_failed_check)
    states = 2 * labels + 1
    if out_spatial_dim:
        states = _counted_dim(2 * count + 1, out_spatial_dim, check_dims, stop_on_failed_check)
    state = 2 * cumsum(begins, spatial_dim=path_spatial_dim) - cast(is_label, "int32")
    return _frames_by_state(full(dims=state.dims, fill_value=1), state, path_spatial_dim, states), states


def ctc_no_label_loop_blank_durations_from_path(
    *,
    path: Tensor,
    path_spatial_dim: Dim,
    blank_index: int,
    targets_spatial_dim: Dim | None = None,
    out_spatial_dim: Dim | None = None,
    check_dims: bool = True,
    stop_on_failed_check: bool = True,
) -> tuple[Tensor, Dim]:
    """Return the frames of the n + 1 blanks around a path's n labels, which each take one frame, and their dim."""
    is_label = cast(path != blank_index, "int32")
    count = reduce_sum(is_label, axis=path_spatial_dim)
    gaps = _counted_dim(count, targets_spatial_dim, check_dims, stop_on_failed_check) + 1
    if out_spatial_dim:
        gaps = _counted_dim(count + 1, out_spatial_dim, check_dims, stop_on_failed_check)
    return _frames_by_state(1 - is_label, cumsum(is_label, spatial_dim=path_spatial_dim), path_spatial_dim, gaps), gaps


@broadcasting()
def _counted_dim(count: Tensor, given: Dim | None, is_checked: bool, stop: bool) -> Dim:
    """Return a dim with these lengths: a new one, or the `given` one if that has lengths already."""
    if not given or not current_trace().is_bound(given):
        return dim_with(count, given, "labels")
    if is_checked:
        assert_(count == given.get_size_tensor(), f"the path's labels do not match the lengths of {given}", stop=stop)
    return given


def _frames_by_state(weights: Tensor, state: Tensor, time: Dim, states: Dim) -> Tensor:
    return scatter(weights, indices=state, indices_dim=time, out_dim=states).labelled_like(Tensor())


@broadcasting()
def edit_distance(a: Tensor, a_spatial_dim: Dim, b: Tensor, b_spatial_dim: Dim, *, dtype: str = "int32") -> Tensor:
    """Levenshtein's distance: the fewest insertions, deletions and substitutions that turn `a` into `b`."""
    a = with_lengths_of(a, [as_dim(a_spatial_dim, "a_spatial_dim")], "edit_distance")
    b = with_lengths_of(b, [as_dim(b_spatial_dim, "b_spatial_dim")], "edit_distance")
    rows = with_outer_dims(unique([*a.remaining_dims(a_spatial_dim), *b.remaining_dims(b_spatial_dim)]))
    # The cells of an antidiagonal depend only on the two before it, so each step fills a whole one.
    diagonals = a_spatial_dim + b_spatial_dim
    cells = b_spatial_dim + 1
    column = positions(cells)
    of_b = gather(b, indices=maximum(column - 1, 0), axis=b_spatial_dim, clip_to_valid=True)

    def advance(diagonal: Tensor, earlier: tuple[Tensor, Tensor]) -> tuple[None, tuple[Tensor, Tensor]]:
        before_last, last = earlier
        line = diagonal - column
        of_a = gather(a, indices=maximum(line - 1, 0), axis=a_spatial_dim, clip_to_valid=True)
        replaced = shift_right(before_last, axis=cells, pad_value=0) + cast(of_a != of_b, "int32")
        inner = minimum(minimum(last, shift_right(last, axis=cells, pad_value=0)) + 1, replaced)
        return None, (last, where((line <= 0) | (column == 0), diagonal, inner))

    start = full(dims=[*rows, cells], fill_value=0)
    _, (_, last), _ = scan(spatial_dim=diagonals, xs=positions(diagonals) + 1, initial=(start, start), body=advance)
    distance = gather(last, indices=as_index(b_spatial_dim, "lengths"), axis=cells)
    return cast(distance.copy_transpose(rows).labelled_like(Tensor()), dtype)
