"""The Conformer, from Gulati et al., "Conformer: convolution-augmented Transformer for speech recognition"."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import Any

from dimc.errors import DimcError
from dimc.frontend.compat.behavior import current_behavior
from dimc.frontend.compat.defaults import dropout_broadcast_default
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.encoder.base import ISeqDownsamplingEncoder
from dimc.frontend.functional.activations import relu, swish
from dimc.frontend.functional.joining import gating
from dimc.frontend.functional.shape import expand_dim, merge_dims
from dimc.frontend.nn.convolution import Conv1d, Conv2d
from dimc.frontend.nn.descriptions import build, build_encoding, given
from dimc.frontend.nn.feed_forward import FeedForward, InnerDim, sized
from dimc.frontend.nn.linear import Linear
from dimc.frontend.nn.module import Module, ModuleList, Sequential
from dimc.frontend.nn.normalization import BatchNorm, LayerNorm
from dimc.frontend.nn.relative_attention import RelPosSelfAttention
from dimc.frontend.nn.transformer_base import DEFAULT_WIDTH, ResidualLayer
from dimc.frontend.rng.distributions import dropout
from dimc.frontend.signal.pooling import max_pool
from dimc.frontend.signal.windows import Sizes, per_axis, slides

__all__ = [
    "ConformerConvBlock",
    "ConformerConvSubsample",
    "ConformerEncoder",
    "ConformerEncoderLayer",
    "ConformerPositionwiseFeedForward",
    "conv_norm_use_mask_default",
    "make_ff",
]


class ConformerPositionwiseFeedForward(FeedForward):
    """`FeedForward` with `swish` as its default activation."""

    def __init__(
        self,
        out_dim: Dim,
        *,
        activation: Any = swish,
        ff_dim: InnerDim = ...,
        dropout: float = 0.1,
        with_bias: bool = True,
    ) -> None:
        super().__init__(out_dim, activation=activation, ff_dim=ff_dim, dropout=dropout, with_bias=with_bias)


def make_ff(*, out_dim: Dim, ff: Any, ff_dim: InnerDim, ff_activation: Any, dropout: float) -> Any:
    """A feed-forward block from a class, a dict from `build_dict`, or a module to copy. `...` leaves an option out."""
    default = ConformerPositionwiseFeedForward
    return build(ff, default, out_dim=out_dim, ff_dim=ff_dim, dropout=dropout, activation=ff_activation)


def conv_norm_use_mask_default() -> bool | None:
    """The `use_mask` of the convolution block's batch norm. It is None, so the padding is left out."""
    return None


class ConformerConvBlock(Module):
    """A gated linear layer, a depthwise convolution, `norm`, `swish` and another linear layer."""

    def __init__(self, out_dim: Dim, *, kernel_size: int, norm: Callable[..., Tensor]) -> None:
        self.out_dim = out_dim
        self.norm = norm
        self.positionwise_conv1 = Linear(out_dim, 2 * out_dim)
        self.positionwise_conv2 = Linear(out_dim, out_dim)
        self.depthwise_conv = Conv1d(out_dim, out_dim, kernel_size, padding="same", groups=out_dim.size)

    def __call__(self, inp: Tensor, *, spatial_dim: Dim) -> Tensor:
        x, _ = gating(self.positionwise_conv1(inp), out_dim=self.out_dim)
        x, _ = self.depthwise_conv(x, in_spatial_dim=spatial_dim)
        x = (
            self.norm(x, spatial_dim=spatial_dim)
            if "spatial_dim" in inspect.signature(self.norm).parameters
            else self.norm(x)
        )
        return self.positionwise_conv2(swish(x))


class ConformerConvSubsample(ISeqDownsamplingEncoder):
    """Convolutions over time and `in_dim`, each with its activation and then its max pooling, if it has one."""

    def __init__(
        self,
        in_dim: Dim,
        *,
        out_dims: Sequence[Dim | int],
        filter_sizes: Sequence[Sizes],
        strides: Sequence[Sizes] | None = None,
        pool_sizes: Sequence[Sizes] | None = None,
        activation: Any = relu,
        padding: str = "same",
    ) -> None:
        if not out_dims or not len(out_dims) == len(filter_sizes) == len(strides or out_dims):
            raise DimcError("out_dims, filter_sizes and strides need one entry for each convolution")
        self.in_dim = in_dim
        self.activation = build(activation, relu)
        self.pool_sizes = [per_axis(size, 2, "a pool's size") for size in pool_sizes or ()][: len(out_dims)]
        channels = [Dim(1, name="channel"), *(sized(dim, "channels") for dim in out_dims)]
        self.conv_layers = ModuleList(
            Conv2d(
                channels[number], channels[number + 1], size, padding=padding, strides=strides[number] if strides else 1
            )
            for number, size in enumerate(filter_sizes)
        )
        self.out_dim = self._subsampled(in_dim, 1) * channels[-1]
        self.downsample_factor = math.prod(
            each[0] for each in (*self.pool_sizes, *(c.strides for c in self.conv_layers))
        )

    def _subsampled(self, dim: Dim, axis: int) -> Dim:
        for number, layer in enumerate(self.conv_layers):
            dim = slides(dim, layer.filter_size[axis], None, layer.padding, layer.strides[axis], 1)[0].out
            for size in self.pool_sizes[number : number + 1]:
                dim = dim.ceildiv_right(size[axis])
        return dim

    def get_out_spatial_dim(self, in_spatial_dim: Dim) -> Dim:
        """The dim that a call gives for this input dim."""
        return self._subsampled(in_spatial_dim, 0)

    def __call__(self, source: Tensor, *, in_spatial_dim: Dim) -> tuple[Tensor, Dim]:
        x = expand_dim(source, self.conv_layers[0].in_dim)
        axes = [in_spatial_dim, self.in_dim]
        for number, layer in enumerate(self.conv_layers):
            x, axes = layer(x, in_spatial_dims=axes)
            x = self.activation(x)
            for size in self.pool_sizes[number : number + 1]:
                x, axes = max_pool(x, pool_size=size, padding="same", in_spatial_dims=axes)
        return merge_dims(x, dims=[axes[1], self.conv_layers[-1].out_dim], out_dim=self.out_dim)[0], axes[0]


