"""A beam of distinct label sequences, for searches in which many alignments spell the same one.

In a step, each hypothesis either stays as it is or gets a label. The longer one may be in the beam already, and the two
are then recombined. To see that without comparing labels, the beam keeps track of which is a prefix of which.
"""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from dimc.errors import DimcError
from dimc.frontend.control.nested import map_leaves
from dimc.frontend.control.scan import frozen_unless
from dimc.frontend.core.arithmetic import broadcasting, where
from dimc.frontend.core.creation import cast, full, zeros
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.index_arithmetic import positions, read
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.functional.reductions import reduce_max
from dimc.frontend.functional.scattering import scatter
from dimc.frontend.functional.shape import replace_dim, set_sparse_dim
from dimc.frontend.functional.sorting import top_k
from dimc.frontend.nn.module import State
from dimc.frontend.search.hypotheses import gather_state, with_rows
from dimc.frontend.search.label_synchronous import Step, classes_of


class PrefixBeam:
    """A beam of label sequences.

    The methods take and give the beam's state. No sequence gets more labels than `places` has.
    """

    def __init__(self, rows: Sequence[Dim], beam: Dim, vocab: Dim, blank_index: int, places: Dim) -> None:
        self.beam: Dim = as_dim(beam, "beam")
        self.vocab: Dim = as_dim(vocab, "vocab_dim")
        if not beam.dimension:
            raise DimcError(f"a beam is a static dim of at least 1, unlike {beam}")
        if not isinstance(blank_index, Integral) or not -vocab.size <= blank_index < vocab.size:
            raise DimcError(f"blank_index is a position along {vocab}, not {blank_index!r}")
        self.rows: list[Dim] = [*rows, beam]
        self.blank: int = int(blank_index) % vocab.size
        self._places: Dim = places
        self._other: Dim = Dim(beam.size, name="other")

    @property
    def is_blank(self) -> Tensor:
        return positions(self.vocab) == self.blank

    def only_first(self) -> Tensor:
        """The scores at the start, when the beam holds only the empty sequence."""
        return full(dims=self.rows, fill_value=where(positions(self.beam) == 0, 0.0, -math.inf))

    def start(self) -> State:
        """Return the state of a beam that holds only empty sequences.

        Each hypothesis has its `labels`, their `length` and the `last` of them. `starts_other` says of which other
        hypotheses it is a prefix.
        """
        return State(
            labels=zeros([*self.rows, self._places], dtype="int32"),
            length=zeros(self.rows, dtype="int32"),
            last=full(dims=self.rows, fill_value=self.blank),
            starts_other=full(dims=[*self.rows, self._other], fill_value=True),
        )

    def _of_other(self, values: Tensor) -> Tensor:
        """Move values from the beam to its second dim, so that each hypothesis meets each other one."""
        return replace_dim(values, in_dim=self.beam, out_dim=self._other)[0]

    @broadcasting()
    def recombined(self, prefixes: State, is_alive: Tensor, longer: Tensor) -> tuple[Tensor, Tensor]:
        """Merge the hypotheses that reach the same labels. `longer` scores each hypothesis with each label.

        Returns those scores without the sequences that the beam holds, and what each of the latter gains from them.
        """
        last = self._of_other(prefixes.last)
        is_parent = prefixes.starts_other & (self._of_other(prefixes.length) == prefixes.length + 1)
        is_parent = is_parent & is_alive & self._of_other(is_alive)
        gains = reduce_max(where(is_parent, read(longer, {self.vocab: last}), -math.inf), axis=self.beam)
        places = where(is_parent, last, -1)
        held = scatter(cast(is_parent, "int32"), indices=places, indices_dim=self._other, out_dim=self.vocab)
        return where(held > 0, -math.inf, longer), replace_dim(gains, in_dim=self._other, out_dim=self.beam)[0]

    @broadcasting()
    def pruned(self, prefixes: State, same: Tensor, longer: Tensor) -> tuple[State, Tensor, Tensor, Tensor]:
        """Keep the best hypotheses. `same` scores each one as it is, and `longer` with each label.

        Return the new state, the scores, the origins in the old beam, and the new labels or else the blank.
        """
        candidates = where(self.is_blank, same, longer).copy_transpose([*self.rows, self.vocab])
        score, (origin, label), _ = top_k(candidates, axis=[self.beam, self.vocab], k_dim=self.beam)
        label = where(score > -math.inf, label, self.blank)
        is_longer = label != self.blank
        own = gather_state(prefixes, indices=origin, axis=self.beam)
        starts_other = read(own.starts_other, {self._other: self._of_other(origin)})
        next_of_other = read(self._of_other(own.labels), {self._places: own.length})
        goes_on_alike = (self._of_other(own.length) > own.length) & (next_of_other == label)
        is_itself = positions(self.beam) == positions(self._other)
        following = State(
            labels=where(positions(self._places) == own.length, label, own.labels),
            length=own.length + cast(is_longer, "int32"),
            last=where(is_longer, label, own.last),
            starts_other=starts_other & (~is_longer | goes_on_alike | is_itself),
        )
        return following, score, origin, label

    def sequences(self, prefixes: State, rows: Sequence[Dim]) -> tuple[Tensor, Dim]:
        """Return each hypothesis's labels, and their ragged dim."""
        dim = Dim(prefixes.length.copy_transpose(rows), name="labels")
        labels = read(prefixes.labels, {self._places: positions(dim)}).copy_transpose([*rows, dim])
        return set_sparse_dim(labels, self.vocab), dim


class LabelModel:
    """A step function that sees only the labels. Its classes are those of the search, with or without the blank."""

    def __init__(self, beam: PrefixBeam, step: Step, first: Tensor, state: Any) -> None:
        self.classes = classes_of(first)
        if self.classes.size not in (beam.vocab.size, beam.vocab.size - 1):
            raise DimcError(f"a model over {self.classes} fits {beam.vocab} neither with its blank nor without")
        self._beam = beam
        self._step = step
        self._first = first
        self._state = state

    def own_number(self, label: Tensor) -> Tensor:
        """Translate a label of the search into this model's numbering, which may lack the blank."""
        if self.classes.size < self._beam.vocab.size:
            label = where(label > self._beam.blank, label - 1, where(label == self._beam.blank, 0, label))
        return set_sparse_dim(label, self.classes)

    def start(self) -> State:
        """Return the model's first state.

        A hypothesis holds its last token and the state before that. So all hypotheses can take a step in one call.
        """
        return State(self._by_row(State(token=self._first, state=self._state)))

    def step(self, held: State) -> tuple[Any, Any]:
        """Each hypothesis's output, and its state after its last token."""
        output, state = self._step(held.token, map_leaves(lambda leaf: leaf, held.state))
        return output, self._by_row(state)

    def advanced(self, held: State, stepped: Any, origin: Tensor, label: Tensor) -> State:
        """Return the model's token and state for each hypothesis of the next beam."""
        own, stepped = gather_state((held, stepped), indices=origin, axis=self._beam.beam)
        is_longer = (label != self._beam.blank).copy_transpose(self._beam.rows)
        return State(frozen_unless(is_longer, own, State(token=self.own_number(label), state=stepped)))

    def _by_row(self, tree: Any) -> Any:
        return map_leaves(lambda leaf: with_rows(leaf, self._beam.rows), tree)
