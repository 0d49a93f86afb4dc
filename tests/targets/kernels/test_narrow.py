"""The kernels that multiply int8, int4, float8 and pairs of bfloat16, in the form that each instruction set takes."""

import dataclasses
import functools
import re
import subprocess

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.driver.compiler import Artifact, trace_build
from dimc.runtime.artifact import open_artifact
from dimc.runtime.devices.discovery import NoDeviceError
from dimc.support.host import cpu_features
from dimc.targets.cpu import cpu_target, machine
from tests.support import aarch64
from tests.support.gpus import GPU_BUILDS, compile_for, require_device
from tests.support.matrix import exhaustive
from tests.support.narrow_layers import (
    WEIGHTS,
    assert_agrees,
    dequantized,
    expected,
    flat,
    forward,
    in_bfloat16,
    in_float8,
    in_int8,
    inputs,
)
from tests.support.suite import assert_rows, load

thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)
# The portable dot products take the same words as those of AVX-512 VNNI and BF16, so any host tests those tiles.
MACHINES = {
    "AVX512": dataclasses.replace(machine.AVX512, instruction_sets=("portable bfloat16",)),
    "AVX2": dataclasses.replace(machine.AVX2, instruction_sets=("portable bfloat16",)),
}
OPTIONS = {mode: {"quantize": mode} for mode in ("w8a8", "int4", "fp8")} | {"bfloat16": {"precision": "bfloat16"}}
LENGTHS = [150, 0, 3, 1, 66]


def compiled(build, mode):
    options = OPTIONS[mode]
    if build in MACHINES:
        target = dataclasses.replace(cpu_target(None), machine=MACHINES[build])
        traced = trace_build(forward, target, WEIGHTS, lambda _: None, precision=options.get("precision", "float32"))
        return Artifact(traced.quantized(options.get("quantize")))
    if build in ("cpu", *GPU_BUILDS):
        return compile_for(build, forward, weights=WEIGHTS, **options)
    where = {"mesh": "all:2", "layout": "hidden:all,wide:all"} if build == "mesh" else {"arch": build}
    return dimc.compile(forward, weights=WEIGHTS, **where, **options)


@functools.cache
def built(build, mode):
    return load(compiled(build, mode)).forward


@functools.cache
def rounded_weights(mode, rounded):
    if mode != "bfloat16":
        return dequantized(forward, WEIGHTS, mode, in_bfloat16 if rounded is in_bfloat16 else np.asarray)
    return WEIGHTS | {name: in_bfloat16(WEIGHTS[name]) for name in WEIGHTS if name.endswith((".weight", ".filter"))}


def check(outputs, mode, given, build="cpu"):
    is_on_amx = mode == "w8a8" and build in ("cpu", "mesh") and cpu_target(None).machine.has_amx
    is_in_halves = mode == "bfloat16" or (build, mode) == ("cuda", "int4") or is_on_amx
    rounded = in_bfloat16 if is_in_halves else in_float8 if mode == "fp8" else in_int8
    wanted = expected(rounded_weights(mode, rounded), rounded, **given)
    if mode == "bfloat16":
        wanted["embedded"] = WEIGHTS["embedding.weight"][given["ids"]]
    assert_agrees(outputs, wanted, 2**-7)


@pytest.mark.parametrize(
    ("build", "mode"),
    [
        *[("cpu", mode) for mode in ("w8a8", "int4")],
        ("AVX512", "bfloat16"),
        *[thorough(build, mode) for build in ("AVX512", "vulkan", "cuda") for mode in ("w8a8", "int4")],
        *[thorough(build, "fp8") for build in ("cpu", "vulkan", "cuda")],
        *[thorough(build, "bfloat16") for build in ("cpu", "AVX2")],
        *[thorough(build, "int4") for build in ("mesh", "cuda-mlir")],
        thorough("mesh", "fp8"),
        *[exhaustive(build, "w8a8") for build in ("mesh", "cuda-mlir")],
        exhaustive("cuda-mlir", "fp8"),
    ],
)
def test_it_multiplies_the_rounded_factors(request, build, mode):
    require_device(request, build)
    for lengths in ([9, 0, 3], [1]) if build in GPU_BUILDS else (LENGTHS, [1], [2], [5]):
        given = inputs(lengths)
        check(flat(built(build, mode)(**given)), mode, given, build)


