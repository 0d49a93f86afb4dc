"""A LoRA adapter as PEFT saves it, which is merged into the weights of its base."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.models import hub
from dimc.models.config import Config
from dimc.models.heads import FOR_ANSWERS, FOR_TEXTS, FOR_TOKENS, with_head
from dimc.models.keys import Keys
from dimc.models.pretrained import Pretrained, Tensors
from dimc.support.lazy_weights import LazyWeight, Weight

_CONFIG = "adapter_config.json"
_VARIANTS = """
    use_dora use_qalora use_bdlora lora_bias ensure_weight_tying alora_invocation_tokens layer_replication
    target_parameters trainable_token_indices megatron_config arrow_config kasa_config monteclora_config velora_config
"""
ADAPTER_KEYS = Keys(
    honoured="peft_type base_model_name_or_path revision task_type lora_alpha alpha_pattern use_rslora",
    # The tensors show which modules are adapted, and with what rank.
    harmless="""
        r rank_pattern target_modules exclude_modules modules_to_save layers_to_transform layers_pattern bias
        fan_in_fan_out lora_dropout inference_mode auto_mapping peft_version megatron_core qalora_group_size
        runtime_config loftq_config eva_config corda_config astra_config lora_ga_config
    """,
    refused={
        **{key: [False, [], {}] for key in _VARIANTS.split()},
        # The other initialisations also change the base's weights.
        "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
    },
)
_HEADS = {"SEQ_CLS": FOR_TEXTS, "TOKEN_CLS": FOR_TOKENS, "QUESTION_ANS": FOR_ANSWERS}
_HEAD_WEIGHTS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


def is_adapter(folder: Path) -> bool:
    return (folder / _CONFIG).exists() and not (folder / "config.json").exists()


@dataclass(frozen=True)
class LoraAdapter:
    """A LoRA adapter that PEFT saved. `tensors` have the names of the base's modules."""

    config: Config
    tensors: Tensors

    @classmethod
    def read(cls, source: str, folder: Path, read_tensors: Callable[[Path], Tensors]) -> "LoraAdapter":
        config = Config.read(folder, _CONFIG)
        config.choice("peft_type", ["LORA"])
        ADAPTER_KEYS.checked(config)
        stored = read_tensors(hub.fetch_adapter(source, folder))
        return cls(config, {name.removeprefix("base_model.model."): each for name, each in stored.items()})

    @property
    def base(self) -> str:
        """The base model, as a folder or as `hf:ORG/NAME[@REVISION]`."""
        name = self.config.get("base_model_name_or_path", "")
        if name and Path(name).is_dir():
            return name
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise self.config.error("base_model_name_or_path", "expected a folder, or a model's name on Hugging Face")
        return f"hf:{name}@{self.config.get('revision', '')}".removesuffix("@")

    @property
    def has_tokenizer(self) -> bool:
        return any((self.config.folder / name).exists() for name in hub.VOCABULARIES)

    def configured(self, base: Config) -> Config:
        """The base's configuration, with any head that was trained along with the adapter."""
        head = _HEADS.get(self.config.get("task_type", ""))
        if not head:
            return base
        options = {**with_head(base, head).options}
        for labels in (self.tensors[name].shape[0] for name in _HEAD_WEIGHTS if name in self.tensors):
            if labels != len(base.get("id2label", {})):
                options |= {"id2label": None, "num_labels": labels}
        return replace(base, options=options)

    def merged(self, checkpoint: Tensors, base: Pretrained) -> Tensors:
        """Merge an adapter into its base's tensors.

        Modules that it stores whole replace the base's. A sum is computed only when it is needed.
        """
        tensors = {name.removeprefix(base.prefix): each for name, each in checkpoint.items()}
        whole = {name.removeprefix(base.prefix): each for name, each in self.tensors.items() if ".lora_" not in name}
        # A `base_layer` is the base's own tensor, and so stays tied. Any other is a copy that was trained.
        tensors |= {name.replace(".base_layer.", "."): whole.pop(name) for name in [*whole] if ".base_layer." in name}
        if base.untie:  # Adapting one of a tied pair leaves the other as it is.
            words, head = (f"{base.names[each]}.weight" for each in ("words", "head"))
            if words in tensors:
                tensors.setdefault(head, tensors[words])
        tensors |= whole
        for module in dict.fromkeys(name.partition(".lora_")[0] for name in self.tensors if ".lora_" in name):
            name = f"{module.removeprefix(base.prefix)}.weight"
            if name not in tensors:
                raise DimcError(f"the adapter changes {module}, which its base {self.base} lacks")
            tensors[name] = self._adapted(module, tensors[name])
        return {base.prefix + name: each for name, each in tensors.items()}

    def _adapted(self, module: str, weight: Weight) -> Weight:
        is_embedding = f"{module}.lora_embedding_A" in self.tensors
        names = [f"{module}.lora_embedding_{part}" if is_embedding else f"{module}.lora_{part}.weight" for part in "AB"]
        if not all(name in self.tensors and len(self.tensors[name].shape) == 2 for name in names):
            raise DimcError(f"the adapter lacks the matrices {' and '.join(names)}")
        down, up = (self.tensors[name] for name in names)
        rank = down.shape[0]
        scale = self._alpha(module) / (math.sqrt(rank) if self.config.get("use_rslora", False) else rank)
        # Embeddings and GPT-2's layers store their weights as [in, out].
        left, right = (down.T, up.T) if is_embedding or ".c_" in module else (up, down)
        if weight.shape != (left.shape[0], right.shape[1]) or up.shape[1] != rank:
            raise DimcError(f"the adapter's {module} does not fit the shape {weight.shape} in its base {self.base}")
        return LazyWeight(weight.shape, np.dtype("float32"), partial(_sum, weight, scale, left, right))

    def _alpha(self, module: str) -> float:
        patterns = self.config.within("alpha_pattern")
        try:
            pattern = next((each for each in patterns.options if re.fullmatch(rf"(.*\.)?({each})", module)), "")
        except re.error as error:
            raise self.config.error("alpha_pattern", f"a key is no regular expression: {error}") from None
        return patterns.get(pattern, self.config.get("lora_alpha", 8.0))


def _sum(weight: Weight, scale: float, left: Weight, right: Weight) -> Array:
    total: Array = np.asarray(weight, "float32") + scale * np.asarray(left, "float32") @ np.asarray(right, "float32")
    return total
