"""The text of each label of a CTC model or a transducer, as its tokenizer gives it."""

from dataclasses import replace
from typing import Any

from dimc.models.config import Config
from dimc.models.keys import Keys
from dimc.models.tokenizer import TOKENIZER_KEYS, TokenizerFiles, added, vocabulary
from dimc.models.tokenizer.vocabulary import Pieces

CTC_TOKENIZER_KEYS = TOKENIZER_KEYS | Keys(
    honoured="replace_word_delimiter_char target_lang",
    # The first is an older file's copy of the feature extractor's.
    harmless="do_normalize special_tokens_pattern",
)
_CLASSES = ("", "Wav2Vec2CTCTokenizer", "Wav2Vec2Tokenizer")
_TOKENS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "pad_token": "<pad>",
    "word_delimiter_token": "|",
}


def spelling(model: Config) -> dict[str, Any]:
    """Return a CTC model's settings for `dimc.Pipeline`: the `blank`, and each label's text or why there is none."""
    without_text = {"blank": model.get("pad_token_id", 0), "characters": {}}
    config = TokenizerFiles.beside(model).config
    name = config.get("tokenizer_class", model.get("tokenizer_class", ""))
    if name not in _CLASSES:
        return without_text | {"refusal": f"dimc does not support its tokenizer_class {name}"}
    letters = config.beside("vocab.json")
    if not letters.options:
        return without_text
    config = CTC_TOKENIZER_KEYS.checked(replace(config, options={**_TOKENS, **config.options}))
    if config.get("target_lang", ""):
        letters = letters.within(config.choice("target_lang", letters.options))
    roles = {role: token["content"] for role, token in added.named(config).items()}
    tokens = _tokens(config, letters)
    labels = range(model.count("vocab_size"))
    blank = next((label for label in labels if label in tokens and tokens[label] == roles.get("pad_token")), None)
    if blank is None:
        raise config.error("pad_token", "that is the blank, and so must be one of the model's labels")
    texts = {roles.get("word_delimiter_token"): config.get("replace_word_delimiter_char", " ")}
    named = {label: tokens.get(label, roles.get("unk_token", "")) for label in labels}
    return {
        "blank": blank,
        "characters": {label: texts.get(token, token) for label, token in named.items()},
        "lowercase": config.get("do_lower_case", False),
        "cleans_up_spaces": config.get("clean_up_tokenization_spaces", False),
    }


def piece_spelling(model: Config) -> dict[str, Any]:
    """Return each label's text from a tokenizer.json, or why there is none, as settings for `dimc.Pipeline`."""
    files = TokenizerFiles.beside(model)
    stored = files.stored
    if not stored.options:
        return {"characters": {}, "refusal": "it was compiled without its tokenizer.json"}
    decoder = stored.within("decoder")
    if decoder.get("type", "") != "Metaspace":
        return {"characters": {}, "refusal": "dimc supports only the decoder Metaspace in its tokenizer.json"}
    pieces = vocabulary.of(stored)
    space = decoder.get("replacement", "\N{LOWER ONE EIGHTH BLOCK}")
    tokens = added.tokens(TOKENIZER_KEYS.checked(files.config), stored, pieces)
    texts = {number: piece for piece, number in pieces.numbers.items()}
    texts |= {each["id"]: "" if each["special"] else each["content"] for each in tokens}
    return {"characters": {number: text.replace(space, " ") for number, text in texts.items()}}


def _tokens(config: Config, letters: Config) -> dict[int, str]:
    """Each label's token. The vocabulary comes first, then the added tokens, then special ones that have no id."""
    tokens = added.numbered(config) | {letters.get(token, 0): token for token in letters.options}
    pieces = Pieces("CTC", {token: number for number, token in tokens.items()})
    return {each["id"]: each["content"] for each in added.tokens(config, Config.of(), pieces)} | tokens
