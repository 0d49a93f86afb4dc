"""What a checkpoint says about its text and audio, as the files that an artifact carries for `dimc.Pipeline`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dimc.errors import DimcError
from dimc.format.assets import SETTINGS, TOKENIZER
from dimc.models.config import Config

_BERT_TOKENS = {"cls_token": "[CLS]", "sep_token": "[SEP]", "unk_token": "[UNK]", "pad_token": "[PAD]"}
_BERT_TOKENS["mask_token"] = "[MASK]"


def feature_extractor(config: Config) -> Config:
    own = config.beside("preprocessor_config.json")
    return own if own.options else config.beside("processor_config.json").within("feature_extractor")


def assets(folder: Path, settings: Mapping[str, Any]) -> dict[str, bytes]:
    config = Config.read(folder, "tokenizer_config.json")
    special = _special_tokens(config)
    settings = {**settings, "special_tokens": special, "chat_template": _chat_template(config)}
    tokenizer = config.beside("tokenizer.json").options
    if "ctc" in settings:
        settings["ctc"] = settings["ctc"] | _characters(config)
    elif not tokenizer and (folder / "vocab.txt").exists() and "truncation" in settings:
        tokenizer = _word_pieces(config, _BERT_TOKENS | special)
    files = {SETTINGS: settings, TOKENIZER: tokenizer}
    return {name: json.dumps(contents, separators=(",", ":")).encode() for name, contents in files.items() if contents}


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise DimcError(f"cannot read {path} as UTF-8 text: {error}") from None


def _special_tokens(config: Config) -> dict[str, str]:
    given = {**config.beside("special_tokens_map.json").options, **config.options}
    tokens = {name: each.get("content") if isinstance(each, dict) else each for name, each in given.items()}
    return {name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)}


def _chat_template(config: Config) -> str | None:
    if (path := config.folder / "chat_template.jinja").exists():
        return _read_text(path)
    template = config.options.get("chat_template")
    if isinstance(template, list):
        return next((each.get("template") for each in template if each.get("name") == "default"), None)
    return template


def _characters(config: Config) -> dict[str, Any]:
    """The text of each of a CTC model's tokens."""
    delimiter = _special_tokens(config).get("word_delimiter_token", "|")
    is_lowercase = config.get("do_lower_case", False)
    vocabulary = config.beside("vocab.json")
    texts = {vocabulary.get(token, 0): token.lower() if is_lowercase else token for token in vocabulary.options}
    return {"characters": {number: " " if text == delimiter else text for number, text in texts.items()}}


def _word_pieces(config: Config, special: Mapping[str, str]) -> dict[str, Any]:
    """The tokenizer.json of an older BERT, which has only its list of word pieces."""
    pieces = _read_text(config.folder / "vocab.txt").removesuffix("\n").split("\n")
    numbers = {piece: number for number, piece in enumerate(pieces)}
    if missing := [special[name] for name in ("cls_token", "sep_token", "unk_token") if special[name] not in numbers]:
        raise DimcError(f"{config.folder / 'vocab.txt'} lacks {', '.join(missing)}")
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added = sorted({numbers[token] for token in special.values() if token in numbers})
    ends = {name: [special[f"{name}_token"], numbers[special[f"{name}_token"]]] for name in ("cls", "sep")}
    return {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": pieces[number], **flags} for number in added],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.options.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **ends},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": special["unk_token"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": numbers,
        },
    }
