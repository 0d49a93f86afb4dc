"""The layout of a matrix for the linear kernel. This is a stored format."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from dimc.format.dtypes import Array, numpy_dtype

WORD_BITS = 32
_ELEMENTS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Panels:
    """The layout of a weight that is stored in panels.

    The buffer is [ceil(columns / width), lines, width], padded with zeros.

    `depth_axes` of the parameter are flattened into the depth and its other axes into columns. Parameters that share a
    buffer lie side by side, each from its `first_column` on.

    Without `bits`, a line is one step of the depth. With them, it holds int32 words, and each word holds several steps
    of one column, from its lowest bits on: 2 bfloat16s, or 4 or 8 integers to which `bias_of(bits)` was added.
    """

    width: int
    depth_axes: Sequence[int]
    first_column: int
    bits: int = 0


def steps_per_line(bits: int) -> int:
    return WORD_BITS // bits if bits else 1


def bias_of(bits: int) -> int:
    """Return the offset that makes a level of `bits` bits unsigned, since x86 multiplies unsigned by signed numbers."""
    return 1 << (bits - 1)


def panels_shape(shapes: Sequence[Sequence[int]], layout: Panels) -> tuple[int, int, int]:
    """The shape of the buffer for weights of these shapes."""
    depth = math.prod(shapes[0][axis] for axis in layout.depth_axes)
    columns = sum(map(math.prod, shapes)) // depth
    return -(-columns // layout.width), -(-depth // steps_per_line(layout.bits)), layout.width


def to_panels(weights: Iterable[Array], layout: Panels, dtype: str) -> Iterator[Array]:
    """The buffer of weights that lie side by side, a few panels at a time. It holds one weight at a time."""
    waiting: list[Array] = []  # Columns that do not fill a panel yet.
    for piece in chain.from_iterable(map(partial(_columns, layout, dtype), weights)):
        columns = np.concatenate([*waiting, piece]) if waiting else piece
        whole = len(columns) - len(columns) % layout.width
        waiting = [columns[whole:]] if whole < len(columns) else []
        if whole:
            yield _panels_of(columns[:whole], layout)
    yield from (_panels_of(columns, layout) for columns in waiting)


def _columns(layout: Panels, dtype: str, weight: Array) -> Iterator[Array]:
    """Copies of the weight's columns, some at a time, as [columns, depth]."""
    depth = math.prod(weight.shape[axis] for axis in layout.depth_axes)
    columns = np.moveaxis(weight, layout.depth_axes, range(-len(layout.depth_axes), 0)).reshape(-1, depth)
    step = max(_ELEMENTS_AT_ONCE // (depth * layout.width), 1) * layout.width
    return (columns[start : start + step].astype(numpy_dtype(dtype)) for start in range(0, len(columns), step))


def _panels_of(columns: Array, layout: Panels) -> Array:
    depth = columns.shape[1]
    padding = [(0, -len(columns) % layout.width), (0, -depth % steps_per_line(layout.bits))]
    if np.any(padding):
        columns = np.pad(columns, padding)
    if layout.bits:
        columns = _to_words(np.ascontiguousarray(columns), layout.bits)
    # NumPy moves its own types several times as fast as bfloat16.
    by_panel = columns.view(f"u{columns.itemsize}").reshape(-1, layout.width, columns.shape[1])
    return np.ascontiguousarray(by_panel.swapaxes(1, 2)).view(columns.dtype)


def from_panels(buffer: Array, layout: Panels, shape: Sequence[int], dtype: str) -> Array:
    """Unpack one of the weights from a buffer of panels."""
    depth_shape = [shape[axis] for axis in layout.depth_axes]
    column_shape = [size for axis, size in enumerate(shape) if axis not in layout.depth_axes]
    columns = np.ascontiguousarray(buffer.swapaxes(1, 2)).reshape(-1, buffer.shape[1])
    if layout.bits:
        columns = _from_words(columns, layout.bits).view(numpy_dtype(dtype))
    piece = columns[layout.first_column :][: math.prod(column_shape), : math.prod(depth_shape)]
    weight = piece.reshape([*column_shape, *depth_shape])
    return np.array(np.moveaxis(weight, range(-len(depth_shape), 0), layout.depth_axes), order="C")


def _to_words(numbers: Array, bits: int) -> Array:
    if bits < 16:
        numbers = numbers.view(np.uint8) + np.uint8(bias_of(bits))
    if bits == 4:
        numbers = numbers[:, ::2] | numbers[:, 1::2] << 4
    return numbers.view(np.int32)


def _from_words(words: Array, bits: int) -> Array:
    if bits == 16:
        return words
    fields = words.view(np.uint8)
    if bits == 4:
        fields = np.stack([fields & 15, fields >> 4], -1).reshape(len(words), -1)
    return fields - np.uint8(bias_of(bits))
