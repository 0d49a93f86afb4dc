"""Self attention in which a position sees only those before it, over a whole sequence or a piece at a time."""

from collections.abc import Sequence

from dimc.frontend.core.dims import Dim, as_dim, single_step_dim
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.contraction import contract
from dimc.frontend.functional.shape import replace_dim
from dimc.frontend.nn.attention import SelfAttentionBase, hide_later_keys, weigh
from dimc.frontend.nn.kv_cache import empty_state, kv_cache, pages_state
from dimc.frontend.nn.module import State
from dimc.frontend.nn.position_encodings import offset_positions


class CausalSelfAttentionState(State):
    """The KV cache: `k_accum` and `v_accum`, along `accum_axis`."""


class CausalSelfAttention(SelfAttentionBase):
    """Self attention in which each position sees only itself and earlier ones.

    Its state is a `CausalSelfAttentionState`.
    """

    def default_initial_state(self, *, batch_dims: Sequence[Dim], capacity: int | None = None) -> State:
        """Return an empty KV cache. The KV cache grows as needed, so `capacity` has no effect."""
        return CausalSelfAttentionState(empty_state(batch_dims, *self._timestep_dims()))

    def paged_state(self, *, max: int | None = None) -> State:
        """A KV cache that lasts from call to call, for an export's `caches`. A stream may get `max` timesteps."""
        return pages_state(*self._timestep_dims(), max=max)

    def _timestep_dims(self) -> tuple[list[Dim], list[Dim]]:
        return [self.num_heads, self.key_dim_per_head], [self.num_heads, self.value_dim_per_head]

    def __call__(self, source: Tensor, axis: Dim, *, state: State | None = None) -> tuple[Tensor, State]:
        """Attend along `axis`, and return the result and the new state.

        With `single_step_dim` as its axis, `source` is the one timestep that follows the state.
        """
        is_step = as_dim(axis, "axis") == single_step_dim
        as_tensor(source).type.require([] if is_step else [axis], type(self).__name__)
        cache = kv_cache(state, axis)
        position = offset_positions(axis, cache.position)
        q, k, v = self.forward_qkv(source)
        q = self._positioned(q, position)
        seen = cache.extend(self._positioned(k, position), v, axis)
        keys, key_axis = replace_dim(seen.k, in_dim=seen.axis, out_dim=None if seen.axis in q.dims else seen.axis)
        values, _ = replace_dim(seen.v, in_dim=seen.axis, out_dim=key_axis)
        scores = self._scores(q, keys, key_axis, position) * self.key_dim_per_head.size**-0.5
        scores = scores if is_step else hide_later_keys(scores, key_axis, position)
        heads = weigh(scores, values, key_axis, self.att_dropout, self.att_dropout_broadcast)
        return self._output(q, heads), CausalSelfAttentionState(seen.state)

    def _scores(self, q: Tensor, k: Tensor, keys: Dim, query_position: Tensor) -> Tensor:
        return contract(q, k, self.key_dim_per_head)
