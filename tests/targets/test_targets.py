import os
import struct
import subprocess
import sysconfig

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.ir import ops
from dimc.ir.program import Program
from dimc.support.host import cpu_features
from dimc.targets import find_target
from dimc.targets.iree import rules
from tests.support.matrix import exhaustive
from tests.support.programs import own
from tests.support.ptx import spills
from tests.support.random_programs import WEIGHTS, RandomProgram, check_programs
from tests.support.suite import assert_rows, batch, floats, load, other, random_rows, time

feat = rf.Dim(64, name="feat")
OP_CAPABILITY = 0x20011
MATRIX = 0
SHADER = 1
KEEPS_NAN = 4466
PROGRAMS = [RandomProgram(seed).export for seed in range(3)]


@pytest.mark.thorough
@pytest.mark.parametrize("first", [0, *map(exhaustive, (10, 20))])
def test_random_programs_on_the_cpu(first):
    check_programs(range(first, first + 10), "cpu")


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["vulkan", "cuda"], indirect=True)
def test_random_programs_on_a_gpu(backend):
    check_programs(range(30, 34), backend)


@pytest.mark.parametrize("target", ["cpu", "cuda", "vulkan"])
def test_every_op_has_a_lowering(target):
    never_seen = {ops.Mask, ops.SegmentedDot, *ops.PACKED_FORMS}
    assert own() - never_seen == own(find_target(target, None).module(Program({}), {}).rules)


@dimc.export({"x": floats(batch, time, feat)})
def encoder(x):
    attended = rf.dot_attention(x, x, x, key_dim=feat, axis=time)
    hidden = rf.normalize(
        rf.matmul(attended, rf.ones([feat, feat + 1]), reduce=feat) * rf.range_over_dim(feat + 1), axis=feat + 1
    )
    return {"mean": rf.reduce_mean(rf.gelu(hidden), axis=time), "sign": rf.sin(x) > 0}


@pytest.mark.thorough
@pytest.mark.parametrize(("arch", "built"), [("sm_75", "sm_75"), ("sm_89", "sm_89"), ("sm_90", "sm_80")])
def test_ptxas_accepts_the_ptx(recwarn, arch, built):
    ptx = dimc.compile([encoder, *PROGRAMS[:1]], target="cuda", arch=arch, weights=WEIGHTS).text("ptx")
    assert f".target {built}" in ptx
    assert not recwarn
    assert spills(ptx, arch) == {0}


@pytest.mark.thorough
@pytest.mark.parametrize(("dtype", "name"), [("float16", "f16"), ("bfloat16", "bf16")])
def test_16_bit_contractions_reach_tensor_cores(cuda, dtype, name):
    def products(x, z, w):
        scores = rf.matmul(x, z, reduce=feat)
        return {"linear": rf.matmul(x, w, reduce=feat), "scores": scores, "back": rf.matmul(scores, z, reduce=other)}

    dims = {"x": [batch, time, feat], "z": [batch, other, feat], "w": [feat, rf.Dim(128)]}
    export = dimc.export({key: dimc.Spec(each, dtype) for key, each in dims.items()})(products)
    artifact = dimc.compile(export, target="cuda")
    ptx = artifact.text("ptx")
    assert sum(f"mma.sync.aligned.m16n8k16.row.col.f32.{name}" in entry for entry in ptx.split(".entry")) == 3
    x, z, (w,) = (
        [np.sign(row) for row in random_rows(*each)] for each in [([3, 0, 70], 64), ([5, 2, 1], 64), ([64], 128)]
    )
    result = load(artifact).products(x=x, z=z, w=w)
    assert_rows([row.astype(float) for row in result.rows("linear")], [row @ w for row in x])
    assert_rows([row.astype(float) for row in result.rows("back")], [a @ b.T @ b for a, b in zip(x, z, strict=True)])
    assert spills(ptx) == {0}


def test_default_vulkan_build_is_portable(tmp_path):
    """Its shaders ask only to keep NaN, and for no 8-, 16- or 64-bit types, and no subgroups."""
    dimc.compile([encoder, *PROGRAMS], target="vulkan", weights=WEIGHTS).save(tmp_path / "model.vmfb")
    shaders = (tmp_path / "model.vmfb").read_bytes().split(struct.pack("<I", 0x07230203))[1:]
    assert len(shaders) > 5
    for shader in shaders:
        instructions = struct.iter_unpack("<2I", shader[16:64])
        assert {operand for opcode, operand in instructions if opcode == OP_CAPABILITY} <= {MATRIX, SHADER, KEEPS_NAN}


@pytest.mark.thorough
@pytest.mark.parametrize("arch", ["x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"])
def test_a_cpu_build_runs_or_is_refused(arch):
    artifact = dimc.compile(encoder, arch=arch)
    x = [np.eye(5, 64, dtype="float32")]
    needed = {"x86-64-v2": "SSE42", "x86-64-v3": "AVX2", "x86-64-v4": "AVX512BW", "aarch64": "aarch64"}[arch]
    if needed in cpu_features():
        np.testing.assert_allclose(load(artifact).encoder(x=x)["mean"], dimc.interpret(encoder)(x=x)["mean"], atol=1e-5)
    else:
        with pytest.raises(dimc.DimcError, match=f"built for {arch} and needs"):
            load(artifact)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gpu"}, "the targets are cpu, cuda, vulkan and xla"),
        ({"arch": "sm_80"}, "a CPU --arch is one of"),
        ({"target": "cuda", "arch": "hopper"}, "compute capability"),
        ({"target": "vulkan", "arch": "x"}, "a Vulkan --arch is one of"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(dimc.DimcError, match=message):
        dimc.compile(encoder, **options)


def test_an_iree_failure_names_the_users_line_and_leaves_a_reproducer(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setitem(rules.common.NAMES, "sin", "no_such_op")
    with pytest.raises(dimc.DimcError, match="IREE could not compile this") as caught:
        dimc.compile(encoder, target="cuda")
    assert caught.value.where == f"{__file__}:{encoder.function.__code__.co_firstlineno + 6}"
    (kept,) = tmp_path.iterdir()
    assert str(kept) in str(caught.value)
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.defpath])
    again = subprocess.run(
        ["sh", kept / "reproduce.sh"], env={"PATH": path}, capture_output=True, text=True, check=False
    )
    assert "no_such_op" in again.stderr
    assert again.stderr == (kept / "stderr.txt").read_text()  # iree-compile would run other phases, and say more.


@pytest.mark.thorough
def test_fusions_that_cuda_cannot_compile(cuda):
    """The first slices the sum with a small bias, and the second reduces a concatenation."""
    check_programs([134, 195], "cuda")
