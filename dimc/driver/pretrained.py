"""Opens a Hugging Face checkpoint, to be compiled as it is or to be a part of a user's model."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dimc import models
from dimc.driver.checkpoints import as_weight, read_checkpoint
from dimc.driver.matching import match_weights
from dimc.errors import DimcError, suggest
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.exports.declaration import Export, name_parameters
from dimc.frontend.nn.module import Module, modules_in
from dimc.models import hub
from dimc.models.adapters import LoraAdapter, is_adapter
from dimc.models.config import Config, NoFamilyError
from dimc.models.heads import FOR_TEXTS, FOR_TOKENS, with_head
from dimc.models.preprocessing import assets
from dimc.models.pretrained import Pretrained, Tensors
from dimc.models.tokenizer import TokenizerFiles

# How the name of an encoder's class ends.
_ENCODER = re.compile(
    r"(?<!Head)Model(WithProjection)?$|For(\w+Classification|QuestionAnswering|CTC|Masked|PreTraining)"
)


class OpenCheckpoint:
    """A checkpoint's model and assets. With `labels`, the model has a head for those, which may be new."""

    def __init__(self, name: str, labels: Sequence[str] | None = None, head: str = FOR_TEXTS) -> None:
        folder = hub.fetch_settings(name)
        self._adapter = LoraAdapter.read(name, folder, _tensors) if is_adapter(folder) else None
        self._name = self._adapter.base if self._adapter else name
        self._folder = hub.fetch_settings(self._name) if self._adapter else folder
        self._has_new_head = labels is not None
        config = models.read_config(self._folder)
        config = self._adapter.configured(config) if self._adapter else config
        if labels is not None:
            options = {key: each for key, each in config.options.items() if key not in ("num_labels", "label2id")}
            options["id2label"] = {str(number): each for number, each in enumerate(labels)}
            config = with_head(replace(config, options=options), head)
        beside_tokenizer = replace(config, folder=folder) if self._adapter and self._adapter.has_tokenizer else config
        tokenizer: TokenizerFiles | None
        try:
            self.pretrained = models.from_config(config)
            tokenizer = TokenizerFiles.beside(beside_tokenizer)
        except NoFamilyError as error:
            self.pretrained, tokenizer = _imported(config, beside_tokenizer.folder, error)
        self.assets = assets(self.pretrained.settings, tokenizer)

    def weights(self, path: str | None = None) -> Tensors:
        """The parameters' values, from the checkpoint's own tensors or from those of a file."""
        tensors = _tensors(Path(path) if path else hub.fetch_weights(self._name, self._folder))
        tensors = self._adapter.merged(tensors, self.pretrained) if self._adapter else tensors
        return self.pretrained.weights(tensors, has_new_head=self._has_new_head)


def _imported(config: Config, tokenizer_folder: Path, error: NoFamilyError) -> tuple[Pretrained, TokenizerFiles | None]:
    """Import an encoder that has no family from transformers. For any other model, raise the `error`."""
    if not all(_ENCODER.search(str(each)) for each in config.get("architectures", list[str]())):
        raise error from None
    if not find_spec("transformers") or not find_spec("torch"):
        raise DimcError(f"{error}. It can import other encoders if you install dimc[transformers]") from None
    from dimc.pytorch import checkpoints

    try:
        return checkpoints.build(config, tokenizer_folder)
    except DimcError as cause:
        raise DimcError(f"{error}. Importing it from transformers failed: {cause}") from None


def _tensors(path: Path) -> Tensors:
    return {key: as_weight(tensor) for key, tensor in read_checkpoint(path).items()}


class Checkpoint(Module):
    """A Hugging Face checkpoint as a trainable module, whose parameters begin with the checkpoint's weights.

    `source` is `hf:ORG/NAME[@REVISION]` or a folder. `labels` gives it a head that classifies, each token if
    `per_token`. `exports` are the functions that compiling the source would give. Each is also a method, which another
    export can call. An artifact whose model holds this module carries the tokenizer, for `dimc.Pipeline`.
    """

    def __init__(
        self, source: str | os.PathLike[str], *, labels: Sequence[str] | None = None, per_token: bool = False
    ) -> None:
        if not hub.is_checkpoint(source):
            raise DimcError(f"{source} is neither of the form hf:ORG/NAME nor a folder")
        is_listed = isinstance(labels, list | tuple) and all(isinstance(each, str) for each in labels)
        if (labels is not None or per_token) and not (labels and is_listed and len({*labels}) == len(labels)):
            raise DimcError(f"labels are a list of different names, not {labels!r}")
        opened = OpenCheckpoint(os.fspath(source), labels, FOR_TOKENS if per_token else FOR_TEXTS)
        weights = opened.weights()
        self.network = opened.pretrained.model
        self.exports = [*opened.pretrained.exports]
        self._assets = opened.assets
        paths = {each: names for each, names in name_parameters(self.exports).items() if names[0] in weights}
        values = match_weights(weights, paths)
        for parameter, names in paths.items():
            parameter.initial = values[names[0]]
            parameter.non_critical_for_restore = True  # A saved state lacks what training has not used.
        for each in self.exports:
            each.model = self

    def __getattr__(self, name: str) -> Export:
        functions = {each.name: each for each in vars(self).get("exports", ())}
        if name not in functions:
            raise AttributeError(f"this checkpoint has no function {name}{suggest(name, functions)}")
        function: Export = functions[name]
        return function

    def next_token_logits(self, tokens: Tensor, source: Tensor | None = None) -> Tensor:
        """The logits of the token after each of these [batch, time]. A model with an encoder reads `source`."""
        if not hasattr(self.network, "next_token_logits"):
            raise DimcError(
                f"this checkpoint has no decoder to train; it has {', '.join(each.name for each in self.exports)}"
            )
        logits: Tensor = self.network.next_token_logits(tokens, source)
        return logits


def assets_of(exports: Sequence[Export]) -> Mapping[str, Any]:
    """The assets of the checkpoint that is a part of the exports' models. Two that differ leave none."""
    found = [part._assets for each in exports for part in modules_in(each.model) if isinstance(part, Checkpoint)]
    return found[0] if found and all(each == found[0] for each in found) else {}
