"""The exported functions of a model that reads whole texts: it embeds them, labels them, or finds an answer in them."""

import re
from dataclasses import replace
from typing import Any

import dimc.frontend as rf
from dimc.frontend.exports.declaration import Export, Spec, export
from dimc.models import sentences
from dimc.models.config import Config
from dimc.models.keys import Keys

HEAD_KEYS = Keys(honoured="id2label num_labels problem_type sentence_transformers sbert_ce_default_activation_function")
# How the name of a checkpoint's class ends.
FOR_TEXTS = "ForSequenceClassification"
FOR_TOKENS = "ForTokenClassification"
FOR_ANSWERS = "ForQuestionAnswering"
HEADS = (FOR_TEXTS, FOR_TOKENS, FOR_ANSWERS)


class TextEncoder(rf.Module):
    """A network that gives each of at most `longest` tokens a hidden state."""

    words: rf.Embedding
    segments: rf.Embedding | None
    longest: int

    @property
    def vocabularies(self) -> tuple[rf.Dim, rf.Dim | None]:
        """The dim of the tokens, and any of the segments."""
        return self.words.in_dim, self.segments.in_dim if self.segments else None

    def __call__(self, ids: rf.Tensor, time: rf.Dim, segments: rf.Tensor | None = None) -> rf.Tensor:
        raise NotImplementedError

    def labelled(self, ids: rf.Tensor, time: rf.Dim, segments: rf.Tensor | None) -> rf.Tensor:
        """The logits of a text, or of each of its tokens."""
        return self.logits(self(ids, time, segments), ids, time)

    def logits(self, hidden: rf.Tensor, ids: rf.Tensor, time: rf.Dim) -> rf.Tensor:
        """Return the logits that the head makes of the hidden states."""
        raise NotImplementedError


def label_dim(config: Config, head: str) -> rf.Dim:
    """Return the dim of a head's labels. An answer's two labels are its start and its end."""
    return rf.Dim(2 if head == FOR_ANSWERS else len(_labels(config)), name="labels")


def text_functions(model: TextEncoder, config: Config, head: str) -> tuple[list[Export], dict[str, Any]]:
    """Return the model's functions, and its settings for `dimc.Pipeline`."""
    pool = sentences.pooling(config)
    batch = rf.Dim(name="batch")
    time = rf.Dim(name="time", over=batch, max=model.longest)
    vocab, kinds = model.vocabularies
    ids = Spec([batch, time], "int32", sparse_dim=vocab)
    segments = Spec([batch, time], "int32", sparse_dim=kinds)

    # They take their dims from their inputs, so that a training step can call them.
    @export({"ids": ids}, model=model)
    def encode(ids: rf.Tensor) -> dict[str, rf.Tensor]:
        hidden = model(rf.set_sparse_dim(ids, vocab), ids.dims[-1])
        (width,) = hidden.remaining_dims(ids.dims)
        return {"hidden": hidden.copy_transpose([*ids.dims, width]), "embedding": pool(hidden, ids.dims[-1], width)}

    @export({"ids": ids, "segments": segments}, model=model)
    def classify(ids: rf.Tensor, segments: rf.Tensor | None = None) -> dict[str, rf.Tensor]:
        segments = rf.set_sparse_dim(segments, kinds) if kinds and segments is not None else None
        return {"logits": model.labelled(rf.set_sparse_dim(ids, vocab), ids.dims[-1], segments)}

    @export({"ids": ids, "segments": segments}, model=model)
    def answer(ids: rf.Tensor, segments: rf.Tensor | None = None) -> dict[str, rf.Tensor]:
        """Each token's logits of being the answer's first and its last."""
        return {"logits": classify(ids, segments)["logits"]}

    settings = sentences.settings(config, model.longest)
    if head not in HEADS:
        return [encode], settings
    settings["segments"] = kinds.size if kinds else 1
    if head == FOR_ANSWERS:
        return [encode, answer], settings
    return [encode, classify], settings | label_settings(config, head)


def label_settings(config: Config, head: str) -> dict[str, Any]:
    """How `dimc.Pipeline` names and scores a classifier's logits."""
    labels = _labels(config)
    classifies = "tokens" if head == FOR_TOKENS else "texts"
    return {"labels": labels, "scores": _score_function(config, len(labels)), "classifies": classifies}


def with_head(config: Config, head: str) -> Config:
    """The configuration of the same network under another head."""
    classes = [re.sub(r"(For[A-Z]\w+|Model)$", head, str(each)) for each in config.get("architectures", list[str]())]
    return replace(config, options={**config.options, "architectures": classes})


def _labels(config: Config) -> list[str]:
    names: dict[str, str] = config.get("id2label", {})
    return [names.get(str(number), f"LABEL_{number}") for number in range(len(names) or config.count("num_labels", 2))]


def _score_function(config: Config, labels: int) -> str:
    if named := sentences.score_function(config):
        return named
    problem = config.get("problem_type", "")
    if problem == "regression":
        return "identity"
    return "sigmoid" if problem == "multi_label_classification" or labels == 1 else "softmax"
