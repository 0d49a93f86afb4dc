"""Packed rows, which lie end to end without padding: when they pay, and how they are checked, split and padded."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from dimc.format.dtypes import Array
from dimc.format.manifest import DimInfo, Signature

# Less padding than this costs next to nothing, and padded outputs can stay on their device.
_MOST_PADDING = 2**10


def repays_packing(signature: Signature, given: Mapping[str, Any]) -> bool:
    """Whether the inputs are lists of rows, which would need much padding."""
    repays = False
    for position in signature.packable_inputs:
        rows = given.get(signature.inputs[position].name)
        if not isinstance(rows, list | tuple) or len(rows) < 2:
            return False
        try:
            lengths = [*map(len, rows)]
        except TypeError:  # The usual checks will say what is wrong.
            return False
        repays |= len(lengths) * max(lengths) > sum(lengths) + _MOST_PADDING
    return repays


def with_packed_inputs(signature: Signature) -> Signature:
    """Return the signature by which the values of packed inputs, which have no padding, are checked."""
    line = len(signature.dims)
    inputs = [
        dataclasses.replace(tensor, dims=[line, line + 1, *tensor.dims[2:]])
        if position in signature.packable_inputs
        else tensor
        for position, tensor in enumerate(signature.inputs)
    ]
    dims = [*signature.dims, DimInfo("line", 1, [], None), DimInfo("tokens", None, [], None)]
    return dataclasses.replace(signature, dims=dims, inputs=inputs)


def split_rows(packed: Array, lengths: Array) -> list[Array]:
    ends = np.cumsum(lengths).tolist()
    return [packed[0, end - length : end] for end, length in zip(ends, lengths.tolist(), strict=True)]


def pad_rows(packed: Array, lengths: Array) -> Array:
    padded = np.zeros((len(lengths), lengths.max(initial=0), *packed.shape[2:]), packed.dtype)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = packed[0]
    return padded
