"""Finds the values of a source's parameters."""

import os
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from dimc.driver.checkpoints import as_array, read_checkpoint
from dimc.driver.matching import NO_WEIGHTS, match_weights
from dimc.driver.source import Source
from dimc.errors import DimcError, blame_user_code
from dimc.frontend.core.parameter import initial_value
from dimc.frontend.exports.declaration import name_parameters
from dimc.frontend.rng.state import initial_state
from dimc.support.lazy_weights import Weight

Weights = Mapping[str, Any] | str | os.PathLike[str] | None


def resolve_weights(source: Source, weights: Weights) -> dict[str, Weight]:
    """Each parameter's value under its name, and the random state. 16-bit values for float32 stay as they are."""
    if source.own_weights is not None:
        weights = source.own_weights
    elif source.load_weights and not isinstance(weights, Mapping):
        with nullcontext() if source.is_checkpoint else blame_user_code():
            weights = source.load_weights(None if weights is None else os.fspath(weights))
    paths = name_parameters(source.exports)
    if weights is None:
        lacks_values = not all(each.non_critical_for_restore for each in paths)
        if lacks_values and not any(export.train for export in source.exports):
            warnings.warn(NO_WEIGHTS, stacklevel=4)
        weights = {names[0]: initial_value(parameter, names[0], source.seed) for parameter, names in paths.items()}
    elif isinstance(weights, str | os.PathLike):
        weights = read_checkpoint(Path(weights))
    if not isinstance(weights, Mapping):
        raise DimcError(f"weights are a file or a mapping from parameter names to arrays, not {type(weights).__name__}")
    spare = {
        names[0]: initial_value(parameter, names[0], source.seed)
        for parameter, names in paths.items()
        if parameter.non_critical_for_restore and not any(name in weights for name in names)
    }
    generator = initial_state(source.seed)
    generator |= {name: as_array(weights[name]).astype(np.int32).reshape(()) for name in generator if name in weights}
    return match_weights({**spare, **weights}, paths) | generator
