"""Self attention in which a position sees only those before it, over a whole sequence or a piece at a time."""

from collections.abc import Sequence

from dimc.errors import DimcError
from dimc.frontend.core.creation import zeros
from dimc.frontend.core.dims import Dim, as_dim, single_step_dim
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.contraction import contract
from dimc.frontend.functional.joining import concat
from dimc.frontend.functional.shape import replace_dim
from dimc.frontend.nn.attention import SelfAttentionBase, hide_later_keys, weigh
from dimc.frontend.nn.module import State
from dimc.frontend.nn.position_encodings import offset_positions
from dimc.frontend.tensor_array import cum_concat_step, empty_cache_dim


class CausalSelfAttentionState(State):
    """The KV cache: `k_accum` and `v_accum`, along `accum_axis`."""


class CausalSelfAttention(SelfAttentionBase):
    """Its state is a `CausalSelfAttentionState`."""

    def default_initial_state(self, *, batch_dims: Sequence[Dim], capacity: int | None = None) -> State:
        """The KV cache grows as needed, so `capacity` has no effect."""
        cache_dim = empty_cache_dim()
        k = zeros([*batch_dims, cache_dim, self.num_heads, self.key_dim_per_head])
        v = zeros([*batch_dims, cache_dim, self.num_heads, self.value_dim_per_head])
        return CausalSelfAttentionState(k_accum=k, v_accum=v, accum_axis=cache_dim)

    def __call__(self, source: Tensor, axis: Dim, *, state: State | None = None) -> tuple[Tensor, State]:
        """With `single_step_dim` as its axis, `source` is the one frame that follows the state."""
        is_step = as_dim(axis, "axis") == single_step_dim
        as_tensor(source).type.require([] if is_step else [axis], type(self).__name__)
        if is_step and not state:
            raise DimcError("a single step needs state=, at first from default_initial_state(batch_dims=...)")
        earlier = state if state and (is_step or not _is_empty(state.accum_axis)) else None
        position = offset_positions(axis, earlier.accum_axis.get_size_tensor() if earlier else None)
        q, k, v = self.forward_qkv(source)
        q = self._positioned(q, position)
        k = self._positioned(k, position)
        cache_dim = axis
        if earlier:
            (k, cache_dim), (v, _) = (
                cum_concat_step(new, prev_accum=old, axis=earlier.accum_axis)
                if is_step
                else concat((old, earlier.accum_axis), (new, axis), allow_broadcast=True)
                for old, new in ((earlier.k_accum, k), (earlier.v_accum, v))
            )
        keys, key_axis = replace_dim(k, in_dim=cache_dim, out_dim=None if cache_dim in q.dims else cache_dim)
        values, _ = replace_dim(v, in_dim=cache_dim, out_dim=key_axis)
        scores = self._scores(q, keys, key_axis, position) * self.key_dim_per_head.size**-0.5
        scores = scores if is_step else hide_later_keys(scores, key_axis, position)
        heads = weigh(scores, values, key_axis, self.att_dropout, self.att_dropout_broadcast)
        return self._output(q, heads), CausalSelfAttentionState(k_accum=k, v_accum=v, accum_axis=cache_dim)

    def _scores(self, q: Tensor, k: Tensor, keys: Dim, query_position: Tensor) -> Tensor:
        return contract(q, k, self.key_dim_per_head)


def _is_empty(cache_dim: Dim) -> bool:
    return cache_dim.dimension == 0 or cache_dim == empty_cache_dim()
