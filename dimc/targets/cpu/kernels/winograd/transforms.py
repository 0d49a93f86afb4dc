"""The transforms of F(4, 3) along one axis, by Toom and Cook's interpolation.

The points are 0, two pairs of opposite numbers, and infinity. A pair shares the sums of its even and its odd terms.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from dimc.targets.common.emit.code import Ssa

TAPS = 3
RESULTS = 4
POINTS = RESULTS + TAPS - 1

# The finite points. They lose half as much to rounding as the textbook's 0, 1, -1, 2 and -2.
_FINITE = np.array([0, 0.625, -0.625, 1.5, -1.5])
_OTHERS = [np.delete(_FINITE, at) for at in range(len(_FINITE))]
_INPUTS = np.array([np.pad(np.poly(roots)[::-1], (0, POINTS - 1 - len(roots))) for roots in (*_OTHERS, _FINITE)])
FILTER = np.vstack([np.vander(_FINITE, TAPS, increasing=True), np.eye(TAPS)[-1]])
_DIVISORS = np.prod(_FINITE[:, None] - _OTHERS, 1)
_RESULTS = np.vstack([np.vander(_FINITE, RESULTS, increasing=True) / _DIVISORS[:, None], np.eye(RESULTS)[-1]]).T

Transform = Callable[[Sequence[Ssa]], Sequence[Ssa]]


def _dot(factors: Iterable[float], values: Sequence[Ssa]) -> Ssa:
    terms = [(float(factor), value) for factor, value in zip(factors, values, strict=True) if factor]
    (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total *= factor
    for factor, value in others:
        total = value.fma(factor, total)
    return total


def _at_points(matrix: np.ndarray[tuple[int, ...], np.dtype[np.float64]], values: Sequence[Ssa]) -> list[Ssa]:
    """Multiply `matrix` by the values. Its rows for two opposite points differ only in the sign of their odd terms."""
    pairs = []
    for row in matrix[1:-1:2]:
        even = _dot(row[::2], values[::2])
        scale = float(row[row.size // 2 - 1 | 1])
        odd = _dot(row[1::2] / scale, values[1::2])
        pairs += [odd.fma(scale, even), odd.fma(-scale, even)]
    return [_dot(matrix[0], values), *pairs, _dot(matrix[-1], values)]


def of_inputs(frames: Sequence[Ssa]) -> list[Ssa]:
    return _at_points(_INPUTS, frames)


def of_filter(taps: Sequence[Ssa]) -> list[Ssa]:
    return _at_points(FILTER, taps)


def of_sums(sums: Sequence[Ssa]) -> list[Ssa]:
    """Return the four results, from the sums at the six points."""
    first, *paired, last = sums
    folded = [[*map(combine, paired[::2], paired[1::2])] for combine in (Ssa.__add__, Ssa.__sub__)]
    return [_dot(row[[0, 1, 3, 5]], [first, *folded[power % 2], last]) for power, row in enumerate(_RESULTS)]


def along_both_axes(transform: Transform, element: Callable[[int, int], Ssa]) -> Iterable[Sequence[Ssa]]:
    """Transform a 6 by 6 square of `element(row, column)` along both axes, and yield the rows of the result."""
    columns = [transform([element(row, column) for row in range(POINTS)]) for column in range(POINTS)]
    return map(transform, zip(*columns, strict=True))
