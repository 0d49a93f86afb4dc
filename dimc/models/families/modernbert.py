"""ModernBERT."""

from collections.abc import Callable
from functools import partial

import dimc.frontend as rf
from dimc.models.config import Config
from dimc.models.generation import OLDER_KEYS
from dimc.models.heads import FOR_TEXTS, HEAD_KEYS, HEADS, TextEncoder, label_dim, text_functions
from dimc.models.keys import MODEL_KEYS, Keys
from dimc.models.layers import FULL, SLIDING, BlockDims, Mlp, MultiHeadAttention, activation, layer_kinds
from dimc.models.pretrained import Pretrained, Tensors, unfused
from dimc.models.rotary import layer_rotary

KEYS = (
    MODEL_KEYS
    | OLDER_KEYS
    | HEAD_KEYS
    | Keys(
        honoured="""
        vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads hidden_activation norm_eps
        max_position_embeddings norm_bias attention_bias mlp_bias layer_types global_attn_every_n_layers local_attention
        sliding_window rope_parameters rope_scaling global_rope_theta local_rope_theta
        classifier_pooling classifier_bias classifier_activation
    """,
        # Checkpoints have those of the last line, but transformers does not read them.
        harmless="""
        cls_token_id mask_token_id decoder_bias deterministic_flash_attn sparse_pred* reference_compile
        layer_norm_eps position_embedding_type repad_logits_with_grad
    """,
        refused={"is_decoder": [False], "is_causal": [False], "partial_rotary_factor": [1], "head_dim": []},
    )
)
_NAMES = {
    "words": "embeddings.tok_embeddings",
    "words_norm": "embeddings.norm",
    "proj": "Wo",
    "down": "Wo",
    "dense": "head.dense",
    "dense_norm": "head.norm",
}


class RotaryBlock(rf.Module):
    """One layer of ModernBERT.

    The first has no norm before its attention, since the embedding has just been normalised.
    """

    def __init__(
        self, attention: MultiHeadAttention, mlp: Mlp, norm: Callable[[], rf.LayerNorm], is_first: bool
    ) -> None:
        self.attn_norm = None if is_first else norm()
        self.attn = attention
        self.mlp_norm = norm()
        self.mlp = mlp

    def __call__(self, x: rf.Tensor, time: rf.Dim) -> rf.Tensor:
        normalized = self.attn_norm(x) if self.attn_norm else x
        x = x + self.attn(normalized, self.attn.memory(normalized, time))
        return x + self.mlp(self.mlp_norm(x))


class ModernBert(TextEncoder):
    """ModernBERT's encoder, with the head that its checkpoint's class names."""

    def __init__(self, config: Config, head: str) -> None:
        width = config.dim("hidden_size", "width")
        dims = BlockDims.of(config, width, "num_attention_heads", config.dim("intermediate_size", "hidden"))
        self.dims = dims
        norm = partial(rf.LayerNorm, width, eps=config.get("norm_eps", 1e-5), with_bias=config.get("norm_bias", False))
        act = activation(config, "hidden_activation", "gelu")
        mlp = partial(Mlp, dims, act, is_gated=True, with_bias=config.get("mlp_bias", False))
        self.longest = config.count("max_position_embeddings", 8192)
        bases = {FULL: config.get("global_rope_theta", 1.6e5), SLIDING: config.get("local_rope_theta", 1e4)}
        rotaries = {kind: layer_rotary(config, kind, dims.head, self.longest, bases[kind], True) for kind in bases}
        self.longest = min(each.longest for each in rotaries.values())
        windows = {FULL: None, SLIDING: config.get("sliding_window", config.count("local_attention", 128) // 2) + 1}
        attention = partial(MultiHeadAttention, dims, with_bias=config.get("attention_bias", False))
        period = config.count("global_attn_every_n_layers", 3)
        self.words = rf.Embedding(config.dim("vocab_size", "vocab"), width)
        self.segments = None
        self.words_norm = norm()
        self.layers = rf.ModuleList(
            RotaryBlock(attention(rotary=rotaries[kind], window=windows[kind]), mlp(), norm, number == 0)
            for number, kind in enumerate(layer_kinds(config, lambda at: at % period == 0))
        )
        self.final_norm = norm()
        if head in HEADS:
            self.pooling = config.choice("classifier_pooling", ["cls", "mean"], "cls") if head == FOR_TEXTS else None
            self.dense = rf.Linear(width, width, with_bias=config.get("classifier_bias", False))
            self.act = activation(config, "classifier_activation", "gelu")
            self.dense_norm = norm()
            self.classifier = rf.Linear(width, label_dim(config, head))

    def __call__(self, ids: rf.Tensor, time: rf.Dim, segments: rf.Tensor | None = None) -> rf.Tensor:
        x = self.words_norm(self.words(ids))
        for layer in self.layers:
            x = layer(x, time)
        return self.final_norm(x)

    def logits(self, hidden: rf.Tensor, ids: rf.Tensor, time: rf.Dim) -> rf.Tensor:
        if self.pooling == "mean":
            hidden = rf.reduce_mean(hidden, axis=time)
        elif self.pooling == "cls":
            hidden = rf.gather(hidden, indices=0, axis=time)
        return self.classifier(self.dense_norm(self.act(self.dense(hidden))))


def build(config: Config) -> Pretrained:
    head = config.architecture([f"ModernBert{each}" for each in ("Model", "ForMaskedLM", *HEADS)])
    head = head.removeprefix("ModernBert")
    config = KEYS.checked(config)
    model = ModernBert(config, head)
    return Pretrained(model, *text_functions(model, config, head), "model.", _NAMES, partial(_unfused, model.dims))


def _unfused(dims: BlockDims, tensors: Tensors) -> Tensors:
    tensors = unfused(tensors, "Wqkv", dict.fromkeys("qkv", dims.width.size))
    return unfused(tensors, "Wi", dict.fromkeys(["gate", "up"], dims.hidden.size))
