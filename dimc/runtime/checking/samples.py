"""Random inputs for a function, from its signature alone."""

from collections.abc import Iterator, Mapping, Set

import numpy as np

from dimc.errors import DimcError, suggest
from dimc.format.dtypes import FLOATS, Array, numpy_dtype
from dimc.format.manifest import Signature, TensorInfo

_DENSE_SIZE = 5
_RAGGED_SIZE = 40
_PLAIN_INTEGERS = 8


def check_sizes(signatures: list[Signature], sizes: Mapping[str, int]) -> None:
    names = {dim.name for signature in signatures for dim in signature.dims if dim.size is None}
    check_size_names(names, sizes)


def check_size_names(names: Set[str], sizes: Mapping[str, int]) -> None:
    for name in sizes.keys() - names:
        raise DimcError(f"a size is given for {name!r}, but no dynamic dim has that name{suggest(name, names)}")


def samples(signature: Signature, sizes: Mapping[str, int], seed: int) -> Iterator[dict[str, Array]]:
    """Yield inputs without end: full rows, sizes of 1, rows down to length 0, sizes of 0, and then random shapes.

    `sizes` are the most that dims reach. Padding holds what no result may depend on.
    """
    generator = np.random.default_rng(seed)
    for shape in ("full", "single", "uneven", "empty"):
        yield _sample(signature, sizes, generator, shape)
    while True:
        yield _sample(signature, sizes, generator, "random")


def _sample(
    signature: Signature, sizes: Mapping[str, int], generator: np.random.Generator, shape: str
) -> dict[str, Array]:
    """Draw the inputs of one call, with the kind of sizes that `shape` names."""
    extents: dict[int, int] = {}
    lengths: dict[int, Array] = {}
    for index, dim in enumerate(signature.dims):
        most = sizes.get(dim.name, _RAGGED_SIZE if dim.over else _DENSE_SIZE)
        most = most if dim.max is None else min(most, dim.max)
        drawn = {"full": most, "single": 1, "uneven": most, "empty": 0}.get(shape, generator.integers(1, most + 2))
        extents[index] = min(int(drawn), most) if dim.size is None else dim.size
        if index in signature.input_lengths:
            extent = extents[index]
            rows = [extents[outer] for outer in dim.over]
            lengths[index] = generator.integers(
                extent if shape == "full" else min(extent, 1), extent + 1, rows, np.int32
            )
            lengths[index].flat[1:2] *= shape != "uneven"

    def values(tensor: TensorInfo) -> Array:
        size = [extents[index] for index in tensor.dims]
        if tensor.dtype in FLOATS:
            array = generator.normal(size=size)
        elif tensor.sparse_dim is not None:
            classes = (
                lengths[tensor.sparse_dim].min(initial=1)
                if tensor.sparse_dim in lengths
                else extents[tensor.sparse_dim]
            )
            array = generator.integers(0, max(classes, 1), size).astype(float)
        else:
            array = generator.integers(0, 2 if tensor.dtype == "bool" else _PLAIN_INTEGERS + 1, size).astype(float)
        positions = dict(zip(tensor.dims, np.indices(size, sparse=True), strict=True))
        for index in signature.ragged_dims(tensor):
            if positions.keys() >= set(over := signature.dims[index].over):
                is_padding = positions[index] >= lengths[index][tuple(positions[outer] for outer in over)]
                array = np.where(is_padding, np.nan if tensor.dtype in FLOATS else 10**9, array)
        return np.asarray(array).astype(numpy_dtype(tensor.dtype))

    inputs = {tensor.name: values(tensor) for tensor in signature.inputs}
    return inputs | {signature.dims[index].name: each for index, each in lengths.items()}
