"""Llama, Mistral, Qwen2 and Qwen3."""

from functools import partial

import dimc.frontend as rf
from dimc.models.config import Config
from dimc.models.generation import LANGUAGE_MODEL_KEYS, CausalBlock, LanguageModel, exported
from dimc.models.keys import Keys
from dimc.models.layers import BlockDims, Mlp, activation
from dimc.models.pretrained import Pretrained

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
KEYS = LANGUAGE_MODEL_KEYS | Keys(
    honoured="""
        hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim hidden_act
        rms_norm_eps attention_bias mlp_bias max_position_embeddings original_max_position_embeddings rope_theta
        rope_scaling rope_parameters sliding_window use_sliding_window max_window_layers layer_types
    """,
    harmless="pretraining_tp is_decoder is_llama_config use_mrope",
    refused={"partial_rotary_factor": [1], "rope_interleaved": [False]},
)
_ROPE_KEYS = Keys(
    honoured="rope_type type rope_theta factor original_max_position_embeddings low_freq_factor high_freq_factor",
    refused={"partial_rotary_factor": [1]},
)
_CONTEXTS = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}
_NAMES = {
    "words": "embed_tokens",
    "head": "lm_head",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "ff": "mlp",
    "ff_norm": "post_attention_layernorm",
    "proj": "o_proj",
    **{part: f"{part}_proj" for part in ("q", "k", "v", "gate", "up", "down")},
}


def build(config: Config) -> Pretrained:
    family = config.choice("model_type", ARCHITECTURES)
    config.architecture([ARCHITECTURES[family]])
    config = KEYS.checked(config)
    context = config.count("max_position_embeddings", _CONTEXTS[family])
    width = config.dim("hidden_size", "width")
    queries = config.count("num_attention_heads")
    heads = config.dim("num_key_value_heads", "heads", queries)
    if queries % heads.size:
        raise config.error("num_key_value_heads", f"{queries} heads of queries do not divide into so many groups")
    head = config.dim("head_dim", "head", 128 if family == "qwen3" else width.size // queries)
    dims = BlockDims(width, heads, head, config.dim("intermediate_size", "hidden"))
    eps = config.get("rms_norm_eps", 1e-6)
    norm = partial(rf.RMSNorm, width, eps=eps)
    has_bias = family in ("llama", "qwen3") and config.get("attention_bias", False)
    attention = partial(
        rf.GroupedQueryAttention,
        width,
        heads=heads,
        group=rf.Dim(queries // heads.size, name="group"),
        head_dim=head,
        rotary=_rotary(config, head),
        norm_eps=eps if family == "qwen3" else None,
        with_bias=has_bias or family == "qwen2",
        with_proj_bias=has_bias,
    )
    act = activation(config, "hidden_act", "silu")
    feed_forward = partial(Mlp, dims, act, is_gated=True, with_bias=family == "llama" and config.get("mlp_bias", False))
    layers = [
        CausalBlock(attention(window=window), feed_forward(), norm) for window in _windows(config, family, context)
    ]
    words = rf.Embedding(config.dim("vocab_size", "vocab"), width)
    model = LanguageModel(words, None, layers, norm(), config.get("tie_word_embeddings", False))
    functions, settings = exported(model, config, context, 2 if family in ("llama", "mistral") else None)
    return Pretrained(model, functions, settings, "model.", _NAMES, untie=None if model.head else model.untie)


def _rotary(config: Config, head: rf.Dim) -> rf.RotaryEncoding:
    rope = config.within("rope_scaling" if config.options.get("rope_scaling") else "rope_parameters")
    base = rope.get("rope_theta", config.get("rope_theta", 1e4))
    kind = rope.choice(
        "rope_type" if "rope_type" in rope.options else "type", ["default", "linear", "llama3"], "default"
    )
    _ROPE_KEYS.checked(rope)
    if kind != "llama3":
        return rf.RotaryEncoding(head, base=base, factor=rope.get("factor", 1.0) if kind == "linear" else 1.0)
    length = "original_max_position_embeddings"
    return rf.RotaryEncoding(
        head,
        base=base,
        factor=rope.get("factor", 8.0),
        original_length=config.count(length, rope.count(length, config.count("max_position_embeddings", 2048))),
        low_freq_factor=rope.get("low_freq_factor", 1.0),
        high_freq_factor=rope.get("high_freq_factor", 4.0),
    )


def _windows(config: Config, family: str, context: int) -> list[int | None]:
    """Each layer's sliding window."""
    count = config.count("num_hidden_layers")
    # Here null is not the default, but says that there is none.
    window = None if config.options.get("sliding_window", 4096) is None else config.count("sliding_window", 4096)
    if family == "llama":
        # Given one, transformers drops older keys from the cache of a Llama, but lets its prompt attend to them.
        if config.get("sliding_window", context) < context:
            raise config.error("sliding_window", "a Llama has no sliding window; for one, its model_type is mistral")
        return [None] * count
    if family != "mistral" and not config.get("use_sliding_window", False):
        return [None] * count
    first = 0 if family == "mistral" else config.get("max_window_layers", 28)
    kinds = config.get("layer_types", ["full_attention" if at < first else "sliding_attention" for at in range(count)])
    if len(kinds) != count or not all(kind in ("full_attention", "sliding_attention") for kind in kinds):
        raise config.error("layer_types", 'dimc supports "full_attention" or "sliding_attention" for each layer')
    return [window if kind == "sliding_attention" else None for kind in kinds]
