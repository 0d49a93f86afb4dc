"""Reads a tokenizer's pieces from whichever file a checkpoint has them in."""

import base64
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dimc.errors import DimcError
from dimc.models.config import Config, read_text
from dimc.support.extras import require_extra


@dataclass(frozen=True)
class Pieces:
    """The vocabulary of a tokenizer.

    `kind` names the model of `tokenizers`. `normalization` is SentencePiece's table of characters, in base64.
    """

    kind: str
    numbers: dict[str, int]
    merges: list[Any] = field(default_factory=list)
    scored: list[Any] = field(default_factory=list)
    normalization: str | None = None
    whole: dict[str, bool] = field(default_factory=dict)  # Those that are never split, and whether each is special.


def of(stored: Config) -> Pieces:
    """Read the pieces of a tokenizer.json. An older one does not name the kind of its model."""
    model = stored.within("model")
    normalizer = stored.within("normalizer")
    vocab = model.options.get("vocab")
    try:
        steps = normalizer.get("normalizers", [normalizer.options])
        table = next((each["precompiled_charsmap"] for each in steps if each.get("type") == "Precompiled"), None)
        if isinstance(vocab, list):
            return Pieces("Unigram", _numbered([piece for piece, _ in vocab]), scored=vocab, normalization=table)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DimcError(f"{stored.folder / stored.name} does not describe a tokenizer: {error!r}") from None
    if not isinstance(vocab, dict):
        raise model.error("vocab", "expected the tokenizer's pieces")
    kind = model.get("type", "BPE" if "merges" in model.options else "WordPiece")
    return Pieces(kind, vocab, model.get("merges", []), normalization=table)


def word_pieces(config: Config) -> Pieces | None:
    """Read the pieces of vocab.txt."""
    if not (path := config.folder / "vocab.txt").exists():
        return None
    return Pieces("WordPiece", _numbered([line.rstrip() for line in read_text(path).removesuffix("\n").split("\n")]))


def byte_pairs(config: Config) -> Pieces | None:
    """Read the pieces of vocab.json and merges.txt."""
    vocab = config.beside("vocab.json")
    if not vocab.options:
        return None
    lines = read_text(config.folder / "merges.txt").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    return Pieces("BPE", {piece: vocab.get(piece, 0) for piece in vocab.options}, merges)


def listed_pieces(config: Config) -> Pieces | None:
    """Read the pieces of a vocab.json that numbers the pieces of a SentencePiece model anew."""
    vocab = config.beside("vocab.json")
    return Pieces("WordLevel", {piece: vocab.get(piece, 0) for piece in vocab.options}) if vocab.options else None


def llama_pieces(config: Config) -> Pieces | None:
    """Read the pieces of tokenizer.model. It lists no merges: any two pieces merge into a third, the earliest first."""
    if not (pieces := _sentence_pieces(config, "tokenizer.model", "BPE")):
        return None
    numbers = pieces.numbers
    splits = ([piece[:at], piece[at:]] for piece in numbers for at in range(1, len(piece)))
    return replace(pieces, merges=[pair for pair in splits if pair[0] in numbers and pair[1] in numbers])


def t5_pieces(config: Config) -> Pieces | None:
    """Read the pieces of spiece.model, and then T5's sentinels, which count downwards."""
    if not (pieces := _sentence_pieces(config, "spiece.model", "Unigram")):
        return None
    sentinels = [[f"<extra_id_{number}>", 0.0] for number in reversed(range(config.get("extra_ids", 100)))]
    return _rescored(pieces, pieces.scored + sentinels)


def xlm_roberta_pieces(config: Config) -> Pieces | None:
    """Read the pieces of sentencepiece.bpe.model, with the special tokens where fairseq has them."""
    if not (pieces := _sentence_pieces(config, "sentencepiece.bpe.model", "Unigram")):
        return None
    first = [[token, 0.0] for token in ("<s>", "<pad>", "</s>", "<unk>")]
    return _rescored(pieces, [*first, *pieces.scored[3:], ["<mask>", 0.0]])


def _sentence_pieces(config: Config, name: str, kind: str) -> Pieces | None:
    if not (path := config.folder / name).exists():
        return None
    model = sentence_piece_model(path)
    messages = _messages()
    if not model.pieces or messages.TrainerSpec.ModelType.Name(model.trainer_spec.model_type) != kind.upper():
        raise DimcError(f"{path} is no SentencePiece model of the type {kind}, which its tokenizer_class needs")
    types = messages.ModelProto.SentencePiece
    kept = [types.CONTROL, types.USER_DEFINED] if kind == "BPE" else [types.CONTROL]
    return Pieces(
        kind,
        _numbered([each.piece for each in model.pieces]),
        scored=[[each.piece, each.score] for each in model.pieces],
        normalization=base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode() or None,
        whole={each.piece: each.type == types.CONTROL for each in model.pieces if each.type in kept},
    )


def sentence_piece_model(path: Path) -> Any:
    """Parse the file of a SentencePiece model."""
    require_extra("hf", "sentencepiece")
    from google.protobuf.message import DecodeError

    model = _messages().ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except (OSError, DecodeError) as error:
        raise DimcError(f"cannot read {path} as a SentencePiece model: {error}") from None
    return model


def _messages() -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2


def _rescored(pieces: Pieces, scored: list[Any]) -> Pieces:
    return replace(pieces, scored=scored, numbers=_numbered([piece for piece, _ in scored]))


def _numbered(pieces: list[str]) -> dict[str, int]:
    return {piece: number for number, piece in enumerate(pieces)}
