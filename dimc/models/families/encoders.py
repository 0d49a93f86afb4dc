"""BERT and its kin: RoBERTa, XLM-R, DistilBERT and MPNet."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import dimc.frontend as rf
from dimc.models.config import Config
from dimc.models.generation import OLDER_KEYS
from dimc.models.heads import (
    FOR_ANSWERS,
    FOR_TEXTS,
    FOR_TOKENS,
    HEAD_KEYS,
    HEADS,
    TextEncoder,
    label_dim,
    text_functions,
)
from dimc.models.keys import MODEL_KEYS, Keys
from dimc.models.layers import (
    Activation,
    BlockDims,
    BucketedBias,
    EncoderBlock,
    Mlp,
    MultiHeadAttention,
    activation,
)
from dimc.models.pretrained import Pretrained

KEYS = (
    MODEL_KEYS
    | OLDER_KEYS
    | HEAD_KEYS
    | Keys(
        honoured="""
        vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads hidden_act layer_norm_eps
        max_position_embeddings type_vocab_size relative_attention_num_buckets pad_token_id
        dim hidden_dim n_layers n_heads activation
    """,
        # Sinusoidal positions are stored like learned ones. The last line is of Google's first checkpoints.
        harmless="""
        sinusoidal_pos_embds tie_weights_ embedding_size eos_token_ids
        directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head pooler_type
    """,
        refused={"position_embedding_type": ["absolute"], "is_decoder": [False], "is_causal": [False]},
    )
)
_DISTILBERT_KEYS = KEYS | Keys(
    aliases={"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}
)
_NAMES = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "segments": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
    "layers": "encoder.layer",
    "attention.q": "attention.self.query",
    "attention.k": "attention.self.key",
    "attention.v": "attention.self.value",
    "attention.proj": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "ff.up": "intermediate.dense",
    "ff.down": "output.dense",
    "ff_norm": "output.LayerNorm",
    "pooler": "pooler.dense",
    "sequence_head": "classifier",
    "token_head": "classifier",
}
_ROBERTA_NAMES = _NAMES | {"pooler": "classifier.dense", "sequence_head": "classifier.out_proj"}
_MPNET_NAMES = _ROBERTA_NAMES | {
    **{f"attention.{part}": f"attention.attn.{part}" for part in "qkv"},
    "attention.proj": "attention.attn.o",
    "attention_norm": "attention.LayerNorm",
    "distances": "encoder.relative_attention_bias",
}
_DISTILBERT_NAMES = _NAMES | {
    **{f"attention.{part}": f"attention.{part}_lin" for part in "qkv"},
    "layers": "transformer.layer",
    "attention.proj": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "ff.up": "ffn.lin1",
    "ff.down": "ffn.lin2",
    "ff_norm": "output_layer_norm",
    "pooler": "pre_classifier",
}
_DISTILBERT_OPTIONS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers",
    "hidden_act": "activation",
}
_HEADS = ("Model", "ForMaskedLM", "ForPreTraining", *HEADS)


@dataclass(frozen=True)
class _Family:
    """What sets one family of encoders apart from BERT."""

    class_name: str
    prefix: str
    names: Mapping[str, str]
    options: Mapping[str, str] = field(default_factory=dict)  # Its own names for BERT's options, where they differ.
    has_segments: bool = True
    has_distances: bool = False
    counts_from_padding: bool = False  # Whether positions go on from the padding token's id.
    pooler_activation: Activation = rf.tanh
    keys: Keys = KEYS
    eps: float | None = None  # The norms' epsilon, where the configuration has no say.

    def option(self, name: str) -> str:
        return self.options.get(name, name)


_ROBERTA = _Family("Roberta", "roberta.", _ROBERTA_NAMES, counts_from_padding=True)
FAMILIES = {
    "bert": _Family("Bert", "bert.", _NAMES),
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, class_name="XLMRoberta"),
    "mpnet": _Family("MPNet", "mpnet.", _MPNET_NAMES, has_segments=False, has_distances=True, counts_from_padding=True),
    "distilbert": _Family(
        "DistilBert",
        "distilbert.",
        _DISTILBERT_NAMES,
        _DISTILBERT_OPTIONS,
        False,
        pooler_activation=rf.relu,
        keys=_DISTILBERT_KEYS,
        eps=1e-12,
    ),
}


class Bert(TextEncoder):
    """An encoder of BERT's kind, with the head that its checkpoint's class names."""

    def __init__(self, config: Config, family: _Family, head: str, labels: rf.Dim) -> None:
        width = config.dim(family.option("hidden_size"), "width")
        hidden = config.dim(family.option("intermediate_size"), "hidden")
        dims = BlockDims.of(config, width, family.option("num_attention_heads"), hidden)
        act = activation(config, family.option("hidden_act"), "gelu")
        norm = partial(rf.LayerNorm, width, eps=family.eps or config.get("layer_norm_eps", 1e-12))
        self.family = family
        self.padding = config.get("pad_token_id", 1) if family.counts_from_padding else None
        self.words = rf.Embedding(config.dim("vocab_size", "vocab"), width)
        self.positions = rf.Embedding(config.dim("max_position_embeddings", "positions", 512), width)
        self.segments = (
            rf.Embedding(config.dim("type_vocab_size", "segments", 2), width) if family.has_segments else None
        )
        self.norm = norm()
        buckets = config.dim("relative_attention_num_buckets", "buckets", 32)
        self.distances = BucketedBias(buckets, dims.heads, 128) if family.has_distances else None
        self.layers = rf.ModuleList(
            EncoderBlock(MultiHeadAttention(dims), Mlp(dims, act), norm, is_norm_first=False)
            for _ in range(config.count(family.option("num_hidden_layers")))
        )
        self.pooler = rf.Linear(width, width) if head == FOR_TEXTS else None
        self.sequence_head = rf.Linear(width, labels) if self.pooler else None
        self.token_head = rf.Linear(width, labels) if head in (FOR_TOKENS, FOR_ANSWERS) else None
        self.longest = self.positions.in_dim.size - (0 if self.padding is None else self.padding + 1)

    def __call__(self, ids: rf.Tensor, time: rf.Dim, segments: rf.Tensor | None = None) -> rf.Tensor:
        x = self.words(ids)
        if self.segments:
            x += self.segments(rf.zeros([], sparse_dim=self.segments.in_dim) if segments is None else segments)
        position = rf.range_over_dim(time)
        if self.padding is not None:
            is_word = ids != self.padding
            position = self.padding + rf.where(is_word, rf.cumsum(is_word, spatial_dim=time), 0)
        x = self.norm(x + self.positions(rf.set_sparse_dim(position, self.positions.in_dim)))
        keys = rf.replace_dim(ids, in_dim=time)[1] if self.distances else time
        bias = self.distances(rf.range_over_dim(time), keys) if self.distances else None
        for layer in self.layers:
            x = layer(x, time, keys, bias)
        return x

    def logits(self, hidden: rf.Tensor, ids: rf.Tensor, time: rf.Dim) -> rf.Tensor:
        if self.token_head:
            return self.token_head(hidden)
        assert self.pooler
        assert self.sequence_head
        return self.sequence_head(self.family.pooler_activation(self.pooler(rf.gather(hidden, indices=0, axis=time))))


def build(config: Config) -> Pretrained:
    family = FAMILIES[config.choice("model_type", FAMILIES)]
    head = config.architecture([family.class_name + each for each in _HEADS]).removeprefix(family.class_name)
    config = family.keys.checked(config)
    if family.has_distances:  # transformers takes these values, whatever MPNet's configuration says.
        config.require("pad_token_id", 1)
        config.require("relative_attention_num_buckets", 32)
    model = Bert(config, family, head, label_dim(config, head))
    names = {**family.names, "token_head": "qa_outputs"} if head == FOR_ANSWERS else family.names
    return Pretrained(model, *text_functions(model, config, head), family.prefix, names)
