"""What a family makes of a checkpoint's configuration, and how its parameters get the checkpoint's tensors."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import itemgetter
from typing import Any

import numpy as np

import dimc.frontend as rf
from dimc.errors import DimcError, listing
from dimc.frontend.exports.declaration import Export
from dimc.support.lazy_weights import Weight, are_equal, viewed

Tensors = dict[str, Weight]

# What a checkpoint may call each kind of parameter.
_KINDS = {"weight": ["weight"], "filter": ["weight"], "scale": ["weight", "gamma"], "bias": ["bias", "beta"]}
_HEAD = re.compile("(pre_)?classifi|pooler|score")


@dataclass(frozen=True)
class Pretrained:
    """A family's model, with its functions and the way to its weights.

    `names` turns the parts of a module's path into the checkpoint's, after `prefix` has been taken off those.

    `prepare` first rearranges the tensors that have another form there. `settings` are for `dimc.Pipeline`.
    A model whose embedding also gives its logits has `untie`, which gives it a `head` instead.
    """

    model: rf.Module
    exports: Sequence[Export]
    settings: Mapping[str, Any]
    prefix: str
    names: Mapping[str, str]
    prepare: Callable[[Tensors], Tensors] = dict
    untie: Callable[[], None] | None = None

    def weights(self, checkpoint: Tensors, *, has_new_head: bool = False) -> Tensors:
        """Each parameter's value. Tensors that the model has no use for, such as a pretraining head's, are left out.

        A new head's parameters get none where the checkpoint has none that fits.
        """
        tensors = self.prepare({name.removeprefix(self.prefix): each for name, each in checkpoint.items()})
        if self.untie:
            words = f"{self.names['words']}.weight"
            head = tensors.get(f"{self.names['head']}.weight")
            # A file may hold a tied pair under either name. If it holds two that differ, transformers unties them too.
            if head is not None and not are_equal(tensors.setdefault(words, head), head):
                self.untie()
        weights = {}
        problems = []
        for name, parameter in self.model.named_parameters():
            path, _, kind = name.rpartition(".")
            module = reduce(getattr, path.split("."), self.model)
            stored = self._stored_path(path)
            kinds = _KINDS.get(kind, [kind])
            found = [tensors[key] for each in kinds if (key := f"{stored}.{each}") in tensors]
            if has_new_head and _HEAD.match(stored) and not (found and _has_size_of(found[0], parameter)):
                continue
            if not found:
                problems.append(f"it lacks {stored}.{kinds[0]}")
                continue
            if getattr(module, "bias", None) is None and f"{stored}.bias" in tensors:
                problems.append(f"it has {stored}.bias, for which the configuration has no place")
            weights[name] = found[0].T if isinstance(module, rf.Linear) else found[0]
        if problems:
            raise listing("the checkpoint does not fit its config.json:", problems)
        return weights

    def _stored_path(self, path: str) -> str:
        """Return the checkpoint's name for a parameter's path.

        The longest part that matches is replaced. A # stands for a layer's number.
        """
        numbers = iter(re.findall(r"\b\d+\b", path))
        parts = "|".join(map(re.escape, sorted(self.names, key=len, reverse=True)))
        template = re.sub(r"\b\d+\b", "#", path)
        renamed = re.sub(rf"(?<![^.])({parts})(?![^.])", lambda part: self.names[part[0]], template)
        return re.sub("#", lambda _: next(numbers), renamed)


def _has_size_of(weight: Weight, parameter: rf.Parameter) -> bool:
    return sorted(weight.shape) == sorted(dim.size for dim in parameter.dims)


def unfused(tensors: Tensors, module: str, parts: Mapping[str, int]) -> Tensors:
    """Cut the tensors of each module of that name into those of its `parts`, with the given numbers of rows."""
    ends = np.cumsum([*parts.values()])
    cut = dict(tensors)
    for name in filter(lambda name: f".{module}." in name, tensors):
        if (tensor := cut.pop(name)).shape[:1] != (ends[-1],):
            raise DimcError(f"the checkpoint does not fit its config.json: {name} should have {ends[-1]} rows")
        for (part, rows), end in zip(parts.items(), ends, strict=True):
            cut[name.replace(module, part)] = viewed(tensor, itemgetter(slice(end - rows, end)))
    return cut
