"""What a call returns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dimc.errors import DimcError, suggest
from dimc.runtime.dtypes import Array
from dimc.runtime.held import DeviceArray, Owner
from dimc.runtime.manifest import Signature, TensorInfo


class _UnknownOutput(DimcError, KeyError):
    """Also a KeyError, so that `get` works as on any mapping."""


class Result(Mapping[str, Array]):
    """The outputs by name. Along a ragged dim, each is as wide as the longest row and padded with zeros."""

    def __init__(self, signature: Signature, results: Sequence[Any], owner: Owner | None = None) -> None:
        """`results` are buffer views of `owner`'s, or else arrays. An output is fetched when it is first read."""
        count, self._signature = len(signature.outputs), signature
        self._lengths = {
            index: owner.device.download(each, "int32") if owner else each
            for index, each in zip(signature.output_lengths, results[count:], strict=True)
        }
        self._outputs: dict[str, tuple[TensorInfo, DeviceArray]] = {}
        self._fetched: dict[str, Array] = {}
        for info, contents in zip(signature.outputs, results[:count], strict=True):
            lengths = {axis: self._lengths[index] for axis, index in enumerate(info.dims) if index in self._lengths}
            self._outputs[info.name] = info, DeviceArray(contents, owner, info.dtype, lengths)

    def __getitem__(self, name: str) -> Array:
        if name not in self._fetched:
            self._fetched[name] = np.asarray(self.on_device(name))
        return self._fetched[name]

    def __contains__(self, name: object) -> bool:
        return name in self._outputs

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        outputs = [
            f"{name}: {self._signature.describe(info)} {array.shape}" for name, (info, array) in self._outputs.items()
        ]
        return f"Result({', '.join(outputs)})"

    def on_device(self, name: str) -> DeviceArray:
        """An output as it lies on the device, to be the input of a later call."""
        return self._output(name)[1]

    def lengths(self, name: str, dim: str | None = None) -> Array:
        """The lengths of an output's first ragged dim, or of the one named `dim`."""
        info, _ = self._output(name)
        for index in self._signature.ragged_dims(info):
            if dim in (None, self._signature.dims[index].name):
                return self._lengths[index]
        which = "no ragged dim" if dim is None else f"no ragged dim {dim!r}"
        raise DimcError(f"output {name} is {self._signature.describe(info)}, which has {which}")

    def rows(self, name: str) -> list[Array]:
        """An output row by row, without padding. If it has no ragged dim, this just splits its first axis."""
        (info, _), array = self._output(name), self[name]
        ragged = self._signature.ragged_dims(info)
        outer = {index for dim in ragged for index in self._signature.dims[dim].over}
        if not info.dims or len(outer) > 1:
            raise DimcError(f"output {name} is {self._signature.describe(info)}, which has no one dim of rows")
        if not ragged:
            return list(array)
        batch, count = outer.pop(), len(self._lengths[ragged[0]])
        is_shared = batch not in info.dims
        rows = (
            np.broadcast_to(array, (count, *array.shape))
            if is_shared
            else np.moveaxis(array, info.dims.index(batch), 0)
        )
        row_dims = [index for index in info.dims if index != batch]
        return [
            row[tuple(slice(self._lengths[index][number] if index in ragged else None) for index in row_dims)]
            for number, row in enumerate(rows)
        ]

    def _output(self, name: str) -> tuple[TensorInfo, DeviceArray]:
        if name not in self._outputs:
            known = ", ".join(self._outputs) or "none"
            raise _UnknownOutput(
                f"there is no output {name!r}{suggest(str(name), self._outputs)}; the outputs are {known}"
            )
        return self._outputs[name]


def with_lengths(result: Result) -> dict[str, Array]:
    """The outputs, and then their lengths."""
    arrays, signature = dict(result), result._signature
    for output in signature.outputs:
        arrays |= {name: result._lengths[index] for name, index in signature.named_lengths(output).items()}
    return arrays


def stored_arrays(result: Result) -> list[Array]:
    """What a `Result` is made of: the outputs as buffers hold them, and then the lengths."""
    return [*(array._stored() for _, array in result._outputs.values()), *result._lengths.values()]
