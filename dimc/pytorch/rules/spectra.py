"""Rules for complex tensors and Fourier transforms."""

from collections.abc import Sequence

import dimc.frontend as rf
from dimc.frontend.core.index_arithmetic import positions as indices_along
from dimc.pytorch.positional import Positional
from dimc.pytorch.rules.registry import AtenCall, require, rule


@rule("view_as_complex")
def _as_complex(call: AtenCall, x: Positional) -> Positional:
    x, (pair,) = x.along(-1)
    return x.without(rf.real_as_complex(x.tensor, pair_dim=pair), [-1])


@rule("view_as_real")
def _as_real(call: AtenCall, x: Positional) -> Positional:
    parts, pair = rf.complex_as_real(x.tensor, out_dim=call.sizes.dim(call.shape[-1], x.axes))
    return Positional(parts, [*x.axes, pair])


@rule("_fft_r2c")
def _forward(call: AtenCall, x: Positional, dims: Sequence[int], normalization: int, onesided: bool) -> Positional:
    """Translate a forward Fourier transform.

    `normalization` is the power of the length's square root by which the result is divided.
    """
    x, axis = _transformed(x, dims)
    spectrum, bins = rf.rfft(x.tensor, axis=axis)
    if not onesided:  # The other half mirrors this one.
        place = indices_along(whole := rf.Dim(axis.size, name="bins"))
        spectrum = rf.gather(spectrum, indices=rf.minimum(place, axis.size - place), axis=bins)
        signs = rf.where(place < bins.size, 1.0, -1.0)
        spectrum = rf.make_complex(rf.real(spectrum), rf.imag(spectrum) * signs)
        bins = whole
    return x.replacing(spectrum * axis.size ** (-normalization / 2) if normalization else spectrum, dims, [bins])


@rule("_fft_c2r")
def _inverse(call: AtenCall, x: Positional, dims: Sequence[int], normalization: int, length: int) -> Positional:
    x, axis = _transformed(x, dims)
    signal, samples = rf.irfft(x.tensor, axis=axis, fft_length=int(length))
    return x.replacing(signal * samples.size ** (1 - normalization / 2), dims, [samples])


def _transformed(x: Positional, dims: Sequence[int]) -> tuple[Positional, rf.Dim]:
    x, (axis, *others) = x.along(*dims)
    require(axis.is_static() and not others, "a Fourier transform along a dynamic axis, or along several,")
    return x, axis
