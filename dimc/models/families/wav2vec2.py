"""wav2vec 2.0 with a CTC head."""

import math
from functools import partial

import numpy as np

import dimc.frontend as rf
from dimc.frontend.exports.declaration import Spec, export
from dimc.models.config import Config
from dimc.models.generation import OLDER_KEYS
from dimc.models.keys import MODEL_KEYS, Keys
from dimc.models.layers import Activation, BlockDims, EncoderBlock, Mlp, MultiHeadAttention, activation
from dimc.models.preprocessing import feature_extractor
from dimc.models.pretrained import Pretrained, Tensors
from dimc.models.tokenizer.ctc import spelling

KEYS = (
    MODEL_KEYS
    | OLDER_KEYS
    | Keys(
        honoured="""
            vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads hidden_act layer_norm_eps
            feat_extract_norm feat_extract_activation conv_dim conv_stride conv_kernel conv_bias do_stable_layer_norm
            num_conv_pos_embeddings num_conv_pos_embedding_groups pad_token_id
        """,
        # These are of training, of other heads, and of the adapter that is refused. The last repeats conv_dim's length.
        harmless="""
            layerdrop apply_spec_augment mask_* no_mask_* ctc_* freeze_feat_extract_train *codevector* num_negatives
            contrastive_logits_temperature diversity_loss_weight
            classifier_proj_size use_weighted_layer_sum tdnn_* xvector_output_dim
            adapter_kernel_size adapter_stride num_adapter_layers output_hidden_size num_feat_extract_layers
        """,
        refused={"add_adapter": [False], "adapter_attn_dim": []},
    )
)
FEATURE_KEYS = Keys(
    honoured="sampling_rate do_normalize",
    # Each row is computed as if alone, without padding.
    harmless="padding_side padding_value return_attention_mask _* processor_class",
    refused={"auto_map": [{}], "feature_extractor_type": ["Wav2Vec2FeatureExtractor"], "feature_size": [1]},
)
_POSITIONS = "encoder.pos_conv_embed.conv"
_NAMES = {
    "convolutions": "feature_extractor.conv_layers",
    "group_norm": "layer_norm",
    "feature_norm": "feature_projection.layer_norm",
    "projection": "feature_projection.projection",
    "positions": _POSITIONS,
    "norm": "encoder.layer_norm",
    "layers": "encoder.layers",
    **{part: f"{part}_proj" for part in "qkv"},
    "proj": "out_proj",
    "attention_norm": "layer_norm",
    "ff.up": "feed_forward.intermediate_dense",
    "ff.down": "feed_forward.output_dense",
    "ff_norm": "final_layer_norm",
    "head": "lm_head",
}


class ConvolutionBlock(rf.Module):
    def __init__(self, conv: rf.Conv1d, norm: str | None, act: Activation) -> None:
        channels = conv.out_dim
        self.conv = conv
        self.layer_norm = rf.LayerNorm(channels, eps=1e-5) if norm == "layer" else None
        self.group_norm = rf.GroupNorm(channels, num_groups=channels.size, eps=1e-5) if norm == "group" else None
        self.act = act

    def __call__(self, x: rf.Tensor, time: rf.Dim) -> tuple[rf.Tensor, rf.Dim]:
        x, time = self.conv(x, in_spatial_dim=time)
        if self.layer_norm:
            x = self.layer_norm(x)
        if self.group_norm:
            x = self.group_norm(x, spatial_dims=time)
        return self.act(x), time


