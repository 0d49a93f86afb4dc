"""Stores in 16 bits the weights that are only ever used after rounding to 16 bits. No result changes."""

from collections import defaultdict
from collections.abc import Mapping

from dimc.errors import DimcError
from dimc.format.dtypes import numpy_dtype, overflowed
from dimc.ir import ops
from dimc.ir.program import Program
from dimc.ir.uses import rounding_of
from dimc.support.lazy_weights import Weight, converted, find


def rounded_weights(program: Program, weights: Mapping[str, Weight]) -> dict[str, Weight]:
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


def _narrowed(name: str, weight: Weight, dtype: str) -> Weight:
    narrow = numpy_dtype(dtype)
    if weight.dtype == narrow:
        return weight
    if (outside := find(weight, lambda piece: overflowed(piece, piece.astype(narrow)))) is not None:
        raise DimcError(f"the weight {name} holds {outside}, which is too large for {dtype}; use another precision")
    return converted(weight, narrow)
