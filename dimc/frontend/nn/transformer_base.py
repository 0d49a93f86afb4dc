"""What the encoders and the decoder share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dimc.frontend.compat.defaults import dropout_broadcast_default
from dimc.frontend.core.creation import zeros
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.nn.descriptions import build, build_encoding
from dimc.frontend.nn.feed_forward import sized
from dimc.frontend.nn.linear import Linear
from dimc.frontend.nn.module import Module, State
from dimc.frontend.nn.normalization import LayerNorm
from dimc.frontend.rng.distributions import dropout

DEFAULT_WIDTH = Dim(512, name="model")


def make_norm(norm: Any, out_dim: Dim) -> Any:
    """A norm over `out_dim` from a class, a dict from `build_dict`, or a module to copy."""
    return build(norm, LayerNorm, out_dim)


class ResidualLayer(Module):
    """Blocks that each read a normed input and add their result to it. The norms are named `<name>_layer_norm`."""

    def __init__(self, out_dim: Dim, drop_prob: float, norm: Any, *norms: str) -> None:
        self.out_dim = out_dim
        self.dropout = drop_prob
        self.dropout_broadcast = dropout_broadcast_default()
        for name in norms:
            setattr(self, f"{name}_layer_norm", make_norm(norm, out_dim))

    def _attention(self, spec: Any, default: type, options: Mapping[str, Any] | None, **more: Any) -> Any:
        widths = dict.fromkeys(("proj_dim", "key_dim_total", "value_dim_total"), self.out_dim)
        return build(spec, default, **(widths | more | dict(options or {})))

    def _normed(self, name: str, x: Tensor) -> Tensor:
        normed: Tensor = getattr(self, f"{name}_layer_norm")(x)
        return normed

    def _dropped(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout, axis=self.dropout_broadcast and self.out_dim)


class TransformerStack(Module):
    """An embedding of the input, `layers`, and `final_layer_norm`."""

    layers: Any
    input_embedding: Any

    def __init__(
        self,
        vocab_dim: Dim,
        model_dim: Dim | int,
        embed_dim: Dim | None,
        pos_enc: Any,
        norm: Any,
        input_embedding_scale: float | None,
        input_dropout: float,
    ) -> None:
        self.vocab_dim = vocab_dim
        self.model_dim = sized(model_dim, "model")
        self.embed_dim = embed_dim
        self.input_embedding_proj = Linear(embed_dim, self.model_dim, with_bias=False) if embed_dim else None
        self.pos_enc = build_encoding(pos_enc, embed_dim or self.model_dim)
        self.input_dropout = input_dropout
        self.input_embedding_scale = (
            self.model_dim.size**0.5 if input_embedding_scale is None else input_embedding_scale
        )
        self.final_layer_norm: Callable[[Tensor], Tensor] = make_norm(norm, self.model_dim)

    def _positioned(self, x: Tensor, **where: Any) -> Tensor:
        x = dropout(x if self.pos_enc is None else x + self.pos_enc(**where), self.input_dropout)
        return self.input_embedding_proj(x) if self.input_embedding_proj else x

    def default_initial_state(self, *, batch_dims: Sequence[Dim], **options: Any) -> State:
        """Each layer's state under its name, and the next position as `pos`."""
        layers = {
            name: layer.default_initial_state(batch_dims=batch_dims, **options) for name, layer in self.layers.items()
        }
        return State(layers, pos=zeros([], dtype="int32"))

    def transform_encoder(self, encoder: Tensor, *, axis: Dim) -> State:
        """What each layer needs of an encoder's output, worked out once."""
        return State({name: layer.transform_encoder(encoder, axis=axis) for name, layer in self.layers.items()})
