"""Stores in 16 bits the weights that are only ever used after rounding to 16 bits. No result changes."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array, numpy_dtype, overflowed
from dimc.ir import ops
from dimc.ir.program import Program
from dimc.ir.uses import rounding_of


def rounded_weights(program: Program, weights: Mapping[str, Array]) -> dict[str, Array]:
    uses: dict[str, set[str | None]] = defaultdict(set)
    for function in program.functions.values():
        for value in function.walk():
            if isinstance(value.op, ops.ReadParameter) and value.dtype == "float32":
                uses[value.op.name].add(rounding_of(function, value))
    rounded = dict(weights)
    for name, (dtype, *others) in uses.items():
        if dtype and not others and weights[name].dtype.itemsize > 1:
            rounded[name] = _narrowed(name, weights[name], dtype)
    return rounded


def _narrowed(name: str, weight: Array, dtype: str) -> Array:
    if weight.dtype == numpy_dtype(dtype):
        return weight
    wide = weight.astype(np.float32, copy=False)
    with np.errstate(over="ignore"):
        narrow = wide.astype(numpy_dtype(dtype))
    if (outside := wide[overflowed(wide, narrow)]).size:
        raise DimcError(f"the weight {name} holds {outside[0]}, which is too large for {dtype}; use another precision")
    return narrow
