"""Encodings of positions."""

from collections.abc import Sequence

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.frontend.core.arithmetic import broadcasting, where
from dimc.frontend.core.creation import as_float, cast, convert_to_tensor, widened
from dimc.frontend.core.default_dtypes import get_default_float_dtype
from dimc.frontend.core.dims import Dim, as_dim, single_step_dim
from dimc.frontend.core.index_arithmetic import positions
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.tensor import Operand, Tensor
from dimc.frontend.functional.activations import cos, sin
from dimc.frontend.functional.indexing import gather
from dimc.frontend.functional.sequences import reverse_sequence
from dimc.frontend.functional.shape import merge_dims, split_dims
from dimc.frontend.nn.module import Module


def _half(feat_dim: Dim) -> int:
    if as_dim(feat_dim, "feat_dim").size % 2:
        raise DimcError(f"a positional encoding has pairs of features, and {feat_dim} is odd")
    return feat_dim.size // 2


@broadcasting()
def _angles(index: Tensor, rates: Array, feat_dim: Dim, dtype: str | None) -> Tensor:
    wide = "float64" if dtype == "float64" else "float32"
    return cast(index, wide) * convert_to_tensor(rates, dims=[feat_dim], dtype=wide, feature_dim=feat_dim)


def _sinusoids(index: Tensor, feat_dim: Dim, base: float, steps: int, dtype: str | None) -> Tensor:
    """Sines in the first half of the features and cosines in the second. The rate falls by `base` in `steps`."""
    angles = _angles(index, np.tile(base ** -(np.arange(_half(feat_dim)) / max(steps, 1)), 2), feat_dim, dtype)
    waves = where(positions(feat_dim) < _half(feat_dim), sin(angles), cos(angles))
    return cast(waves.copy_transpose(angles.dims), dtype or get_default_float_dtype())


@broadcasting()
def offset_positions(spatial_dim: Dim, offset: Operand | None) -> Tensor:
    if spatial_dim == single_step_dim:
        if offset is None:
            raise DimcError("a single step needs offset=, which is its position")
        return convert_to_tensor(offset)
    return positions(as_dim(spatial_dim, "spatial_dim")) if offset is None else positions(spatial_dim) + offset


def sinusoidal_positional_encoding(
    *,
    spatial_dim: Dim,
    feat_dim: Dim,
    offset: Operand | None = None,
    base: float = 1e4,
    dtype: str | None = None,
    device: str | None = None,
) -> Tensor:
    """Sines and then cosines of the position plus `offset`, at rates from 1 down to `1 / base`."""
    return sinusoidal_encoding(offset_positions(spatial_dim, offset), feat_dim=feat_dim, base=base, dtype=dtype)


def sinusoidal_encoding(indices: Tensor, *, feat_dim: Dim, base: float = 1e4, dtype: str | None = None) -> Tensor:
    """`sinusoidal_positional_encoding` of any numbers."""
    return _sinusoids(indices, feat_dim, base, _half(feat_dim) - 1, dtype)


def distance_encoding(distance: Tensor, feat_dim: Dim, dtype: str | None = None) -> Tensor:
    return _sinusoids(distance, feat_dim, 1e4, _half(feat_dim), dtype)


@broadcasting()
def _distances(queries: Dim, keys: Dim, query_offset: Operand | None) -> tuple[Tensor, Dim]:
    """Every distance from a query to a key of its row, in ascending order. A single step is at the last key."""
    if queries == single_step_dim:
        return positions(keys) - (keys.get_size_tensor() - 1), keys
    dim = (as_dim(queries, "query_spatial_dim") - 1) + keys
    return positions(dim) - (queries - 1).get_size_tensor() - (0 if query_offset is None else query_offset), dim


def relative_positional_encoding(
    *,
    query_spatial_dim: Dim,
    key_value_spatial_dim: Dim,
    feat_dim: Dim,
    query_offset: Operand = 0,
    dtype: str | None = None,
    device: str | None = None,
) -> tuple[Tensor, Dim]:
    """Transformer-XL's encoding of each distance from a query to a key of its row, and the dim of those distances."""
    distance, dim = _distances(query_spatial_dim, key_value_spatial_dim, query_offset)
    return distance_encoding(distance, feat_dim, dtype), dim


