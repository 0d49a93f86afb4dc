"""The Transformer's encoder, with each norm before its block."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dimc.frontend.core.dims import Dim
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.nn.attention import SelfAttention
from dimc.frontend.nn.descriptions import build, given
from dimc.frontend.nn.feed_forward import FeedForward
from dimc.frontend.nn.linear import Embedding
from dimc.frontend.nn.module import Module, Sequential, State
from dimc.frontend.nn.normalization import LayerNorm
from dimc.frontend.nn.position_encodings import sinusoidal_positional_encoding
from dimc.frontend.nn.transformer_base import DEFAULT_WIDTH, ResidualLayer, TransformerStack

__all__ = ["TransformerEncoder", "TransformerEncoderLayer"]


class TransformerEncoderLayer(ResidualLayer):
    """Self attention and a feed-forward block, each after its norm and added to its input."""

    def __init__(
        self,
        out_dim: Dim = DEFAULT_WIDTH,
        *,
        ff: Any = ...,
        dropout: float = 0.1,
        num_heads: int = 8,
        self_att: Any = None,
        att_dropout: float = 0.1,
        norm: Any = LayerNorm,
    ) -> None:
        super().__init__(out_dim, dropout, norm, "self_att", "ff")
        self.self_att = self._attention(
            self_att, SelfAttention, None, in_dim=out_dim, num_heads=num_heads, att_dropout=att_dropout
        )
        self.ff = build(ff, FeedForward, out_dim=out_dim, dropout=dropout)

    def default_initial_state(self, *, batch_dims: Sequence[Dim]) -> State:
        """Return an empty state, unless the attention has one."""
        initial = getattr(self.self_att, "default_initial_state", None)
        state = initial(batch_dims=batch_dims) if initial else None
        return State() if state is None else State(self_att=state)

    def transform_encoder(self, encoder: Tensor, *, axis: Dim) -> State:
        """Return an empty state, since this layer has no cross attention."""
        return State()

    def __call__(self, x: Tensor, *, spatial_dim: Dim) -> Tensor:
        x += self._dropped(self.self_att(self._normed("self_att", x), axis=spatial_dim))
        return x + self._dropped(self.ff(self._normed("ff", x)))


class TransformerEncoder(TransformerStack):
    """A stack of encoder layers, which takes token ids, or with `input_embedding=None` vectors."""

    def __init__(
        self,
        vocab_dim: Dim,
        model_dim: Dim | int = DEFAULT_WIDTH,
        *,
        num_layers: int,
        ff: Any = ...,
        pos_enc: Any = sinusoidal_positional_encoding,
        dropout: float = 0.1,
        num_heads: int = 8,
        att_dropout: float = 0.1,
        norm: Any = LayerNorm,
        layer: Any = None,
        layer_opts: Mapping[str, Any] | None = None,
        embed_dim: Dim | None = None,
        input_embedding: Any = Embedding,
        input_embedding_scale: float | None = None,
        input_dropout: float | None = None,
        sequential: Callable[..., Any] = Sequential,
    ) -> None:
        input_dropout = dropout if input_dropout is None else input_dropout
        super().__init__(vocab_dim, model_dim, embed_dim, pos_enc, norm, input_embedding_scale, input_dropout)
        self.out_dim = self.model_dim
        self.input_embedding = input_embedding
        if input_embedding is not None and not isinstance(input_embedding, Module):  # A given module stays shared.
            self.input_embedding = build(input_embedding, None, vocab_dim, embed_dim or self.model_dim)
        options = given(out_dim=self.model_dim, ff=ff, dropout=dropout, num_heads=num_heads, att_dropout=att_dropout)
        options |= {"norm": norm, **(layer_opts or {})}
        self.layers = sequential(build(layer, TransformerEncoderLayer, **options) for _ in range(num_layers))

    def __call__(
        self, source: Tensor, *, spatial_dim: Dim, collected_outputs: dict[str, Tensor] | None = None
    ) -> Tensor:
        x = source if self.input_embedding is None else self.input_embedding(source) * self.input_embedding_scale
        x = self._positioned(x, spatial_dim=spatial_dim)
        return self.final_layer_norm(self.layers(x, spatial_dim=spatial_dim, collected_outputs=collected_outputs))
