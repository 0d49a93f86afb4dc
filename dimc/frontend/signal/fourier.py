"""Fourier transforms of real signals, of any length."""

import math

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import COMPLEX, Array
from dimc.frontend.core.arithmetic import broadcasting, where
from dimc.frontend.core.complex_numbers import complex_as_real, real, real_as_complex
from dimc.frontend.core.creation import as_float, cast, convert_to_tensor, widened
from dimc.frontend.core.dims import Dim, as_dim, over
from dimc.frontend.core.index_arithmetic import dim_with, in_place_of, positions, read
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.contraction import exact_matmul
from dimc.frontend.functional.sequences import slice
from dimc.frontend.functional.shape import expand_dims, merge_dims, replace_dim, split_dims
from dimc.frontend.signal.windows import Slide, overlap_add, steps, unfold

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
    _check_frames(frame_step, frame_length, length)
    _require_real(x, "stft")
    samples = Dim(frame_length - frame_length % 2 if window_enforce_even else frame_length, name="samples")
    offset = 0 if align_window_left else (length - samples.size) // 2
    needed = frame_length if window_use_frame_length else length
    frames = dim_with(
        (as_dim(in_spatial_dim, "in_spatial_dim") - (needed - 1)).ceildiv_right(frame_step), out_spatial_dim
    )
    bins = dim_with(Dim(length // 2 + 1, name="bins"), out_dim)
    windows = unfold(widened(as_float(x)), [Slide(in_spatial_dim, samples, frames, -offset, frame_step)], 0, use_mask)
    spectrum = _forward(windows, samples, _hann(samples.size), offset, length, bins)
    spectrum = in_place_of(x, spectrum, {in_spatial_dim: [frames, bins]})
    spectrum.feature_dim = bins
    return spectrum, frames, bins


@broadcasting()
def istft(
    spectrum: Tensor,
    *,
    in_spatial_dim: Dim,
    in_dim: Dim,
    frame_step: int,
    frame_length: int,
    fft_length: int | None = None,
    align_window_left: bool = True,
    window_enforce_even: bool = True,
    out_spatial_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """The signal whose `stft` is nearest to `spectrum`, and its dim. A sample that no window weighs is 0.

    `in_spatial_dim` is the dim of the frames, and `in_dim` that of the bins.
    """
    length = fft_length or frame_length
    _check_frames(frame_step, frame_length, length)
    size = frame_length - frame_length % 2 if window_enforce_even else frame_length
    offset = 0 if align_window_left else (length - size) // 2
    samples = Dim(max(offset + size, frame_length), name="samples")
    hann = np.pad(_hann(size), (offset, samples.size - offset - size))
    pieces = _inverse(spectrum, in_dim, length, samples)
    window = convert_to_tensor(hann, dims=[samples], dtype=pieces.dtype)
    frames = as_dim(in_spatial_dim, "in_spatial_dim")
    at_most_one = frames - (frames - 1)
    out_dim = dim_with((frames - 1) * frame_step + at_most_one * samples.size, out_spatial_dim)
    total = overlap_add(pieces * window, frames, samples, out_dim, frame_step, 0)
    weights = overlap_add(
        expand_dims(window * window, [*over(frames), frames]), frames, samples, out_dim, frame_step, 0
    )
    signal = total / where(weights > 0, weights, 1)
    return in_place_of(spectrum, signal, {frames: [out_dim], in_dim: []}), out_dim


@broadcasting()
def rfft(x: Tensor, *, axis: Dim, fft_length: int | None = None, out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """The complex spectrum of a real signal, and the dim of its `fft_length // 2 + 1` bins.

    A row is cut to `fft_length` samples, or filled up with zeros. That defaults to the size of a static `axis`.
    """
    _require_real(x, "rfft")
    if fft_length is None and as_dim(axis, "axis").is_dynamic():
        raise DimcError(f"rfft along the dynamic dim {axis} needs fft_length=")
    (length,) = steps(axis.size if fft_length is None else fft_length, 1, "fft_length")
    samples = Dim(length, name="samples")
    bins = dim_with(Dim(length // 2 + 1, name="bins"), out_dim)
    signal, _ = slice(widened(as_float(x)), axis=axis, size=samples)
    return in_place_of(x, _forward(signal, samples, np.ones(length), 0, length, bins), {axis: [bins]}), bins


@broadcasting()
def irfft(
    spectrum: Tensor, *, axis: Dim, fft_length: int | None = None, out_dim: Dim | None = None
) -> tuple[Tensor, Dim]:
    """The inverse of `rfft`, and the dim of its `fft_length` samples: by default the even number that fits the bins."""
    (length,) = steps(2 * (as_dim(axis, "axis").size - 1) if fft_length is None else fft_length, 1, "fft_length")
    samples = Dim(length, name="samples")
    signal = in_place_of(spectrum, _inverse(spectrum, axis, length, samples), {axis: [samples]})
    return replace_dim(signal, in_dim=samples, out_dim=out_dim or samples)


def _require_real(x: Tensor, what: str) -> None:
    if as_tensor(x).dtype in COMPLEX:
        raise DimcError(f"{what} takes a real signal, not {x.type}")


def _check_frames(frame_step: int, frame_length: int, fft_length: int) -> None:
    steps([frame_step, frame_length], 2, "a frame's step and length")
    if fft_length < frame_length:
        raise DimcError(f"fft_length is {fft_length}, but a frame has {frame_length} samples")


def _hann(size: int) -> Array:
    return np.hanning(size + 1)[:-1] if size > 1 else np.ones(size)


def _complex_dtype(x: Tensor) -> str:
    return "complex128" if x.dtype in ("float64", "complex128") else "complex64"


def _forward(x: Tensor, samples: Dim, window: Array, offset: int, length: int, bins: Dim) -> Tensor:
    """The transform of `length` samples, which hold `x` times the window from `offset` on, and else zeros."""
    if length <= _LONGEST_MATRIX:
        matrix = window[:, None] * _roots(offset + np.arange(samples.size), np.arange(bins.size), length)
        return _times(x, matrix, [samples], bins)
    whole = Dim(length, name="samples")
    weighted = x * convert_to_tensor(window, dims=[samples], dtype=x.dtype)
    padded = read(weighted, {samples: positions(whole) - offset}, outside=0)
    full, frequencies = _transform(cast(padded, _complex_dtype(x)), whole)
    return read(full, {frequencies: positions(bins)})


def _inverse(spectrum: Tensor, bins: Dim, length: int, samples: Dim) -> Tensor:
    """The first `samples` of the real signal that has `length` of them."""
    as_tensor(spectrum).type.require([as_dim(bins, "the dim of the bins")], "the inverse transform")
    if bins.size != length // 2 + 1:
        raise DimcError(f"a transform of length {length} has {length // 2 + 1} bins, not {bins}")
    spectrum = cast(spectrum, _complex_dtype(spectrum))
    # A bin also stands for its mirror image, unless it is its own.
    shares = np.where(2 * np.arange(bins.size) % length == 0, 1, 2) / length
    if length <= _LONGEST_MATRIX:
        parts, pair = complex_as_real(spectrum)
        matrix = shares[:, None] * _roots(np.arange(bins.size), np.arange(samples.size), length)
        waves = convert_to_tensor(
            np.stack([matrix.real, matrix.imag], 1), dims=[bins, pair, samples], dtype=parts.dtype
        )
        return exact_matmul(parts, waves, reduce=[bins, pair])
    whole = Dim(length, name="bins")
    weighted = spectrum * convert_to_tensor(shares, dims=[bins], dtype=COMPLEX[spectrum.dtype])
    full, backwards = _transform(read(weighted, {bins: positions(whole)}, outside=0), whole)
    return read(real(full), {backwards: -positions(samples) % length})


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
