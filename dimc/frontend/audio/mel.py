"""Mel features."""

import math

import numpy as np

from dimc.errors import DimcError
from dimc.frontend.core.complex_numbers import imag, real
from dimc.frontend.core.creation import as_float, cast, convert_to_tensor
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.activations import safe_log
from dimc.frontend.functional.contraction import exact_matmul
from dimc.frontend.functional.shape import squeeze
from dimc.frontend.signal.fourier import stft


def mel_filterbank(
    x: Tensor,
    *,
    in_dim: Dim,
    out_dim: Dim,
    sampling_rate: float,
    fft_length: int | None = None,
    f_min: float | None = None,
    f_max: float | None = None,
) -> Tensor:
    """Sum a spectrum's bins under triangles of height 1, evenly spaced on the scale `log(1 + hertz / 700)`."""
    bins = as_dim(in_dim, "in_dim").size
    count = as_dim(out_dim, "out_dim").size
    fft_length = fft_length or 2 * (bins - 1)
    if fft_length // 2 + 1 != bins:
        raise DimcError(f"a transform of length {fft_length} has {fft_length // 2 + 1} bins, not {in_dim}")
    low, high = np.log1p(np.array([f_min or 0, f_max or sampling_rate / 2]) / 700)
    corners = 700 * np.expm1(np.linspace(low, high, count + 2)) * fft_length / sampling_rate
    triangles = [np.interp(np.arange(bins), corners[first : first + 3], [0, 1, 0]) for first in range(count)]
    bank = convert_to_tensor(
        np.transpose(triangles), dims=[in_dim, out_dim], dtype=as_float(x).dtype, feature_dim=out_dim
    )
    return exact_matmul(x, bank, reduce=in_dim)


def log_mel_filterbank_from_raw(
    raw_audio: Tensor,
    *,
    in_spatial_dim: Dim,
    out_dim: Dim,
    sampling_rate: int = 16000,
    window_len: float = 0.025,
    step_len: float = 0.01,
    n_fft: int | None = None,
    log_base: float = 10,
) -> tuple[Tensor, Dim]:
    """The logarithm of the mel-filtered power spectrum, and the dim of its frames. The two lengths are in seconds."""
    if (channel := as_tensor(raw_audio).feature_dim) and channel.dimension == 1:
        raw_audio = squeeze(raw_audio, channel)
    length = int(window_len * sampling_rate)
    step = int(step_len * sampling_rate)
    n_fft = n_fft or 1 << (length - 1).bit_length()
    spectrum, frames, bins = stft(
        raw_audio, in_spatial_dim=in_spatial_dim, frame_step=step, frame_length=length, fft_length=n_fft
    )
    power = real(spectrum) ** 2 + imag(spectrum) ** 2
    energies = mel_filterbank(power, in_dim=bins, out_dim=out_dim, sampling_rate=sampling_rate, fft_length=n_fft)
    return cast(safe_log(energies, eps=1e-10) / math.log(log_base), as_float(raw_audio).dtype), frames
