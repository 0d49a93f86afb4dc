"""Imports an encoder that has no family, from its class in transformers. No code of a checkpoint is run."""

from pathlib import Path

from dimc.errors import DimcError
from dimc.models.config import Config
from dimc.models.pretrained import Pretrained
from dimc.models.tokenizer import TokenizerFiles
from dimc.pytorch.checkpoints import audio, images, texts
from dimc.pytorch.checkpoints.network import ImportedNetwork, ImportedPretrained, quietly


def build(config: Config, tokenizer_folder: Path) -> tuple[Pretrained, TokenizerFiles | None]:
    """The model, and its tokenizer if it reads text."""
    with quietly():
        network = ImportedNetwork(config)
        main_input = network.module.main_input_name
        if all(hasattr(network.module, f"get_{each}_features") for each in ("text", "image")):
            parts = [texts.projected(network), images.functions(network)]
        elif main_input == "input_ids":
            parts = [texts.functions(network)]
        elif main_input == "pixel_values":
            parts = [images.functions(network)]
        elif main_input in ("input_values", "input_features"):
            parts = [audio.functions(network)]
        else:
            raise DimcError(f"{type(network.module).__name__} takes {main_input}, and not text, images or audio")
        exports = [each for functions, _ in parts for each in functions]
        settings = {key: value for _, own in parts for key, value in own.items()}
        tokenizer = texts.tokenizer(tokenizer_folder) if "truncation" in settings else None
    return ImportedPretrained(network, exports, settings, f"{network.module.base_model_prefix}.", {}), tokenizer
