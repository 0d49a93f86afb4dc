"""Parakeet's encoder, a FastConformer. Its attributes have the names that its checkpoints use."""

import re
from functools import partial

import numpy as np

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.models.config import Config
from dimc.models.keys import MODEL_KEYS, Keys
from dimc.models.layers import Activation, BlockDims, Mlp, activation
from dimc.models.pretrained import Tensors
from dimc.support.lazy_weights import LazyWeight, Weight, viewed

ENCODER_KEYS = MODEL_KEYS | Keys(
    honoured="""
        hidden_size num_hidden_layers num_attention_heads intermediate_size hidden_act subsampler_hidden_act
        attention_bias convolution_bias conv_kernel_size subsampling_* num_mel_bins scale_input
    """,
    # transformers gives each head keys of its own, and computes as many positions as it needs.
    harmless="layerdrop num_key_value_heads max_position_embeddings",
    refused={"head_dim": []},
)
ENCODER_NAMES = {"up": "linear1", "down": "linear2", "proj": "o_proj"}
_RENAMED = {
    "bias_u": "pos_bias_u",
    "bias_v": "pos_bias_v",
    "conv.norm.weight": "conv.norm.gamma",
    "conv.norm.bias": "conv.norm.beta",
    "conv.norm.running_var": "conv.norm.running_variance",
}


