"""A config's variables, as `get_global_config` gives them to a model."""

import builtins
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from dimc.errors import DimcError
from dimc.frontend.compat.behavior import Behavior

LATEST_VERSION = 38
_UNPINNED_VERSION = 16  # The least that RETURNN's frontend runs with.

_global: ContextVar["ReturnnConfig | None"] = ContextVar("dimc_returnn_config", default=None)


class ReturnnConfig:
    """Stands in for RETURNN's config object. `typed_dict` is the config's own namespace."""

    def __init__(self, items: Mapping[str, Any] | None = None) -> None:
        self.typed_dict: dict[str, Any] = {**(items or {})}
        self.dict: Mapping[str, Any] = {}  # Options given as text, which only RETURNN's command line makes.
        self.dim_names: Counter[str] = Counter()

    def has(self, key: str) -> builtins.bool:
        return key in self.typed_dict

    is_typed = has

    def set(self, key: str, value: Any) -> None:
        self.typed_dict[key] = value

    def update(self, items: Mapping[str, Any]) -> None:
        self.typed_dict.update(items)

    def typed_value(self, key: str, default: Any = None, index: builtins.int | None = None) -> Any:
        value = self.typed_dict.get(key, default)
        return value[index] if index is not None and isinstance(value, builtins.list | tuple) else value

    def opt_typed_value(self, key: str, default: Any = None) -> Any:
        return self.typed_value(key, default)

    def is_true(self, key: str, default: builtins.bool = False) -> builtins.bool:
        return builtins.bool(self.typed_value(key, default))

    def is_of_type(self, key: str, types: Any) -> builtins.bool:
        return self.has(key) and isinstance(self.typed_dict[key], types)

    def get_of_type(self, key: str, types: Any, default: Any = None) -> Any:
        return self.typed_dict[key] if self.is_of_type(key, types) else default

    def value(self, key: str, default: Any, index: builtins.int | None = None, list_join_str: str = ",") -> Any:
        if (value := self.typed_value(key, None, index)) is None:
            return default
        return list_join_str.join(map(str, value)) if isinstance(value, builtins.list | tuple) else str(value)

    def bool_or_other(self, key: str, default: Any = None, index: builtins.int = 0) -> Any:
        return self.typed_value(key, default, index)

    def _checked(self, key: str, default: Any, index: builtins.int, kind: type, *taken: type) -> Any:
        value = self.typed_value(key, default, index)
        if value is None or not self.has(key):
            return value
        if not isinstance(value, (kind, *taken)):
            raise DimcError(f"the config's {key} is read as {kind.__name__}, but it is {value!r}")
        return kind(value)

    def int(self, key: str, default: Any, index: builtins.int = 0) -> Any:
        return self._checked(key, default, index, builtins.int)

    def bool(self, key: str, default: Any, index: builtins.int = 0) -> Any:
        return self._checked(key, default, index, builtins.bool, builtins.int)

    def float(self, key: str, default: Any, index: builtins.int = 0) -> Any:
        return self._checked(key, default, index, builtins.float, builtins.int, str)

    def list(self, key: str, default: Any = None) -> Any:
        if (value := self.typed_value(key)) is None:
            return [] if default is None else default
        return [*value] if isinstance(value, builtins.list | tuple) else [value]

    int_list = list
    float_list = list


def get_global_config(
    *, raise_exception: bool = True, auto_create: bool = False, return_empty_if_none: bool = False
) -> ReturnnConfig | None:
    if (config := _global.get()) or not (raise_exception or auto_create or return_empty_if_none):
        return config
    if auto_create or return_empty_if_none:
        return ReturnnConfig()
    raise DimcError("there is no global config outside of a build with --from=returnn")


@contextmanager
def global_config_ctx(config: ReturnnConfig | None) -> Iterator[None]:
    token = _global.set(config)
    try:
        yield
    finally:
        _global.reset(token)


def behavior_version(config: ReturnnConfig | None) -> int:
    version: int | None = config.int("behavior_version", None) if config else None
    if version is not None and version > LATEST_VERSION:
        raise DimcError(f"the config has behavior_version {version}, and dimc knows those up to {LATEST_VERSION}")
    return _UNPINNED_VERSION if version is None else version


def behavior_of(config: ReturnnConfig) -> Behavior:
    """Return the behaviour that a config's version and options select.

    The other changes between versions concern only the padding of a batch, which no row alone has.
    """
    version = behavior_version(config)

    def option(default: bool, *keys: str) -> bool:
        """Return the first of these options that the config sets, or else the default."""
        values = (config.bool(key, None) for key in keys)
        return next((each for each in values if each is not None), default)

    masks_batch_norm = option(True, "rf_use_mask", "rf_use_mask_BatchNorm")
    return Behavior(
        has_consistent_same_padding=option(version >= 24, "rf_use_consistent_same_padding"),
        has_standard_decoder=version >= 20,
        broadcasts_dropout=option(True, "rf_dropout_broadcast"),
        broadcasts_attention_dropout=option(version < 19, "rf_att_dropout_broadcast", "rf_dropout_broadcast"),
        has_unbiased_variance=True,
        masks_batch_norm=masks_batch_norm,
        masks_conformer_norm=option(version >= 29 and masks_batch_norm, "rf_conformer_conv_norm_use_mask"),
        distributes_batch_norm=option(False, "rf_batch_norm_distributed"),
    )
