"""Matches weights with a model's parameters."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dimc.driver.checkpoints import as_weight
from dimc.errors import DimcError, listing, suggest
from dimc.format.dtypes import FLOATS, HALVES, Array, kind_of, numpy_dtype, overflowed
from dimc.frontend.core.parameter import Parameter
from dimc.ir.dims import show
from dimc.support.lazy_weights import Weight, are_equal, converted, find

NO_WEIGHTS = "no weights were given, so the parameters keep random, seeded initial values"


def match_weights(weights: Mapping[str, Any], paths: Mapping[Parameter, Sequence[str]]) -> dict[str, Weight]:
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


def _value(parameter: Parameter, names: Sequence[str], weights: Mapping[str, Any], spare: Collection[str]) -> Weight:
    """Find one parameter's weight under any of its names, and check its shape and dtype."""
    given = [name for name in names if name in weights]
    if not given:
        raise DimcError(f"{names[0]} is missing{suggest(names[0], spare)}")
    try:
        array, *tied = (as_weight(weights[name]) for name in given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DimcError(f"{given[0]} is not an array: {error}") from None
    shape = tuple(dim.size for dim in parameter.dims)
    dtype = numpy_dtype(parameter.dtype)
    if array.shape != shape:
        hint = "; it needs transposing" if array.shape == shape[::-1] else ""
        raise DimcError(f"{given[0]} has shape {array.shape}, but its dims are {show(parameter.dims)}{hint}")
    if kind_of(array.dtype) != kind_of(dtype):
        raise DimcError(f"{given[0]} is {array.dtype}, but the parameter is {parameter.dtype}")
    if not all(are_equal(array, other) for other in tied):
        raise DimcError(f"{' and '.join(given)} are one parameter, but their values differ")
    if array.dtype == dtype or (parameter.dtype == "float32" and array.dtype.name in HALVES):
        return array
    return _narrowed(given[0], array, parameter.dtype)


def _narrowed(name: str, weight: Weight, dtype: str) -> Weight:
    def is_lost(piece: Array) -> Array:
        narrow = piece.astype(numpy_dtype(dtype))
        return overflowed(piece, narrow) if dtype in FLOATS else narrow != piece

    if (lost := find(weight, is_lost)) is not None:
        raise DimcError(f"{name} holds {lost}, which does not fit in {dtype}")
    return converted(weight, numpy_dtype(dtype))
