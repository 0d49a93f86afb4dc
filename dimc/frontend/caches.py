"""State that a stream keeps between calls. It lies on the device, and a call updates it in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral

from dimc.errors import DimcError
from dimc.format.caches import BY_ROW, GROUP_NAMES, NO_ROOM, PAGE_SIZE, CacheInfo, cache_groups
from dimc.format.dtypes import COMPLEX
from dimc.frontend.core.arithmetic import broadcasting, minimum, where
from dimc.frontend.core.creation import convert_to_tensor, dtype_name, full
from dimc.frontend.core.dims import Dim, as_dim, as_dims, shared_dim, single_step_dim
from dimc.frontend.core.effects import require
from dimc.frontend.core.index_arithmetic import divide, equate, positions, read
from dimc.frontend.core.tensor import Operand, Tensor, apply
from dimc.frontend.core.trace import current_trace
from dimc.ir import ops
from dimc.ir.dims import show


class Cache:
    """The base of the caches: a static shape and a dtype, with a pool in each export that lists the cache."""

    def __init__(self, dims: Sequence[Dim], dtype: str) -> None:
        self.dims = as_dims(dims, type(self).__name__)
        self.dtype = dtype_name(dtype)
        if not all(dim.dimension for dim in self.dims):
            raise DimcError(f"a cache's dims are static and not empty, unlike {show(self.dims)}; leave out the batch")
        if self.dtype in COMPLEX:
            raise DimcError("a cache holds no complex numbers; keep rf.complex_as_real of them")

    def _rows(self, *, to_write: bool = False) -> StreamRows:
        trace = current_trace()
        if not isinstance(trace.streams, StreamRows) or self not in trace.streams.pools:
            raise DimcError("a cache works only inside an exported function that lists it: dimc.export(caches=...)")
        if to_write and trace.is_in_region:
            raise DimcError("a cache is written outside of loops and branches; return the value from there")
        return trace.streams

    def _timesteps(self, value: Operand, leading: Sequence[Dim]) -> Tensor:
        tensor = convert_to_tensor(value, dtype=self.dtype)
        dims = [*leading, *self.dims]
        Tensor(None, dims).type.require(tensor.dims, "with this cache, a value")
        return full(dims=dims, fill_value=tensor)


class PagedCache(Cache):
    """Timesteps over `dims`, to which each call adds. They lie in pages, which a stream gets as it grows.

    With `keep`, a call sees only that many earlier timesteps, and older pages are freed. A stream may get `max`
    timesteps.
    """

    def __init__(
        self, dims: Sequence[Dim], dtype: str = "float32", *, keep: int | None = None, max: int | None = None
    ) -> None:
        super().__init__(dims, dtype)
        self.keep = _count(keep, "keep")
        self.max = _count(max, "max")

    @property
    def position(self) -> Tensor:
        """How many timesteps each row's stream had got before this call."""
        return self._rows().by_row["position"]

    @broadcasting()
    def extend(self, frames: Tensor, *, axis: Dim) -> tuple[Tensor, Dim]:
        """Add `frames` to each row's stream. Returns the earlier timesteps and then these, and the dim of them all.

        With `single_step_dim` as the axis, there is one new timestep. Attention reads the result where it lies.
        """
        rows = self._rows(to_write=True)
        if self in rows.written:
            raise DimcError("a call extends a cache once; concatenate the timesteps first")
        is_step = as_dim(axis, "axis") == single_step_dim
        leading = [rows.batch] if is_step else [rows.batch, axis]
        count = rows.grow_by(Dim(1, name="step") if is_step else axis)
        if self.max is not None:
            require(count <= self.max - self.position, f"a stream would exceed its cache's max of {self.max} timesteps")
        places = rows.places(self, self.position if is_step else self.position + positions(axis))
        rows.write(self, self._timesteps(frames, leading), places.copy_transpose(leading))
        earlier = self.position if self.keep is None else minimum(self.position, self.keep)
        history = shared_dim("history", earlier + count, "history", self.max)
        seen = positions(history) if self.keep is None else self.position - earlier + positions(history)
        return self._at(seen, history).labelled_like(frames), history

    def _at(self, seen: Tensor, axis: Dim) -> Tensor:
        """Read the timesteps at these positions of each row's stream, once this call has extended it."""
        rows = self._rows()
        pool = rows.written[self]
        return read(pool, {pool.dims[0]: rows.places(self, seen)}).copy_transpose([rows.batch, axis, *self.dims])


