"""Gathers a tokenizer's added tokens, which are never split. Four of a checkpoint's files may list them."""

import itertools
from typing import Any

from dimc.models.config import Config
from dimc.models.tokenizer.vocabulary import Pieces

Token = dict[str, Any]

# In the order in which transformers numbers those that the vocabulary lacks.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def named(config: Config) -> dict[str, Token]:
    """The special tokens that have a role, such as `eos_token`."""
    given = {name: config.options.get(name) for name in [*_ROLES, *config.options] if name.endswith("_token")}
    for option in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(more := config.options.get(option), dict):
            given |= more
    return {name: _token(config, name, each, True) for name, each in given.items() if each and each is not True}


def tokens(config: Config, stored: Config, pieces: Pieces) -> list[Token]:
    """Build the `added_tokens` of a tokenizer.json. One that the vocabulary lacks gets the next free id."""
    roles = [*named(config).values()]
    special = [*roles, *_unnamed(config, pieces)]
    found = {each["content"]: each for each in _listed(config, stored, {each["content"] for each in special})}
    for token in [*special, *(_token(config, "pieces", *each) for each in pieces.whole.items())]:
        found.setdefault(token["content"], token)
    for token in roles:
        found[token["content"]]["special"] = True
    free = itertools.count(len(pieces.scored or pieces.numbers))
    return [
        each | {"id": pieces.numbers[text] if text in pieces.numbers else next(free)} for text, each in found.items()
    ]


def numbered(config: Config) -> dict[int, str]:
    """The texts of the added tokens by the ids that the files give them."""
    if "added_tokens_decoder" in config.options:
        return {number: token["content"] for number, token in _by_number(config).items()}
    older = config.beside("added_tokens.json")
    return {older.get(text, 0): text for text in older.options}


def _by_number(config: Config) -> dict[int, Token]:
    decoder = config.get("added_tokens_decoder", dict[str, Any]())
    if not all(map(str.isdecimal, decoder)):
        raise config.error("added_tokens_decoder", "expected token ids as its keys")
    return {int(each): _token(config, "added_tokens_decoder", decoder[each]) for each in sorted(decoder, key=int)}


def _listed(config: Config, stored: Config, special: set[str]) -> list[Token]:
    """Return the added tokens that the files give an id, in that order."""
    own = [_token(stored, "added_tokens", each) for each in stored.get("added_tokens", list[Any]())]
    if "added_tokens_decoder" in config.options:
        return [*own, *_by_number(config).values()]
    older = config.beside("added_tokens.json")
    texts = sorted(older.options.keys() - {each["content"] for each in own}, key=lambda text: older.get(text, 0))
    return own + [_token(older, text, text, text in special) for text in texts]


def _unnamed(config: Config, pieces: Pieces) -> list[Token]:
    extra = config.options.get("extra_special_tokens")
    option = "extra_special_tokens" if extra and isinstance(extra, list) else "additional_special_tokens"
    sentinels = [f"<extra_id_{number}>" for number in range(config.get("extra_ids", 0))]
    given = config.get(option, list[Any]()) + [each for each in sentinels if each in pieces.numbers]
    return [_token(config, option, each, True) for each in given]


def _token(config: Config, option: str, given: object, is_special: bool = False) -> Token:
    """Read one added token. A file has a token as its text, or as an object with its flags."""
    fields = given if isinstance(given, dict) else {"content": given}
    if not isinstance(fields.get("content"), str):
        raise config.error(option, 'expected a token\'s text, or an object with its "content"')
    is_special = is_special or bool(fields.get("special"))
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not is_special}
    flags = {flag: bool(fields.get(flag, default)) for flag, default in flags.items()}
    return {"content": fields["content"], **flags, "special": is_special}
