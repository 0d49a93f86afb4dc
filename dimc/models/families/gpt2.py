"""GPT-2."""

from functools import partial

import numpy as np

import dimc.frontend as rf
from dimc.format.dtypes import Array
from dimc.models.config import Config
from dimc.models.generation import LANGUAGE_MODEL_KEYS, CausalBlock, LanguageModel, exported
from dimc.models.keys import Keys
from dimc.models.layers import BlockDims, Mlp, activation
from dimc.models.pretrained import Pretrained, Tensors
from dimc.support.lazy_weights import viewed

KEYS = LANGUAGE_MODEL_KEYS | Keys(
    honoured="""
        n_embd n_head n_inner n_layer n_positions activation_function layer_norm_epsilon scale_attn_weights
        scale_attn_by_inverse_layer_idx
    """,
    harmless="n_ctx n_special predict_special_tokens summary_* reorder_and_upcast_attn is_decoder",
    refused={"sliding_window": [], "layer_types": []},
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
)
_NAMES = {
    "words": "wte",
    "positions": "wpe",
    "layers": "h",
    "norm": "ln_f",
    "head": "lm_head",
    "attention": "attn",
    "attention_norm": "ln_1",
    "proj": "c_proj",
    "ff.up": "mlp.c_fc",
    "ff.down": "mlp.c_proj",
    "ff_norm": "ln_2",
}


def build(config: Config) -> Pretrained:
    """Build GPT-2 from its configuration."""
    config.architecture(["GPT2LMHeadModel"])
    config = KEYS.checked(config)
    width = config.dim("n_embd", "width")
    dims = BlockDims.of(config, width, "n_head", config.dim("n_inner", "hidden", 4 * width.size))
    act = activation(config, "activation_function", "gelu_new")
    norm = partial(rf.LayerNorm, width, eps=config.get("layer_norm_epsilon", 1e-5))
    scale = dims.head.size**-0.5 if config.get("scale_attn_weights", True) else 1.0
    is_damped = config.get("scale_attn_by_inverse_layer_idx", False)
    attention = partial(
        rf.GroupedQueryAttention,
        width,
        heads=dims.heads,
        group=rf.Dim(1, name="group"),
        head_dim=dims.head,
        with_bias=True,
        with_proj_bias=True,
    )
    layers = [
        CausalBlock(attention(scale=scale / (number + 1) if is_damped else scale), Mlp(dims, act), norm)
        for number in range(config.count("n_layer"))
    ]
    words = rf.Embedding(config.dim("vocab_size", "vocab"), width)
    positions = rf.Embedding(config.dim("n_positions", "positions", 1024), width)
    model = LanguageModel(words, positions, layers, norm(), config.get("tie_word_embeddings", True))
    functions, settings = exported(model, config, positions.in_dim.size, 50256)
    return Pretrained(
        model, functions, settings, "transformer.", _NAMES, _as_linear, None if model.head else model.untie
    )


def _as_linear(tensors: Tensors) -> Tensors:
    """Rearrange GPT-2's weights for `Linear`.

    GPT-2's layers store their weights as [in, out], and one of them gives the queries, keys and values.
    """
    prepared: Tensors = {}
    for name, tensor in tensors.items():
        if ".c_attn." in name:
            for position, part in enumerate("qkv"):
                prepared[name.replace("c_attn", part)] = viewed(tensor.T, partial(_third, position))
        else:
            prepared[name] = tensor.T if ".c_" in name else tensor
    return prepared


def _third(position: int, array: Array) -> Array:
    return np.array_split(array, 3)[position]
