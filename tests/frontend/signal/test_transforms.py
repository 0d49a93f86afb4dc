"""Fourier transforms and their inverses, and resampling."""

import numpy as np
import pytest

import dimc.frontend as rf
from tests.support.table import Table, feat, time

pytestmark = pytest.mark.thorough_if_compiled


def filled(row, length):
    return np.r_[row, np.zeros(length)][:length]


def rfft_case(length):
    return lambda s: rf.rfft(s, axis=time, fft_length=length), lambda s: np.fft.rfft(filled(s, length))


def irfft_case(length):
    def delayed(s):
        spectrum, bins = rf.rfft(s, axis=time, fft_length=length)
        return rf.irfft(spectrum * (1 + 2j), axis=bins, fft_length=length)

    return delayed, lambda s: np.fft.irfft(np.fft.rfft(filled(s, length)) * (1 + 2j), length)


def round_trip(s):
    spectrum, frames, bins = rf.stft(s, in_spatial_dim=time, frame_step=2, frame_length=4)
    return rf.istft(spectrum, in_spatial_dim=frames, in_dim=bins, frame_step=2, frame_length=4)


def covered(s):
    """The samples of the whole frames. The window gives the first no weight."""
    return np.r_[0, s[1 : len(s) // 2 * 2]] if len(s) >= 4 else s[:0]


def resized(x, places):
    return (
        np.transpose([np.interp(places, range(len(x)), column) for column in x.T])
        if len(x)
        else 0 * places[:, None] * np.ones(4)
    )


def interpolate_case(places, **options):
    return lambda x: rf.interpolate(x, axis=time, **options), lambda x: resized(x, places(len(x)))


test_rows = Table(
    {
        "rfft of a static dim": (lambda x: rf.rfft(x, axis=feat), lambda x: np.fft.rfft(x)),
        "rfft": rfft_case(9),
        "long rfft": rfft_case(1200),
        "even irfft": irfft_case(8),
        "odd irfft": irfft_case(9),
        "long irfft": irfft_case(1125),
        "istft": (round_trip, covered),
        "nearest to a size": interpolate_case(lambda n: np.arange(5) * n // 5, size=5),
        "nearest by a factor": interpolate_case(lambda n: np.arange(n * 3 // 2) * 2 // 3, scale_factor=1.5),
        "linear to a size": interpolate_case(lambda n: (np.arange(5) + 0.5) * n / 5 - 0.5, size=5, mode="linear"),
        "linear by a factor": interpolate_case(
            lambda n: (np.arange(n * 2) + 0.5) / 2 - 0.5, scale_factor=2, mode="linear"
        ),
        "corners": interpolate_case(lambda n: np.linspace(0, n - 1, 5), size=5, mode="linear", align_corners=True),
    }
).test()
