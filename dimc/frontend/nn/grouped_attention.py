"""Grouped-query attention, as in Llama and its kin."""

from collections.abc import Sequence

from dimc.frontend.core.dims import Dim, as_dim, single_step_dim
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.shape import merge_dims, split_dims
from dimc.frontend.nn.attention import dot_attention
from dimc.frontend.nn.kv_cache import History, empty_state, kv_cache, pages_state
from dimc.frontend.nn.linear import Linear
from dimc.frontend.nn.module import Module, State
from dimc.frontend.nn.normalization import RMSNorm
from dimc.frontend.nn.position_encodings import RotaryEncoding, offset_positions


class GroupedQueryAttention(Module):
    """Causal self attention in which a `group` of query heads shares each of the `heads` of keys and values.

    Its parameters are `q`, `k`, `v` and `proj`, and with `norm_eps` also `q_norm` and `k_norm` over each head. Its
    state is the KV cache: `k_accum` and `v_accum`, along `accum_axis`.
    """

    def __init__(
        self,
        in_dim: Dim,
        *,
        heads: Dim,
        group: Dim,
        head_dim: Dim,
        rotary: RotaryEncoding | None = None,
        window: int | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        norm_eps: float | None = None,
        with_bias: bool = False,
        with_proj_bias: bool = False,
    ) -> None:
        self.heads = as_dim(heads, "heads")
        self.group = as_dim(group, "group")
        self.head_dim = as_dim(head_dim, "head_dim")
        self.rotary = rotary
        self.window = window
        self.scale = scale
        self.soft_cap = soft_cap
        self.q = Linear(in_dim, heads * group * head_dim, with_bias=with_bias)
        self.k = Linear(in_dim, heads * head_dim, with_bias=with_bias)
        self.v = Linear(in_dim, heads * head_dim, with_bias=with_bias)
        self.proj = Linear(self.q.out_dim, in_dim, with_bias=with_proj_bias)
        self.q_norm = None if norm_eps is None else RMSNorm(head_dim, eps=norm_eps)
        self.k_norm = None if norm_eps is None else RMSNorm(head_dim, eps=norm_eps)

    def default_initial_state(self, *, batch_dims: Sequence[Dim]) -> State:
        """An empty KV cache."""
        return empty_state(batch_dims, [self.heads, self.head_dim], [self.heads, self.head_dim])

    def paged_state(self, *, max: int | None = None) -> State:
        """A KV cache that lasts from call to call, for an export's `caches`. A stream may get `max` timesteps."""
        return pages_state([self.heads, self.head_dim], [self.heads, self.head_dim], window=self.window, max=max)

    def __call__(self, source: Tensor, axis: Dim, *, state: State | None = None) -> tuple[Tensor, State]:
        """Attend causally, and return the result and the new state.

        The timesteps along `axis` follow the state. With `single_step_dim` as its axis, `source` is one timestep.
        """
        is_step = as_dim(axis, "axis") == single_step_dim
        as_tensor(source).type.require([] if is_step else [axis], type(self).__name__)
        cache = kv_cache(state, axis)
        q, k, v = self._qkv(source, offset_positions(axis, cache.position))
        seen = cache.extend(k, v, axis)
        return self._attend(q, axis, seen), seen.state

    def _qkv(self, source: Tensor, position: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q = self._encoded(self._heads(self.q, source, self.group), self.q_norm, position)
        k = self._encoded(self._heads(self.k, source), self.k_norm, position)
        return q, k, self._heads(self.v, source)

    def _attend(self, q: Tensor, axis: Dim, seen: History) -> Tensor:
        attended = dot_attention(
            q,
            seen.k,
            seen.v,
            key_dim=self.head_dim,
            axis=seen.axis,
            causal_query_spatial_dim=None if axis == single_step_dim else axis,
            scale=self.scale,
            soft_cap=self.soft_cap,
            window=self.window,
            query_offset=seen.offset,
        )
        merged, _ = merge_dims(attended, dims=[self.heads, self.group, self.head_dim], out_dim=self.proj.in_dim)
        return self.proj(merged)

    def _heads(self, layer: Linear, source: Tensor, *inner: Dim) -> Tensor:
        return split_dims(layer(source), axis=layer.out_dim, dims=[self.heads, *inner, self.head_dim])

    def _encoded(self, x: Tensor, norm: RMSNorm | None, position: Tensor) -> Tensor:
        x = norm(x) if norm else x
        return self.rotary(x, position) if self.rotary else x
