"""Shortens and normalises embeddings."""

from numbers import Integral

import numpy as np

from dimc.format.dtypes import Array
from dimc.runtime.generation.sampling import require_within

_TINY = 1e-12


def normalized(embeddings: Array) -> Array:
    return np.asarray(embeddings / np.maximum(np.linalg.norm(embeddings, axis=-1, keepdims=True), _TINY))


def shortened(embeddings: Array, dimensions: int | None) -> Array:
    """Truncate embeddings to their first `dimensions` features. One that was a unit vector is normalised again."""
    if dimensions is None or dimensions == embeddings.shape[-1]:
        return embeddings
    require_within("dimensions", dimensions, 1, embeddings.shape[-1], Integral)
    is_unit = np.isclose(np.linalg.norm(embeddings, axis=-1, keepdims=True), 1, rtol=1e-5)
    return np.where(is_unit, normalized(embeddings[..., :dimensions]), embeddings[..., :dimensions])
