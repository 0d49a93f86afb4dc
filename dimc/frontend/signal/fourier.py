"""The short-time Fourier transform, of any length."""

import math

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import COMPLEX, Array
from dimc.frontend.core.arithmetic import broadcasting
from dimc.frontend.core.creation import as_float, cast, convert_to_tensor, widened
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.index_arithmetic import dim_with, in_place_of, positions, read
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.complex_numbers import complex_as_real, real_as_complex
from dimc.frontend.functional.contraction import exact_matmul
from dimc.frontend.functional.shape import merge_dims, split_dims
from dimc.frontend.signal.windows import Slide, steps, unfold

# Up to this length one product with a matrix is the fastest transform. A longer one is put together of short ones.
_LONGEST_MATRIX = 1024
_LONGEST_FACTOR = 256


@broadcasting()
def stft(
    x: Tensor,
    *,
    in_spatial_dim: Dim,
    frame_step: int,
    frame_length: int,
    fft_length: int | None = None,
    window_use_frame_length: bool = True,
    align_window_left: bool = True,
    window_enforce_even: bool = True,
    out_spatial_dim: Dim | None = None,
    out_dim: Dim | None = None,
    use_mask: bool | None = None,
) -> tuple[Tensor, Dim, Dim]:
    """The complex spectrum of each frame under a periodic Hann window, the dim of the frames and that of the bins.

    There is a frame wherever `frame_length` samples fit, or `fft_length` without `window_use_frame_length`. The window
    lies at the start of the `fft_length` samples, or in their middle without `align_window_left`.
    """
    length = fft_length or frame_length
    steps([frame_step, frame_length], 2, "a frame's step and length")
    if as_tensor(x).dtype in COMPLEX:
        raise DimcError(f"stft takes a real signal, not {x.type}")
    if length < frame_length:
        raise DimcError(f"fft_length is {length}, but a frame has {frame_length} samples")
    samples = Dim(frame_length - frame_length % 2 if window_enforce_even else frame_length, name="samples")
    offset = 0 if align_window_left else (length - samples.size) // 2
    needed = frame_length if window_use_frame_length else length
    frames = dim_with(
        (as_dim(in_spatial_dim, "in_spatial_dim") - (needed - 1)).ceildiv_right(frame_step), out_spatial_dim
    )
    bins = dim_with(Dim(length // 2 + 1, name="bins"), out_dim)
    windows = unfold(widened(as_float(x)), [Slide(in_spatial_dim, samples, frames, -offset, frame_step)], 0, use_mask)
    hann = np.hanning(samples.size + 1)[:-1] if samples.size > 1 else np.ones(samples.size)
    if length <= _LONGEST_MATRIX:
        matrix = hann[:, None] * _roots(offset + np.arange(samples.size), np.arange(bins.size), length)
        spectrum = _times(windows, matrix, [samples], bins)
    else:
        whole = Dim(length, name="samples")
        weighted = windows * convert_to_tensor(hann, dims=[samples], dtype=windows.dtype)
        padded = read(weighted, {samples: positions(whole) - offset}, outside=0)
        full, frequencies = _transform(cast(padded, "complex128" if x.dtype == "float64" else "complex64"), whole)
        spectrum = read(full, {frequencies: positions(bins)})
    spectrum = in_place_of(x, spectrum, {in_spatial_dim: [frames, bins]})
    spectrum.feature_dim = bins
    return spectrum, frames, bins


def _roots(rows: Array, columns: Array, length: int) -> Array:
    return np.asarray(np.exp(-2j * np.pi * (np.outer(rows, columns) % length) / length))


def _times(x: Tensor, matrix: Array, rows: list[Dim], columns: Dim) -> Tensor:
    """A real tensor times a complex matrix, as one real product."""
    pair = Dim(2, name="pair")
    parts = convert_to_tensor(np.stack([matrix.real, matrix.imag], -1), dims=[*rows, columns, pair], dtype=x.dtype)
    return real_as_complex(exact_matmul(x, parts, reduce=rows), pair_dim=pair)


def _transform(x: Tensor, axis: Dim) -> tuple[Tensor, Dim]:
    """The discrete Fourier transform of a complex tensor, along a new dim."""
    if axis.size <= _LONGEST_FACTOR:
        (parts, pair) = complex_as_real(x)
        frequencies = Dim(axis.size, name="frequencies")
        matrix = _roots(np.arange(axis.size), np.arange(axis.size), axis.size)
        return _times(parts, np.stack([matrix, 1j * matrix], 1), [axis, pair], frequencies), frequencies
    factor = max(each for each in range(1, math.isqrt(axis.size) + 1) if axis.size % each == 0)
    if factor == 1:
        return _chirp_transform(x, axis)
    # Cooley and Tukey: transform the columns of a matrix, turn each element, and transform the rows.
    rows = Dim(factor, name="rows")
    columns = Dim(axis.size // factor, name="columns")
    x, fine = _transform(split_dims(x, axis=axis, dims=[rows, columns]), rows)
    turns = _roots(np.arange(fine.size), np.arange(columns.size), axis.size)
    x, coarse = _transform(x * convert_to_tensor(turns, dims=[fine, columns], dtype=x.dtype), columns)
    return merge_dims(x, dims=[coarse, fine], out_dim=Dim(axis.size, name="frequencies"))


def _chirp_transform(x: Tensor, axis: Dim) -> tuple[Tensor, Dim]:
    """Bluestein's method for a prime length: the transform is a convolution with a chirp, done at a power of 2."""
    length = axis.size
    frequencies = Dim(axis.size, name="frequencies")
    wide = Dim(1 << (2 * length - 2).bit_length(), name="wide")
    chirp = np.exp(-1j * np.pi * (np.arange(length) ** 2 % (2 * length)) / length)
    kernel = np.concatenate([chirp, np.zeros(wide.size - 2 * length + 1), chirp[:0:-1]]).conj()
    x = read(x * convert_to_tensor(chirp, dims=[axis], dtype=x.dtype), {axis: positions(wide)}, outside=0)
    x, spectral = _transform(x, wide)
    response = convert_to_tensor(np.fft.fft(kernel) / wide.size, dims=[spectral], dtype=x.dtype)
    # The inverse transform is the forward one, read backwards.
    x, backwards = _transform(x * response, spectral)
    x = read(x, {backwards: -positions(frequencies) % wide.size})
    return x * convert_to_tensor(chirp, dims=[frequencies], dtype=x.dtype), frequencies
