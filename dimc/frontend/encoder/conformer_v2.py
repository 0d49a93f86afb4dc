"""The Conformer in two parts: its input stage, and its layers."""

from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import Any

from dimc.frontend.compat.defaults import dropout_broadcast_default
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.encoder.base import ISeqDownsamplingEncoder, ISeqFramewiseEncoder
from dimc.frontend.encoder.conformer import ConformerEncoderLayer
from dimc.frontend.nn.descriptions import build, given
from dimc.frontend.nn.feed_forward import InnerDim, sized
from dimc.frontend.nn.linear import Linear
from dimc.frontend.nn.module import Sequential
from dimc.frontend.nn.transformer_base import DEFAULT_WIDTH
from dimc.frontend.rng.distributions import dropout

__all__ = ["ConformerEncoderV2", "ConformerFrontend"]


class ConformerFrontend(ISeqDownsamplingEncoder):
    """The Conformer's input stage: any `input_layer` with its `input_projection`, and then a scale and dropout."""

    def __init__(
        self,
        in_dim: Dim,
        out_dim: Dim | int = DEFAULT_WIDTH,
        *,
        input_layer: Any,
        input_embedding_scale: float = 1.0,
        input_dropout: float = 0.1,
    ) -> None:
        self.in_dim = in_dim
        self.out_dim = sized(out_dim, "model")
        self.input_layer = build(input_layer, None, in_dim) if isinstance(input_layer, Mapping) else input_layer
        has_layer = self.input_layer is not None
        self.input_projection = Linear(self.input_layer.out_dim, self.out_dim, with_bias=False) if has_layer else None
        self.input_embedding_scale = input_embedding_scale
        self.input_dropout = input_dropout
        self.dropout_broadcast = dropout_broadcast_default()

    def __call__(self, source: Tensor, *, in_spatial_dim: Dim) -> tuple[Tensor, Dim]:
        x = source
        time = in_spatial_dim
        if self.input_projection:
            x, time = self.input_layer(x, in_spatial_dim=time)
            x = self.input_projection(x)
        x = x if self.input_embedding_scale == 1 else x * self.input_embedding_scale
        return dropout(x, self.input_dropout, axis=self.dropout_broadcast and self.out_dim), time


class ConformerEncoderV2(ISeqFramewiseEncoder):
    """The `layers` of a `ConformerEncoder`, on frames that have `out_dim` already."""

    def __init__(
        self,
        out_dim: Dim | int = DEFAULT_WIDTH,
        *,
        num_layers: int,
        ff_dim: InnerDim = ...,
        ff_activation: Any = ...,
        dropout: float = 0.1,
        conv_kernel_size: int | EllipsisType = ...,
        conv_norm: Any = ...,
        num_heads: int = 4,
        att_dropout: float = 0.1,
        encoder_layer: Any = None,
        encoder_layer_opts: Mapping[str, Any] | None = None,
        sequential: Callable[..., Any] = Sequential,
    ) -> None:
        self.out_dim = sized(out_dim, "model")
        self.dropout = dropout
        self.dropout_broadcast = dropout_broadcast_default()
        options = given(out_dim=self.out_dim, ff_dim=ff_dim, ff_activation=ff_activation, dropout=dropout)
        options |= given(
            conv_kernel_size=conv_kernel_size, conv_norm=conv_norm, num_heads=num_heads, att_dropout=att_dropout
        )
        options |= encoder_layer_opts or {}
        self.layers = sequential(build(encoder_layer, ConformerEncoderLayer, **options) for _ in range(num_layers))

    def __call__(self, x: Tensor, *, spatial_dim: Dim, collected_outputs: dict[str, Tensor] | None = None) -> Tensor:
        out: Tensor = self.layers(x, spatial_dim=spatial_dim, collected_outputs=collected_outputs)
        return out
