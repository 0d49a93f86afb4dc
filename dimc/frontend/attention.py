"""Attention."""

import math

from dimc.errors import DimcError
from dimc.frontend.arithmetic import compare_bc, promoted, where
from dimc.frontend.creation import cast, range_over_dim, widened
from dimc.frontend.dims import Dim, as_dim
from dimc.frontend.layers import Linear
from dimc.frontend.module import Module, State
from dimc.frontend.reductions import matmul, softmax
from dimc.frontend.shape import merge_dims, replace_dim, split, split_dims
from dimc.frontend.tensor import Tensor, as_tensor


def dot_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    key_dim: Dim,
    axis: Dim,
    att_dropout: float = 0.0,
    att_dropout_broadcast: bool | None = None,
    causal_query_spatial_dim: Dim | None = None,
    scale: float | None = None,
) -> Tensor:
    """`softmax(scale * query . keys) . values`, with the softmax over `axis`. `scale` defaults to `key_dim ** -0.5`.

    The query may hold `axis` too. With `causal_query_spatial_dim`, no query sees the keys after its own position.
    """
    query, keys, values = promoted(*map(as_tensor, (query, keys, values)))
    if axis in query.dims:
        keys, key_axis = replace_dim(keys, in_dim=axis)
        values, axis = replace_dim(values, in_dim=axis, out_dim=key_axis)
    if scale is None:
        scale = max(as_dim(key_dim, "key_dim").size, 1) ** -0.5
    scores = matmul(widened(query), widened(keys), reduce=key_dim) * scale
    if causal_query_spatial_dim:
        query.type.require([causal_query_spatial_dim], "causal attention's query")
        is_ahead = compare_bc(range_over_dim(axis), ">", range_over_dim(causal_query_spatial_dim))
        scores = where(is_ahead, -math.inf, scores).copy_transpose(scores.dims)
    out = matmul(softmax(scores, axis=axis), widened(values), reduce=axis)
    return cast(out, values.dtype).labelled_like(values)


class _MultiHead(Module):
    """What the attention layers share: the dims of their heads, and the way from heads to the output."""

    def __init__(
        self,
        proj_dim: Dim | None,
        key_dim_total: Dim,
        value_dim_total: Dim,
        num_heads: int | Dim,
        with_bias: bool,
        att_dropout: float,
        att_dropout_broadcast: bool | None,
    ) -> None:
        self.num_heads = num_heads if isinstance(num_heads, Dim) else Dim(num_heads, name="num_heads")
        for dim in (as_dim(key_dim_total, "key_dim_total"), as_dim(value_dim_total, "value_dim_total")):
            if not self.num_heads.size or dim.size % self.num_heads.size:
                raise DimcError(f"{dim} does not divide into {self.num_heads.size} heads")
        self.key_dim_total, self.key_dim_per_head = key_dim_total, key_dim_total // self.num_heads
        self.value_dim_total, self.value_dim_per_head = value_dim_total, value_dim_total // self.num_heads
        self.out_dim = proj_dim or value_dim_total
        self.proj = Linear(value_dim_total, proj_dim, with_bias=with_bias) if proj_dim else None
        self.att_dropout, self.att_dropout_broadcast = att_dropout, att_dropout_broadcast

    def _project(self, layer: Linear, source: Tensor, *parts: Dim) -> tuple[Tensor, ...]:
        """The layer's output by head; within a head, the parts lie one after another."""
        per_head = sum(parts[1:], parts[0])
        by_head = split_dims(layer(source), axis=layer.out_dim, dims=[self.num_heads, per_head])
        return split(by_head, axis=per_head, out_dims=parts)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, *, kv_axis: Dim) -> Tensor:
        heads = dot_attention(q, k, v, key_dim=self.key_dim_per_head, axis=kv_axis, att_dropout=self.att_dropout)
        per_head = [self.num_heads, self.value_dim_per_head]
        # Heads last, and the rest as the query has it: the result then reads like the layer's input.
        order = [dim for dim in dict.fromkeys([*q.dims, *heads.dims]) if dim in heads.dims and dim not in per_head]
        out, _ = merge_dims(heads.copy_transpose([*order, *per_head]), dims=per_head, out_dim=self.value_dim_total)
        out.feature_dim = self.value_dim_total
        return self.proj(out) if self.proj else out


class SelfAttention(_MultiHead):
    """Multi-head attention of a sequence to itself, with the parameters `qkv` and `proj`."""

    def __init__(
        self,
        in_dim: Dim,
        proj_dim: Dim | None,
        *,
        key_dim_total: Dim,
        value_dim_total: Dim,
        num_heads: int | Dim,
        with_bias: bool = True,
        att_dropout: float = 0.1,
        att_dropout_broadcast: bool | None = None,
    ) -> None:
        super().__init__(
            proj_dim, key_dim_total, value_dim_total, num_heads, with_bias, att_dropout, att_dropout_broadcast
        )
        self.in_dim = in_dim
        self.qkv = Linear(in_dim, 2 * key_dim_total + value_dim_total, with_bias=with_bias)

    def forward_qkv(self, source: Tensor) -> tuple[Tensor, ...]:
        return self._project(self.qkv, source, self.key_dim_per_head, self.key_dim_per_head, self.value_dim_per_head)

    def __call__(self, source: Tensor, *, axis: Dim) -> Tensor:
        as_tensor(source).type.require([as_dim(axis, "axis")], "SelfAttention")
        return self.attention(*self.forward_qkv(source), kv_axis=axis)


class CrossAttention(_MultiHead):
    """Multi-head attention to an encoder's output, with the parameters `q`, `kv` and `proj`."""

    def __init__(
        self,
        encoder_dim: Dim,
        query_in_dim: Dim,
        proj_dim: Dim | None,
        *,
        key_dim_total: Dim,
        value_dim_total: Dim,
        num_heads: int | Dim,
        with_bias: bool = True,
        att_dropout: float = 0.1,
        att_dropout_broadcast: bool | None = None,
    ) -> None:
        super().__init__(
            proj_dim, key_dim_total, value_dim_total, num_heads, with_bias, att_dropout, att_dropout_broadcast
        )
        self.encoder_dim, self.query_in_dim = encoder_dim, query_in_dim
        self.kv = Linear(encoder_dim, key_dim_total + value_dim_total, with_bias=with_bias)
        self.q = Linear(query_in_dim, key_dim_total, with_bias=with_bias)

    def transform_encoder(self, encoder: Tensor, *, axis: Dim) -> State:
        """The keys and values, which `__call__` takes as `encoder`."""
        as_tensor(encoder).type.require([as_dim(axis, "axis")], "CrossAttention")
        k, v = self._project(self.kv, encoder, self.key_dim_per_head, self.value_dim_per_head)
        return State(k=k, v=v, kv_axis=axis)

    def __call__(self, q: Tensor, encoder: State) -> Tensor:
        if not isinstance(encoder, State):
            raise DimcError("CrossAttention takes the result of its transform_encoder(encoder, axis=...)")
        return self.attention(*self._project(self.q, q, self.key_dim_per_head), **encoder)
