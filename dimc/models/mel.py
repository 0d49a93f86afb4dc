"""The mel energies from which speech models take their features."""

import numpy as np

import dimc.frontend as rf
from dimc.frontend.functional.contraction import exact_matmul


def mel_energies(spectrum: rf.Tensor, bins: rf.Dim, mels: rf.Dim, sampling_rate: int, highest: float) -> rf.Tensor:
    """Weigh a spectrum's power with triangles of equal area, which reach up to the `highest` frequency.

    They lie evenly on Slaney's scale, which is linear up to 1 kHz and logarithmic above.
    """
    step = np.log(6.4) / 27
    points = np.linspace(0, 15 + np.log(highest / 1000) / step, mels.size + 2)
    hertz = np.where(points < 15, points * 200 / 3, 1000 * np.exp(step * (points - 15)))
    corners = np.lib.stride_tricks.sliding_window_view(hertz, 3)
    frequencies = np.linspace(0, sampling_rate / 2, bins.size)
    triangles = np.transpose([np.interp(frequencies, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])
    filters = rf.convert_to_tensor(triangles, dims=[bins, mels], dtype="float32")
    return exact_matmul(rf.real(spectrum) ** 2 + rf.imag(spectrum) ** 2, filters, reduce=bins)
