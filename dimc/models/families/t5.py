"""T5 and Flan-T5."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.frontend.nn.kv_cache import KVCache
from dimc.frontend.nn.position_encodings import offset_positions
from dimc.models.config import Config
from dimc.models.generation import OLDER_KEYS, generation_config
from dimc.models.keys import MODEL_KEYS, Keys
from dimc.models.layers import (
    ACTIVATIONS,
    AttentionMemory,
    BlockDims,
    BucketedBias,
    DecoderBlock,
    EncoderBlock,
    Mlp,
    MultiHeadAttention,
    activation,
    through_decoder,
)
from dimc.models.pretrained import Pretrained, Tensors
from dimc.models.seq2seq import SEARCH_KEYS, EncoderDecoder, text_to_text
from dimc.support.lazy_weights import are_equal

KEYS = (
    MODEL_KEYS
    | OLDER_KEYS
    | Keys(
        honoured="""
        vocab_size d_model d_kv d_ff num_layers num_decoder_layers num_heads feed_forward_proj dense_act_fn is_gated_act
        relative_attention_num_buckets relative_attention_max_distance layer_norm_epsilon tie_word_embeddings
        scale_decoder_outputs
    """,
        harmless="n_positions is_decoder",
        aliases={
            "hidden_size": "d_model",
            "num_attention_heads": "num_heads",
            "num_hidden_layers": "num_layers",
            "head_dim": "d_kv",
        },
    )
)
_BLOCK = 256  # A long prompt attends this many queries at a time, since the bias by distance is materialised.
_LONG = 1024  # A prompt of more tokens counts as long.
_FEED_FORWARDS = {name: (name, False) for name in ACTIVATIONS} | {f"gated-{name}": (name, True) for name in ACTIVATIONS}
_FEED_FORWARDS["gated-gelu"] = ("gelu_new", True)


class T5(EncoderDecoder):
    """T5's encoder and decoder, whose attention has a bias by distance in place of positions."""

    def __init__(self, config: Config) -> None:
        width = config.dim("d_model", "width")
        heads = config.dim("num_heads", "heads")
        dims = BlockDims(width, heads, config.dim("d_kv", "head"), config.dim("d_ff", "hidden"))
        act_name, is_gated = _FEED_FORWARDS[config.choice("feed_forward_proj", _FEED_FORWARDS, "relu")]
        act = activation(config, "dense_act_fn", act_name)
        self.is_gated = config.get("is_gated_act", is_gated)
        attention = partial(MultiHeadAttention, dims, with_bias=False, scale=1.0)
        feed_forward = partial(Mlp, dims, act, is_gated=self.is_gated, with_bias=False)
        norm = partial(rf.RMSNorm, width, eps=config.get("layer_norm_epsilon", 1e-6))
        buckets = config.dim("relative_attention_num_buckets", "buckets", 32)
        distances = partial(BucketedBias, buckets, heads, config.count("relative_attention_max_distance", 128))
        count = config.count("num_layers")
        self.words = rf.Embedding(config.dim("vocab_size", "vocab"), width)
        self.encoder = rf.ModuleList(EncoderBlock(attention(), feed_forward(), norm, True) for _ in range(count))
        self.encoder_distances = distances()
        self.encoder_norm = norm()
        count = config.count("num_decoder_layers", count)
        self.decoder = rf.ModuleList(DecoderBlock(attention, feed_forward(), norm) for _ in range(count))
        self.decoder_distances = distances(is_causal=True)
        self.decoder_norm = norm()
        is_scaled = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
        self.output_scale = width.size**-0.5 if is_scaled else None
        if not is_scaled:
            self.untie()

    def encode(self, ids: rf.Tensor, time: rf.Dim) -> rf.Tensor:
        _, keys = rf.replace_dim(ids, in_dim=time)
        is_long = time.get_dim_value_tensor() > _LONG
        x = rf.cond(is_long, partial(self._in_blocks, ids, time, keys), partial(self._at_once, ids, time, keys))
        return self.encoder_norm(x)

    def _at_once(self, ids: rf.Tensor, time: rf.Dim, keys: rf.Dim) -> rf.Tensor:
        bias = self.encoder_distances(rf.range_over_dim(time), keys)
        x = self.words(ids)
        for layer in self.encoder:
            x = layer(x, time, keys, bias)
        return x

    def _in_blocks(self, ids: rf.Tensor, time: rf.Dim, keys: rf.Dim) -> rf.Tensor:
        """Encode a long text in blocks of queries, so that memory grows with the length and not with its square."""
        block = rf.Dim(_BLOCK, name="block")
        blocks = rf.Dim((time.get_dim_value_tensor() + _BLOCK - 1) // _BLOCK, name="blocks")
        place = rf.range_over_dim(time)

        def attend(
            layer: EncoderBlock, x: rf.Tensor, memory: rf.State, number: rf.Tensor, _: Any
        ) -> tuple[rf.Tensor, Any]:
            position = number * _BLOCK + rf.range_over_dim(block)
            queries = rf.gather(x, indices=position, axis=time, clip_to_valid=True)
            return layer.attention(queries, memory, self.encoder_distances(position, keys)), ()

        x = self.words(ids)
        template = rf.Tensor(None, [*x.remaining_dims(time), block], "float32")
        for layer in self.encoder:
            normalized = layer.attention_norm(x)
            body = partial(attend, layer, normalized, layer.attention.memory(normalized, time, keys))
            attended, _, _ = rf.scan(
                spatial_dim=blocks, xs=rf.range_over_dim(blocks), ys=template, initial=(), body=body
            )
            attended, places = rf.merge_dims(attended, dims=[blocks, block])
            x += rf.gather(attended, indices=place, axis=places)
            x += layer.ff(layer.ff_norm(x))
        return x

    def decode(
        self, tokens: rf.Tensor, axis: rf.Dim, caches: Sequence[KVCache], memories: Sequence[AttentionMemory]
    ) -> tuple[rf.Tensor, list[rf.State]]:
        bias = cache(partial(self.decoder_distances, offset_positions(axis, caches[0].position)))
        x, states = through_decoder(self.decoder, self.words(tokens), axis, caches, memories, bias)
        x = self.decoder_norm(x)
        return x * self.output_scale if self.output_scale else x, states


def build(config: Config) -> Pretrained:
    config.architecture(["T5ForConditionalGeneration", "T5WithLMHeadModel"])
    config = KEYS.checked(config)
    generation = generation_config(config, SEARCH_KEYS, 1)
    start = generation.get("decoder_start_token_id", config.get("decoder_start_token_id", 0))
    model = T5(config)
    untie = None if model.head else model.untie
    functions, settings = text_to_text(model, generation, start)
    return Pretrained(model, functions, settings, "", _names(model.is_gated), with_one_embedding, untie)


def _names(is_gated: bool) -> dict[str, str]:
    """Map the paths of dimc's modules to the checkpoint's."""
    names = {"words": "shared", "head": "lm_head", "proj": "o", "down": "wo", "gate": "wi_0"}
    names["up"] = "wi_1" if is_gated else "wi"
    modules = {"attention": "SelfAttention", "cross": "EncDecAttention", "ff": "DenseReluDense"}
    for stack, parts in {"encoder": ["attention", "ff"], "decoder": ["attention", "cross", "ff"]}.items():
        names[f"{stack}_norm"] = f"{stack}.final_layer_norm"
        names[f"{stack}_distances"] = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        for number, part in enumerate(parts):
            names[f"{stack}.#.{part}"] = f"{stack}.block.#.layer.{number}.{modules[part]}"
            names[f"{stack}.#.{part}_norm"] = f"{stack}.block.#.layer.{number}.layer_norm"
    return names


def with_one_embedding(tensors: Tensors) -> Tensors:
    """Find the embedding among the tensors.

    Tensors that equal the embedding are saved once, under any of their names.
    """
    names = [name for name in ("shared", "encoder.embed_tokens", "decoder.embed_tokens") if f"{name}.weight" in tensors]
    names = names or ["lm_head"]
    if f"{names[0]}.weight" not in tensors:
        return tensors
    words = tensors[f"{names[0]}.weight"]
    for name in names[1:]:
        if not are_equal(tensors[f"{name}.weight"], words):
            raise DimcError(
                f"the checkpoint's {name}.weight differs from {names[0]}.weight; dimc supports one embedding"
            )
    return {"shared.weight": words, "lm_head.weight": words} | tensors
