"""What a checkpoint says about its text and audio, as the files that an artifact carries for `dimc.Pipeline`."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

from dimc.format.assets import SENTENCE_PIECES, SETTINGS, TOKENIZER
from dimc.models.config import Config, read_text
from dimc.models.tokenizer import TokenizerFiles


def feature_extractor(config: Config) -> Config:
    own = config.beside("preprocessor_config.json")
    return own if own.options else config.beside("processor_config.json").within("feature_extractor")


def assets(settings: Mapping[str, Any], tokenizer: TokenizerFiles | None) -> dict[str, bytes]:
    """Return the files that an artifact carries: its settings, and any tokenizer."""
    if not tokenizer or settings.keys() & {"ctc", "transducer"}:  # Such a model's settings hold its letters.
        return _encoded({SETTINGS: settings})
    settings = {
        **settings,
        "special_tokens": tokenizer.special_tokens,
        "chat_template": _template(tokenizer.config, "default", "chat_template.jinja"),
        "tool_template": _template(tokenizer.config, "tool_use", "additional_chat_templates/tool_use.jinja"),
    }
    description = None
    if tokenizer.refusal:
        settings["no_tokenizer"] = tokenizer.refusal
        warnings.warn(f"this model will take only token ids, since {tokenizer.refusal}", stacklevel=2)
    elif description := tokenizer.description():
        settings |= tokenizer.settings(description)
        if "segments" in settings and not tokenizer.gives_segments:
            settings["segments"] = 1
    splitter = description and tokenizer.splitter()
    return _encoded({SETTINGS: settings, TOKENIZER: description}) | ({SENTENCE_PIECES: splitter} if splitter else {})


def _encoded(files: Mapping[str, Any]) -> dict[str, bytes]:
    return {name: json.dumps(contents, separators=(",", ":")).encode() for name, contents in files.items() if contents}


def _template(config: Config, name: str, file: str) -> str | None:
    """Read the chat template of that name. A checkpoint's unnamed template counts as "default"."""
    if (path := config.folder / file).exists():
        return read_text(path)
    template = config.options.get("chat_template")
    if isinstance(template, list):
        return next((each.get("template") for each in template if each.get("name") == name), None)
    return template.get(name) if isinstance(template, dict) else template if name == "default" else None
