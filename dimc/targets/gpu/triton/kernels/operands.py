"""Reads and writes strided operands. Each takes one index for each of its axes, and the indices broadcast."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class StridedPointer(NamedTuple):
    """A pointer with strides. For each axis, the (radix, stride) of each digit of an index, from the lowest on.

    `frames` is empty, or an indirection table, the stride of its frames, whether it holds -1 for zeros, and the last
    frame if its entries have to be clamped.
    `fields` is empty, or the bits of the integers in a word, and how many indices of the second axis each serves.
    """

    pointer: Any
    axes: Any
    frames: Any
    fields: Any


@triton.jit
def _pointers(operand: StridedPointer, indices: tl.tuple) -> tl.tensor:
    pointers = operand.pointer
    for axis in tl.static_range(len(indices)):
        pointers = _advanced(pointers, operand.axes[axis], indices[axis])
    return pointers


@triton.jit
def _advanced(pointers: tl.tensor, digits: tl.tuple, index: tl.tensor) -> tl.tensor:
    for place in tl.static_range(len(digits)):
        digit = index if place == len(digits) - 1 else index % digits[place][0]
        pointers += tl.cast(digit, tl.int64) * digits[place][1]
        index = index // digits[place][0]
    return pointers


@triton.jit
def below(index: tl.tensor, end: tl.tensor, IS_CERTAIN: tl.constexpr) -> tl.tensor:
    """Return the mask `index < end`. One that is certainly true costs no instruction."""
    if IS_CERTAIN:
        return tl.full(index.shape, True, tl.int1)
    else:
        return index < end


@triton.jit
def load(operand: StridedPointer, indices: tl.tuple, mask: tl.tensor) -> tl.tensor:
    """A tile of the mask's shape, with 0 where that is false."""
    pointers = tl.broadcast_to(_pointers(operand, indices), mask.shape)
    if len(operand.frames) > 0:
        frame = tl.load(tl.broadcast_to(_pointers(operand.frames[0], indices), mask.shape), mask, other=0)
        pointers += frame.to(tl.int64) * operand.frames[1]
        if operand.frames[2]:
            mask &= frame >= 0
    elements = tl.load(pointers, mask, other=0.0)
    if len(operand.fields) > 0:
        bits = operand.fields[0]
        field = (elements >> (indices[1] // operand.fields[1] * bits % 32)) & ((1 << bits) - 1)
        elements = tl.where(mask, field - (1 << (bits - 1)), 0)
    return elements


@triton.jit
def load_in_frames(
    operand: StridedPointer, indices: tl.tuple, mask: tl.tensor, at: tl.tuple, has_frame: tl.tensor
) -> tl.tensor:
    """Load a tile of which each line lies in one frame. The table is read `at` one index for a line."""
    frame = load(operand.frames[0], at, has_frame)
    if operand.frames[2]:
        mask &= frame >= 0
    pointers = _pointers(operand, indices) + frame.to(tl.int64) * operand.frames[1]
    return tl.load(tl.broadcast_to(pointers, mask.shape), mask, other=0.0)


@triton.jit
def load_scalar(operand: StridedPointer, indices: tl.tuple) -> tl.tensor:
    return tl.load(_pointers(operand, indices))


@triton.jit
def load_count(operand: StridedPointer | None, indices: tl.tuple, most: tl.tensor) -> tl.tensor:
    """A length or a position, from 0 to `most`. In padding, the tensor may hold anything."""
    if operand is None:
        return most
    else:
        return tl.minimum(tl.maximum(load_scalar(operand, indices), 0), most)


@triton.jit
def _own_mask(operand: StridedPointer, masks: tl.tuple) -> tl.tensor:
    mask = tl.full((), True, tl.int1)
    for axis in tl.static_range(len(masks)):
        if len(operand.axes[axis]) > 0:
            mask &= masks[axis]
    return mask


@triton.jit
def _load_along_own_axes(operand: StridedPointer, indices: tl.tuple, masks: tl.tuple) -> tl.tensor:
    pointers = _pointers(operand, indices)
    mask = _own_mask(operand, masks)
    if len(operand.frames) > 0:  # Rows of a table, as of an embedding.
        is_frame = _own_mask(operand.frames[0], masks)
        frame = tl.load(_pointers(operand.frames[0], indices), is_frame, other=0)
        pointers += tl.minimum(tl.maximum(frame, 0), operand.frames[3]).to(tl.int64) * operand.frames[1]
        mask &= is_frame
    return tl.load(pointers, mask, other=0)


@triton.jit
def load_each(operands: tl.tuple, indices: tl.tuple, masks: tl.tuple) -> tl.tuple:
    """Load a region's arguments. Each is only as large as the axes that it has, and there is a mask for each axis."""
    tiles = ()
    for number in tl.static_range(len(operands)):
        tiles += (_load_along_own_axes(operands[number], indices, masks),)
    return tiles


@triton.jit
def store(operand: StridedPointer, indices: tl.tuple, mask: tl.tensor, values: tl.tensor) -> None:
    tl.store(tl.broadcast_to(_pointers(operand, indices), mask.shape), values, mask)


@triton.jit
def store_both(
    out: StridedPointer, narrow: StridedPointer | None, indices: tl.tuple, mask: tl.tensor, values: tl.tensor
) -> None:
    store(out, indices, mask, values)
    if narrow is not None:
        store(narrow, indices, mask, values)
