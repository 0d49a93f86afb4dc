"""What a call returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dimc.errors import DimcError, suggest
from dimc.format.dtypes import Array, from_stored
from dimc.format.manifest import Signature
from dimc.runtime.calls.packed import pad_rows, split_rows
from dimc.runtime.devices.device_array import DeviceArray, Owner


class _UnknownOutput(DimcError, KeyError):
    """An output that the result lacks. It is also a KeyError, so that `get` works as on any mapping."""


class Result(Mapping[str, Array]):
    """The outputs by name. Along a ragged dim, each is as wide as the longest row and padded with zeros."""

    def __init__(
        self, signature: Signature, results: Sequence[Any], owner: Owner | None = None, *, packed: bool = False
    ) -> None:
        """Wrap the results of a call.

        `results` are buffer views of `owner`'s, or else arrays. An output is fetched when it is first read.

        If they are `packed` rows, they are padded only on request.
        """
        self._packed = signature.packable_outputs if packed else []
        self._signature = signature
        self._results = list(results)
        self._owner = owner
        self._positions = signature.output_positions
        self._stored: dict[int, Array] = {} if owner else {at: np.asarray(each) for at, each in enumerate(results)}
        self._fetched: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._fetched:
            position = self._position(name)
            self._fetched[name] = from_stored(self._padded_at(position), self._signature.outputs[position].dtype)
        return self._fetched[name]

    def __contains__(self, name: object) -> bool:
        return name in self._positions

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def __reduce__(self) -> tuple[Any, ...]:
        return Result, (self._signature, stored_arrays(self), None)

    def __repr__(self) -> str:
        outputs = [
            f"{info.name}: {self._signature.describe(info)} {self._shape(info.name)}"
            for info in self._signature.outputs
        ]
        return f"Result({', '.join(outputs)})"

    def on_device(self, name: str) -> DeviceArray:
        """An output as it lies on the device, to be the input of a later call."""
        position = self._position(name)
        info = self._signature.outputs[position]
        ragged = {axis: index for axis, index in enumerate(info.dims) if index in self._signature.output_lengths}
        lengths = {axis: self._lengths_of(index) for axis, index in ragged.items()}
        if position in self._packed:
            return DeviceArray(self._padded_at(position), None, info.dtype, lengths)
        return DeviceArray(self._results[position], self._owner, info.dtype, lengths)

    def lengths(self, name: str, dim: str | None = None) -> Array:
        """The lengths of an output's first ragged dim, or of the one named `dim`."""
        info = self._signature.outputs[self._position(name)]
        for index in self._signature.ragged_dims(info):
            if dim in (None, self._signature.dims[index].name):
                return self._lengths_of(index)
        which = "no ragged dim" if dim is None else f"no ragged dim {dim!r}"
        raise DimcError(f"output {name} is {self._signature.describe(info)}, which has {which}")

    def rows(self, name: str) -> list[Array]:
        """An output row by row, without padding. If it has no ragged dim, this just splits its first axis."""
        info = self._signature.outputs[position := self._position(name)]
        if position in self._packed:
            return split_rows(from_stored(self._stored_at(position), info.dtype), self.lengths(name))
        array = self[name]
        ragged = self._signature.ragged_dims(info)
        outer = {index for dim in ragged for index in self._signature.dims[dim].over}
        if not info.dims or len(outer) > 1:
            raise DimcError(f"output {name} is {self._signature.describe(info)}, which has no one dim of rows")
        if not ragged:
            return list(array)
        lengths = {index: self._lengths_of(index) for index in ragged}
        batch = outer.pop()
        count = len(lengths[ragged[0]])
        is_shared = batch not in info.dims
        rows = (
            np.broadcast_to(array, (count, *array.shape))
            if is_shared
            else np.moveaxis(array, info.dims.index(batch), 0)
        )
        row_dims = [index for index in info.dims if index != batch]
        return [
            row[tuple(slice(lengths[index][number] if index in ragged else None) for index in row_dims)]
            for number, row in enumerate(rows)
        ]

    def _position(self, name: str) -> int:
        if name not in self._positions:
            known = ", ".join(self._positions) or "none"
            raise _UnknownOutput(
                f"there is no output {name!r}{suggest(str(name), self._positions)}; the outputs are {known}"
            )
        return self._positions[name]

    def _lengths_of(self, index: int) -> Array:
        return self._stored_at(len(self._positions) + self._signature.output_lengths.index(index))

    def _shape(self, name: str) -> tuple[int, ...]:
        position = self._position(name)
        if position not in self._packed:
            return self.on_device(name).shape
        lengths = self.lengths(name)
        rank = len(self._signature.outputs[position].dims)
        return (len(lengths), int(lengths.max(initial=0)), *self._results[position].shape[2:rank])

    def _padded_at(self, position: int) -> Array:
        stored = self._stored_at(position)
        if position not in self._packed:
            return stored
        return pad_rows(stored, self._lengths_of(self._signature.outputs[position].dims[1]))

    def _stored_at(self, position: int) -> Array:
        if position not in self._stored and self._owner:
            device = self._owner.device
            if device.prefetch_bytes:
                self._fetch(self._companions(position, device.prefetch_bytes))
            else:
                dtype = self._signature.results[position].dtype
                self._stored[position] = device.download(self._results[position], dtype)
        return self._stored[position]

    def _companions(self, position: int, limit: int) -> list[int]:
        """Return the results that are fetched together with this one.

        Lengths come together, and an output also brings the small outputs.
        """
        lengths = range(len(self._positions), len(self._results))
        if position in lengths:
            return list(lengths)
        outputs = [at for at in self._positions.values() if at == position or self._results[at].byte_length <= limit]
        return [*outputs, *lengths]

    def _fetch(self, positions: Iterable[int]) -> None:
        """Fetch these outputs in one transfer, since on a GPU each costs a wait."""
        missing = [at for at in positions if at not in self._stored]
        if missing and self._owner:
            views = [self._results[at] for at in missing]
            dtypes = [self._signature.results[at].dtype for at in missing]
            self._stored.update(zip(missing, self._owner.device.download_all(views, dtypes), strict=True))


def with_lengths(result: Result) -> dict[str, Array]:
    """Return a result's outputs by name, and then the lengths of their ragged dims."""
    result._fetch(range(len(result._results)))
    arrays = dict(result)
    for output in result._signature.outputs:
        arrays |= {name: result._lengths_of(index) for name, index in result._signature.named_lengths(output).items()}
    return arrays


def stored_arrays(result: Result) -> list[Array]:
    """What a `Result` is made of: the outputs as buffers hold them, and then the lengths."""
    positions = range(len(result._results))
    result._fetch(positions)
    return [*map(result._padded_at, positions)]


def later_on_device(result: Result, count: int, given: Sequence[Array | DeviceArray]) -> list[Array | DeviceArray]:
    """Return the outputs after the first `count` as arrays on the device.

    They are the pools that the call was `given`. Those may be hundreds, so their `DeviceArray`s are reused.
    """
    pools = [*given]
    for number, contents in enumerate(result._results[count : count + len(pools)]):
        if isinstance(pool := pools[number], DeviceArray):
            pool._contents = contents
        else:
            pools[number] = DeviceArray(contents, result._owner, result._signature.outputs[count + number].dtype, {})
    return pools


def first_outputs(result: Result, count: int) -> Result:
    """The same result without its later outputs."""
    kept = [*range(count), *range(len(result), len(result._results))]
    fewer = Result(result._signature.with_first_outputs(count), [result._results[at] for at in kept], result._owner)
    fewer._stored = {new: result._stored[old] for new, old in enumerate(kept) if old in result._stored}
    return fewer
