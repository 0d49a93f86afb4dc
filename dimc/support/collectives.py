"""The collectives, on NumPy arrays. All are made of one step, in which each rank of a group sends to each other one.

Reductions run in the order of the ranks, so every rank gets the same bits, on threads and on MPI alike.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from dimc.format.dtypes import Array, kind_of
from dimc.format.mesh import Mesh

# The artifact passes a kind as its position here.
KINDS = ("sum", "max", "min", "all-gather", "all-to-all", "halo", "permute")
_REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}
# From this size on, a second step costs less than sending everything to everyone.
_LARGE_BYTES = 2**16


class Transport(Protocol):
    """A rank's connections to the others."""

    def swap(self, peers: Sequence[int], outgoing: Sequence[Array], shapes: Sequence[Sequence[int]]) -> list[Array]:
        """Send each peer an array, and get one of the same dtype from each. Neither side may change them."""


def label(kind: str, moves: bool) -> str:
    """What a report calls a collective. A reduction that `moves` gives its ranks different parts of the result."""
    return kind if kind not in _REDUCTIONS else f"{'reduce-scatter' if moves else 'all-reduce'} {kind}"


def overlap(held: Array, wanted: Array) -> tuple[Array, Array]:
    """Intersect two boxes, each a row of starts and a row of sizes.

    Return where their common part starts, and its shape.
    """
    start = np.maximum(held[0], wanted[0])
    return start, np.maximum(np.minimum(held.sum(0), wanted.sum(0)) - start, 0)


class Rank:
    """One rank of a mesh, with the collectives that it can take part in."""

    def __init__(self, mesh: Mesh, number: int, transport: Transport) -> None:
        self.number = number
        self.transport = transport
        self.coordinates = mesh.coordinates(number)
        self.group = functools.cache(functools.partial(mesh.group, number))
        # The bytes that this rank has put into all-reduces, and that it has received in other collectives.
        self.traffic: Counter[str] = Counter()

    def swap(self, group: Sequence[int], outgoing: Sequence[Array], shapes: Sequence[Sequence[int]]) -> list[Array]:
        """Exchange arrays as `Transport.swap` does, in a group that includes this rank."""
        own = group.index(self.number)
        others: list[Any] = [[*each[:own], *each[own + 1 :]] for each in (group, outgoing, shapes)]
        received = self.transport.swap(*others)
        return [*received[:own], outgoing[own], *received[own:]]

    def all_gather(self, group: Sequence[int], array: Array) -> list[Array]:
        return self.swap(group, [array] * len(group), [array.shape] * len(group))

    def all_reduce(self, kind: str, axes: tuple[int, ...], array: Array) -> Array:
        group = self.group(axes)
        combine = functools.partial(functools.reduce, _REDUCTIONS[kind])
        self.traffic[label(kind, moves=False)] += array.nbytes
        with np.errstate(all="ignore"):  # Padding may hold anything.
            if len(group) == 2 or array.nbytes < _LARGE_BYTES:
                return np.asarray(combine(self.all_gather(group, array)))
            pieces = np.array_split(array.reshape(-1), len(group))
            own = combine(self.swap(group, pieces, [pieces[group.index(self.number)].shape] * len(group)))
        reduced = self.swap(group, [own] * len(group), [piece.shape for piece in pieces])
        return np.concatenate(reduced).reshape(array.shape)

    def exchange(self, kind: str, axes: tuple[int, ...], array: Array, held: Array, wanted: Array) -> Array:
        """Give each rank the box that it wants of a tensor.

        `array` is the box `held` of a tensor that lies spread over the group. Returns its box `wanted`.

        What several ranks hold is reduced, or else is the same on each.
        """
        group = self.group(axes)
        boxes = self.all_gather(group, np.array([held, wanted], np.int64))
        outgoing = [array[_window(*overlap(held, theirs[1]), held)] for theirs in boxes]
        incoming = [overlap(theirs[0], wanted) for theirs in boxes]
        pieces = self.swap(group, outgoing, [tuple(shape) for _, shape in incoming])
        result = np.full(wanted[1], _identity(kind, array.dtype), array.dtype)
        for rank, piece, place in zip(group, pieces, incoming, strict=True):
            self.traffic[label(kind, moves=True)] += 0 if rank == self.number else piece.nbytes
            window = result[_window(*place, wanted)]
            with np.errstate(all="ignore"):
                window[...] = _REDUCTIONS[kind](window, piece) if kind in _REDUCTIONS else piece
        return result


def _window(start: Array, shape: Array, box: Array) -> tuple[slice, ...]:
    return tuple(map(slice, start - box[0], start - box[0] + shape))


def _identity(kind: str, dtype: np.dtype[Any]) -> float:
    if kind not in ("max", "min"):
        return 0
    limits = {"bool": (0, 1), "float": (-np.inf, np.inf)}.get(kind_of(dtype))
    return (limits or (np.iinfo(dtype).min, np.iinfo(dtype).max))[kind == "min"]


def mesh_axes(bits: int) -> tuple[int, ...]:
    """Decode a collective's mesh axes, which an artifact passes as the bits of a number."""
    return tuple(bit for bit in range(bits.bit_length()) if bits >> bit & 1)
