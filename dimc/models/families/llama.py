"""Llama and its kin: Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE, Phi-3, Gemma 2 and Gemma 3."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

import dimc.frontend as rf
from dimc.models import sentences
from dimc.models.config import Config
from dimc.models.families import mixtures
from dimc.models.generation import LANGUAGE_MODEL_KEYS, CausalBlock, LanguageModel, exported
from dimc.models.heads import FOR_TEXTS, HEAD_KEYS, TextEncoder, label_dim, text_functions
from dimc.models.keys import Keys
from dimc.models.layers import FULL, SLIDING, BlockDims, Mlp, activation, layer_kinds
from dimc.models.pretrained import Pretrained, Tensors, unfused
from dimc.models.rotary import CheckpointRotary, layer_rotary, shared_rotary

KEYS = (
    LANGUAGE_MODEL_KEYS
    | HEAD_KEYS
    | Keys(
        honoured="""
        hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim hidden_act
        rms_norm_eps attention_bias mlp_bias max_position_embeddings original_max_position_embeddings rope_theta
        rope_scaling rope_parameters sliding_window use_sliding_window max_window_layers layer_types
    """,
        harmless="pretraining_tp is_decoder is_llama_config use_mrope",
        refused={"partial_rotary_factor": [1], "rope_interleaved": [False]},
    )
)
_PHI_KEYS = KEYS | Keys(
    honoured="partial_rotary_factor",
    harmless="full_attn_mod interpolate_factor",
    refused={"lm_head_bias": [False], "layer_types": []},
)
_GEMMA_KEYS = KEYS | Keys(
    honoured="hidden_activation query_pre_attn_scalar final_logit_softcapping",
    harmless="cache_implementation sliding_window_size",
    refused={"use_bidirectional_attention": [False], "attn_logit_softcapping": []},
)
_NAMES = {
    "words": "embed_tokens",
    "head": "lm_head",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "ff": "mlp",
    "ff_norm": "post_attention_layernorm",
    "proj": "o_proj",
    "router": "gate",
    **{part: f"{part}_proj" for part in ("q", "k", "v", "gate", "up", "down")},
}
_GEMMA_NAMES = _NAMES | {
    "attended_norm": "post_attention_layernorm",
    "ff_norm": "pre_feedforward_layernorm",
    "fed_norm": "post_feedforward_layernorm",
}


@dataclass(frozen=True)
class _DecoderFamily:
    """What sets one family of decoders apart.

    `defaults` are the options that its config.json may leave out, where they differ from the usual ones.
    """

    class_name: str
    context: int
    end: int | None
    keys: Keys = KEYS
    defaults: Mapping[str, Any] = field(default_factory=dict)


_GEMMA = {"head_dim": 256, "num_key_value_heads": 4, "tie_word_embeddings": True}
_MIXTRAL = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
_MIXTURES = ("mixtral", "qwen3_moe")
FAMILIES = {
    "llama": _DecoderFamily("Llama", 2048, 2),
    "mistral": _DecoderFamily("Mistral", 131072, 2),
    "qwen2": _DecoderFamily("Qwen2", 32768, None),
    "qwen3": _DecoderFamily("Qwen3", 32768, None, defaults={"head_dim": 128}),
    "mixtral": _DecoderFamily("Mixtral", 131072, 2, KEYS | mixtures.MIXTRAL_KEYS, _MIXTRAL),
    "qwen3_moe": _DecoderFamily("Qwen3Moe", 32768, None, KEYS | mixtures.QWEN_KEYS, {"num_key_value_heads": 4}),
    "phi3": _DecoderFamily("Phi3", 4096, 32000, _PHI_KEYS, {"rms_norm_eps": 1e-5, "sliding_window": None}),
    "gemma2": _DecoderFamily(
        "Gemma2",
        8192,
        1,
        _GEMMA_KEYS | Keys(honoured="attn_logit_softcapping"),
        _GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    ),
    "gemma3_text": _DecoderFamily(
        "Gemma3", 131072, 1, _GEMMA_KEYS | Keys(honoured="sliding_window_pattern rope_local_base_freq"), _GEMMA
    ),
}


class GemmaBlock(CausalBlock):
    """A Llama block that also normalises what each of its two parts adds."""

    def __init__(self, attention: rf.GroupedQueryAttention, feed_forward: Any, norm: Callable[[], rf.RMSNorm]) -> None:
        super().__init__(attention, feed_forward, norm)
        self.attended_norm = norm()
        self.fed_norm = norm()

    def __call__(self, x: rf.Tensor, axis: rf.Dim, cache: rf.State | None) -> rf.Tensor:
        x = x + self.attended_norm(self.attention(self.attention_norm(x), axis, state=cache)[0])
        return x + self.fed_norm(self.ff(self.ff_norm(x)))


class CausalEncoder(TextEncoder):
    """A language model's layers as an embedder. A head scores the last token that is no padding."""

    def __init__(self, model: LanguageModel, context: int, config: Config, head: str) -> None:
        self.words = model.words
        self.input_scale = model.input_scale
        self.layers = model.layers
        self.norm = model.norm
        self.segments = None
        self.longest = context
        self.padding = config.get("pad_token_id", -1)
        if head == FOR_TEXTS:
            self.score = rf.Linear(self.words.out_dim, label_dim(config, head), with_bias=False)

    def __call__(self, ids: rf.Tensor, time: rf.Dim, segments: rf.Tensor | None = None) -> rf.Tensor:
        x = self.words(ids) * self.input_scale
        for layer in self.layers:
            x = layer(x, time, None)
        hidden: rf.Tensor = self.norm(x)
        return hidden

    def logits(self, hidden: rf.Tensor, ids: rf.Tensor, time: rf.Dim) -> rf.Tensor:
        last = rf.reduce_max(rf.where(ids != self.padding, rf.range_over_dim(time), 0), axis=time)
        return self.score(rf.gather(hidden, indices=last, axis=time, clip_to_valid=True))


