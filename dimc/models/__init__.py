"""Model families, built from the files of a Hugging Face checkpoint. No code of a checkpoint is run."""

from collections.abc import Callable
from pathlib import Path

from dimc.errors import DimcError
from dimc.models.config import Config, NoFamilyError
from dimc.models.families import bart, encoders, gpt2, llama, modernbert, parakeet, t5, wav2vec2, whisper
from dimc.models.pretrained import Pretrained

# By the `model_type` of config.json.
_FAMILIES: dict[str, Callable[[Config], Pretrained]] = {
    **dict.fromkeys(encoders.FAMILIES, encoders.build),
    **dict.fromkeys(llama.FAMILIES, llama.build),
    **dict.fromkeys(bart.FAMILIES, bart.build),
    **dict.fromkeys(parakeet.FAMILIES, parakeet.build),
    "gpt2": gpt2.build,
    "modernbert": modernbert.build,
    "t5": t5.build,
    "wav2vec2": wav2vec2.build,
    "whisper": whisper.build,
}


def read_config(folder: Path) -> Config:
    """A checkpoint's config.json, unless it asks for something that no model of dimc's can do."""
    if not (folder / "config.json").is_file():
        raise DimcError(f"{folder} has no config.json, so it is no Hugging Face checkpoint")
    config = Config.read(folder, "config.json")
    config.refuse("auto_map", "it names code of the checkpoint's own, which dimc does not run")
    config.refuse("quantization_config", "take the unquantised checkpoint, and --quantize=int8 to make it small")
    config.refuse("pruned_heads")
    if (folder / "adapter_config.json").exists():
        raise DimcError(
            f"{folder} has both a config.json and an adapter_config.json; keep an adapter in a folder of its own"
        )
    return config


def build(folder: Path) -> Pretrained:
    """Build the model of the checkpoint in a folder."""
    return from_config(read_config(folder))


def from_config(config: Config) -> Pretrained:
    """Build the model of the config's family. If it has none, that is a `NoFamilyError`."""
    try:
        family = config.choice("model_type", _FAMILIES)
    except DimcError as error:
        raise NoFamilyError(error.message) from None
    return _FAMILIES[family](config)
