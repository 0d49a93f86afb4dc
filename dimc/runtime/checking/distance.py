"""Says how far the results of a build in reduced precision are from those in float32."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from dimc.format.dtypes import Array, kind_of
from dimc.runtime.checking.bundle import RecordedCall


def distances(reduced: Sequence[RecordedCall], exact: Sequence[RecordedCall]) -> Iterator[str]:
    """Yield a line for each output with its error, over all the calls that neither side refuses."""
    outputs: dict[str, list[tuple[Array, Array]]] = defaultdict(list)
    for own, other in zip(reduced, exact, strict=True):
        if not isinstance(own.answer, str) and not isinstance(other.answer, str):
            for name, array in own.answer.items():
                outputs[f"{own.function}.{name}"].append(_in_common(array, other.answer[name]))
    for name, pairs in outputs.items():
        got, wanted = (np.concatenate(side) for side in zip(*pairs, strict=True))
        if kind_of(got.dtype) in ("float", "other"):
            yield f"{name}: {_float_distance(got, wanted)}"
        elif ".lengths" not in name or (got != wanted).any():
            yield f"{name}: {(got == wanted).sum()} of {got.size} values are the same"


def _in_common(got: Array, wanted: Array) -> tuple[Array, Array]:
    """Cut two results to the part that both have. A search may end sooner on one side."""
    common = tuple(map(slice, map(min, got.shape, wanted.shape)))
    return got[common].ravel(), wanted[common].ravel()


def _float_distance(got: Array, wanted: Array) -> str:
    got, wanted = (each.astype(complex) for each in (got, wanted))
    # Masks such as -1e30 would hide all else.
    is_plain = np.abs(wanted) < 1e4
    errors = np.abs(got[is_plain] - wanted[is_plain])
    relative = np.linalg.norm(errors) / (np.linalg.norm(wanted[is_plain]) or 1)
    return f"relative error {relative:.2e}, and at most {errors.max(initial=0):.2e} apart"