def build(config: Config) -> Pretrained:
    """Build a decoder of this family, as a generator, an embedder or a classifier."""
    name = config.choice("model_type", FAMILIES)
    family = FAMILIES[name]
    stem = "Gemma3Text" if name == "gemma3_text" else family.class_name
    heads = {f"{family.class_name}ForCausalLM": "ForCausalLM", f"{stem}Model": "Model", stem + FOR_TEXTS: FOR_TEXTS}
    head = heads[config.architecture(heads)]
    config = family.keys.checked(config)
    config = replace(config, options={**family.defaults, **config.options})
    model, context = _model(config, name, config.count("max_position_embeddings", family.context))
    is_gemma = name.startswith("gemma")
    prepare = partial(_prepared, name, [*model.layers])
    names = _GEMMA_NAMES if is_gemma else _NAMES
    if head != "ForCausalLM" or sentences.has_pooling(config):
        encoder = CausalEncoder(model, context, config, head)
        return Pretrained(encoder, *text_functions(encoder, config, head), "model.", names, prepare)
    functions, settings = exported(model, config, context, family.end)
    return Pretrained(model, functions, settings, "model.", names, prepare, None if model.head else model.untie)


def _model(config: Config, family: str, context: int) -> tuple[LanguageModel, int]:
    """Build the network, and return it with its context length."""
    is_gemma = family.startswith("gemma")
    width = config.dim("hidden_size", "width")
    queries = config.count("num_attention_heads")
    heads = config.dim("num_key_value_heads", "heads", queries)
    if queries % heads.size:
        raise config.error("num_key_value_heads", f"{queries} heads of queries do not divide into that many groups")
    head = config.dim("head_dim", "head", width.size // queries)
    dims = BlockDims(width, heads, head, config.dim("intermediate_size", "hidden"))
    eps = config.get("rms_norm_eps", 1e-6)
    norm = partial(rf.RMSNorm, width, eps=eps)
    has_bias = (is_gemma or family in ("llama", "qwen3", "qwen3_moe")) and config.get("attention_bias", False)
    attention = partial(
        rf.GroupedQueryAttention,
        width,
        heads=heads,
        group=rf.Dim(queries // heads.size, name="group"),
        head_dim=head,
        scale=config.get("query_pre_attn_scalar", 256.0) ** -0.5 if is_gemma else None,
        soft_cap=config.get("attn_logit_softcapping", 0.0) or None if is_gemma else None,
        norm_eps=eps if family in ("qwen3", "qwen3_moe", "gemma3_text") else None,
        with_bias=has_bias or family == "qwen2",
        with_proj_bias=has_bias,
    )
    act = activation(config, *(("hidden_activation", "gelu_pytorch_tanh") if is_gemma else ("hidden_act", "silu")))
    feed_forward = partial(Mlp, dims, act, is_gated=True, with_bias=family == "llama" and config.get("mlp_bias", False))
    rotaries = _rotaries(config, family, head, context)
    # Unlike for other options, null does not stand for the default. It says that there is no window.
    window = None if config.options.get("sliding_window", 4096) is None else config.count("sliding_window", 4096)
    context = min(each.longest for each in rotaries.values())
    windows = {FULL: None, SLIDING: None if family == "phi3" and (window or 0) >= context else window}
    block = GemmaBlock if is_gemma else CausalBlock
    kinds = _kinds(config, family, context)
    if family in _MIXTURES:
        feed_forwards = mixtures.feed_forwards(config, family, width, act, feed_forward)
    else:
        feed_forwards = [feed_forward() for _ in kinds]
    layers = [
        block(attention(rotary=rotaries[kind], window=windows[kind]), own, norm)
        for kind, own in zip(kinds, feed_forwards, strict=True)
    ]
    words = rf.Embedding(config.dim("vocab_size", "vocab"), width)
    model = LanguageModel(words, None, layers, norm(), config.get("tie_word_embeddings", False))
    if is_gemma:
        model.input_scale = width.size**0.5
        model.soft_cap = config.get("final_logit_softcapping", 0.0)
    return model, context


def _rotaries(config: Config, family: str, head: rf.Dim, context: int) -> dict[str, CheckpointRotary]:
    """Return the rotary encoding of each kind of layer."""
    if family != "gemma3_text":
        return dict.fromkeys([FULL, SLIDING], shared_rotary(config, head, context))
    bases = {FULL: config.get("rope_theta", 1e6), SLIDING: config.get("rope_local_base_freq", 1e4)}
    return {kind: layer_rotary(config, kind, head, context, base, kind == FULL) for kind, base in bases.items()}


def _kinds(config: Config, family: str, context: int) -> list[str]:
    """Return the kind of each layer's attention: full or sliding."""
    if family.startswith("gemma"):
        period = 2 if family == "gemma2" else config.count("sliding_window_pattern", 6)
        return layer_kinds(config, lambda at: (at + 1) % period == 0)
    if family in ("mistral", "mixtral", "phi3"):
        return layer_kinds(config, lambda _: False)
    # Given a window, transformers drops older keys from the cache of a Llama, but lets its prompt attend to them.
    if family == "llama" and config.get("sliding_window", context) < context:
        raise config.error("sliding_window", "a Llama has no sliding window; for one, its model_type is mistral")
    if family == "llama" or not config.get("use_sliding_window", False):
        return [FULL] * config.count("num_hidden_layers")
    return layer_kinds(config, lambda at: family != "qwen3_moe" and at < config.get("max_window_layers", 28))


def _prepared(family: str, layers: list[CausalBlock], tensors: Tensors) -> Tensors:
    """Rearrange the tensors that a family stores in a form of its own."""
    if family in _MIXTURES:
        return mixtures.with_stacked_experts([layer.ff for layer in layers], tensors)
    if family == "phi3":
        return _unfused(layers[0], tensors)
    return _with_scales_plus_one(tensors) if family.startswith("gemma") else tensors


def _unfused(layer: CausalBlock, tensors: Tensors) -> Tensors:
    """Split fused layers. Phi-3 stores the layers that share an input as one."""
    rows = {f"{part}_proj": getattr(layer.attention, part).out_dim.size for part in "qkv"}
    tensors = unfused(tensors, "qkv_proj", rows)
    return unfused(tensors, "gate_up_proj", dict.fromkeys(["gate_proj", "up_proj"], layer.ff.up.out_dim.size))


def _with_scales_plus_one(tensors: Tensors) -> Tensors:
    """Add 1 to each norm's scale, since Gemma stores by how much it exceeds 1."""
    return {
        name: np.asarray(each, "float32") + 1 if name.endswith("norm.weight") else each
        for name, each in tensors.items()
    }
