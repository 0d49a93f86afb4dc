"""The table that sorts every key of a checkpoint's file, so that none is passed over in silence."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Self

from dimc.models.config import Config


@dataclass(frozen=True)
class Keys:
    """The keys of one file. `honoured` and `harmless` hold names between white space, in which a * matches anything.

    dimc reads the `honoured` keys, and the `harmless` ones cannot change a result. A key of `refused` is an error,
    unless it is null or has one of its listed values. `aliases` gives the usual name of a key that has two.
    """

    honoured: str = ""
    harmless: str = ""
    refused: Mapping[str, Sequence[object]] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)

    def __or__(self, other: Self) -> "Keys":
        """Join two tables. What either honours is not refused."""
        honoured = f"{self.honoured} {other.honoured}"
        refused = {
            key: values for key, values in {**self.refused, **other.refused}.items() if not _is_in(key, honoured)
        }
        return Keys(honoured, f"{self.harmless} {other.harmless}", refused, {**self.aliases, **other.aliases})

    def __contains__(self, key: str) -> bool:
        return key in self.refused or key in self.aliases or _is_in(key, f"{self.honoured} {self.harmless}")

    def checked(self, config: Config) -> Config:
        """Check a file's keys, and return its options under their usual names.

        A key that the table lacks gets a warning. transformers does not read it either, but a later version may.
        """
        self.require_neutral(config)
        if unknown := [key for key in config.options if key not in self]:
            warnings.warn(f"dimc does not know {', '.join(unknown)} in {config.name}, and ignores it", stacklevel=2)
        renamed = {usual: config.options[key] for key, usual in self.aliases.items() if key in config.options}
        return replace(config, options={**config.options, **renamed})

    def require_neutral(self, config: Config) -> None:
        """Raise for the first key that is refused."""
        for key, neutral in self.refused.items():
            if config.options.get(key) not in (None, *neutral):
                supported = " or ".join(map(json.dumps, neutral)) or "only checkpoints without it"
                raise config.error(key, f"dimc supports {supported}")


def _is_in(key: str, names: str) -> bool:
    return any(fnmatchcase(key, name) for name in names.split())


# What the config.json of any family may hold. A family adds its own.
MODEL_KEYS = Keys(
    honoured="model_type architectures auto_map quantization_config tokenizer_class",
    harmless="""
        _* *_version *dropout* *_pdrop initializer_* dtype torch_dtype torchscript use_bfloat16 tf_legacy_loss use_cache
        output_* return_dict chunk_size_feed_forward gradient_checkpointing attn_implementation is_encoder_decoder
        id2label label2id num_labels problem_type finetuning_task task_specific_params prefix name_or_path
        bos_token_id eos_token_id pad_token_id sep_token_id tie_word_embeddings transformers.js_config unsloth_*
    """,
    refused={
        "add_cross_attention": [False],
        "cross_attention_hidden_size": [],
        "per_layer_config": [{}],
        "pruned_heads": [{}],
        "tie_encoder_decoder": [False],
        "transformers_weights": ["model.safetensors", "model.safetensors.index.json"],
    },
)
