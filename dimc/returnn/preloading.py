"""The rules of `preload_from_files`, by which other checkpoints give values to parts of a model."""

import fnmatch
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import dimc.frontend as rf
from dimc.errors import DimcError, suggest
from dimc.frontend.nn.module import parameter_paths
from dimc.returnn.config import ReturnnConfig
from dimc.support.lazy_weights import LazyWeight

Tensors = Mapping[str, Any]


@dataclass(frozen=True)
class Preload:
    """One entry of `preload_from_files`. The parameter names in its options include the prefix, as the model's do."""

    filename: str | os.PathLike[str] | None
    init_for_train: bool | str = False
    checkpoint_key: str | None = "model"
    prefix: str | None = None
    pattern: str | None = None
    ignore_missing: bool = False
    ignore_params: Any = ()
    ignore_params_prefixes: Any = ()
    var_name_mapping: Mapping[str, str] = field(default_factory=dict)
    custom_missing_load_func: Callable[..., Any] | None = None

    def covers(self, name: str) -> bool:
        if self.filename is None and self.pattern is not None:
            return fnmatch.fnmatchcase(name, self.pattern)
        return name.startswith(self.prefix or "")

    def tensors(self, contents: Tensors) -> dict[str, Any]:
        """Return the tensors of the file's contents, by the model's names."""
        if isinstance(inner := contents.get(self.checkpoint_key or ""), Mapping):
            contents = inner
        elif self.checkpoint_key not in ("model", None):
            raise DimcError(f"{self.filename} has nothing under the checkpoint_key {self.checkpoint_key!r}")
        named = {f"{self.prefix or ''}{name}": each for name, each in contents.items()}
        ignored = tuple(self.ignore_params_prefixes)
        kept = {name: named[name] for name in named if name not in self.ignore_params and not name.startswith(ignored)}
        for new, old in self.var_name_mapping.items():
            if old not in kept:
                raise DimcError(f"var_name_mapping takes {old}, which {self.filename} lacks{suggest(old, kept)}")
            kept[new] = kept.pop(old)
        return kept


def preloads_of(config: ReturnnConfig, *, is_training: bool, is_first_epoch: bool) -> dict[str, Preload]:
    """The entries that apply, in the order in which each replaces the values of those before it."""
    entries = config.typed_value("preload_from_files") or {}
    preloads = {key: _parsed(key, entries[key]) for key in sorted(entries, reverse=True)}
    for_recognition = [key for key, each in preloads.items() if not each.init_for_train and each.filename is not None]
    if for_recognition and is_training and config.typed_value("forward_step") and not config.has("task"):
        raise DimcError(
            f"preload_from_files[{for_recognition[0]!r}] is for forward_step and not for train_step, which share their "
            'parameters; set task to "forward" or to "train", or give the entry init_for_train'
        )
    applies = {"always": True, True: is_training and is_first_epoch, False: not is_training}
    return {key: each for key, each in preloads.items() if applies[each.init_for_train or False]}


def _parsed(key: str, options: Any) -> Preload:
    what = f"preload_from_files[{key!r}]"
    if not isinstance(options, Mapping) or "filename" not in options:
        raise DimcError(f"{what} is a dict with a filename, not {options!r}")
    known = [each.name for each in fields(Preload)]
    if unknown := [each for each in options if each not in known]:
        raise DimcError(f"dimc does not support the option {unknown[0]!r} of {what}{suggest(unknown[0], known)}")
    preload = Preload(**options)
    if preload.init_for_train not in (None, False, True, "always"):
        raise DimcError(f'init_for_train of {what} is True, False or "always", not {preload.init_for_train!r}')
    if preload.filename is None and preload.pattern is None and preload.prefix is None:
        raise DimcError(f"{what} has no file, so it needs the pattern or the prefix of what keeps its initial value")
    return preload


class LoadedWeights:
    """The values that files have given so far, and the parameters that a file has yet to give."""

    def __init__(self, model: rf.Module, checkpoint: Tensors, *, is_complete: bool) -> None:
        """Start from a checkpoint. Unless the weights are to be complete, only a preload makes a parameter required."""
        self._parameters = dict(parameter_paths(model))
        self.values = dict(checkpoint)
        self._required = {*self._parameters.values()} if is_complete else set()

    def preload(self, key: str, preload: Preload, contents: Tensors) -> None:
        """Take the values that an entry finds in the contents of its file."""
        covered = {name: each for name, each in self._parameters.items() if preload.covers(name)}
        if preload.filename is None:
            self._required -= {*covered.values()}
            return
        tensors = preload.tensors(contents)
        if not covered:
            near = suggest(preload.prefix or "", {f"{name.rpartition('.')[0]}." for name in self._parameters})
            raise DimcError(f"no parameter has the prefix {preload.prefix!r} of preload_from_files[{key!r}]{near}")
        if not tensors.keys() & covered.keys():
            raise DimcError(f"preload_from_files[{key!r}] finds none of the model's parameters in {preload.filename}")
        given = {self._parameters[name]: each for name, each in tensors.items() if name in self._parameters}
        if preload.init_for_train == "always":
            for parameter in given:
                parameter.trainable = False
        if preload.custom_missing_load_func:
            given = self._made(preload.custom_missing_load_func, tensors) | given
        # A tied parameter gets the value under each of its names.
        self.values |= {name: given[each] for name, each in self._parameters.items() if each in given}
        if not preload.ignore_missing:
            self._required |= {*covered.values()}

    def _made(self, make: Callable[..., Any], tensors: Tensors) -> dict[rf.Parameter, Any]:
        tensors = {name: each.load() if isinstance(each, LazyWeight) else each for name, each in tensors.items()}
        made = {
            each: make(name=name, shape=tuple(dim.dimension for dim in each.dims), preload_model_state=tensors)
            for name, each in self._parameters.items()
            if name not in tensors
        }
        return {each: value for each, value in made.items() if value is not None}

    def absent(self) -> dict[rf.Parameter, str]:
        """The parameters that have no value, each with its first name."""
        given = {each for name, each in self._parameters.items() if name in self.values}
        return {each: name for name, each in reversed(self._parameters.items()) if each not in given}

    def is_required(self, parameter: rf.Parameter) -> bool:
        return parameter in self._required and not parameter.non_critical_for_restore

    def unexpected(self) -> list[str]:
        """The names that belong to no parameter. One with a colon is training state."""
        return [name for name in self.values if name not in self._parameters and ":" not in str(name)]
