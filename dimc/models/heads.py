"""The exported functions of a model that reads whole texts: it embeds them, labels them, or finds an answer in them."""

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

    def __call__(self, ids: rf.Tensor, time: rf.Dim, segments: rf.Tensor | None = None) -> rf.Tensor:
        raise NotImplementedError

    def logits(self, hidden: rf.Tensor, ids: rf.Tensor, time: rf.Dim) -> rf.Tensor:
        """What its head makes of the hidden states."""
        raise NotImplementedError


def label_dim(config: Config, head: str) -> rf.Dim:
    """An answer's two labels are its start and its end."""
    return rf.Dim(2 if head == FOR_ANSWERS else len(_labels(config)), name="labels")


def text_functions(model: TextEncoder, config: Config, head: str) -> tuple[list[Export], dict[str, Any]]:
    """Its functions, and its settings for `dimc.Pipeline`."""
    pool = sentences.pooling(config)
    batch = rf.Dim(name="batch")
    time = rf.Dim(name="time", over=batch, max=model.longest)
    width = model.words.out_dim
    ids = Spec([batch, time], "int32", sparse_dim=model.words.in_dim)
    segments = Spec([batch, time], "int32", sparse_dim=model.segments.in_dim if model.segments else None)

    @export({"ids": ids}, model=model)
    def encode(ids: rf.Tensor) -> dict[str, rf.Tensor]:
        hidden = model(ids, time).copy_transpose([batch, time, width])
        return {"hidden": hidden, "embedding": pool(hidden, time, width)}

    @export({"ids": ids, "segments": segments}, model=model)
    def classify(ids: rf.Tensor, segments: rf.Tensor) -> dict[str, rf.Tensor]:
        return {"logits": model.logits(model(ids, time, segments), ids, time)}

    @export({"ids": ids, "segments": segments}, model=model)
    def answer(ids: rf.Tensor, segments: rf.Tensor) -> dict[str, rf.Tensor]:
        """Each token's logits of being the answer's first and its last."""
        return {"logits": model.logits(model(ids, time, segments), ids, time)}

    settings = sentences.settings(config, model.longest)
    if head not in HEADS:
        return [encode], settings
    settings["segments"] = model.segments.in_dim.size if model.segments else 1
    if head == FOR_ANSWERS:
        return [encode, answer], settings
    labels = _labels(config)
    settings |= {"labels": labels, "scores": _score_function(config, len(labels))}
    return [encode, classify], settings | {"classifies": "tokens" if head == FOR_TOKENS else "texts"}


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
