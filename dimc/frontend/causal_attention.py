"""Self attention in which a position sees only those before it, over a whole sequence or a piece at a time."""

from collections.abc import Sequence

from dimc.frontend.attention import SelfAttentionBase, hide_later_keys, weigh
from dimc.frontend.contraction import matmul
from dimc.frontend.creation import widened, zeros
from dimc.frontend.dims import Dim, as_dim
from dimc.frontend.joining import concat
from dimc.frontend.module import State
from dimc.frontend.positional import offset_positions
from dimc.frontend.shape import replace_dim
from dimc.frontend.tensor import Tensor, as_tensor


class CausalSelfAttention(SelfAttentionBase):
    """Its state holds the keys and values so far: `k_accum` and `v_accum`, along `accum_axis`."""

    def default_initial_state(self, *, batch_dims: Sequence[Dim], capacity: int | None = None) -> State:
        history = Dim(0, name="history")
        k, v = (
            zeros([*batch_dims, history, self.num_heads, dim])
            for dim in (self.key_dim_per_head, self.value_dim_per_head)
        )
        return State(k_accum=k, v_accum=v, accum_axis=history)

    def __call__(self, source: Tensor, axis: Dim, *, state: State | None = None) -> tuple[Tensor, State]:
        as_tensor(source).type.require([as_dim(axis, "axis")], type(self).__name__)
        earlier = state if state and state.accum_axis.dimension != 0 else None
        position = offset_positions(axis, earlier.accum_axis.get_size_tensor() if earlier else None)
        q, k, v = self.forward_qkv(source)
        q, k, history = self._positioned(q, position), self._positioned(k, position), axis
        if earlier:
            k, history = concat((earlier.k_accum, earlier.accum_axis), (k, axis), allow_broadcast=True)
            v, _ = concat((earlier.v_accum, earlier.accum_axis), (v, axis), allow_broadcast=True)
        keys, key_axis = replace_dim(k, in_dim=history)
        values, _ = replace_dim(v, in_dim=history, out_dim=key_axis)
        scores = matmul(widened(q), widened(keys), reduce=self.key_dim_per_head) * self.key_dim_per_head.size**-0.5
        scores = hide_later_keys(scores, key_axis, position)
        heads = weigh(scores, values, key_axis, self.att_dropout, self.att_dropout_broadcast)
        return self._output(q, heads), State(k_accum=k, v_accum=v, accum_axis=history)
