"""Convolution, pooling and spectra."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support import reference
from tests.support.suite import Suite, assert_rows, batch, floats, poisoned, random_rows, random_weights, time
from tests.support.table import Table, feat, height

pytestmark = pytest.mark.thorough_if_compiled

hidden = rf.Dim(6, name="hidden")
two = rf.Dim(2, name="two")
three = rf.Dim(3, name="three")
model = rf.ModuleList(
    {
        "same": rf.Conv1d(feat, feat, 4, padding="same"),
        "strided": rf.Conv1d(feat, hidden, 4, padding="same", strides=3, dilation_rate=2, with_bias=False),
        "grouped": rf.Conv1d(feat, hidden, 3, padding="valid", strides=2, groups=2),
        "depthwise": rf.Conv1d(feat, feat, 5, padding=1, groups=4),
        "plane": rf.Conv2d(feat, hidden, (3, 2), padding="same", strides=(2, 1)),
        "space": rf.Conv3d(two, hidden, 2, padding="valid"),
        "up": rf.TransposedConv1d(feat, feat, 5, padding="valid", strides=2),
        "up_same": rf.TransposedConv1d(feat, hidden, 5, padding="same", strides=2),
        "up_sparse": rf.TransposedConv1d(
            feat, hidden, 2, padding="valid", strides=3, output_padding=2, remove_padding=1
        ),
        "up_plane": rf.TransposedConv2d(feat, hidden, (2, 3), padding="valid"),
    }
)
weights = random_weights(model)


def conv_case(name, *options):
    return lambda x: model[name](x, in_spatial_dim=time), lambda x: reference.conv(x, weights, name, *options)


def spread(x, name, strides, shape, start=0):
    filters = weights[f"{name}.filter"]
    out = np.zeros([length + 9 for length in shape] + [filters.shape[1]])
    for at in np.ndindex(x.shape[:-1]):
        for tap in np.ndindex(filters.shape[2:]):
            out[tuple(np.multiply(at, strides) + tap)] += x[at] @ filters[:, :, *tap]
    return out[tuple(slice(start, start + length) for length in shape)] + weights[f"{name}.bias"]


def up_case(name, stride, growth, start=0):
    return lambda x: model[name](x, in_spatial_dim=time), lambda x: spread(
        x, name, stride, [len(x) * stride + growth], start
    )


def in_space(image):
    halves = rf.Dim(2, name="halves")
    return model["space"](rf.split_dims(image, axis=feat, dims=[halves, two]), in_spatial_dims=[time, height, halves])


def functional(function, x, **options):
    kernel = rf.convert_to_tensor(np.arange(24.0).reshape(2, 4, 3), dims=[two, feat, three], dtype="float32")
    return function(x, in_dim=feat, out_dim=two, in_spatial_dims=[time], filter=kernel, filter_size=[three], **options)


def pooled(fold, x, *options):
    taps = reference.windows(x, *options, fill=np.nan)
    return fold(taps, tuple(range(x.ndim - 1, taps.ndim - 1)))


test_rows = Table(
    {
        "same": conv_case("same"),
        "strided": conv_case("strided", "same", [3], [2]),
        "grouped": conv_case("grouped", "valid", [2]),
        "depthwise": conv_case("depthwise", 1),
        "two in a row": (
            lambda x: model["strided"](rf.tanh(model["same"](x, in_spatial_dim=time)[0]), in_spatial_dim=time),
            lambda x: conv_case("strided", "same", [3], [2])[1](np.tanh(conv_case("same")[1](x))),
        ),
        "plane": (
            lambda image: model["plane"](image, in_spatial_dims=[time, height]),
            lambda image: reference.conv(image, weights, "plane", "same", [2, 1]),
        ),
        "space": (in_space, lambda image: reference.conv(image.reshape(-1, 5, 2, 2), weights, "space", "valid")),
        "conv": (
            lambda x: functional(rf.conv, x, padding="same"),
            lambda x: reference.conv(x, {"f.filter": np.arange(24).reshape(2, 4, 3)}, "f"),
        ),
        "transposed_conv": (
            lambda x: functional(rf.transposed_conv, x, padding="valid"),
            lambda x: np.einsum("ti,oik->tko", x, np.arange(24).reshape(2, 4, 3)).reshape(-1, 2),
        ),
        "up": up_case("up", 2, 3),
        "up_same": up_case("up_same", 2, 0, 1),
        "up_sparse": up_case("up_sparse", 3, 0),
        "up_plane": (
            lambda image: model["up_plane"](image, in_spatial_dims=[time, height]),
            lambda image: spread(image, "up_plane", [2, 3], [2 * len(image), 15]),
        ),
        "max_pool1d": (
            lambda x: rf.max_pool1d(
                x - 9, pool_size=3, strides=2, dilation_rate=2, padding="same", in_spatial_dim=time
            ),
            lambda x: pooled(np.nanmax, x - 9, [3], "same", [2], [2]),
        ),
        "max_pool": (
            lambda image: rf.max_pool(image, pool_size=2, in_spatial_dims=[time, height]),
            lambda image: pooled(np.max, image, [2, 2], "valid", [2, 2], [1, 1]),
        ),
        "pool1d": (
            lambda x: rf.pool1d(x, mode="avg", pool_size=3, strides=1, padding="same", in_spatial_dim=time),
            lambda x: pooled(np.nanmean, x, [3], "same", [1], [1]),
        ),
        "pool2d": (
            lambda image: rf.pool2d(
                image, mode="avg", pool_size=3, strides=2, padding=1, in_spatial_dims=[time, height]
            ),
            lambda image: pooled(np.nanmean, image, [3, 3], 1, [2, 2], [1, 1]),
        ),
        "pool counts zeros": (
            lambda x: rf.pool(x, mode="avg", pool_size=2, padding="same", in_spatial_dims=time),
            lambda x: pooled(np.nansum, x, [2], "same", [2], [1]) / 2,
        ),
    },
    model,
).test()

suite = Suite()
# Each has the frame's length, the transform's, the window's, the window's start, and the samples that a frame needs.
STFTS = {
    "plain": ({}, 60, 64, 60, 0, 60),
    "odd": ({"window_enforce_even": False}, 25, 25, 25, 0, 25),
    "made even": ({"align_window_left": False}, 25, 31, 24, 3, 25),
    "whole frames": ({"window_use_frame_length": False, "align_window_left": False}, 20, 40, 20, 10, 40),
    "long": ({"align_window_left": False}, 1200, 1500, 1200, 150, 1200),
    "long prime": ({}, 1030, 1031, 1030, 0, 1030),
}


def spectra(row, length, size, start, needed, step=150):
    window = np.zeros(length)
    window[start : start + size] = np.sin(np.pi * np.arange(size) / size) ** 2
    frames = [np.r_[row, np.zeros(length)][first : first + length] for first in range(0, len(row) - needed + 1, step)]
    return np.fft.rfft(np.reshape(frames, (-1, length)) * window)


@suite.export
def transforms(s=floats(batch, time)):
    return {
        name: rf.stft(s, in_spatial_dim=time, frame_step=150, frame_length=frame, fft_length=length, **options)[0]
        for name, (options, frame, length, *_) in STFTS.items()
    } | {"mel": rf.audio.log_mel_filterbank_from_raw(s, in_spatial_dim=time, out_dim=hidden)[0]}


def test_stft_and_log_mel(backend):
    lengths = [1700, 0, 24, 39, 400]
    rows = random_rows(lengths)
    result = suite.on(backend).transforms(s=poisoned(rows), time=lengths)
    for name, (_, _, *sizes) in STFTS.items():
        assert result[name].dtype == np.complex64
        assert_rows(result.rows(name), [spectra(row, *sizes) for row in rows], 1e-4)
    corners = 700 * (10 ** np.linspace(0, np.log10(1 + 8000 / 700), 8) - 1)
    hertz = np.arange(257)[:, None] * 16000 / 512
    bank = np.minimum(
        (hertz - corners[:-2]) / np.diff(corners)[:-1], (corners[2:] - hertz) / np.diff(corners)[1:]
    ).clip(0)
    assert_rows(result.rows("mel"), [np.log10(abs(spectra(row, 512, 400, 0, 400, 160)) ** 2 @ bank) for row in rows])


def test_mel_filterbank_between_two_frequencies():
    bins = rf.Dim(5, name="bins")
    spectrum = rf.convert_to_tensor(np.eye(5), dims=[height, bins], dtype="float32")
    # 1 + hertz / 700 is 2, 4 and 8 at the triangle's corners.
    bank = rf.audio.mel_filterbank(spectrum, in_dim=bins, out_dim=rf.Dim(1), sampling_rate=11200, f_min=700, f_max=4900)
    np.testing.assert_allclose(bank.raw_tensor[:, 0], [0, 0.5, 0.75, 0.25, 0], atol=1e-6)


def complex_rows(x):
    return rf.real_as_complex(rf.split_dims(x, axis=feat, dims=[two, feat // 2]), pair_dim=feat // 2)


def complex_case(program, expected):
    return lambda x: program(complex_rows(x)), lambda x: expected(x[:, ::2] + 1j * x[:, 1::2])


test_complex_numbers = Table(
    {
        "abs": complex_case(lambda c: rf.abs(c * 1e30) / 1e30, abs),
        "arithmetic": complex_case(lambda c: -c * c / (c + 3j) - 1, lambda c: -c * c / (c + 3j) - 1),
        "parts": complex_case(lambda c: rf.make_complex(rf.imag(c), rf.real(c)), lambda c: 1j * c.conj()),
        "as real": complex_case(rf.complex_as_real, lambda c: np.stack([c.real, c.imag], -1)),
        "mean": complex_case(lambda c: rf.reduce_mean(c, axis=time), lambda c: c.sum(0) / max(len(c), 1)),
        "matmul": complex_case(lambda c: rf.matmul(c, c, reduce=time), lambda c: (c * c).sum(0)),
        "pad": complex_case(lambda c: rf.pad(c, axes=[time], padding=[(1, 0)]), lambda c: np.vstack([[0, 0], c])),
        "equal": complex_case(lambda c: c == rf.where(rf.real(c) > 0, c, rf.real(c)), lambda c: c.real > 0),
    }
).test()


def test_what_a_complex_tensor_cannot_do():
    export = dimc.export({"x": floats(batch, feat)})(lambda x: rf.tanh(complex_rows(x)))
    with pytest.raises(dimc.DimcError, match="tanh does not take a complex tensor"):
        dimc.compile(export)


COMPLEX_ROWS = dimc.Spec([batch, time], "complex64")


@suite.export
def turned(z=COMPLEX_ROWS):
    return {"size": rf.abs(z), "square": z * z}


def test_a_complex_input(backend):
    rows = [np.array([3 + 4j, -1j]), np.array([], complex), np.array([2 + 0j])]
    result = suite.on(backend).turned(z=rows)
    assert_rows(result.rows("size"), [[5, 1], [], [2]])
    assert_rows(result.rows("square"), [[-7 + 24j, -1], [], [4]])