class LearnedRelativePositionalEncoding(Module):
    """A row of `pos_emb` for each distance up to `clipping`."""

    def __init__(self, feat_dim: Dim, *, clipping: int = 16, dtype: str | None = None, causal: bool = False) -> None:
        self.feat_dim = feat_dim
        self.clipping = clipping
        self.causal = causal
        self.clipped_spatial_dim = Dim(clipping * (1 if causal else 2) + 1, name="distances")
        self.pos_emb = Parameter([self.clipped_spatial_dim, feat_dim], dtype)

    def of_distance(self, distance: Tensor) -> Tensor:
        """The encoding of each distance from a query to a key."""
        return gather(self.pos_emb, indices=distance + self.clipping, axis=self.clipped_spatial_dim)

    @broadcasting()
    def full_matrix(
        self, *, query_spatial_dim: Dim, key_value_spatial_dim: Dim, query_offset: Operand | None = None
    ) -> Tensor:
        """The encoding for each pair of a query and a key. A single step is at the last key."""
        if query_spatial_dim == single_step_dim and query_offset is None:
            query_offset = key_value_spatial_dim.get_size_tensor() - 1
        return self.of_distance(positions(key_value_spatial_dim) - offset_positions(query_spatial_dim, query_offset))

    def __call__(
        self, *, query_spatial_dim: Dim, key_value_spatial_dim: Dim, query_offset: Operand | None = None
    ) -> tuple[Tensor, Dim]:
        distance, dim = _distances(query_spatial_dim, key_value_spatial_dim, query_offset)
        return self.of_distance(distance), dim


class RotaryEncoding(Module):
    """Rotary position encoding (RoPE). It rotates each pair of features by the position times the pair's rate.

    The rates fall from 1 towards `1 / base`.

    The `layout` "halves" pairs each feature of the first half with its counterpart in the second, as Hugging Face's
    checkpoints do, and "interleaved" pairs neighbours. `factor` slows the rates down, and may be one for each pair.
    With `original_length`, it slows only those that turn less than `high_freq_factor` times within that length, and
    fully from `low_freq_factor` turns down, as in Llama 3.
    """

    def __init__(
        self,
        feat_dim: Dim,
        *,
        base: float = 1e4,
        layout: str = "halves",
        factor: float | Sequence[float] = 1.0,
        original_length: int | None = None,
        low_freq_factor: float = 1.0,
        high_freq_factor: float = 4.0,
    ) -> None:
        if layout not in ("halves", "interleaved"):
            raise DimcError(f'a rotary layout is "halves" or "interleaved", not {layout!r}')
        self.feat_dim = feat_dim
        self._sides = Dim(2, name="sides")
        self._pairs = Dim(_half(feat_dim), name="pairs")
        self._parts = [self._sides, self._pairs] if layout == "halves" else [self._pairs, self._sides]
        rates = base ** -(np.arange(self._pairs.size) / self._pairs.size)
        turns = rates * (original_length or 0) / (2 * np.pi)
        if np.size(factor) not in (1, len(rates)):
            raise DimcError(f"expected one factor, or one for each of the {len(rates)} pairs, not {np.size(factor)}")
        kept = np.interp(turns, [low_freq_factor, high_freq_factor], [0, 1])
        self._rates = rates * (kept + (1 - kept) / np.asarray(factor))

    @broadcasting()
    def __call__(self, x: Tensor, position: Tensor) -> Tensor:
        wide = widened(as_float(x))
        rates = convert_to_tensor(np.outer([-1, 1], self._rates), dims=[self._sides, self._pairs], dtype=wide.dtype)
        angles = cast(position, wide.dtype) * rates
        paired = split_dims(wide, axis=self.feat_dim, dims=self._parts)
        turned = paired * cos(angles) + reverse_sequence(paired, axis=self._sides) * sin(angles)
        return cast(merge_dims(turned, dims=self._parts, out_dim=self.feat_dim)[0], as_float(x).dtype)