@pytest.mark.skipif("AVX2" not in cpu_features(), reason="it runs AVX2 code")
def test_sums_in_16_bits_hold_an_input_that_is_parallel_to_its_weight():
    generator = np.random.default_rng(0)
    signs = generator.choice([-1, 1], (32, 64))
    patterns = [np.ones((1, 64)), signs[1:], *(signs * (np.arange(64) % 32 < count) for count in (2, 4, 8, 12, 16))]
    columns = np.concatenate([*patterns, generator.normal(size=(64, 64))]).astype("float32")
    features = rf.Dim(64, name="features")
    layer = rf.Linear(features, rf.Dim(len(columns), name="columns"), with_bias=False)

    @dimc.export({"x": dimc.Spec([rf.batch_dim, features], "float32")}, model=layer)
    def project(x):
        return layer(x)

    x = np.concatenate([columns, -columns])
    model = load(dimc.compile(project, weights={"weight": columns.T}, quantize="w8a8", arch="x86-64-v3"))
    norms = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(columns, axis=1))
    np.testing.assert_allclose(model.project(x=x)["output"] / norms, x @ columns.T / norms, atol=0.025)


@pytest.mark.parametrize(("build", "mode"), [("cpu", "w8a8"), ("cpu", "int4"), ("AVX512", "bfloat16")])
def test_a_row_does_not_depend_on_the_others(build, mode):
    given = inputs(LENGTHS)
    given["x"][3][:] = np.nan
    together = built(build, mode)(**given)
    assert np.isnan(together.rows("up")[3]).all()
    for number in (0, 2, 4):
        alone = built(build, mode)(**{name: rows[number : number + 1] for name, rows in given.items()})
        for name in ("stored", "staged", "attended", "conv"):
            assert_rows(alone.rows(name), together.rows(name)[number : number + 1], 0)
        assert_rows(alone["wide"][0], together["wide"][number], 0)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["w8a8", "int4"])
def test_the_integer_sums_are_the_same_on_every_instruction_set(mode):
    given = inputs(LENGTHS)
    own = "x86-64-v3" if cpu_target(None).machine.has_amx else "cpu"  # AMX multiplies no integers.
    for name in ("up", "wide", "odd", "conv"):
        assert_rows(flat(built(own, mode)(**given))[name], flat(built("AVX512", mode)(**given))[name], 1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("arch", "mode", "instruction", "feature"),
    [
        ("x86-64-v4+avx512vnni", "w8a8", r"vpdpbusd .*zmm", "AVX512VNNI"),
        ("x86-64-v4+avx512vnni+avx512bf16", "bfloat16", r"vdpbf16ps .*zmm", "AVX512BF16"),
        ("x86-64-v4", "int4", r"vpmaddubsw .*zmm", "AVX512BW"),
        ("x86-64-v3+avxvnni", "int4", r"\{vex\} vpdpbusd .*ymm", "AVXVNNI"),
        ("x86-64-v2", "int4", r"pmaddubsw .*xmm", "SSE42"),
    ],
)
@pytest.mark.skipif("x86_64" not in cpu_features(), reason="it disassembles x86-64 code")
def test_a_build_has_the_instructions_of_its_arch(arch, mode, instruction, feature, tmp_path):
    compiled(arch, mode).save(path := tmp_path / "model.vmfb")
    contents = path.read_bytes()
    (tmp_path / "code").write_bytes(contents[contents.index(b"\x7fELF") :])
    assert re.search(instruction, subprocess.check_output(["objdump", "-d", tmp_path / "code"], text=True))
    if feature in cpu_features():
        given = inputs(LENGTHS)
        check(flat(dimc.load(path).forward(**given)), mode, given, arch)
    else:
        with pytest.raises(NoDeviceError, match=f"needs .*{feature}"):
            dimc.load(path)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("arch", "mode"),
    [("aarch64+dotprod", "w8a8"), ("aarch64+dotprod", "int4"), ("aarch64", "int4"), ("aarch64", "bfloat16")],
)
def test_arm_builds_under_emulation(arch, mode, tmp_path):
    compiled(arch, mode).save(path := tmp_path / "model.vmfb")
    given = inputs([21, 0, 3])
    check(flat(aarch64.call(path, "forward", given, has_dot_product="+" in arch)), mode, given, arch)


@pytest.mark.parametrize("build", ["cpu", *map(thorough, ("vulkan", "cuda"))])
def test_the_weights_stay_narrow(build, tmp_path):
    compiled(build, "int4").save(path := tmp_path / "model.vmfb")
    manifest = open_artifact(path).manifest
    bits = {each.name: each.panels.bits for each in manifest.parameters if each.panels}
    assert {bits[f"{name}.weight"] for name in ("q", "up", "down", "from_wide")} == {bits["conv.filter"]} == {4}
    assert manifest.weight_bytes < sum(each.nbytes for each in WEIGHTS.values()) / 5


def test_a_value_is_rounded_by_the_kernel_that_computes_it():
    text = compiled("x86-64-v3", "w8a8").text("iree")
    # Only the arguments need a kernel for that: x, y, and a slice of y.
    assert len(re.findall(r"flow.dispatch @dimc.narrow", text)) == 3


def test_an_unknown_extension_is_refused():
    with pytest.raises(dimc.DimcError, match=r"x86-64-v3 takes \+avxvnni, \+amx, not \+dotprod"):
        dimc.compile(forward, weights=WEIGHTS, arch="x86-64-v3+dotprod")
