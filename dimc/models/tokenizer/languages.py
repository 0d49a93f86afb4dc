"""Finds the languages of a translation model among its tokens."""

import re
from dataclasses import replace
from typing import Any

from dimc.models.config import Config
from dimc.models.tokenizer import added
from dimc.models.tokenizer.classes import Description

# By `language_codes`. Their tokens follow the vocabulary in this order, whether or not a file lists them.
_M2M_CODES = {
    "m2m100": """
        af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr ht
        hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps
        pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu
    """,
    "wmt21": "en ha is ja cs ru zh de",
}


def with_language_tokens(class_name: str, config: Config) -> Config:
    """Add the special tokens that a class has for its languages."""
    if class_name != "M2M100Tokenizer":
        return config
    codes = _M2M_CODES[config.choice("language_codes", _M2M_CODES, "m2m100")].split()
    others = config.options.get("extra_special_tokens") or config.get("additional_special_tokens", list[Any]())
    tokens = [*(f"__{code}__" for code in codes), *(others if isinstance(others, list) else [])]
    return replace(config, options={**config.options, "extra_special_tokens": tokens})


def languages(class_name: str, config: Config, description: Description) -> dict[str, Any]:
    """Return each code's token, the default codes, and the `place` of a language's token in a prompt.

    The source's stands "before" or "after" the text. With "target", the target's stands before it.
    """
    numbers = {each["content"]: each["id"] for each in description["added_tokens"]}
    source = config.get("src_lang", "")
    defaults = {"target": config.get("tgt_lang", "") or None}
    match class_name:
        case "MarianTokenizer":
            return {"tokens": _codes(">>(.+)<<", description["model"]["vocab"] | numbers), "place": "target"}
        case "M2M100Tokenizer":
            return defaults | {"tokens": _codes("__(.+)__", numbers), "place": "before", "source": source or "en"}
        case "NllbTokenizer":
            roles = {each["content"] for each in added.named(config).values()}
            special = [each["content"] for each in description["added_tokens"] if each["special"]]
            place = "after" if config.get("legacy_behaviour", False) else "before"
            tokens = {code: numbers[code] for code in special if code not in roles}
            return defaults | {"tokens": tokens, "place": place, "source": source or "eng_Latn"}
    return {}


def _codes(pattern: str, numbers: dict[str, int]) -> dict[str, int]:
    return {found[1]: number for token, number in numbers.items() if (found := re.fullmatch(pattern, token))}
