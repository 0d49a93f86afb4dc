"""Layers described by a class, a dict or an example, as the options of the encoders and the decoder take them."""

import copy
import importlib
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.frontend.nn.module import Module


def build_dict(cls: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Describe a class or a function with some of its options."""
    is_ours = getattr(rf, name := getattr(cls, "__name__", ""), None) is cls
    return {"class": f"rf.{name}" if is_ours else cls, **options}


def build_from_dict(description: Mapping[str, Any], /, *args: Any, **defaults: Any) -> Any:
    """Make the class under the key "class", or bind the arguments of the function there. The dict's options win."""
    options = defaults | dict(description)
    if "class" not in options:
        raise DimcError(f'a layer\'s description needs the key "class", and this one has {", ".join(description)}')
    maker = options.pop("class")
    maker = resolve(maker) if isinstance(maker, str) else maker
    return maker(*args, **options) if isinstance(maker, type) else partial(maker, *args, **options)


def resolve(path: str) -> Any:
    """Return the class or function at a dotted path. RETURNN's frontend in a path stands for this one."""
    home, _, name = re.sub(r"^(rf|returnn\.frontend)(?=\.)", rf.__name__, path).rpartition(".")
    try:
        return getattr(
            rf if home.startswith(rf.__name__) and name in rf.__all__ else importlib.import_module(home), name
        )
    except (ImportError, AttributeError, ValueError):
        raise DimcError(f"there is no class or function {path!r}") from None


def given(**options: Any) -> dict[str, Any]:
    """The options that are not left at `...`."""
    return {name: value for name, value in options.items() if value is not ...}


def build(spec: Any, default: Any, /, *args: Any, **options: Any) -> Any:
    """Build a layer from a class, a dict or an example to copy. A plain function stays as it is."""
    spec = default if spec is None or spec is ... else spec
    if isinstance(spec, type | Mapping):
        return build_from_dict(spec if isinstance(spec, Mapping) else {"class": spec}, *args, **given(**options))
    if not callable(spec):
        raise DimcError(f"a layer is given as a class, a dict from build_dict, a Module or a function, not as {spec!r}")
    return copy.deepcopy(spec) if isinstance(spec, Module) else spec


def build_encoding(spec: Any, feat_dim: Any) -> Any:
    """A positional encoding, which is then called with `spatial_dim`."""
    if spec is None or isinstance(spec, Module):
        return spec
    return build_from_dict(spec if isinstance(spec, Mapping) else {"class": spec}, feat_dim=feat_dim)
