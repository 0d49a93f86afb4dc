"""Joins several calls of a function along its dim of rows, and takes the result apart again."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from dimc.format.dtypes import Array
from dimc.format.manifest import Signature, TensorInfo
from dimc.runtime.calls.result import Result, stored_arrays


class Request:
    """A call's checked arguments. Requests of one `kind` can be merged."""

    def __init__(self, signature: Signature, arguments: Sequence[Array]) -> None:
        self.arguments = arguments
        self.rows = 1
        kind: list[Hashable] = []
        for tensor, array in zip(signature.arguments, arguments, strict=True):
            sizes = dict(zip(tensor.dims, array.shape, strict=True))
            if signature.rows in sizes:
                self.rows = sizes.pop(signature.rows)
                kind += [size for dim, size in sizes.items() if not signature.dims[dim].over]
            elif signature.rows is not None:
                kind.append((array.shape, array.tobytes()))
        self.kind: Hashable = object() if signature.rows is None else tuple(kind)
        pairs = zip(signature.inputs, arguments, strict=False)
        self.padded_tokens = max((count_tokens(signature, tensor, array.shape) for tensor, array in pairs), default=1)
        lengths = arguments[len(signature.inputs) :]
        self.tokens = max((int(np.maximum(each, 1).sum()) for each in lengths), default=self.padded_tokens)


def count_tokens(signature: Signature, tensor: TensorInfo, shape: Sequence[int]) -> int:
    """The positions along an input's dynamic dims, padding included. An empty row counts as one."""
    return math.prod(
        max(size, 1) for dim, size in zip(tensor.dims, shape, strict=True) if signature.dims[dim].size is None
    )


def merged(signature: Signature, requests: Sequence[Request]) -> list[Array]:
    """Join the requests' arguments into those of one call."""
    arguments = []
    for position, tensor in enumerate(signature.arguments):
        arrays = [request.arguments[position] for request in requests]
        arguments.append(
            _joined(arrays, tensor.dims.index(signature.rows)) if signature.rows in tensor.dims else arrays[0]
        )
    return arguments


def _joined(arrays: Sequence[Array], axis: int) -> Array:
    shape = [*map(max, zip(*(array.shape for array in arrays), strict=True))]
    shape[axis] = sum(array.shape[axis] for array in arrays)
    joined = np.zeros(shape, arrays[0].dtype)
    start = 0
    for array in arrays:
        key = [*map(slice, array.shape)]
        key[axis] = slice(start, start := start + array.shape[axis])
        joined[*key] = array
    return joined


def taken_apart(signature: Signature, result: Result, requests: Sequence[Request]) -> Iterator[Result]:
    """Split a batch's result by request, each part as wide as its own longest row."""
    arrays = stored_arrays(result)
    count = len(signature.outputs)
    start = 0
    assert signature.rows is not None
    for request in requests:
        spans = {signature.rows: slice(start, start := start + request.rows)}
        for dim, lengths in zip(signature.output_lengths, arrays[count:], strict=True):
            spans[dim] = slice(_cut(lengths, signature.dims[dim].over, spans).max(initial=0))
        yield Result(
            signature, [_cut(array, info.dims, spans) for info, array in zip(signature.results, arrays, strict=True)]
        )


def _cut(array: Array, dims: Sequence[int], spans: Mapping[int, slice]) -> Array:
    return np.array(array[tuple(spans.get(dim, slice(None)) for dim in dims)], order="C")
