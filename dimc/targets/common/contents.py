"""The bytes of an artifact's buffers. They follow from its parameter table, and are made one weight at a time."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from dimc.format.archive import ArchiveEntry
from dimc.format.dtypes import Array, numpy_dtype, stored_dtype, stored_itemsize
from dimc.format.manifest import Manifest, ParameterInfo
from dimc.format.mesh import shard_of, shard_shape
from dimc.format.panels import panels_shape, to_panels
from dimc.support.lazy_weights import Weight, is_zero, row_major_pieces


def archive_entries(manifest: Manifest, weights: Mapping[str, Weight]) -> list[ArchiveEntry]:
    """Each buffer, or each of its shards, unless it starts at zero. No weight is loaded yet."""
    buffers: dict[str, list[ParameterInfo]] = defaultdict(list)
    for info in sorted(manifest.parameters, key=lambda each: each.panels.first_column if each.panels else 0):
        if not (info.mutable and is_zero(weights[info.name])):
            buffers[info.buffer].append(info)
    ranks = [*np.ndindex(*manifest.mesh.sizes)] if manifest.mesh else [()]
    # The scales of a quantized weight are computed with it, and wait in memory until they are written.
    in_order = sorted(buffers.values(), key=lambda members: members[0].name.split(":"))
    return [entry for members in in_order for entry in _shards(members, weights, ranks)]


def _shards(
    members: Sequence[ParameterInfo], weights: Mapping[str, Weight], ranks: Sequence[Sequence[int]]
) -> Iterator[ArchiveEntry]:
    """The entries of one buffer. A weight that is loaded for the first is kept until the last."""
    places = {members[0].key(at): at for at in ranks}
    last = [*places.values()][-1]
    kept: dict[str, Array] = {}

    def shard(at: Sequence[int], info: ParameterInfo) -> Array:
        if info.name not in kept:
            kept[info.name] = np.asarray(weights[info.name])
        return shard_of(kept.pop(info.name) if at == last else kept[info.name], info.cuts, at)

    for key, at in places.items():
        yield ArchiveEntry(key, _size(members), partial(_pieces, members, partial(shard, at)))


def _size(members: Sequence[ParameterInfo]) -> int:
    first = members[0]
    shapes = [shard_shape(each.shape, each.cuts) for each in members]
    shape = panels_shape(shapes, first.panels) if first.panels else [max(size, 1) for size in shapes[0]]
    return math.prod(shape) * stored_itemsize(first.buffer_dtype)


def _pieces(members: Sequence[ParameterInfo], load: Callable[[ParameterInfo], Array]) -> Iterable[Array]:
    first = members[0]
    if first.panels:
        return to_panels(map(load, members), first.panels, first.dtype)
    value = load(first)
    return _in_dtype(value, stored_dtype(first.dtype)) if value.size else [np.zeros(_size(members), np.uint8)]


def _in_dtype(array: Array, dtype: str) -> Iterator[Array]:
    return (piece.astype(numpy_dtype(dtype), copy=False) for piece in row_major_pieces(array))


def checksums(manifest: Manifest, weights: Mapping[str, Weight]) -> dict[str, int]:
    """The CRC-32 of each parameter of a model that has a state to restore, and none for any other."""
    if not any(info.mutable for info in manifest.parameters):
        return {}
    found = {info.name: 0 for info in manifest.parameters}
    for info in manifest.parameters:
        for piece in _in_dtype(np.asarray(weights[info.name]), info.dtype):
            found[info.name] = zlib.crc32(piece.tobytes(), found[info.name])
    return found
