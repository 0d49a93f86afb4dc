"""Every form of the kernels: each CPU's tiles compiled for this host, and those of the GPUs."""

import dataclasses
import functools

import pytest

from dimc.driver.compiler import Artifact, trace_build
from dimc.support.host import cpu_features
from dimc.targets.cpu import cpu_target, machine, target_with
from tests.support.gpus import GPU_BUILDS, compile_for
from tests.support.matrix import exhaustive
from tools import amxsim

needs_avx2 = pytest.mark.skipif("AVX2" not in cpu_features(), reason="AMX is a part of x86-64")


def kernel_builds(*, covered=()):
    """The parameters of a fixture that runs on each build. All but AVX2 are thorough, and the `covered` exhaustive.

    SSE and NEON have vectors of the same size, and Vulkan runs the kernels of cuda-mlir.
    """
    thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)
    others = ("AVX512", "SSE", "NEON", *GPU_BUILDS)
    return ["AVX2", *(exhaustive(each) if each in covered else thorough(each) for each in others)]


def compile_kernels(name, suite):
    if name in GPU_BUILDS:
        return compile_for(name, suite.exports, weights=suite.weights)
    target = dataclasses.replace(cpu_target(None), machine=getattr(machine, name))
    build = trace_build(suite.exports, target, suite.weights, report=lambda _: None)
    assert "dot_general" not in build.lowered.text
    return Artifact(build)


def amx_build(exports, weights, lanes=8, **options):
    """A build for this host with AMX, beside vectors of so many lanes. The process can then run it."""
    amxsim.install()
    unit = dataclasses.replace({8: machine.AVX2, 16: machine.AVX512}[lanes], has_amx=True)
    target = target_with(cpu_target(None).info, unit, ["--iree-llvmcpu-target-cpu=host"])
    return trace_build(exports, target, weights, lambda _: None, **options)
