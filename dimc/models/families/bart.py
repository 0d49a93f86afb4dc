"""BART, and the translation models that are built like it: Marian, and M2M100 with NLLB."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

import dimc.frontend as rf
from dimc.format.dtypes import Array
from dimc.frontend.core.arithmetic import broadcasting
from dimc.frontend.core.effects import require
from dimc.frontend.nn.kv_cache import KVCache
from dimc.frontend.nn.position_encodings import offset_positions
from dimc.models.config import Config
from dimc.models.families.t5 import with_one_embedding
from dimc.models.generation import OLDER_KEYS, generation_config
from dimc.models.heads import FOR_TEXTS, HEAD_KEYS, TextEncoder, label_dim, text_functions
from dimc.models.keys import MODEL_KEYS, Keys
from dimc.models.layers import (
    AttentionMemory,
    BlockDims,
    DecoderBlock,
    EncoderBlock,
    Mlp,
    MultiHeadAttention,
    activation,
    through_decoder,
)
from dimc.models.pretrained import Pretrained, Tensors
from dimc.models.seq2seq import SEARCH_KEYS, EncoderDecoder, text_to_text

_KEYS = (
    MODEL_KEYS
    | OLDER_KEYS
    | Keys(
        honoured="""
        vocab_size d_model *coder_layers *coder_attention_heads *coder_ffn_dim activation_function scale_embedding
        max_position_embeddings
    """,
        harmless="*_layerdrop init_std num_hidden_layers is_decoder force_bos_token_to_be_generated",
        refused={"tie_word_embeddings": [True], "add_bias_logits": [False]},
        aliases={"hidden_size": "d_model", "num_attention_heads": "encoder_attention_heads"},
    )
)
_NORM_LAST = {"normalize_before": [False], "add_final_layer_norm": [False]}
_BART_KEYS = Keys(
    refused={**_NORM_LAST, "normalize_embedding": [True], "static_position_embeddings": [False]}
    | {"extra_pos_embeddings": [2]}
)
_MARIAN_KEYS = Keys(
    harmless="decoder_vocab_size extra_pos_embeddings",  # The first counts only without a shared embedding.
    refused={**_NORM_LAST, "normalize_embedding": [False], "static_position_embeddings": [True]}
    | {"share_encoder_decoder_embeddings": [True]},
)
_STACKS = ("encoder", "decoder")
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
    **{stack: f"{stack}.layers" for stack in _STACKS},
    **{f"{stack}_positions": f"{stack}.embed_positions" for stack in _STACKS},
    **{f"{stack}_norm": f"{stack}.layernorm_embedding" for stack in _STACKS},
    **{f"{stack}_last_norm": f"{stack}.layer_norm" for stack in _STACKS},
}
_CLASSIFIER_NAMES = {f"network.{name}": stored for name, stored in _NAMES.items()} | {
    "dense": "classification_head.dense",
    "classifier": "classification_head.out_proj",
}


def _marian_sinusoids(rows: int, width: int) -> Array:
    angles = np.arange(rows)[:, None] / 1e4 ** (np.arange(0, width, 2) / width)
    return np.hstack([np.sin(angles), np.cos(angles[:, : width // 2])]).astype(np.float32)


def _fairseq_sinusoids(rows: int, width: int) -> Array:
    """Return fairseq's sinusoidal positions. The angles are in float32, as in training."""
    rates = np.exp(np.arange(width // 2, dtype=np.float32) * np.float32(-np.log(1e4) / (width // 2 - 1)))
    angles = np.arange(rows, dtype=np.float32)[:, None] * rates
    return np.hstack([np.sin(angles), np.cos(angles), np.zeros((rows, width % 2), np.float32)])


@dataclass(frozen=True)
class BartVariant:
    """What sets a family apart. `sinusoids` computes its table of positions, unless that is learnt."""

    architectures: Sequence[str]
    keys: Keys
    start: int = 2
    end: int = 2
    first_position: int = 0
    sinusoids: Callable[[int, int], Array] | None = None
    # M2M100 has each norm first and one after each stack, gives padding no position, and is told its language.
    is_m2m: bool = False


FAMILIES = {
    "bart": BartVariant(
        ["BartForConditionalGeneration", f"Bart{FOR_TEXTS}"], _KEYS | _BART_KEYS | HEAD_KEYS, first_position=2
    ),
    "marian": BartVariant(["MarianMTModel"], _KEYS | _MARIAN_KEYS, start=58100, end=0, sinusoids=_marian_sinusoids),
    "m2m_100": BartVariant(["M2M100ForConditionalGeneration"], _KEYS, sinusoids=_fairseq_sinusoids, is_m2m=True),
}


class LogitsBias(rf.Module):
    def __init__(self, vocab: rf.Dim) -> None:
        self.bias = rf.Parameter([vocab])


class Bart(EncoderDecoder):
    """The encoder and the decoder of BART, Marian or M2M100, as the variant says."""

    longest: int

    def __init__(self, config: Config, variant: BartVariant, *, generates: bool = True) -> None:
        """Build the network. Unless it `generates`, it has nothing that only the logits need."""
        width = config.dim("d_model", "width")
        is_m2m = variant.is_m2m
        act = activation(config, "activation_function", "relu" if is_m2m else "gelu")
        norm = partial(rf.LayerNorm, width, eps=1e-5)
        encoder_dims, decoder_dims = (
            BlockDims.of(config, width, f"{stack}_attention_heads", config.dim(f"{stack}_ffn_dim", "hidden"))
            for stack in _STACKS
        )
        self.longest = config.count("max_position_embeddings", 1024)
        self.input_scale = width.size**0.5 if config.get("scale_embedding", is_m2m) else 1.0
        self.padding = config.get("pad_token_id", 1) if is_m2m else None
        self.first_position = variant.first_position if self.padding is None else self.padding + 1
        positions = rf.Dim(self.first_position + self.longest, name="positions")
        self.words = rf.Embedding(config.dim("vocab_size", "vocab"), width)
        self.encoder_positions, self.decoder_positions = (rf.Embedding(positions, width) for _ in _STACKS)
        for table in (self.encoder_positions, self.decoder_positions) if variant.sinusoids else ():
            table.weight.trainable = False
        self.encoder_norm, self.decoder_norm = (None if variant.sinusoids else norm() for _ in _STACKS)
        self.encoder = rf.ModuleList(
            EncoderBlock(MultiHeadAttention(encoder_dims), Mlp(encoder_dims, act), norm, is_norm_first=is_m2m)
            for _ in range(config.count("encoder_layers"))
        )
        self.decoder = rf.ModuleList(
            DecoderBlock(partial(MultiHeadAttention, decoder_dims), Mlp(decoder_dims, act), norm, is_norm_first=is_m2m)
            for _ in range(config.count("decoder_layers"))
        )
        self.encoder_last_norm, self.decoder_last_norm = (norm() if is_m2m else None for _ in _STACKS)
        self.final_logits = LogitsBias(self.words.in_dim) if generates and not is_m2m else None

    @broadcasting()
    def _embedded(
        self, ids: rf.Tensor, table: rf.Embedding, position: rf.Tensor, norm: rf.LayerNorm | None
    ) -> rf.Tensor:
        placed = table(rf.set_sparse_dim(position + self.first_position, table.in_dim))
        if self.padding is not None:
            placed = rf.where(ids == self.padding, 0.0, placed)
        x = self.words(ids) * self.input_scale + placed
        return norm(x) if norm else x

    def encode(self, ids: rf.Tensor, time: rf.Dim) -> rf.Tensor:
        position = rf.range_over_dim(time)
        if self.padding is not None:
            position = rf.maximum(rf.cumsum(rf.cast(ids != self.padding, "int32"), spatial_dim=time) - 1, 0)
        x = self._embedded(ids, self.encoder_positions, position, self.encoder_norm)
        for layer in self.encoder:
            x = layer(x, time)
        return self.encoder_last_norm(x) if self.encoder_last_norm else x

    def decode(
        self, tokens: rf.Tensor, axis: rf.Dim, caches: Sequence[KVCache], memories: Sequence[AttentionMemory]
    ) -> tuple[rf.Tensor, list[rf.State]]:
        position = offset_positions(axis, caches[0].position)
        x = self._embedded(tokens, self.decoder_positions, position, self.decoder_norm)
        x, states = through_decoder(self.decoder, x, axis, caches, memories)
        return self.decoder_last_norm(x) if self.decoder_last_norm else x, states

    def logits(self, hidden: rf.Tensor) -> rf.Tensor:
        logits = super().logits(hidden)
        return logits + self.final_logits.bias if self.final_logits else logits


class BartClassifier(TextEncoder):
    """BART with a head for sequences.

    The decoder reads the text too, one token later, and the head labels its state at the last end token.
    """

    def __init__(self, config: Config, variant: BartVariant) -> None:
        self.network = Bart(config, variant, generates=False)
        self.segments = None
        self.longest = self.network.longest
        self.start = config.get("decoder_start_token_id", variant.start)
        self.end = config.get("eos_token_id", variant.end)
        width = self.words.out_dim
        self.dense = rf.Linear(width, width)
        self.classifier = rf.Linear(width, label_dim(config, FOR_TEXTS))

    @property
    def words(self) -> rf.Embedding:  # type: ignore[override]
        return self.network.words

    def __call__(self, ids: rf.Tensor, time: rf.Dim, segments: rf.Tensor | None = None) -> rf.Tensor:
        return self.network.decode_whole(rf.shift_right(ids, axis=time, pad_value=self.start), time, ids, time)

    @broadcasting()
    def logits(self, hidden: rf.Tensor, ids: rf.Tensor, time: rf.Dim) -> rf.Tensor:
        last = rf.reduce_max(rf.where(ids == self.end, rf.range_over_dim(time), -1), axis=time)
        require(last >= 0, f"BART labels a text at its end token {self.end}, and a row has none")
        return self.classifier(rf.tanh(self.dense(rf.gather(hidden, indices=last, axis=time))))


def build(config: Config) -> Pretrained:
    variant = FAMILIES[config.choice("model_type", FAMILIES)]
    architecture = config.architecture(variant.architectures)
    config = variant.keys.checked(config)
    if architecture.endswith(FOR_TEXTS):
        classifier = BartClassifier(config, variant)
        functions, settings = text_functions(classifier, config, FOR_TEXTS)
        return Pretrained(classifier, functions, settings, "model.", _NAMES | _CLASSIFIER_NAMES, with_one_embedding)
    generation = generation_config(config, SEARCH_KEYS, variant.end)
    model = Bart(config, variant)
    start = generation.get("decoder_start_token_id", config.get("decoder_start_token_id", variant.start))
    functions, settings = text_to_text(model, generation, start, takes_language=variant.is_m2m)
    return Pretrained(model, functions, settings, "model.", _NAMES, partial(_prepared, model, variant), model.untie)


def _prepared(model: Bart, variant: BartVariant, tensors: Tensors) -> Tensors:
    """Complete a checkpoint's tensors.

    A checkpoint may leave out positions that are not learnt, and the bias of the logits, which is then zero.
    """
    filled: Tensors = {}
    if variant.sinusoids:
        table = variant.sinusoids(model.encoder_positions.in_dim.size, model.words.out_dim.size)
        filled = {f"{stack}.embed_positions.weight": table for stack in _STACKS}
    bias = np.ravel(tensors.get("final_logits_bias", np.zeros(model.words.in_dim.size, "float32")))
    return filled | with_one_embedding(tensors) | {"final_logits.bias": bias}
