"""A mesh of ranks, and how a dim is sharded along one of its axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dimc.format.dtypes import Array


@dataclass(frozen=True)
class Mesh:
    """A grid of ranks with named axes. Ranks are numbered in row-major order."""

    names: Sequence[str]
    sizes: Sequence[int]

    def __str__(self) -> str:
        return ",".join(f"{name}:{size}" for name, size in zip(self.names, self.sizes, strict=True))

    @property
    def ranks(self) -> int:
        return math.prod(self.sizes)

    def coordinates(self, rank: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(rank, self.sizes)))

    def group(self, rank: int, axes: Sequence[int]) -> list[int]:
        """The ranks that differ from this one only along `axes`, itself among them."""
        key = [slice(None) if axis in axes else at for axis, at in enumerate(self.coordinates(rank))]
        return [*map(int, np.arange(self.ranks).reshape(self.sizes)[*key].flat)]


@dataclass(frozen=True)
class DimSharding:
    """How one dim is spread over a mesh axis.

    A static dim is a run of blocks, most often one, and each rank along `axis` holds `chunk` of every `block`.

    The last chunks may reach beyond their block. A dynamic dim has neither number: it is one block, as long as its
    longest row.
    """

    axis: int
    block: int = 0
    chunk: int = 0

    def shard_size(self, size: int) -> int:
        return size // self.block * self.chunk

    def places(self, size: int, coordinate: int) -> tuple[Array, Array]:
        """The positions of a shard's real elements: in the shard, and in the whole dim."""
        blocks, within = np.divmod(np.arange(self.shard_size(size)), self.chunk)
        within += coordinate * self.chunk
        return np.flatnonzero(within < self.block), (blocks * self.block + within)[within < self.block]


DimShardings = Sequence[DimSharding | None]  # For each axis of an array.


def shard_shape(shape: Sequence[int], dim_shardings: DimShardings) -> tuple[int, ...]:
    return tuple(
        dim_sharding.shard_size(size) if dim_sharding else size
        for size, dim_sharding in zip(shape, dim_shardings, strict=True)
    )


def shard_of(whole: Array, dim_shardings: DimShardings, coordinates: Sequence[int]) -> Array:
    """A rank's part of an array, with zeros beyond its end."""
    if not any(dim_shardings):
        return whole
    shard = np.zeros(shard_shape(whole.shape, dim_shardings), whole.dtype)
    (inside, outside) = _keys(whole, dim_shardings, coordinates)
    shard[inside] = whole[outside]
    return shard


def put_shard(whole: Array, shard: Array, dim_shardings: DimShardings, coordinates: Sequence[int]) -> None:
    inside, outside = _keys(whole, dim_shardings, coordinates)
    whole[outside] = shard[inside]


def _keys(whole: Array, dim_shardings: DimShardings, coordinates: Sequence[int]) -> list[tuple[Array, ...]]:
    places = [
        dim_sharding.places(size, coordinates[dim_sharding.axis]) if dim_sharding else (np.arange(size),) * 2
        for size, dim_sharding in zip(whole.shape, dim_shardings, strict=True)
    ]
    return [np.ix_(*(pair[side] for pair in places)) for side in (0, 1)]
