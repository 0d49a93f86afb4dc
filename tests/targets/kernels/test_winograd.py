"""Convolutions of 3 by 3 on the CPU, which take Winograd's method where their windows allow it."""

import functools
import re

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support import reference
from tests.support.kernel_builds import compile_kernels
from tests.support.suite import Suite, assert_rows, batch, floats, load

feat = rf.Dim(96, name="feat")  # That is two K blocks or more.
out = rf.Dim(64, name="out")
height, width = (rf.Dim(name=name) for name in ("height", "width"))
ragged = [rf.Dim(name=name, over=batch) for name in ("rows", "columns")]
model = rf.Module()
model.same = rf.Conv2d(feat, feat, 3, padding="same")
model.valid = rf.Conv2d(feat, out, 3, padding="valid")
model.strided = rf.Conv2d(feat, out, 3, padding=1, strides=(1, 2))
model.dilated = rf.Conv2d(feat, out, 3, padding=2, dilation_rate=(2, 1))
suite = Suite(model)


@suite.export
def images(x=floats(batch, height, width, feat)):
    results = {name: getattr(model, name)(x, in_spatial_dims=[height, width])[0] for name in ("same", "valid")}
    return results | {"same": results["same"] + x}


@suite.export
def ragged_images(x=floats(batch, *ragged, feat)):
    return model.valid(x, in_spatial_dims=ragged)[0]


@suite.export
def skipping(x=floats(batch, height, width, feat)):
    return {name: getattr(model, name)(x, in_spatial_dims=[height, width])[0] for name in ("strided", "dilated")}


@functools.cache
def _built(name):
    return load(compile_kernels(name, suite))


@pytest.fixture(params=["AVX2", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("AVX512", "NEON"))])
def kernels(request):
    return _built(request.param)


def random_images(*shape):
    return np.random.default_rng(0).normal(size=(*shape, feat.size)).astype("float32")


def check(result, x, weights=suite.weights):
    with np.errstate(invalid="ignore"):
        assert_rows(result["same"], [reference.conv(each, weights, "same") + each for each in x.astype(float)], 1e-4)
        assert_rows(
            result["valid"], [reference.conv(each, weights, "valid", "valid") for each in x.astype(float)], 1e-4
        )


@pytest.mark.parametrize(("export", "count"), [(images, 2), (skipping, 0)])
def test_only_windows_that_share_their_frames_take_it(export, count):
    text = dimc.compile(export, weights=suite.weights).text("iree")
    assert len(re.findall(r"flow.dispatch @dimc.winograd\.", text)) == count


@pytest.mark.parametrize("shape", [(1, 8, 12), (3, 21, 18), (2, 3, 3), (1, 5, 7), (2, 1, 1), (2, 0, 3), (0, 4, 4)])
def test_images_of_any_size(kernels, shape):
    x = random_images(*shape)
    check(kernels.images(x=x), x)


def test_strides_and_dilation(kernels):
    (x,) = random_images(1, 6, 9)
    result = kernels.skipping(x=x[None])
    assert_rows(result["strided"], [reference.conv(x, suite.weights, "strided", 1, [1, 2])], 1e-4)
    assert_rows(result["dilated"], [reference.conv(x, suite.weights, "dilated", 2, dilations=[2, 1])], 1e-4)


@pytest.mark.parametrize("number", [np.inf, np.nan])
def test_what_is_not_finite_reaches_only_its_own_windows(kernels, number):
    x = random_images(1, 9, 9)
    x[0, 4, 2, 70] = number
    result = kernels.images(x=x)
    assert (~np.isfinite(result["same"])).any(-1).sum() == 9
    check(result, x)


def test_a_ragged_image_has_the_same_bits_alone(kernels):
    x = random_images(2, 11, 14)
    x[1, 7:] = x[1, :, 5:] = 1e30
    together = kernels.ragged_images(x=x, rows=[11, 7], columns=[14, 5])["output"][1, :5, :3]
    alone = kernels.ragged_images(x=x[1:, :7, :5], rows=[7], columns=[5])["output"]
    assert_rows(alone, [together], 0)
    assert_rows(alone, [reference.conv(x[1, :7, :5], suite.weights, "valid", "valid")], 1e-4)


@pytest.mark.thorough
def test_weights_in_16_bits():
    weights = {name: each.astype("float16") for name, each in suite.weights.items()}
    x = random_images(2, 6, 7)
    check(load(dimc.compile(images, weights=weights)).images(x=x), x, weights)
