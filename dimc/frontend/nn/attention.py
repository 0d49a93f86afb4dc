"""Attention, and the layers for self and cross attention."""

import math
from typing import Any

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import FLOATS, HALVES
from dimc.frontend.compat.behavior import current_behavior
from dimc.frontend.core.arithmetic import broadcasting, promoted, where
from dimc.frontend.core.creation import cast
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.index_arithmetic import in_place_of, positions
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.activations import tanh
from dimc.frontend.functional.contraction import contract
from dimc.frontend.functional.joining import split
from dimc.frontend.functional.reductions import softmax
from dimc.frontend.functional.shape import merge_dims, replace_dim, split_dims
from dimc.frontend.nn.linear import Linear
from dimc.frontend.nn.module import Module, State
from dimc.frontend.nn.position_encodings import offset_positions
from dimc.frontend.rng.distributions import dropout

_FARTHEST = 2**31 - 1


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
    soft_cap: float | None = None,
    bias: Tensor | None = None,
    window: int | tuple[int, int] | None = None,
    query_spatial_dim: Dim | None = None,
    query_offset: int | Tensor | None = None,
) -> Tensor:
    """`softmax(scale * query . keys + bias) . values` over `axis`. `scale` defaults to `key_dim ** -0.5`.

    The query may hold `axis` too; in the bias, `axis` always stands for the keys. With `causal_query_spatial_dim`, no
    query sees the keys after its own position. With `window=n` it sees only those less than n positions away, and with
    `window=(left, right)` that many before and after its own. Its position is that along `query_spatial_dim`, by
    default the causal dim or `axis`, plus `query_offset`, which counts the keys before the first query. A query without
    such a dim is a decoding step, and stands at the last key. With `soft_cap`, a scaled product x becomes
    `soft_cap * tanh(x / soft_cap)`.
    """
    query, keys, values = promoted(*map(as_tensor, (query, keys, values)))
    spatial_dim = query_spatial_dim or causal_query_spatial_dim or (axis if axis in query.dims else None)
    if axis in query.dims:
        keys, key_axis = replace_dim(keys, in_dim=axis)
        if bias is not None and axis in as_tensor(bias).dims:
            bias, _ = replace_dim(bias, in_dim=axis, out_dim=key_axis)
        values, axis = replace_dim(values, in_dim=axis, out_dim=key_axis)
    if scale is None:
        scale = max(as_dim(key_dim, "key_dim").size, 1) ** -0.5
    scores = contract(query, keys, key_dim) * scale
    if soft_cap:
        scores = tanh(scores / soft_cap) * soft_cap
    if bias is not None:
        scores.type.require(as_tensor(bias).dims, "attention's bias")
        if bias.dtype not in FLOATS:
            raise DimcError(f"attention's bias is a float tensor, not {bias.type}; a mask is where(mask, 0.0, -inf)")
        scores += cast(bias, scores.dtype)
    if window is not None:
        scores = _hide_far_keys(scores, axis, _query_position(query, keys, axis, spatial_dim, query_offset), window)
    if causal_query_spatial_dim:
        query.type.require([causal_query_spatial_dim], "causal attention's query")
        scores = hide_later_keys(scores, axis, offset_positions(causal_query_spatial_dim, query_offset))
    return weigh(scores, values, axis, att_dropout, att_dropout_broadcast)


@broadcasting()
def hide_later_keys(scores: Tensor, keys: Dim, query_position: Tensor) -> Tensor:
    hidden = where(positions(keys) > query_position, -math.inf, scores)
    return in_place_of(scores, hidden, {})


def _query_position(
    query: Tensor, keys: Tensor, axis: Dim, spatial_dim: Dim | None, offset: int | Tensor | None
) -> Tensor:
    if spatial_dim:
        query.type.require([as_dim(spatial_dim, "query_spatial_dim")], "a window's query")
        return offset_positions(spatial_dim, offset)
    for dim in query.type.without(keys.dims):
        if dim.is_dynamic() or dim.dimension == axis.dimension:
            raise DimcError(f"a window needs the queries' positions; if they run along {dim}, pass query_spatial_dim")
    return axis.get_size_tensor() - 1


@broadcasting()
def _hide_far_keys(scores: Tensor, keys: Dim, query_position: Tensor, window: int | tuple[int, int]) -> Tensor:
    match window:
        case int() | np.integer() if window >= 1:
            left = int(window) - 1
            right = left
        case (int() | np.integer() as before, int() | np.integer() as after) if min(before, after) >= 0:
            left = int(before)
            right = int(after)
        case _:
            raise DimcError(f"window is a number from 1 on, or a pair (left, right) from 0 on, not {window!r}")
    distance = positions(keys) - query_position
    is_near = (distance >= -min(left, _FARTHEST)) & (distance <= min(right, _FARTHEST))
    return in_place_of(scores, where(is_near, scores, -math.inf), {})