class Subsampling(rf.Module):
    """Strided convolutions over time and frequency. Each after the first is depthwise, and then `pointwise`."""

    def __init__(self, config: Config, mels: rf.Dim, width: rf.Dim) -> None:
        count = config.count("subsampling_factor", 8).bit_length() - 1
        size = config.count("subsampling_conv_kernel_size", 3)
        stride = config.count("subsampling_conv_stride", 2)
        channels = config.dim("subsampling_conv_channels", "channels", 256)
        self.mels = mels
        self.factor = stride**count
        if not count or mels.size % self.factor:
            raise config.error("subsampling_factor", "expected at least 2, and a divisor of num_mel_bins")
        self.act = activation(config, "subsampler_hidden_act", "relu")
        conv = partial(rf.Conv2d, out_dim=channels, filter_size=size, strides=stride, padding=(size - 1) // 2)
        self.first = conv(rf.Dim(1, name="mono"))
        self.depthwise = rf.ModuleList(conv(channels, groups=channels.size) for _ in range(count - 1))
        self.pointwise = rf.ModuleList(rf.Linear(channels, channels) for _ in range(count - 1))
        self.linear = rf.Linear(rf.Dim(channels.size * mels.size // self.factor, name="subsampled"), width)

    def __call__(self, features: rf.Tensor, frames: rf.Dim) -> tuple[rf.Tensor, rf.Dim]:
        x, axes = self.first(rf.expand_dim(features, self.first.in_dim), in_spatial_dims=[frames, self.mels])
        for depthwise, pointwise in zip(self.depthwise, self.pointwise, strict=True):
            x, axes = depthwise(self.act(x), in_spatial_dims=axes)
            x = pointwise(x)
        x, time = rf.replace_dim(x, in_dim=axes[0], out_dim=rf.Dim(axes[0].get_size_tensor(), name="time"))
        x, _ = rf.merge_dims(self.act(x), dims=[self.first.out_dim, axes[1]], out_dim=self.linear.in_dim)
        return self.linear(x), time


class ConvolutionModule(rf.Module):
    """A Conformer's convolution block: a gated linear layer, a depthwise convolution and another linear layer."""

    def __init__(self, config: Config, width: rf.Dim, act: Activation) -> None:
        size = config.count("conv_kernel_size", 9)
        if size % 2 == 0:
            raise config.error("conv_kernel_size", "expected an odd number")
        with_bias = config.get("convolution_bias", True)
        self.act = act
        self.pointwise_conv1 = rf.Linear(width, 2 * width, with_bias=with_bias)
        self.depthwise_conv = rf.Conv1d(width, width, size, padding="same", groups=width.size, with_bias=with_bias)
        self.norm = rf.BatchNorm(width, eps=1e-5)
        self.pointwise_conv2 = rf.Linear(width, width, with_bias=with_bias)

    def __call__(self, x: rf.Tensor, time: rf.Dim) -> rf.Tensor:
        x, _ = rf.gating(self.pointwise_conv1(x), out_dim=self.depthwise_conv.in_dim)
        x, _ = self.depthwise_conv(x, in_spatial_dim=time)
        return self.pointwise_conv2(self.act(self.norm(x)))


class FastConformerBlock(rf.Module):
    def __init__(self, config: Config, dims: BlockDims) -> None:
        act = activation(config, "hidden_act", "silu")
        with_bias = config.get("attention_bias", True)
        features = dims.heads * dims.head
        self.feed_forward1, self.feed_forward2 = (Mlp(dims, act, with_bias=with_bias) for _ in range(2))
        self.self_attn = rf.RelPosSelfAttention(
            dims.width,
            dims.width,
            key_dim_total=features,
            value_dim_total=features,
            num_heads=dims.heads,
            with_bias=with_bias,
            att_dropout=0.0,
        )
        self.conv = ConvolutionModule(config, dims.width, act)
        norm = partial(rf.LayerNorm, dims.width, eps=1e-5)
        self.norm_feed_forward1 = norm()
        self.norm_self_att = norm()
        self.norm_conv = norm()
        self.norm_feed_forward2 = norm()
        self.norm_out = norm()

    def __call__(self, x: rf.Tensor, time: rf.Dim) -> rf.Tensor:
        x += 0.5 * self.feed_forward1(self.norm_feed_forward1(x))
        x += self.self_attn(self.norm_self_att(x), axis=time)
        x += self.conv(self.norm_conv(x), time)
        x += 0.5 * self.feed_forward2(self.norm_feed_forward2(x))
        return self.norm_out(x)


class FastConformer(rf.Module):
    """Parakeet's encoder: convolutional subsampling, and then Conformer blocks."""

    def __init__(self, config: Config) -> None:
        width = config.dim("hidden_size", "width", 1024)
        self.dims = BlockDims.of(config, width, "num_attention_heads", config.dim("intermediate_size", "hidden", 4096))
        self.subsampling = Subsampling(config, config.dim("num_mel_bins", "mels", 80), width)
        self.input_scale = width.size**0.5 if config.get("scale_input", True) else 1.0
        count = config.count("num_hidden_layers", 24)
        self.layers = rf.ModuleList(FastConformerBlock(config, self.dims) for _ in range(count))

    def __call__(self, features: rf.Tensor, frames: rf.Dim) -> tuple[rf.Tensor, rf.Dim]:
        x, time = self.subsampling(features, frames)
        x *= self.input_scale
        for layer in self.layers:
            x = layer(x, time)
        return x, time

    def prepared(self, tensors: Tensors) -> Tensors:
        """Bring a checkpoint's tensors into the forms of these modules."""
        prepared = {}
        for stored, tensor in tensors.items():
            name = _own_name(stored)
            if ".q_proj." in name:
                prepared[name.replace("q_proj", "qkv")] = self._by_head(tensors, name)
            elif ".relative_k_proj." in name:
                prepared[name.replace("relative_k_proj", "linear_pos")] = _for_own_distances(tensor)
            else:
                prepared[name] = as_matrix(tensor) if "pointwise" in name else tensor
        return prepared

    def _by_head(self, tensors: Tensors, name: str) -> Weight:
        """Join the query's tensor with the key's and the value's, so that each head's three lie together."""
        first = tensors[name]
        parts = [tensors.get(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        if any(each is None or each.shape != (self.dims.width.size, *first.shape[1:]) for each in parts):
            raise DimcError(f"the checkpoint does not fit its config.json: {name} needs a key and a value of its shape")
        shape = (3 * first.shape[0], *first.shape[1:])

        def load() -> Array:
            return np.hstack([np.asarray(each).reshape(self.dims.heads.size, -1) for each in parts]).reshape(shape)

        return LazyWeight(shape, first.dtype, load)


def as_matrix(tensor: Weight) -> Weight:
    """Turn the filter of a convolution with one tap into a linear layer's weight."""
    return viewed(tensor, np.squeeze) if len(tensor.shape) > 2 else tensor


def _own_name(name: str) -> str:
    """Translate the name of a checkpoint's tensor.

    A checkpoint numbers the convolutions of the subsampling in one list with their activations.
    """
    if found := re.fullmatch(r"(encoder\.subsampling)\.layers\.(\d+)\.(\w+)", name):
        stage, place = divmod(int(found[2]) - 2, 3)
        module = "first" if stage < 0 else f"{'pointwise' if place else 'depthwise'}.{stage}"
        return f"{found[1]}.{module}.{found[3]}"
    return next((name.removesuffix(old) + new for old, new in _RENAMED.items() if name.endswith(f".{old}")), name)


def _for_own_distances(weight: Weight) -> Weight:
    """Reorder a weight for dimc's encoding of distances.

    A checkpoint interleaves the sines and cosines of a distance, which it measures in the other direction.
    """

    def load() -> Array:
        stored = np.asarray(weight)
        return np.hstack([-stored[:, ::2], stored[:, 1::2]])

    return LazyWeight(weight.shape, weight.dtype, load)
