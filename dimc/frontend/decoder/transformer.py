"""The Transformer's decoder, with each norm before its block. Without an encoder it is a language model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dimc.errors import DimcError
from dimc.frontend.compat.behavior import current_behavior
from dimc.frontend.core.dims import Dim, single_step_dim
from dimc.frontend.core.keywords import also_named
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.functional.indexing import gather
from dimc.frontend.nn.attention import CrossAttention
from dimc.frontend.nn.causal_attention import CausalSelfAttention
from dimc.frontend.nn.descriptions import build, given
from dimc.frontend.nn.feed_forward import FeedForward, FeedForwardGated, InnerDim
from dimc.frontend.nn.linear import Embedding, Linear
from dimc.frontend.nn.module import Sequential, State
from dimc.frontend.nn.normalization import LayerNorm
from dimc.frontend.nn.position_encodings import sinusoidal_positional_encoding
from dimc.frontend.nn.transformer_base import DEFAULT_WIDTH, ResidualLayer, TransformerStack, make_norm

__all__ = ["FeedForward", "FeedForwardGated", "TransformerDecoder", "TransformerDecoderLayer", "make_norm"]


class TransformerDecoderLayer(ResidualLayer):
    """Causal self attention, cross attention if there is an `encoder_dim`, and a feed-forward block."""

    def __init__(
        self,
        encoder_dim: Dim | None,
        out_dim: Dim = DEFAULT_WIDTH,
        *,
        ff: Any = ...,
        ff_dim: InnerDim = ...,
        ff_activation: Any = ...,
        dropout: float = 0.1,
        num_heads: int = 8,
        self_att: Any = None,
        self_att_opts: Mapping[str, Any] | None = None,
        att_dropout: float = 0.1,
        cross_att: Any = None,
        norm: Any = LayerNorm,
    ) -> None:
        norms = ["self_att", "ff", "cross_att"] if encoder_dim else ["self_att", "ff"]
        super().__init__(out_dim, dropout, norm, *norms)
        self.encoder_dim = encoder_dim
        heads = {"num_heads": num_heads, "att_dropout": att_dropout}
        self.self_att = self._attention(self_att, CausalSelfAttention, self_att_opts, in_dim=out_dim, **heads)
        self.cross_att = encoder_dim and self._attention(
            cross_att, CrossAttention, None, encoder_dim=encoder_dim, query_in_dim=out_dim, **heads
        )
        self.ff = build(ff, FeedForward, out_dim=out_dim, ff_dim=ff_dim, dropout=dropout, activation=ff_activation)

    def default_initial_state(self, *, batch_dims: Sequence[Dim], capacity: int | None = None) -> State:
        """An empty KV cache."""
        options = {"capacity": capacity} if isinstance(self.self_att, CausalSelfAttention) else {}
        return State(self_att=self.self_att.default_initial_state(batch_dims=batch_dims, **options))

    def transform_encoder(self, encoder: Tensor, *, axis: Dim) -> State:
        """The keys and values of the cross attention."""
        if not self.cross_att:
            raise DimcError("this decoder was made without an encoder_dim, so it takes no encoder")
        return State(cross_att=self.cross_att.transform_encoder(encoder, axis=axis))

    def __call__(
        self, x: Tensor, *, spatial_dim: Dim, state: State, encoder: State | None = None
    ) -> tuple[Tensor, State]:
        attended, cache = self.self_att(self._normed("self_att", x), axis=spatial_dim, state=state.self_att)
        x += self._dropped(attended)
        if self.cross_att:
            if not isinstance(encoder, State):
                raise DimcError("the decoder needs encoder=, the result of its transform_encoder(encoder, axis=...)")
            x += self._dropped(self.cross_att(self._normed("cross_att", x), encoder.cross_att))
        return x + self._dropped(self.ff(self._normed("ff", x))), State(self_att=cache)


class TransformerDecoder(TransformerStack):
    """A stack of decoder layers, which gives logits over `vocab_dim`.

    By default `logits.weight` is `input_embedding.weight`.
    """

    @also_named(decoder_layer="layer", decoder_layer_opts="layer_opts")
    def __init__(
        self,
        encoder_dim: Dim | None,
        vocab_dim: Dim,
        model_dim: Dim | int = DEFAULT_WIDTH,
        *,
        num_layers: int,
        ff: Any = ...,
        ff_dim: InnerDim = ...,
        ff_activation: Any = ...,
        pos_enc: Any = sinusoidal_positional_encoding,
        dropout: float = 0.1,
        num_heads: int = 8,
        att_dropout: float = 0.1,
        norm: Any = LayerNorm,
        layer: Any = None,
        layer_opts: Mapping[str, Any] | None = None,
        embed_dim: Dim | None = None,
        share_embedding: bool | None = None,
        input_embedding: bool = True,
        input_embedding_scale: float | None = None,
        input_dropout: float | None = None,
        logits_with_bias: bool = False,
        sequential: Callable[..., Any] = Sequential,
    ) -> None:
        is_standard = current_behavior().has_standard_decoder
        is_scaled = is_standard if input_embedding else pos_enc is not None
        if input_embedding_scale is None and not is_scaled:
            input_embedding_scale = 1.0
        if input_dropout is None:
            input_dropout = dropout if is_standard else 0.0
        super().__init__(vocab_dim, model_dim, embed_dim, pos_enc, norm, input_embedding_scale, input_dropout)
        self.encoder_dim = encoder_dim
        self.input_embedding = Embedding(vocab_dim, embed_dim or self.model_dim) if input_embedding else None
        options = given(
            encoder_dim=encoder_dim, out_dim=self.model_dim, ff=ff, ff_dim=ff_dim, ff_activation=ff_activation
        )
        options |= {
            "dropout": dropout,
            "num_heads": num_heads,
            "att_dropout": att_dropout,
            "norm": norm,
            **(layer_opts or {}),
        }
        self.layers = sequential(build(layer, TransformerDecoderLayer, **options) for _ in range(num_layers))
        self.logits = Linear(self.model_dim, vocab_dim, with_bias=logits_with_bias)
        can_share = input_embedding and embed_dim in (None, self.model_dim)
        if share_embedding and not can_share:
            raise DimcError("share_embedding needs an input embedding into model_dim")
        if can_share and (is_standard if share_embedding is None else share_embedding):
            self.logits.weight = self.input_embedding.weight

    def __call__(
        self,
        source: Tensor,
        *,
        spatial_dim: Dim,
        state: State,
        encoder: State | None = None,
        collected_outputs: dict[str, Tensor] | None = None,
        output_only_last_frame: bool = False,
    ) -> tuple[Tensor, State]:
        x = self.input_embedding(source) if self.input_embedding else source
        x = self._positioned(x * self.input_embedding_scale, spatial_dim=spatial_dim, offset=state.pos)
        is_step = spatial_dim == single_step_dim
        following = State(pos=state.pos + (1 if is_step else spatial_dim.get_size_tensor()))
        for name, layer in self.layers.items():
            theirs = encoder[name] if isinstance(encoder, State) else None
            x, following[name] = layer(x, spatial_dim=spatial_dim, state=state[name], encoder=theirs)
            if collected_outputs is not None:
                collected_outputs[name] = x
        if output_only_last_frame and not is_step:
            x = gather(x, indices=-1, axis=spatial_dim)
        return self.logits(self.final_layer_norm(x)), following