def weigh(scores: Tensor, values: Tensor, keys: Dim, drop_prob: float, drop_whole_keys: bool | None) -> Tensor:
    """Return the sum of the `values`, weighted by the softmax of the `scores` over `keys`, after any dropout."""
    if drop_whole_keys is None:
        drop_whole_keys = current_behavior().broadcasts_attention_dropout
    weights = dropout(softmax(scores, axis=keys), drop_prob, axis=keys if drop_whole_keys else None)
    operand_type = values.dtype if values.dtype in HALVES else None
    return cast(contract(weights, values, keys, operand_type=operand_type), values.dtype).labelled_like(values)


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
        self.key_dim_total = key_dim_total
        self.key_dim_per_head = key_dim_total // self.num_heads
        self.value_dim_total = value_dim_total
        self.value_dim_per_head = value_dim_total // self.num_heads
        self.out_dim = proj_dim or value_dim_total
        self.proj = Linear(value_dim_total, proj_dim, with_bias=with_bias) if proj_dim else None
        self.att_dropout = att_dropout
        self.att_dropout_broadcast = att_dropout_broadcast

    def _project(self, layer: Linear, source: Tensor, *parts: Dim) -> tuple[Tensor, ...]:
        """Apply a layer, and split its output into heads, and each head into the `parts`."""
        per_head = sum(parts[1:], parts[0])
        by_head = split_dims(layer(source), axis=layer.out_dim, dims=[self.num_heads, per_head])
        return split(by_head, axis=per_head, out_dims=parts)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, *, kv_axis: Dim) -> Tensor:
        """Attend with queries, keys and values that are split into heads, and project the result."""
        dropping: dict[str, Any] = {
            "att_dropout": self.att_dropout,
            "att_dropout_broadcast": self.att_dropout_broadcast,
        }
        return self._output(q, dot_attention(q, k, v, key_dim=self.key_dim_per_head, axis=kv_axis, **dropping))

    def _output(self, q: Tensor, heads: Tensor) -> Tensor:
        per_head = [self.num_heads, self.value_dim_per_head]
        # Heads last, and the rest as the query has it: the result then reads like the layer's input.
        order = [dim for dim in dict.fromkeys([*q.dims, *heads.dims]) if dim in heads.dims and dim not in per_head]
        out, _ = merge_dims(heads.copy_transpose([*order, *per_head]), dims=per_head, out_dim=self.value_dim_total)
        out.feature_dim = self.value_dim_total
        return self.proj(out) if self.proj else out


class SelfAttentionBase(_MultiHead):
    """What the self attention layers share. It has the parameters `qkv` and `proj`."""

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
        self.qkv_dim_total = 2 * key_dim_total + value_dim_total
        self.qkv_dim_per_head = 2 * self.key_dim_per_head + self.value_dim_per_head
        self.qkv = Linear(in_dim, self.qkv_dim_total, with_bias=with_bias)

    def forward_qkv(self, source: Tensor) -> tuple[Tensor, ...]:
        """The queries, the keys and the values, split into heads."""
        return self._project(self.qkv, source, self.key_dim_per_head, self.key_dim_per_head, self.value_dim_per_head)

    def _positioned(self, x: Tensor, position: Tensor) -> Tensor:
        """Encode the positions in queries or keys. Only a subclass with rotary encodings changes them."""
        return x


class SelfAttention(SelfAttentionBase):
    """Multi-head attention of a sequence to itself."""

    def __call__(self, source: Tensor, *, axis: Dim) -> Tensor:
        as_tensor(source).type.require([as_dim(axis, "axis")], type(self).__name__)
        q, k, v = self.forward_qkv(source)
        q = self._positioned(q, positions(axis))
        k = self._positioned(k, positions(axis))
        return self.attention(q, k, v, kv_axis=axis)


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
        self.encoder_dim = encoder_dim
        self.query_in_dim = query_in_dim
        self.kv_dim_total = key_dim_total + value_dim_total
        self.kv_dim_per_head = self.key_dim_per_head + self.value_dim_per_head
        self.kv = Linear(encoder_dim, self.kv_dim_total, with_bias=with_bias)
        self.q = Linear(query_in_dim, key_dim_total, with_bias=with_bias)

    def forward_kv(self, source: Tensor) -> tuple[Tensor, ...]:
        """The keys and the values, split into heads."""
        return self._project(self.kv, source, self.key_dim_per_head, self.value_dim_per_head)

    def forward_query(self, source: Tensor) -> Tensor:
        """The queries, split into heads."""
        return self._project(self.q, source, self.key_dim_per_head)[0]

    def transform_encoder(self, encoder: Tensor, *, axis: Dim) -> State:
        """The keys and values, which `__call__` takes as `encoder`."""
        as_tensor(encoder).type.require([as_dim(axis, "axis")], "CrossAttention")
        k, v = self.forward_kv(encoder)
        return State(k=k, v=v, kv_axis=axis)

    def __call__(self, q: Tensor, encoder: State) -> Tensor:
        if not isinstance(encoder, State):
            raise DimcError("CrossAttention takes the result of its transform_encoder(encoder, axis=...)")
        return self.attention(self.forward_query(q), **encoder)