class ConformerEncoderLayer(ResidualLayer):
    """Half a feed-forward block, self attention, convolution, another half block, and a norm."""

    def __init__(
        self,
        out_dim: Dim = DEFAULT_WIDTH,
        *,
        ff: Any = ...,
        ff_dim: InnerDim = ...,
        ff_activation: Any = ...,
        dropout: float = 0.1,
        conv_kernel_size: int = 32,
        conv_norm: Any = ...,
        conv_norm_opts: Mapping[str, Any] | None = None,
        num_heads: int = 4,
        self_att: Any = None,
        self_att_opts: Mapping[str, Any] | None = None,
        att_dropout: float = 0.1,
        norm: Any = LayerNorm,
    ) -> None:
        super().__init__(out_dim, dropout, norm, "ffn1", "self_att", "conv", "ffn2", "final")
        self.ffn1, self.ffn2 = (
            make_ff(out_dim=out_dim, ff=ff, ff_dim=ff_dim, ff_activation=ff_activation, dropout=dropout)
            for _ in range(2)
        )
        self.self_att = self._attention(
            self_att, RelPosSelfAttention, self_att_opts, in_dim=out_dim, num_heads=num_heads, att_dropout=att_dropout
        )
        inner_norm = build(conv_norm, BatchNorm, out_dim, **(conv_norm_opts or {}))
        if conv_norm in (..., BatchNorm) and "use_mask" not in (conv_norm_opts or {}):
            inner_norm._masks_in_returnn = current_behavior().masks_conformer_norm
        self.conv_block = ConformerConvBlock(out_dim, kernel_size=conv_kernel_size, norm=inner_norm)

    def __call__(self, inp: Tensor, *, spatial_dim: Dim) -> Tensor:
        x = inp + 0.5 * self._dropped(self.ffn1(self._normed("ffn1", inp)))
        x += self._dropped(self.self_att(self._normed("self_att", x), axis=spatial_dim))
        x += self._dropped(self.conv_block(self._normed("conv", x), spatial_dim=spatial_dim))
        x += 0.5 * self._dropped(self.ffn2(self._normed("ffn2", x)))
        return self._normed("final", x)


class ConformerEncoder(ISeqDownsamplingEncoder):
    """A Conformer encoder: `input_layer`, a projection to `out_dim` if that is needed, and `layers`."""

    def __init__(
        self,
        in_dim: Dim,
        out_dim: Dim | int = DEFAULT_WIDTH,
        *,
        num_layers: int,
        input_layer: Any,
        input_embedding_scale: float | None = None,
        pos_enc: Any = None,
        input_dropout: float = 0.1,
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
        self.in_dim = in_dim
        self.out_dim = sized(out_dim, "model")
        self.dropout = dropout
        self.dropout_broadcast = dropout_broadcast_default()
        self.input_dropout = input_dropout
        self.input_layer = build(input_layer, None, in_dim) if isinstance(input_layer, Mapping) else input_layer
        features = in_dim if self.input_layer is None else self.input_layer.out_dim
        self.input_projection = Linear(features, self.out_dim, with_bias=False) if features != self.out_dim else None
        self.pos_enc = build_encoding(pos_enc, self.out_dim)
        usual_scale = 1.0 if pos_enc is None else self.out_dim.size**0.5
        self.input_embedding_scale = usual_scale if input_embedding_scale is None else input_embedding_scale
        options = given(out_dim=self.out_dim, ff_dim=ff_dim, ff_activation=ff_activation, dropout=dropout)
        options |= given(
            conv_kernel_size=conv_kernel_size, conv_norm=conv_norm, num_heads=num_heads, att_dropout=att_dropout
        )
        options |= encoder_layer_opts or {}
        self.layers = sequential(build(encoder_layer, ConformerEncoderLayer, **options) for _ in range(num_layers))

    def __call__(
        self, source: Tensor, *, in_spatial_dim: Dim, collected_outputs: dict[str, Tensor] | None = None
    ) -> tuple[Tensor, Dim]:
        """Encode `source`, and return the result and its spatial dim.

        `source` may have been through the input layer, or the projection too, already.
        """
        x = as_tensor(source)
        time = in_spatial_dim
        if self.input_layer is not None and self.in_dim in x.dims:
            x, time = self.input_layer(x, in_spatial_dim=time)
        if self.input_projection and self.input_projection.in_dim in x.dims:
            x = self.input_projection(x)
        if self.out_dim not in x.dims:
            source.type.require([self.in_dim], "ConformerEncoder")
        x = x if self.input_embedding_scale == 1 else x * self.input_embedding_scale
        x = x if self.pos_enc is None else x + self.pos_enc(spatial_dim=time)
        x = dropout(x, self.input_dropout, axis=self.dropout_broadcast and self.out_dim)
        return self.layers(x, spatial_dim=time, collected_outputs=collected_outputs), time
