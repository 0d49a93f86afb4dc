"""Matches weights with a model's parameters."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from dimc.driver.checkpoints import as_array
from dimc.errors import DimcError, listing, suggest
from dimc.format.dtypes import FLOATS, HALVES, Array, kind_of, numpy_dtype, overflowed
from dimc.frontend.core.parameter import Parameter
from dimc.ir.dims import show

NO_WEIGHTS = "no weights were given, so the parameters keep random, seeded initial values"


def match_weights(weights: Mapping[str, Any], paths: Mapping[Parameter, Sequence[str]]) -> dict[str, Array]:
    known = {name for names in paths.values() for name in names}
    # A name with a colon is training state, which a model may not need.
    unexpected = [str(name) for name in weights if name not in known and ":" not in str(name)]
    values = {}
    problems = []
    for parameter, names in paths.items():
        try:
            values[names[0]] = _value(parameter, names, weights, unexpected)
        except DimcError as error:
            problems.append(error.message)
    problems += [f"{name} is not a parameter of the model" for name in unexpected]
    if problems:
        raise listing("the weights do not fit the model:", problems)
    return values


def _value(parameter: Parameter, names: Sequence[str], weights: Mapping[str, Any], spare: Collection[str]) -> Array:
    given = [name for name in names if name in weights]
    if not given:
        raise DimcError(f"{names[0]} is missing{suggest(names[0], spare)}")
    try:
        array, *tied = (as_array(weights[name]) for name in given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DimcError(f"{given[0]} is not an array: {error}") from None
    shape = tuple(dim.size for dim in parameter.dims)
    dtype = numpy_dtype(parameter.dtype)
    if array.shape != shape:
        hint = "; it needs transposing" if array.shape == shape[::-1] else ""
        raise DimcError(f"{given[0]} has shape {array.shape}, but its dims are {show(parameter.dims)}{hint}")
    if kind_of(array.dtype) != kind_of(dtype):
        raise DimcError(f"{given[0]} is {array.dtype}, but the parameter is {parameter.dtype}")
    if any(not np.array_equal(array, other, equal_nan=True) for other in tied):
        raise DimcError(f"{' and '.join(given)} are one parameter, but their values differ")
    if array.dtype == dtype or (parameter.dtype == "float32" and array.dtype.name in HALVES):
        return array
    return _narrowed(given[0], array, parameter.dtype)


def _narrowed(name: str, array: Array, dtype: str) -> Array:
    with np.errstate(over="ignore"):
        narrow = array.astype(numpy_dtype(dtype))
    is_lost = overflowed(array, narrow) if dtype in FLOATS else narrow != array
    if is_lost.any():
        raise DimcError(f"{name} holds {array[is_lost][0]}, which does not fit in {dtype}")
    return narrow
