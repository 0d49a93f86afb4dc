"""The labels of a dim and their special ids, which a model reads while it is built. Nothing here encodes text."""

import ast
import gzip
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dimc.errors import DimcError
from dimc.support.extras import require_extra

Label = str | int | None


class Vocabulary:
    """Stands in for RETURNN's class of that name."""

    def __init__(
        self,
        vocab_file: Any = None,
        *,
        labels: Sequence[str] | Callable[[], Sequence[str]] | None = None,
        special_symbols_via_file: Any = None,
        num_labels: int | None = None,
        **symbols: Any,
    ) -> None:
        """Read the labels. Of the other options, those that only encoding needs have no effect."""
        self.vocab_file = vocab_file and str(vocab_file)
        if labels is None:
            self.labels, self._ids = _read_labels(Path(str(vocab_file)))
        else:
            self.labels = [*(labels() if callable(labels) else labels)]
            self._ids = {label: number for number, label in enumerate(self.labels)}
        self.num_labels = len(self.labels)
        if num_labels not in (None, self.num_labels):
            raise DimcError(f"the vocabulary has {self.num_labels} labels, not num_labels={num_labels}")
        from_file = _read_dict(Path(str(special_symbols_via_file))) if special_symbols_via_file else {}

        def special(name: str) -> int | None:
            return self.to_id(from_file.get(name) if symbols.get(name) is None else symbols[name], allow_none=True)

        def named(kind: str) -> dict[str, int | None]:
            given = {**from_file.get(kind, {}), **(symbols.get(kind) or {})}
            return {name: self.to_id(label) for name, label in given.items()}

        unknown = symbols.get("unknown_label", from_file.get("unknown_label", "UNK"))
        self.unknown_label_id = self.to_id(unknown, allow_none=True)
        self.unknown_label = None if self.unknown_label_id is None else self.labels[self.unknown_label_id]
        self.bos_label_id = special("bos_label")
        self.eos_label_id = special("eos_label")
        self.pad_label_id = special("pad_label")
        self.control_symbol_ids = named("control_symbols")
        self.user_defined_symbol_ids = named("user_defined_symbols")

    @classmethod
    def create_vocab(cls, **options: Any) -> "Vocabulary":
        kind = options.pop("class", "Vocabulary")
        if kind not in KINDS:
            raise DimcError(f"dimc reads the vocabularies {', '.join(KINDS)}, not {kind}")
        return KINDS[kind](**options)

    @classmethod
    def create_vocab_from_labels(cls, labels: Sequence[str], **options: Any) -> "Vocabulary":
        return Vocabulary(labels=labels, **{"unknown_label": None} | options)

    def is_id_valid(self, idx: int) -> bool:
        return 0 <= idx < self.num_labels

    def label_to_id(self, label: str, default: Any = KeyError) -> int | None:
        if label not in self._ids and default is KeyError:
            raise KeyError(f"the vocabulary has no label {label!r}")
        return self._ids.get(label, default)

    def id_to_label(self, idx: int, default: Any = KeyError) -> str | None:
        if not self.is_id_valid(idx) and default is KeyError:
            raise KeyError(f"the vocabulary has no id {idx}")
        return self.labels[idx] if self.is_id_valid(idx) else default

    def to_id(self, label: Label, default: Any = KeyError, allow_none: bool = False) -> int | None:
        if label is None or (allow_none and label == -1):
            return None
        if isinstance(label, str):
            return self.label_to_id(label, default)
        return None if self.id_to_label(label, default) is default else label


class BytePairEncoding(Vocabulary):
    def __init__(self, vocab_file: Any, bpe_file: Any = None, **options: Any) -> None:
        super().__init__(vocab_file, **options)


class CharacterTargets(Vocabulary):
    def __init__(self, vocab_file: Any, unknown_label: Label = "@", **options: Any) -> None:
        super().__init__(vocab_file, unknown_label=unknown_label, **options)


class Utf8ByteTargets(Vocabulary):
    def __init__(self, **options: Any) -> None:
        super().__init__(labels=[*map(chr, range(256))], unknown_label=None, **options)


class SentencePieces(Vocabulary):
    def __init__(self, model_file: Any, **options: Any) -> None:
        require_extra("returnn", "sentencepiece")
        import sentencepiece

        model = sentencepiece.SentencePieceProcessor(model_file=str(model_file))
        ids = {"unknown": model.unk_id(), "bos": model.bos_id(), "eos": model.eos_id(), "pad": model.pad_id()}
        special = {f"{name}_label": number for name, number in ids.items()}
        super().__init__(labels=model.id_to_piece([*range(model.vocab_size())]), **options | special)


KINDS: Mapping[str, type[Vocabulary]] = {
    "Vocabulary": Vocabulary,
    "BytePairEncoding": BytePairEncoding,
    "SamplingBytePairEncoding": BytePairEncoding,
    "CharacterTargets": CharacterTargets,
    "Utf8ByteTargets": Utf8ByteTargets,
    "SentencePieces": SentencePieces,
}


def as_vocabulary(given: Any) -> Any:
    """Make a vocabulary of a file's name or of a dict of options. A vocabulary stays as it is."""
    if isinstance(given, Mapping):
        return Vocabulary.create_vocab(**given)
    return Vocabulary(given) if isinstance(given, str | os.PathLike) else given


def _read_labels(path: Path) -> tuple[list[str], dict[str, int]]:
    """Read a vocabulary's labels.

    A file has a label in each line, or a dict from labels to ids. Several labels may share an id.
    """
    if path.suffix == ".pkl":
        ids = pickle.loads(_contents(path))  # The config that names it is code too.
    elif (text := _text(path)).startswith("{"):
        ids = _literal(path, text)
    else:
        labels = text.splitlines()  # As in RETURNN, spaces and empty lines count.
        if not labels:
            raise DimcError(f"the vocabulary {path} is empty")
        return labels, {label: number for number, label in enumerate(labels)}
    by_id = {number: label for label, number in sorted(ids.items())}
    if missing := sorted({*range(len(by_id))} - by_id.keys()):
        raise DimcError(f"the vocabulary {path} has no label with the id {missing[0]}")
    return [by_id[number] for number in range(len(by_id))], ids


def _contents(path: Path) -> bytes:
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError) as error:
        raise DimcError(f"cannot read the vocabulary {path}: {error}") from None


def _text(path: Path) -> str:
    try:
        return _contents(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DimcError(f"cannot read the vocabulary {path} as UTF-8 text: {error}") from None


def _read_dict(path: Path) -> dict[str, Any]:
    return _literal(path, _text(path))


def _literal(path: Path, text: str) -> dict[str, Any]:
    try:
        return dict(ast.literal_eval(text))
    except (SyntaxError, ValueError, TypeError) as error:
        raise DimcError(f"cannot read {path} as a Python dict: {error}") from None
