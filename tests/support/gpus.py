"""The builds that run GPU kernels: CUDA has those of Triton, and without it those of MLIR, as Vulkan does."""

import os
from unittest import mock

import pytest

import dimc

GPU_BUILDS = {"vulkan": "vulkan", "cuda": "cuda", "cuda-mlir": "cuda"}


def require_device(request, build):
    if build in GPU_BUILDS:
        request.getfixturevalue(GPU_BUILDS[build])


def compile_for(build, exports, **options):
    with mock.patch.dict(os.environ, DIMC_TRITON="0" if build == "cuda-mlir" else "1"):
        return dimc.compile(exports, target=GPU_BUILDS.get(build, build), **options)


def every_build(*quick):
    """The parameters of a fixture that runs on the CPU and on each GPU build. Only the `quick` are not thorough."""
    return [pytest.param(each, marks=[] if each in quick else pytest.mark.thorough) for each in ("cpu", *GPU_BUILDS)]
