"""The layers that the families share. All call their dims `batch`, `time`, `vocab`, `width`, `heads` and `hidden`."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

import dimc.frontend as rf
from dimc.frontend.core.dims import shared_dim
from dimc.frontend.nn.kv_cache import KVCache, empty_state, pages_state
from dimc.models.config import Config

Activation = Callable[[rf.Tensor], rf.Tensor]
KeyBias = Callable[[rf.Dim], rf.Tensor]  # Attention's bias, given the dim of the keys.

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
        """Read the sizes of attention, with heads that share out the width."""
        count = config.dim(heads, "heads")
        if width.size % count.size:
            raise config.error(heads, f"the width of {width.size} does not divide into that many heads")
        return cls(width, count, rf.Dim(width.size // count.size, name="head"), hidden)


class Mlp(rf.Module):
    def __init__(self, dims: BlockDims, act: Activation, *, is_gated: bool = False, with_bias: bool = True) -> None:
        self.act = act
        self.gate = rf.Linear(dims.width, dims.hidden, with_bias=with_bias) if is_gated else None
        self.up = rf.Linear(dims.width, dims.hidden, with_bias=with_bias)
        self.down = rf.Linear(dims.hidden, dims.width, with_bias=with_bias)

    def __call__(self, x: rf.Tensor) -> rf.Tensor:
        return self.down(self.act(self.gate(x)) * self.up(x) if self.gate else self.act(self.up(x)))


class AttentionMemory(Protocol):
    """The keys and values of a sequence, with their axis."""

    @property
    def k(self) -> rf.Tensor: ...

    @property
    def v(self) -> rf.Tensor: ...

    @property
    def axis(self) -> rf.Dim: ...


class MultiHeadAttention(rf.Module):
    """Multi-head attention: a call attends to an `AttentionMemory`, and `causal` through a KV cache.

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
        """Project keys and values along `keys`, which is an alias of `axis` if a bias has to tell keys from queries."""
        k, v = (
            rf.replace_dim(self._by_head(each, x), in_dim=axis, out_dim=keys or axis)[0] for each in (self.k, self.v)
        )
        return rf.State(k=k, v=v, axis=keys or axis)

    def default_initial_state(self, *, batch_dims: Sequence[rf.Dim]) -> rf.State:
        """An empty KV cache."""
        timestep = [self.dims.heads, self.dims.head]
        return empty_state(batch_dims, timestep, timestep)

    def paged_state(self, *, max: int | None = None) -> rf.State:
        """A KV cache that lasts from call to call."""
        timestep = [self.dims.heads, self.dims.head]
        return pages_state(timestep, timestep, max=max)

    def queries(self, x: rf.Tensor) -> rf.Tensor:
        return self._by_head(self.q, x)

    def __call__(
        self, x: rf.Tensor, memory: AttentionMemory, bias: rf.Tensor | None = None, **masking: Any
    ) -> rf.Tensor:
        options: dict[str, Any] = {"key_dim": self.dims.head, "axis": memory.axis, "scale": self.scale, "bias": bias}
        q = self.queries(x)
        k = memory.k
        if self.rotary:
            q, k = (self.rotary(each, rf.range_over_dim(memory.axis)) for each in (q, k))
        attended = rf.dot_attention(q, k, memory.v, window=self.window, **options, **masking)
        return self.proj(rf.merge_dims(attended, dims=[self.dims.heads, self.dims.head], out_dim=self.proj.in_dim)[0])

    def causal(
        self, x: rf.Tensor, axis: rf.Dim, cache: KVCache, bias: KeyBias | None = None
    ) -> tuple[rf.Tensor, rf.State]:
        """Attend to the cache and to the timesteps up to each query's own. Also returns the next state."""
        seen = cache.extend(self._by_head(self.k, x), self._by_head(self.v, x), axis)
        if bias and seen.axis == axis:  # A bias has to tell keys from queries.
            keys = shared_dim(("keys", axis), axis.get_size_tensor(), "keys")
            k, v = (rf.replace_dim(each, in_dim=axis, out_dim=keys)[0] for each in (seen.k, seen.v))
            seen = replace(seen, k=k, v=v, axis=keys)
        queries = None if axis == rf.single_step_dim else axis
        own_bias = bias(seen.axis) if bias else None
        return self(x, seen, own_bias, causal_query_spatial_dim=queries, query_offset=seen.offset), seen.state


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
    """A layer of a decoder that attends to an encoder. Each norm comes first, or else after its residual sum."""

    def __init__(
        self,
        attention: Callable[[], MultiHeadAttention],
        feed_forward: Mlp,
        norm: Callable[[], Any],
        is_norm_first: bool = True,
    ) -> None:
        self.attention = attention()
        self.attention_norm = norm()
        self.cross = attention()
        self.cross_norm = norm()
        self.ff = feed_forward
        self.ff_norm = norm()
        self.is_norm_first = is_norm_first

    def __call__(
        self, x: rf.Tensor, axis: rf.Dim, cache: KVCache, encoded: AttentionMemory, bias: KeyBias | None = None
    ) -> tuple[rf.Tensor, rf.State]:
        """Apply the layer to the timesteps along `axis`, or with `single_step_dim` to one, and return its state too."""
        x, state = self.attend(x, axis, cache, bias)
        return self.after_self_attention(x, encoded), state

    def attend(
        self, x: rf.Tensor, axis: rf.Dim, cache: KVCache, bias: KeyBias | None = None
    ) -> tuple[rf.Tensor, rf.State]:
        """Apply the self attention."""
        attended, state = self.attention.causal(self.attention_norm(x) if self.is_norm_first else x, axis, cache, bias)
        return x + attended if self.is_norm_first else self.attention_norm(x + attended), state

    def after_self_attention(self, x: rf.Tensor, encoded: AttentionMemory) -> rf.Tensor:
        """Apply the cross-attention and the feed-forward block."""
        for layer, norm in ((partial(self.cross, memory=encoded), self.cross_norm), (self.ff, self.ff_norm)):
            x = x + layer(norm(x)) if self.is_norm_first else norm(x + layer(x))
        return x


def through_decoder(
    layers: Iterable[DecoderBlock],
    x: rf.Tensor,
    axis: rf.Dim,
    caches: Sequence[KVCache],
    memories: Sequence[AttentionMemory],
    bias: KeyBias | None = None,
) -> tuple[rf.Tensor, list[rf.State]]:
    """Apply each layer with its cache and its memory. Also returns their next states."""
    states = []
    for layer, cache, memory in zip(layers, caches, memories, strict=True):
        x, state = layer(x, axis, cache, memory, bias)
        states.append(state)
    return x, states


class BucketedBias(rf.Module):
    """T5's relative position bias. Half of the buckets hold one distance each, and the others grow logarithmically."""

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
