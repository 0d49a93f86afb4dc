"""Whisper's encoder and decoder."""

from functools import partial

import dimc.frontend as rf
from dimc.frontend.nn.kv_cache import GrowingKVCache, KVCache
from dimc.models.config import Config
from dimc.models.families.whisper.features import LogMel
from dimc.models.layers import (
    BlockDims,
    DecoderBlock,
    EncoderBlock,
    Mlp,
    MultiHeadAttention,
    activation,
    through_decoder,
)

NAMES = {
    "conv1": "encoder.conv1",
    "conv2": "encoder.conv2",
    "words": "decoder.embed_tokens",
    "head": "proj_out",
    **{stack: f"{stack}.layers" for stack in ("encoder", "decoder")},
    **{f"{stack}_positions": f"{stack}.embed_positions" for stack in ("encoder", "decoder")},
    **{f"{stack}_norm": f"{stack}.layer_norm" for stack in ("encoder", "decoder")},
    **{part: f"{part}_proj" for part in "qkv"},
    "proj": "out_proj",
    "attention": "self_attn",
    "attention_norm": "self_attn_layer_norm",
    "cross": "encoder_attn",
    "cross_norm": "encoder_attn_layer_norm",
    "ff.up": "fc1",
    "ff.down": "fc2",
    "ff_norm": "final_layer_norm",
}


class Whisper(rf.Module):
    """Whisper's network: a log-mel front end, an encoder over one window, and a decoder that attends to it."""

    def __init__(self, config: Config) -> None:
        width = config.dim("d_model", "width")
        act = activation(config, "activation_function", "gelu")
        norm = partial(rf.LayerNorm, width, eps=1e-5)
        self.frames = config.dim("max_source_positions", "frames", 1500)
        self.features = LogMel(config, 2 * self.frames.size)
        self.conv1 = rf.Conv1d(self.features.mels, width, 3, padding=1)
        self.conv2 = rf.Conv1d(width, width, 3, padding=1, strides=2)

        dims = BlockDims.of(config, width, "encoder_attention_heads", config.dim("encoder_ffn_dim", "hidden"))
        self.encoder_positions = rf.Embedding(self.frames, width)
        self.encoder = rf.ModuleList(
            EncoderBlock(MultiHeadAttention(dims), Mlp(dims, act), norm, is_norm_first=True)
            for _ in range(config.count("encoder_layers"))
        )
        self.encoder_norm = norm()

        dims = BlockDims.of(config, width, "decoder_attention_heads", config.dim("decoder_ffn_dim", "hidden"))
        self.words = rf.Embedding(config.dim("vocab_size", "vocab"), width)
        self.decoder_positions = rf.Embedding(config.dim("max_target_positions", "positions", 448), width)
        self.decoder = rf.ModuleList(
            DecoderBlock(partial(MultiHeadAttention, dims), Mlp(dims, act), norm)
            for _ in range(config.count("decoder_layers"))
        )
        self.decoder_norm = norm()
        self.head: rf.Linear | None = None
        if not config.get("tie_word_embeddings", True):
            self.untie()

    def untie(self) -> None:
        """Give the model an output layer of its own, in place of the tied embedding."""
        self.head = rf.Linear(self.words.out_dim, self.words.in_dim, with_bias=False)

    def encode(self, features: rf.Tensor, time: rf.Dim) -> rf.Tensor:
        x, time = self.conv1(features, in_spatial_dim=time)
        x, _ = self.conv2(rf.gelu(x), in_spatial_dim=time, out_spatial_dim=self.frames)
        x = rf.gelu(x) + self.encoder_positions.weight
        for layer in self.encoder:
            x = layer(x, self.frames)
        return self.encoder_norm(x)

    def memories(self, encoded: rf.Tensor) -> list[rf.State]:
        """What each layer of the decoder attends to."""
        return [layer.cross.memory(encoded, self.frames) for layer in self.decoder]

    def prefill(self, memories: list[rf.State], tokens: rf.Tensor, axis: rf.Dim) -> list[rf.State]:
        """Run the decoder over whole texts. Return each layer's KV `cache`, and its cross-attention's `queries`."""
        positions = rf.set_sparse_dim(rf.range_over_dim(axis), self.decoder_positions.in_dim)
        x = self.words(rf.set_sparse_dim(tokens, self.words.in_dim)) + self.decoder_positions(positions)
        layers = []
        for layer, memory in zip(self.decoder, memories, strict=True):
            x, cache = layer.attend(x, axis, KVCache())
            layers.append(rf.State(cache=cache, queries=layer.cross.queries(layer.cross_norm(x))))
            x = layer.after_self_attention(x, memory)
        return layers

    def step(
        self, memories: list[rf.State], token: rf.Tensor, caches: list[rf.State]
    ) -> tuple[rf.Tensor, list[rf.State]]:
        position = rf.set_sparse_dim(caches[0].accum_axis.get_size_tensor(), self.decoder_positions.in_dim)
        x = self.words(token) + self.decoder_positions(position)
        x, following = through_decoder(self.decoder, x, rf.single_step_dim, [*map(GrowingKVCache, caches)], memories)
        x = self.decoder_norm(x)
        return self.head(x) if self.head else rf.matmul(x, self.words.weight, reduce=self.words.out_dim), following