class SlotCache(Cache):
    """One tensor over `dims` for each stream, such as a recurrent layer's state. It begins as the number `initial`."""

    def __init__(self, dims: Sequence[Dim], dtype: str = "float32", *, initial: float = 0) -> None:
        super().__init__(dims, dtype)
        self.initial = initial

    @broadcasting()
    def read(self) -> Tensor:
        """Each row's value: the one that was last assigned, in this call or an earlier one."""
        rows = self._rows()
        if self in rows.assigned:
            return rows.assigned[self]
        pool = rows.pools[self]
        slot = rows.by_row["slot"]
        kept = where(slot > 0, read(pool, {pool.dims[0]: slot}), convert_to_tensor(self.initial, dtype=self.dtype))
        return kept.copy_transpose([rows.batch, *self.dims])

    def assign(self, value: Operand) -> None:
        """Set each row's value, for the rest of this call and for its stream's later calls."""
        rows = self._rows(to_write=True)
        rows.assigned[self] = self._timesteps(value, [rows.batch])


def describe(cache: Cache) -> CacheInfo:
    timestep = [dim.size for dim in cache.dims]
    if isinstance(cache, PagedCache):
        return CacheInfo(cache.dtype, timestep, True, cache.keep, cache.max, table=int(cache.keep is not None))
    return CacheInfo(cache.dtype, timestep, False)


def _count(number: int | None, name: str) -> int | None:
    if number is not None and (not isinstance(number, Integral) or not 0 <= number < 2**31):
        raise DimcError(f"{name} is a number of timesteps, or None, not {number!r}")
    return number and int(number)


class StreamRows:
    """The arguments that say where each row's stream lies, and what the function has written so far."""

    def __init__(
        self, batch: Dim, caches: Sequence[Cache], argument: Callable[[str, Sequence[Dim], str], Tensor]
    ) -> None:
        self.batch = batch
        self.by_row = {name: argument(name, [batch], "int32") for name in BY_ROW}
        names = dict(zip(cache_groups([*map(describe, caches)]), GROUP_NAMES, strict=False))
        self._pages = {table: argument(name, [batch, Dim(name=name)], "int32") for table, (name, _) in names.items()}
        timesteps = {table: Dim(name=name) for table, (_, name) in names.items()}
        slots = Dim(name="cached_slots")
        self.pools = {
            each: argument("pool", [timesteps[info.table] if info.is_paged else slots, *each.dims], each.dtype)
            for each, info in zip(caches, map(describe, caches), strict=True)
        }
        self.written: dict[Cache, Tensor] = {}
        self.assigned: dict[Cache, Tensor] = {}
        self._added: Dim | None = None

    def grow_by(self, axis: Dim) -> Tensor:
        """Check and note how many timesteps the rows get.

        All paged caches have one position, and so grow alike. Returns the number of new timesteps.
        """
        if not set(axis.over) <= {self.batch} or axis == self.batch:
            raise DimcError(f"a cache grows along a dim with one length for each entry of {self.batch}, unlike {axis}")
        count = axis.get_size_tensor()
        if self._added is None:
            self._added = axis
            require(count <= self.by_row["room"], NO_ROOM)
        else:
            equate(self._added, axis)
        return count

    def places(self, cache: PagedCache, position: Tensor) -> Tensor:
        """Return where these positions lie in a pool.

        A block table is a ring, so that it need not be longer than a stream has pages.
        """
        page, offset = divide(position, convert_to_tensor(PAGE_SIZE))
        pages = self._pages[describe(cache).table]
        columns = pages.dims[1]
        return read(pages, {columns: divide(page, columns.get_size_tensor())[1]}) * PAGE_SIZE + offset

    def write(self, cache: Cache, timesteps: Tensor, places: Tensor) -> Tensor:
        pool = self.pools[cache]
        self.written[cache] = apply(ops.Overwrite(pool.dims[0], places.dims), pool, timesteps, places)
        return self.written[cache]

    def results(self) -> list[Tensor]:
        """Return how many timesteps each row has added, and the pools. A slot is written even if its value stays."""
        for cache in self.pools:
            if isinstance(cache, SlotCache):
                self.write(cache, cache.read(), self.by_row["next_slot"])
            elif cache not in self.written:
                raise DimcError(f"the function lists a paged cache over {show(cache.dims)}, and does not extend it")
        added = full(dims=[self.batch], fill_value=self._added.get_size_tensor() if self._added else 0)
        return [added, *(self.written[cache] for cache in self.pools)]
