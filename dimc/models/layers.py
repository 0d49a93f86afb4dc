"""The layers that the families share. All call their dims `batch`, `time`, `vocab`, `width`, `heads` and `hidden`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

import dimc.frontend as rf
from dimc.models.config import Config

Activation = Callable[[rf.Tensor], rf.Tensor]

FULL = "full_attention"
SLIDING = "sliding_attention"
ACTIVATIONS: dict[str, Activation] = {
    "gelu": rf.gelu,
    "gelu_new": rf.gelu_tanh,
    "gelu_fast": rf.gelu_tanh,
    "gelu_pytorch_tanh": rf.gelu_tanh,
    "relu": rf.relu,
    "silu": rf.silu,
    "swish": rf.silu,
}


def activation(config: Config, option: str, default: str) -> Activation:
    return ACTIVATIONS[config.choice(option, ACTIVATIONS, default)]


def layer_kinds(config: Config, is_full: Callable[[int], bool]) -> list[str]:
    """The kind of each layer's attention. Without `layer_types`, `is_full` tells it from the layer's number."""
    count = config.count("num_hidden_layers")
    kinds = config.get("layer_types", [FULL if is_full(at) else SLIDING for at in range(count)])
    if len(kinds) != count or not all(kind in (FULL, SLIDING) for kind in kinds):
        raise config.error("layer_types", f'dimc supports "{FULL}" or "{SLIDING}" for each layer')
    return kinds


@dataclass(frozen=True)
class BlockDims:
    """The dims of a transformer's layers."""

    width: rf.Dim
    heads: rf.Dim
    head: rf.Dim
    hidden: rf.Dim

    @classmethod
    def of(cls, config: Config, width: rf.Dim, heads: str, hidden: rf.Dim) -> Self:
        """With heads that share out the width."""
        count = config.dim(heads, "heads")
        if width.size % count.size:
            raise config.error(heads, f"the width of {width.size} does not divide into so many")
        return cls(width, count, rf.Dim(width.size // count.size, name="head"), hidden)


class Mlp(rf.Module):
    def __init__(self, dims: BlockDims, act: Activation, *, is_gated: bool = False, with_bias: bool = True) -> None:
        self.act = act
        self.gate = rf.Linear(dims.width, dims.hidden, with_bias=with_bias) if is_gated else None
        self.up = rf.Linear(dims.width, dims.hidden, with_bias=with_bias)
        self.down = rf.Linear(dims.hidden, dims.width, with_bias=with_bias)

    def __call__(self, x: rf.Tensor) -> rf.Tensor:
        return self.down(self.act(self.gate(x)) * self.up(x) if self.gate else self.act(self.up(x)))


class MultiHeadAttention(rf.Module):
    """A memory is the keys and values of a sequence, with their axis.

    A `rotary` encoding and a `window` are for a whole sequence that attends to itself.
    """

    def __init__(
        self,
        dims: BlockDims,
        *,
        with_bias: bool = True,
        scale: float | None = None,
        rotary: rf.RotaryEncoding | None = None,
        window: int | None = None,
    ) -> None:
        self.rotary = rotary
        self.window = window
        self.dims = dims
        self.scale = scale
        self.q, self.k, self.v = (rf.Linear(dims.width, dims.heads * dims.head, with_bias=with_bias) for _ in range(3))
        self.proj = rf.Linear(dims.heads * dims.head, dims.width, with_bias=with_bias)

    def _by_head(self, layer: rf.Linear, x: rf.Tensor) -> rf.Tensor:
        return rf.split_dims(layer(x), axis=layer.out_dim, dims=[self.dims.heads, self.dims.head])

    def memory(self, x: rf.Tensor, axis: rf.Dim, keys: rf.Dim | None = None) -> rf.State:
        """Along `keys`, which is an alias of `axis`, if a bias has to tell keys from queries."""
        k, v = (
            rf.replace_dim(self._by_head(each, x), in_dim=axis, out_dim=keys or axis)[0] for each in (self.k, self.v)
        )
        return rf.State(k=k, v=v, axis=keys or axis)

    def empty_cache(self, batch: rf.Dim, axis: rf.Dim) -> rf.State:
        nothing = rf.zeros([batch, axis, self.dims.heads, self.dims.head])
        return rf.State(k=nothing, v=nothing, axis=axis)

    def extended(self, cache: rf.State, frame: rf.Tensor) -> rf.State:
        k, axis = rf.cum_concat_step(self._by_head(self.k, frame), prev_accum=cache.k, axis=cache.axis)
        v, _ = rf.cum_concat_step(self._by_head(self.v, frame), prev_accum=cache.v, axis=cache.axis)
        return rf.State(k=k, v=v, axis=axis)

    def queries(self, x: rf.Tensor) -> rf.Tensor:
        return self._by_head(self.q, x)

    def __call__(
        self, x: rf.Tensor, memory: rf.State, bias: rf.Tensor | None = None, causal: rf.Dim | None = None
    ) -> rf.Tensor:
        options: dict[str, Any] = {"key_dim": self.dims.head, "axis": memory.axis, "scale": self.scale, "bias": bias}
        q = self.queries(x)
        k = memory.k
        if self.rotary:
            q, k = (self.rotary(each, rf.range_over_dim(memory.axis)) for each in (q, k))
        attended = rf.dot_attention(q, k, memory.v, causal_query_spatial_dim=causal, window=self.window, **options)
        return self.proj(rf.merge_dims(attended, dims=[self.dims.heads, self.dims.head], out_dim=self.proj.in_dim)[0])


class EncoderBlock(rf.Module):
    """Self attention and a feed-forward block. Each has its norm before it, or else after its residual sum."""

    def __init__(
        self, attention: MultiHeadAttention, feed_forward: Mlp, norm: Callable[[], Any], is_norm_first: bool
    ) -> None:
        self.attention = attention
        self.attention_norm = norm()
        self.ff = feed_forward
        self.ff_norm = norm()
        self.is_norm_first = is_norm_first

    def __call__(
        self, x: rf.Tensor, axis: rf.Dim, keys: rf.Dim | None = None, bias: rf.Tensor | None = None
    ) -> rf.Tensor:
        def attend(x: rf.Tensor) -> rf.Tensor:
            return self.attention(x, self.attention.memory(x, axis, keys), bias)

        for layer, norm in ((attend, self.attention_norm), (self.ff, self.ff_norm)):
            x = x + layer(norm(x)) if self.is_norm_first else norm(x + layer(x))
        return x


class DecoderBlock(rf.Module):
    """A layer of a decoder that attends to an encoder. A call is one step."""

    def __init__(self, attention: Callable[[], MultiHeadAttention], feed_forward: Mlp, norm: Callable[[], Any]) -> None:
        self.attention = attention()
        self.attention_norm = norm()
        self.cross = attention()
        self.cross_norm = norm()
        self.ff = feed_forward
        self.ff_norm = norm()

    def __call__(
        self, x: rf.Tensor, cache: rf.State, encoded: rf.State, bias: rf.Tensor | None = None
    ) -> tuple[rf.Tensor, rf.State]:
        normalized = self.attention_norm(x)
        cache = self.attention.extended(cache, normalized)
        return self._consulting(x + self.attention(normalized, cache, bias), encoded), cache

    def prefill(self, x: rf.Tensor, axis: rf.Dim, encoded: rf.State) -> tuple[rf.Tensor, rf.State, rf.Tensor]:
        """Take all steps along `axis` at once. Returns the outputs, the KV cache, and cross-attention's queries."""
        normalized = self.attention_norm(x)
        cache = self.attention.memory(normalized, axis)
        x = x + self.attention(normalized, cache, causal=axis)
        return self._consulting(x, encoded), cache, self.cross.queries(self.cross_norm(x))

    def _consulting(self, x: rf.Tensor, encoded: rf.State) -> rf.Tensor:
        x = x + self.cross(self.cross_norm(x), encoded)
        return x + self.ff(self.ff_norm(x))


class BucketedBias(rf.Module):
    """T5's bias by distance. Half of the buckets hold one distance each, and the others ever more."""

    def __init__(self, buckets: rf.Dim, heads: rf.Dim, farthest: int, *, is_causal: bool = False) -> None:
        self.weight = rf.Parameter([buckets, heads])
        self.farthest = farthest
        distances = np.arange(-farthest, farthest + 1)
        count = buckets.size if is_causal else buckets.size // 2
        exact = count // 2
        sizes = np.maximum(-distances, 0) if is_causal else np.abs(distances)
        # In float32, as in training, since a distance may lie just on a bucket's border.
        growth = np.log(np.maximum(sizes, 1).astype(np.float32) / exact) / math.log(farthest / exact)
        far = np.minimum(exact + (growth * (count - exact)).astype(int), count - 1)
        self.buckets = np.where(sizes < exact, sizes, far) + np.where(distances > 0, buckets.size - count, 0)

    def __call__(self, query_position: rf.Tensor, keys: rf.Dim) -> rf.Tensor:
        buckets = rf.convert_to_tensor(self.buckets, dtype="int32", sparse_dim=self.weight.dims[0])
        distance = rf.combine_bc(rf.range_over_dim(keys), "sub", query_position)
        by_distance = rf.gather(self.weight, indices=buckets)
        return rf.gather(by_distance, indices=distance + self.farthest, axis=buckets.dims[0])