class Wav2Vec2(rf.Module):
    """The network from a waveform to CTC's logits: strided convolutions, and then a Transformer's encoder."""

    def __init__(self, config: Config) -> None:
        width = config.dim("hidden_size", "width")
        dims = BlockDims.of(config, width, "num_attention_heads", config.dim("intermediate_size", "hidden"))
        norm = partial(rf.LayerNorm, eps=config.get("layer_norm_eps", 1e-5))
        kind = config.choice("feat_extract_norm", ["group", "layer"], "group")
        self.act = activation(config, "feat_extract_activation", "gelu")
        self.mono = rf.Dim(1, name="mono")
        self.convolutions = rf.ModuleList()
        self.strides = config.get("conv_stride", [5, 2, 2, 2, 2, 2, 2])
        sizes = (config.get("conv_dim", [512] * 7), config.get("conv_kernel", [10, 3, 3, 3, 3, 2, 2]))
        if any(len(each) != len(self.strides) for each in sizes):
            raise config.error("conv_stride", "conv_dim and conv_kernel must be as long")
        channels = self.mono
        for count, size, stride in zip(*sizes, self.strides, strict=True):
            out = rf.Dim(count, name="channels")
            conv = rf.Conv1d(
                channels, out, size, padding="valid", strides=stride, with_bias=config.get("conv_bias", False)
            )
            has_norm = kind == "layer" or channels == self.mono
            self.convolutions.append(ConvolutionBlock(conv, kind if has_norm else None, self.act))
            channels = out
        self.feature_norm = norm(channels)
        self.projection = rf.Linear(channels, width)
        taps = config.count("num_conv_pos_embeddings", 128)
        groups = config.count("num_conv_pos_embedding_groups", 16)
        self.positions = rf.Conv1d(width, width, taps, padding=taps // 2, groups=groups)
        self.norm = norm(width)
        self.is_norm_first = config.get("do_stable_layer_norm", False)
        act = activation(config, "hidden_act", "gelu")
        self.layers = rf.ModuleList(
            EncoderBlock(MultiHeadAttention(dims), Mlp(dims, act), partial(norm, width), self.is_norm_first)
            for _ in range(config.count("num_hidden_layers"))
        )
        self.head = rf.Linear(width, config.dim("vocab_size", "vocab"))

    def __call__(self, audio: rf.Tensor, samples: rf.Dim) -> tuple[rf.Tensor, rf.Dim]:
        x = rf.expand_dim(audio, self.mono)
        frames = samples
        for layer in self.convolutions:
            x, frames = layer(x, frames)
        x, time = rf.replace_dim(x, in_dim=frames, out_dim=rf.Dim(frames.get_size_tensor(), name="time"))
        x = self.projection(self.feature_norm(x))
        position, places = self.positions(x, in_spatial_dim=time)
        # An even filter gives one frame too many.
        x += self.act(rf.slice(position, axis=places, size=time)[0])
        x = x if self.is_norm_first else self.norm(x)
        for layer in self.layers:
            x = layer(x, time)
        return self.head(self.norm(x) if self.is_norm_first else x), time


def build(config: Config) -> Pretrained:
    """Build wav2vec 2.0 and its function `transcribe`."""
    config.architecture(["Wav2Vec2ForCTC"])
    config = KEYS.checked(config)
    features = FEATURE_KEYS.checked(feature_extractor(config))
    is_normalized = features.get("do_normalize", True)
    letters = spelling(config)
    model = Wav2Vec2(config)
    batch = rf.Dim(name="batch")

    @export({"audio": Spec([batch, rf.Dim(name="samples", over=batch)], "float32")}, model=model)
    def transcribe(audio: rf.Tensor) -> dict[str, rf.Tensor]:
        batch, samples = audio.dims
        logits, time = model(rf.normalize(audio, axis=samples, epsilon=1e-7) if is_normalized else audio, samples)
        tokens, _ = rf.ctc_greedy_decode(logits, in_spatial_dim=time, blank_index=letters["blank"])
        return {"tokens": tokens, "logits": logits.copy_transpose([batch, time, model.head.out_dim])}

    ctc = letters | {"stride": math.prod(model.strides)}
    settings = {"sampling_rate": features.count("sampling_rate", 16000), "ctc": ctc}
    return Pretrained(model, [transcribe], settings, "wav2vec2.", _NAMES, _without_weight_norm)


def _without_weight_norm(tensors: Tensors) -> Tensors:
    """Fold weight normalisation into the filter.

    The filter of the positions is stored as a length and a direction for each tap.
    """
    for names in (("weight_g", "weight_v"), ("parametrizations.weight.original0", "parametrizations.weight.original1")):
        keys = [f"{_POSITIONS}.{name}" for name in names]
        if all(key in tensors for key in keys):
            length, direction = (np.asarray(tensors[key], np.float32) for key in keys)
            weight = direction * (length / np.linalg.norm(direction, axis=(0, 1), keepdims=True))
            return tensors | {f"{_POSITIONS}.weight": weight}
    return tensors
