"""The functions and the tokenizer of an imported model that reads text."""

import inspect
import json
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

import dimc.frontend as rf
from dimc.frontend.exports.declaration import Spec, export
from dimc.models import hub, sentences
from dimc.models.config import Config
from dimc.models.heads import FOR_ANSWERS, TextEncoder, text_functions
from dimc.models.tokenizer import TokenizerFiles
from dimc.pytorch.checkpoints.network import Functions, ImportedNetwork, Outputs

_EXAMPLE_TOKENS = 7
_USUAL_LONGEST = 512  # For a model whose positions are relative.


class ImportedEncoder(TextEncoder):
    """A text encoder that was imported from transformers."""

    def __init__(self, network: ImportedNetwork) -> None:
        config = network.module.config
        takes_segments = "token_type_ids" in inspect.signature(network.module.forward).parameters
        kinds = getattr(config, "type_vocab_size", 0) if takes_segments else 0
        self._vocabularies = rf.Dim(config.vocab_size, name="vocab"), rf.Dim(kinds, name="segments") if kinds else None
        self.longest = _longest(network.module, config)

        def call(input_ids: torch.Tensor, **segments: torch.Tensor) -> Outputs:
            for each in segments.values():
                torch._check(each.shape[1] == input_ids.shape[1])
            result, base = network.outputs(input_ids=input_ids, **segments)
            if network.head == FOR_ANSWERS:
                return {"hidden": base[0], "logits": torch.stack([result.start_logits, result.end_logits], -1)}
            return {"hidden": base[0], "logits": result.logits} if network.head else {"hidden": base[0]}

        examples = {name: _example() for name in ["input_ids", *(["token_type_ids"] if kinds else [])]}
        self._program = network.traced(call, examples, {name: [1] for name in examples})

    @property
    def vocabularies(self) -> tuple[rf.Dim, rf.Dim | None]:
        return self._vocabularies

    def __call__(self, ids: rf.Tensor, time: rf.Dim, segments: rf.Tensor | None = None) -> rf.Tensor:
        return self._results(ids, segments)["hidden"]

    def labelled(self, ids: rf.Tensor, time: rf.Dim, segments: rf.Tensor | None) -> rf.Tensor:
        return self._results(ids, segments)["logits"]

    def _results(self, ids: rf.Tensor, segments: rf.Tensor | None) -> dict[str, rf.Tensor]:
        segments = rf.zeros(ids.dims, dtype="int32") if segments is None else segments
        return self._program(input_ids=ids, token_type_ids=segments.copy_transpose(ids.dims))


def functions(network: ImportedNetwork) -> Functions:
    exports, settings = text_functions(ImportedEncoder(network), network.config, network.head)
    for each in exports:
        each.model = network
    return exports, settings


def projected(network: ImportedNetwork) -> Functions:
    """Export the text side of a model such as CLIP, which embeds texts and images in one space."""
    module = network.module
    config = module.config.text_config
    longest = _longest(module.text_model, config)
    is_padded = config.model_type.startswith("siglip")  # It was trained on texts that were padded to one length.

    def call(input_ids: torch.Tensor) -> Outputs:
        return {"embedding": module.get_text_features(input_ids=input_ids, return_dict=True).pooler_output}

    example = _example(longest if is_padded else _EXAMPLE_TOKENS)
    program = network.traced(call, {"input_ids": example}, {"input_ids": [] if is_padded else [1]})
    batch = rf.Dim(name="batch")
    time = rf.Dim(name="time", over=batch, max=longest)
    padded = rf.Dim(longest, name="padded")

    @export({"ids": Spec([batch, time], "int32", sparse_dim=rf.Dim(config.vocab_size, name="vocab"))}, model=network)
    def encode(ids: rf.Tensor) -> dict[str, rf.Tensor]:
        if is_padded:
            rows, axis = ids.dims
            place = rf.range_over_dim(padded)
            is_token = rf.compare_bc(place, "<", axis.get_size_tensor())
            tokens = rf.gather(ids, indices=place, axis=axis, clip_to_valid=True)
            ids = rf.where(is_token, tokens, config.pad_token_id).copy_transpose([rows, padded])
        return program(input_ids=ids)

    return [encode], sentences.settings(network.config, longest)


def _example(length: int = _EXAMPLE_TOKENS) -> torch.Tensor:
    return torch.zeros(1, length, dtype=torch.int64)


def _longest(module: Any, config: Any) -> int:
    """Return the most tokens that the model takes. RoBERTa's kin count positions from the padding token's id."""
    tables = (each for name, each in module.named_modules() if name.endswith("position_embeddings"))
    skipped = [each.padding_idx + 1 for each in tables if getattr(each, "padding_idx", None) is not None]
    positions = getattr(config, "max_position_embeddings", 0)
    return int(positions - max(skipped, default=0)) if positions > 0 else _USUAL_LONGEST


def tokenizer(folder: Path) -> TokenizerFiles:
    """The checkpoint's tokenizer as transformers builds it. If that fails, the model takes token ids."""
    options: dict[str, Any] = {}
    stored: dict[str, Any] = {}
    if any((folder / name).exists() for name in hub.VOCABULARIES):
        try:
            own = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            stored = json.loads(own.backend_tokenizer.to_str())
        except Exception as error:  # Some tokenizers have steps in Python, or need a further package.
            warnings.warn(f"this model will take only token ids: {error}", stacklevel=1)
        else:
            options = {name: each for name, each in own.special_tokens_map.items() if isinstance(each, str)}
            options |= {"truncation_side": own.truncation_side, "model_input_names": own.model_input_names}
    return TokenizerFiles(Config.of(**options), Config.of(**stored), "TokenizersBackend")
