"""The one protocol through which causal attention reaches earlier keys and values, however they are kept.

A layer wraps its state with `kv_cache`, encodes positions from the cache's `position` on, and attends to the `History`
that `extend` returns. It need not know whether there is no cache, one that grows, or one in pages.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from dimc.errors import DimcError
from dimc.frontend.caches import PagedCache
from dimc.frontend.core.creation import zeros
from dimc.frontend.core.dims import Dim, single_step_dim
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.functional.joining import concat
from dimc.frontend.nn.module import State
from dimc.frontend.tensor_array import cum_concat_step, empty_cache_dim


@dataclass(frozen=True)
class History:
    """The earlier keys and values and then the new ones, along `axis`, and the `state` for the next call.

    `offset` counts the keys before the first new one. It is None if there are none, and for a single step.
    """

    k: Tensor
    v: Tensor
    axis: Dim
    offset: Tensor | None
    state: State


class KVCache:
    """The cache of a sequence that begins with this call. Its subclasses hold earlier timesteps."""

    @property
    def position(self) -> Tensor | None:
        """How many timesteps came before this call, or None if none did."""
        return None

    def extend(self, k: Tensor, v: Tensor, axis: Dim) -> History:
        """Add the timesteps along `axis`, or with `single_step_dim` one timestep."""
        return History(k, v, axis, None, State(k_accum=k, v_accum=v, accum_axis=axis))


@dataclass(frozen=True)
class GrowingKVCache(KVCache):
    """Tensors that get longer with each call, and that a loop can carry."""

    state: State

    @property
    def position(self) -> Tensor:
        position: Tensor = self.state.accum_axis.get_size_tensor()
        return position

    def extend(self, k: Tensor, v: Tensor, axis: Dim) -> History:
        earlier = self.state.accum_axis
        is_step = axis == single_step_dim
        (k, keys), (v, _) = (
            cum_concat_step(new, prev_accum=old, axis=earlier)
            if is_step
            else concat((old, earlier), (new, axis), allow_broadcast=True)
            for old, new in ((self.state.k_accum, k), (self.state.v_accum, v))
        )
        return History(k, v, keys, None if is_step else self.position, State(k_accum=k, v_accum=v, accum_axis=keys))


@dataclass(frozen=True)
class PagedKVCache(KVCache):
    """Pages that a stream keeps from one call of an export to the next."""

    state: State

    @property
    def position(self) -> Tensor:
        position: Tensor = self.state.k_pages.position
        return position

    def extend(self, k: Tensor, v: Tensor, axis: Dim) -> History:
        k, keys = self.state.k_pages.extend(k, axis=axis)
        v, _ = self.state.v_pages.extend(v, axis=axis)
        offset = None if axis == single_step_dim else keys.get_size_tensor() - axis.get_size_tensor()
        return History(k, v, keys, offset, self.state)


def kv_cache(state: State | None, axis: Dim) -> KVCache:
    """Wrap a layer's state, for a call whose new timesteps lie along `axis`."""
    is_step = axis == single_step_dim
    if not state:
        if is_step:
            raise DimcError("a single step needs state=, at first from default_initial_state(batch_dims=...)")
        return KVCache()
    if "k_pages" in state:
        return PagedKVCache(state)
    is_empty = state.accum_axis.dimension == 0 or state.accum_axis == empty_cache_dim()
    return KVCache() if is_empty and not is_step else GrowingKVCache(state)


def empty_state(batch_dims: Sequence[Dim], key_dims: Sequence[Dim], value_dims: Sequence[Dim]) -> State:
    """Make the state of a growing cache that has no timesteps yet."""
    axis = empty_cache_dim()
    k, v = (zeros([*batch_dims, axis, *dims]) for dims in (key_dims, value_dims))
    return State(k_accum=k, v_accum=v, accum_axis=axis)


def pages_state(
    key_dims: Sequence[Dim], value_dims: Sequence[Dim], *, window: int | None = None, max: int | None = None
) -> State:
    """Make the state of a paged cache. It keeps only the timesteps that a `window` can still see."""
    keep = None if window is None else window - 1
    keys, values = (PagedCache(dims, keep=keep, max=max) for dims in (key_dims, value_dims))
    return State(k_pages=keys, v_pages=values)
