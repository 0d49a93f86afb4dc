"""BART."""

from functools import partial

import numpy as np

import dimc.frontend as rf
from dimc.models.beams import BEAM_KEYS, RULE_KEYS, TokenRules, searches
from dimc.models.config import Config
from dimc.models.families.t5 import with_one_embedding
from dimc.models.generation import OLDER_KEYS, generation_config
from dimc.models.keys import MODEL_KEYS, Keys
from dimc.models.layers import BlockDims, DecoderBlock, EncoderBlock, Mlp, MultiHeadAttention, activation
from dimc.models.pretrained import Pretrained, Tensors

KEYS = (
    MODEL_KEYS
    | OLDER_KEYS
    | Keys(
        honoured="""
        vocab_size d_model *coder_layers *coder_attention_heads *coder_ffn_dim activation_function scale_embedding
        max_position_embeddings
    """,
        harmless="*_layerdrop init_std num_hidden_layers is_decoder force_bos_token_to_be_generated",
        refused={
            "tie_word_embeddings": [True],
            "normalize_embedding": [True],
            "extra_pos_embeddings": [2],
            **{key: [False] for key in ("normalize_before", "add_final_layer_norm", "static_position_embeddings")},
            "add_bias_logits": [False],
        },
        aliases={"hidden_size": "d_model", "num_attention_heads": "encoder_attention_heads"},
    )
)
_FIRST_POSITION = 2
_NAMES = {
    "words": "shared",
    "head": "lm_head",
    "attention": "self_attn",
    "attention_norm": "self_attn_layer_norm",
    "cross": "encoder_attn",
    "cross_norm": "encoder_attn_layer_norm",
    "ff.up": "fc1",
    "ff.down": "fc2",
    "ff_norm": "final_layer_norm",
    "proj": "out_proj",
    **{part: f"{part}_proj" for part in "qkv"},
    **{stack: f"{stack}.layers" for stack in ("encoder", "decoder")},
    **{f"{stack}_positions": f"{stack}.embed_positions" for stack in ("encoder", "decoder")},
    **{f"{stack}_norm": f"{stack}.layernorm_embedding" for stack in ("encoder", "decoder")},
}


class NormLastDecoderBlock(DecoderBlock):
    """Each norm follows its residual sum."""

    def __call__(
        self, x: rf.Tensor, cache: rf.State, encoded: rf.State, bias: rf.Tensor | None = None
    ) -> tuple[rf.Tensor, rf.State]:
        cache = self.attention.extended(cache, x)
        x = self.attention_norm(x + self.attention(x, cache, bias))
        x = self.cross_norm(x + self.cross(x, encoded))
        return self.ff_norm(x + self.ff(x)), cache


class LogitsBias(rf.Module):
    def __init__(self, vocab: rf.Dim) -> None:
        self.bias = rf.Parameter([vocab])


class Bart(rf.Module):
    def __init__(self, config: Config) -> None:
        width = config.dim("d_model", "width")
        act = activation(config, "activation_function", "gelu")
        norm = partial(rf.LayerNorm, width, eps=1e-5)
        reading, writing = (
            BlockDims.of(config, width, f"{stack}_attention_heads", config.dim(f"{stack}_ffn_dim", "hidden"))
            for stack in ("encoder", "decoder")
        )
        self.longest = config.count("max_position_embeddings", 1024)
        self.input_scale = width.size**0.5 if config.get("scale_embedding", False) else 1.0
        positions = partial(rf.Embedding, rf.Dim(_FIRST_POSITION + self.longest, name="positions"), width)
        self.words = rf.Embedding(config.dim("vocab_size", "vocab"), width)
        self.encoder_positions = positions()
        self.encoder_norm = norm()
        self.encoder = rf.ModuleList(
            EncoderBlock(MultiHeadAttention(reading), Mlp(reading, act), norm, is_norm_first=False)
            for _ in range(config.count("encoder_layers"))
        )
        self.decoder_positions = positions()
        self.decoder_norm = norm()
        self.decoder = rf.ModuleList(
            NormLastDecoderBlock(partial(MultiHeadAttention, writing), Mlp(writing, act), norm)
            for _ in range(config.count("decoder_layers"))
        )
        self.head: rf.Linear | None = None
        self.final_logits = LogitsBias(self.words.in_dim)

    def untie(self) -> None:
        """Give it a head of its own."""
        self.head = rf.Linear(self.words.out_dim, self.words.in_dim, with_bias=False)

    def _embedded(self, ids: rf.Tensor, positions: rf.Embedding, position: rf.Tensor) -> rf.Tensor:
        placed = positions(rf.set_sparse_dim(position + _FIRST_POSITION, positions.in_dim))
        return self.words(ids) * self.input_scale + placed

    def encode(self, ids: rf.Tensor, time: rf.Dim) -> list[rf.State]:
        """What each layer of the decoder attends to."""
        x = self.encoder_norm(self._embedded(ids, self.encoder_positions, rf.range_over_dim(time)))
        for layer in self.encoder:
            x = layer(x, time)
        return [layer.cross.memory(x, time) for layer in self.decoder]

    def step(
        self, encoded: list[rf.State], token: rf.Tensor, caches: list[rf.State]
    ) -> tuple[rf.Tensor, list[rf.State]]:
        x = self.decoder_norm(self._embedded(token, self.decoder_positions, caches[0].axis.get_size_tensor()))
        following = []
        for layer, earlier, memory in zip(self.decoder, caches, encoded, strict=True):
            x, cache = layer(x, earlier, memory)
            following.append(cache)
        logits = self.head(x) if self.head else rf.matmul(x, self.words.weight, reduce=self.words.out_dim)
        return logits + self.final_logits.bias, following


def build(config: Config) -> Pretrained:
    config.architecture(["BartForConditionalGeneration"])
    config = KEYS.checked(config)
    generation = generation_config(config, BEAM_KEYS | RULE_KEYS, 2)
    model = Bart(config)
    start = generation.get("decoder_start_token_id", config.get("decoder_start_token_id", 2))
    functions, settings = searches(model, generation, start, model.longest, TokenRules.of(generation))
    return Pretrained(model, functions, settings, "model.", _NAMES, partial(_prepared, model.words.in_dim), model.untie)


def _prepared(vocab: rf.Dim, tensors: Tensors) -> Tensors:
    """Some checkpoints leave out the bias of the logits, which is then zero."""
    bias = np.ravel(tensors.get("final_logits_bias", np.zeros(vocab.size, "float32")))
    return with_one_embedding(tensors) | {"final_logits.bias": bias}
