"""A RETURNN config with its checkpoints, as what is to be compiled."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dimc.driver.checkpoints import read_checkpoint, read_training_checkpoint
from dimc.errors import DimcError
from dimc.frontend.core.parameter import initial_value
from dimc.returnn.steps import ConfigModel, Progress

_PRELOAD_OPTIONS = ("filename", "prefix", "init_for_train", "ignore_missing", "ignore_params", "ignore_params_prefixes")


@dataclass(frozen=True)
class ConfigFile:
    """`get_model` takes the epoch and the step of the `checkpoint`."""

    path: Path
    checkpoint: Path | None

    @cached_property
    def _saved(self) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        return read_training_checkpoint(self.checkpoint) if self.checkpoint else ({}, {})

    def run(self) -> ConfigModel:
        _, beside = self._saved
        return ConfigModel(self.path, Progress(**{key: int(beside[key]) for key in ("epoch", "step") if key in beside}))

    def weights(self, built: ConfigModel) -> Mapping[str, Any] | None:
        """The checkpoint's, and over those the config's `preload_from_files`. None if there are none of either."""
        preloads = built.config.typed_value("preload_from_files") or {}
        weights = dict(self._saved[0])
        parameters = dict(built.model.named_parameters())
        for name, options in sorted(preloads.items(), reverse=True):  # Of two that have a parameter, the first counts.
            if not (options.get("init_for_train") and self.checkpoint):
                weights |= {key: each for key, each in _preloaded(name, options).items() if key in parameters}
        if weights and not self.checkpoint and any(each.train for each in built.exports):
            weights = {name: initial_value(each, name) for name, each in parameters.items()} | weights
        return weights or None


def _preloaded(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [each for each in options if each not in _PRELOAD_OPTIONS and options[each] != "model"]:
        raise DimcError(f"dimc does not support the option {unknown[0]!r} of preload_from_files[{name!r}]")
    tensors = read_checkpoint(Path(os.fspath(options["filename"])))
    ignored = options.get("ignore_params", ())
    prefixes = tuple(options.get("ignore_params_prefixes", ()))
    kept = (key for key in tensors if key not in ignored and not key.startswith(prefixes))
    return {options.get("prefix", "") + key: tensors[key] for key in kept}
