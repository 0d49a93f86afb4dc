"""The exported functions of an imported model that embeds or labels images or audio."""

from collections.abc import Callable
from typing import Any

import torch

import dimc.frontend as rf
from dimc.frontend.exports.declaration import Export, Spec, export
from dimc.models.heads import label_settings
from dimc.pytorch.checkpoints.network import Functions, ImportedNetwork, Outputs


def pooled_outputs(network: ImportedNetwork, **inputs: torch.Tensor) -> Outputs:
    """The last `hidden` states, one `embedding` of them, and any head's `logits`."""
    result, base = network.outputs(**inputs)
    outputs = {"hidden": base[0], "embedding": _embedding(network.module, result, base)}
    return outputs | {"logits": result.logits} if network.head else outputs


def _embedding(module: Any, result: Any, base: Any) -> torch.Tensor:
    """Choose the embedding: the model's own pooling, or else its class token, or else the mean.

    A pooler with a dense layer, such as ViT's, is passed over, since it is mostly untrained.
    """
    if result.get("image_embeds") is not None:
        return result["image_embeds"]
    if base.get("pooler_output") is not None and not hasattr(getattr(module.base_model, "pooler", None), "dense"):
        return base["pooler_output"].flatten(1)
    if base[0].dim() > 3:
        return base[0].flatten(2).mean(2)
    has_class_token = any(name.endswith("cls_token") for name, _ in module.named_parameters())
    return base[0][:, 0] if has_class_token else base[0].mean(1)


def pooled_functions(
    network: ImportedNetwork, medium: str, name: str, spec: Spec, run: Callable[[rf.Tensor], dict[str, rf.Tensor]]
) -> Functions:
    """Export `encode_MEDIUM`, and with a head `classify_MEDIUM`. Their one input has this name and spec."""

    def function(verb: str, outputs: tuple[str, ...]) -> Export:
        def call(*given: rf.Tensor, **named: rf.Tensor) -> dict[str, rf.Tensor]:
            return {key: each for key, each in run(*given, *named.values()).items() if key in outputs}

        call.__name__ = f"{verb}_{medium}"
        return export({name: spec}, model=network)(call)

    encode = function("encode", ("hidden", "embedding"))
    if not network.head.endswith("Classification") or "Frame" in network.head:
        return [encode], {}
    return [encode, function("classify", ("logits",))], label_settings(network.config, network.head)
