"""Every form of the kernels: each CPU's tiles compiled for this host, and those of the GPUs."""

import dataclasses

import pytest

from dimc.driver.compiler import Artifact, trace_build
from dimc.targets.cpu import cpu_target, machine
from tests.support.gpus import GPU_BUILDS, compile_for

KERNEL_BUILDS = [
    "AVX2",
    *(pytest.param(each, marks=pytest.mark.thorough) for each in ("AVX512", "SSE", "NEON", *GPU_BUILDS)),
]


def compile_kernels(name, suite):
    if name in GPU_BUILDS:
        return compile_for(name, suite.exports, weights=suite.weights)
    target = dataclasses.replace(cpu_target(None), machine=getattr(machine, name))
    build = trace_build(suite.exports, target, suite.weights, report=lambda _: None)
    assert "dot_general" not in build.lowered.text
    return Artifact(build)
