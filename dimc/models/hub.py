"""Finds a checkpoint's files: in a folder, or on Hugging Face as `hf:ORG/NAME[@REVISION]`."""

import os
from pathlib import Path

from dimc.errors import DimcError
from dimc.support.extras import require_extra

_SCHEME = "hf:"
VOCABULARIES = [
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
]
_SETTINGS = [
    *VOCABULARIES,
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
    "*_Normalize/config.json",
    "adapter_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "merges.txt",
    "source.spm",
    "added_tokens.json",
]
# The best format first.
_WEIGHTS = [
    ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors", "model.safetensors-*.safetensors"],
    ["pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin"],
]


def is_checkpoint(source: str | os.PathLike[str]) -> bool:
    return os.fspath(source).startswith(_SCHEME) or Path(source).is_dir()


def short_name(source: Path) -> str:
    return (
        source.resolve().name if source.is_dir() else str(source).partition("@")[0].split("/")[-1].removeprefix(_SCHEME)
    )


def fetch_settings(source: str) -> Path:
    """Fetch all of a checkpoint but its weights, and return the folder."""
    return _download(source, _SETTINGS) if source.startswith(_SCHEME) else Path(source)


def fetch_weights(source: str, folder: Path) -> Path:
    """Fetch the weights into the `folder` of the settings, and return that."""
    for patterns in _WEIGHTS if source.startswith(_SCHEME) else []:
        # The folder is named by its commit, so a branch that has moved since cannot mix two versions.
        _download(f"{source.partition('@')[0]}@{folder.name}", patterns)
        if any(any(folder.glob(pattern)) for pattern in patterns):
            break
    return folder


def fetch_adapter(source: str, folder: Path) -> Path:
    """Fetch the file of an adapter's weights into the `folder` of its settings."""
    for name in ("adapter_model.safetensors", "adapter_model.bin"):
        if source.startswith(_SCHEME):
            _download(f"{source.partition('@')[0]}@{folder.name}", [name])
        if (folder / name).exists():
            return folder / name
    raise DimcError(f"{source} has an adapter_config.json, but no adapter_model.safetensors")


def _download(source: str, patterns: list[str]) -> Path:
    """Fetch the files that match the patterns, and explain any failure."""
    require_extra("hf", "huggingface_hub")
    from huggingface_hub import errors, snapshot_download

    repository, _, revision = source.removeprefix(_SCHEME).partition("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    except errors.HFValidationError:
        raise DimcError(f"{source} is not of the form hf:ORG/NAME or hf:ORG/NAME@REVISION") from None
    except errors.GatedRepoError:
        raise DimcError(f"{repository} is gated; accept its terms on Hugging Face, and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise DimcError(f"Hugging Face has no model {repository}; if it is private, set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise DimcError(f"{repository} has no revision {revision}") from None
    except Exception as error:  # The errors of its HTTP library share no base class with its own.
        raise DimcError(f"cannot download {repository}: {error}") from None
