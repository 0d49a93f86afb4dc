"""T5 and Flan-T5."""

from functools import partial
from typing import Any

import dimc.frontend as rf
from dimc.frontend.exports.declaration import Spec, export
from dimc.models.config import Config
from dimc.models.generation import generation_config
from dimc.models.layers import (
    ACTIVATIONS,
    BlockDims,
    BucketedBias,
    DecoderBlock,
    EncoderBlock,
    Mlp,
    MultiHeadAttention,
)
from dimc.models.pretrained import Pretrained, Tensors

_BEAM = 4
_FEED_FORWARDS = {name: (act, False) for name, act in ACTIVATIONS.items()}
_FEED_FORWARDS |= {f"gated-{name}": (act, True) for name, act in ACTIVATIONS.items()}
_FEED_FORWARDS["gated-gelu"] = (rf.gelu_tanh, True)


class T5(rf.Module):
    def __init__(self, config: Config) -> None:
        width = config.dim("d_model", "width")
        heads = config.dim("num_heads", "heads")
        dims = BlockDims(width, heads, config.dim("d_kv", "head"), config.dim("d_ff", "hidden"))
        act, self.is_gated = _FEED_FORWARDS[config.choice("feed_forward_proj", _FEED_FORWARDS, "relu")]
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
        is_tied = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
        self.head = None if is_tied else rf.Linear(width, self.words.in_dim, with_bias=False)

    def encode(self, ids: rf.Tensor, time: rf.Dim) -> list[rf.State]:
        """What each layer of the decoder attends to."""
        _, keys = rf.replace_dim(ids, in_dim=time)
        bias = self.encoder_distances(rf.range_over_dim(time), keys)
        x = self.words(ids)
        for layer in self.encoder:
            x = layer(x, time, keys, bias)
        x = self.encoder_norm(x)
        return [layer.cross.memory(x, time) for layer in self.decoder]

    def step(
        self, encoded: list[rf.State], token: rf.Tensor, caches: list[rf.State]
    ) -> tuple[rf.Tensor, list[rf.State]]:
        bias = self.decoder_distances(caches[0].axis.get_size_tensor(), caches[0].axis + 1)
        x = self.words(token)
        following = []
        for layer, earlier, memory in zip(self.decoder, caches, encoded, strict=True):
            x, cache = layer(x, earlier, memory, bias)
            following.append(cache)
        x = self.decoder_norm(x)
        width = self.words.out_dim
        return self.head(x) if self.head else rf.matmul(
            x * width.size**-0.5, self.words.weight, reduce=width
        ), following


def build(config: Config) -> Pretrained:
    config.architecture(["T5ForConditionalGeneration", "T5WithLMHeadModel"])
    generation = generation_config(config)
    start = generation.get("decoder_start_token_id", config.get("decoder_start_token_id", 0))
    end = generation.tokens("eos_token_id")
    length_penalty = generation.get("length_penalty", 1.0)
    model = T5(config)
    batch = rf.Dim(name="batch")
    time = rf.Dim(name="time", over=batch)
    vocab = model.words.in_dim
    beam = rf.Dim(_BEAM, name="beam")
    specs = {"prompt": Spec([batch, time], "int32", sparse_dim=vocab), "max_new_tokens": Spec([], "int32")}

    def search(prompt: rf.Tensor, max_new_tokens: rf.Tensor) -> dict[str, Any]:
        history = rf.Dim(0, name="history")
        return {
            "step": partial(model.step, model.encode(prompt, time)),
            "first": rf.full(dims=[batch], fill_value=start, sparse_dim=vocab),
            "state": [layer.attention.empty_cache(batch, history) for layer in model.decoder],
            "end": end,
            "max_steps": max_new_tokens,
            "keep_end": True,
        }

    @export(specs, model=model)
    def generate(prompt: rf.Tensor, max_new_tokens: rf.Tensor) -> dict[str, rf.Tensor]:
        return {"tokens": rf.search.greedy(**search(prompt, max_new_tokens))[0]}

    @export(specs, model=model)
    def generate_beam(prompt: rf.Tensor, max_new_tokens: rf.Tensor) -> dict[str, rf.Tensor]:
        arguments = search(prompt, max_new_tokens)
        tokens, scores, _ = rf.search.beam_search(**arguments, beam=beam, length_exponent=length_penalty)
        return {"tokens": rf.gather(tokens, indices=0, axis=beam), "score": rf.gather(scores, indices=0, axis=beam)}

    return Pretrained(model, [generate, generate_beam], {}, "", _names(model.is_gated), _with_head)


def _names(is_gated: bool) -> dict[str, str]:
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


def _with_head(tensors: Tensors) -> Tensors:
    """A head that equals the embedding is not saved."""
    return {"lm_head.weight": tensors["shared.weight"]} | tensors if "shared.weight" in tensors else tensors
