"""Sharded artifacts on threads, and what `dimc plan` says of them."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import dimc
import dimc.frontend as rf
from dimc.driver.layouts import LayoutRequest
from dimc.runtime.artifact import open_artifact
from dimc.runtime.devices.discovery import open_device
from dimc.support.collectives import Rank
from dimc.targets import find_target
from tests.support.matrix import exhaustive
from tests.support.programs import traced
from tests.support.random_programs import check_programs
from tests.support.suite import assert_rows, batch, floats, load, random_rows, random_weights, time

pytestmark = pytest.mark.thorough_on_gpus

TASKS = Path("/proc/self/task")
B = 12
D = 8
H = 20
width = rf.Dim(D, name="width")
hidden = rf.Dim(H, name="hidden")
mlp = rf.Module()
mlp.w = rf.Parameter([width, hidden])
mlp.v = rf.Parameter([hidden, width])
WEIGHTS = random_weights(mlp)


@dimc.export({"x": floats(batch, width), "dy": floats(batch, width)}, model=mlp)
def both_ways(x, dy):
    y = rf.matmul(rf.relu(rf.matmul(x, mlp.w, reduce=width)), mlp.v, reduce=hidden)
    dx, dw, dv = rf.gradients(rf.reduce_sum(y * dy, axis=y.dims), [x, mlp.w, mlp.v])
    return {"y": y, "dx": dx, "dw": dw, "dv": dv}


def plan(mesh, layout, memory_limit=None, rows=B):
    request = LayoutRequest.parse(mesh, layout, {"batch": rows}, memory_limit)
    program = traced(both_ways)
    return request.plan(program, request.resolve(program))


@pytest.mark.parametrize(
    ("mesh", "layout", "theory"),
    [
        ("all:4", "batch:all", 2 * D * H),
        ("all:4", "hidden:all", 2 * B * D),
        ("rows:3,cols:2", "batch:rows,hidden:cols", 2 * D * (B // 3 + H // 2)),
    ],
)
def test_the_plan_and_the_runtime_count_what_theory_does(mesh, layout, theory):
    transfers = plan(mesh, layout).functions["both_ways"].transfers
    assert sum(each.values for each in transfers if each.kind == "all-reduce sum") == theory
    model = load(dimc.compile(both_ways, weights=WEIGHTS, mesh=mesh, layout=layout))
    (x, dy) = random_rows([B, B], D)
    (w, v) = WEIGHTS.values()
    result = model.both_ways(x=x, dy=dy)
    dh = dy @ v.T * (x @ w > 0)
    assert_rows([*result.values()], [np.maximum(x @ w, 0) @ v, dh @ w.T, x.T @ dh, np.maximum(x @ w, 0).T @ dy])
    kinds = {each.kind for each in transfers}
    assert dimc.traffic(model) == {kind: sum(each.bytes for each in transfers if each.kind == kind) for kind in kinds}


def test_auto_picks_the_cheapest_layout_that_fits():
    assert str(plan("all:2", "auto", rows=10**6).layout) == "batch:all"
    assert str(plan("all:2", "auto", rows=1).layout) == ""
    tight = plan("all:2", "hidden:all", rows=1).memory
    assert plan("all:2", "auto", tight, rows=1).weight_bytes == 4 * D * H
    with pytest.raises(dimc.DimcError, match=r"no layout fits: even .* more than the limit of 100 bytes"):
        plan("all:2", "auto", "0.1kB")


class Net(rf.Module):
    def __init__(self):
        self.expand = rf.Linear(width, hidden)
        self.shrink = rf.Linear(hidden, width)
        self.norm = rf.BatchNorm(hidden)
        self.expand.weight.trainable = False

    def __call__(self, x):
        return self.shrink(rf.dropout(self.norm(self.expand(x)), 0.2))


net = Net()
NET_WEIGHTS = random_weights(net)
optimizer = rf.optim.AdamW(net, 0.01, eps=1e-3)


@dimc.export({"x": floats(batch, time, width)}, model=net, train=True)
def train_step(x):
    optimizer.minimize(loss := rf.reduce_mean((net(x) - x) ** 2, axis=x.dims), max_norm=1.0)
    rf.assert_(rf.is_finite(loss), "the loss is not finite")
    return loss


@pytest.mark.thorough
def test_training_with_uneven_shards_and_its_saved_state(tmp_path):
    artifact = dimc.compile(train_step, weights=NET_WEIGHTS, mesh="rows:2,cols:3", layout="batch:rows,hidden:cols")
    first = load(artifact)
    second = load(artifact)
    reference = dimc.interpret(train_step, weights=NET_WEIGHTS)
    for step, lengths in enumerate([[5, 0, 9], [3], [], [4, 4, 1, 2]]):
        if step == 2:
            with pytest.raises(dimc.DimcError, match="not finite"):
                first.train_step(x=[np.full((2, D), np.inf)])
            dimc.save_state(first, tmp_path / "state")
            dimc.restore_state(first := second, tmp_path / "state")
        x = random_rows(lengths, D, seed=step)
        np.testing.assert_allclose(first.train_step(x=x)["output"], reference(x=x)["output"], rtol=1e-4)
    dimc.save_state(first, tmp_path / "ours")
    dimc.save_state(reference, tmp_path / "theirs")
    ours, theirs = (safetensors.numpy.load_file(tmp_path / name) for name in ("ours", "theirs"))
    assert_rows([*ours.values()], [theirs[name] for name in ours], 1e-4)


@pytest.mark.thorough
def test_data_parallel_training_on_cuda(cuda, tmp_path):
    model = load(dimc.compile(train_step, target="cuda", weights=NET_WEIGHTS, mesh="all:2", layout="batch:all"))
    reference = dimc.interpret(train_step, weights=NET_WEIGHTS)
    dimc.save_state(model, tmp_path / "state")
    batches = [random_rows(lengths, D) for lengths in ([5, 0, 9], [3])]
    losses = [reference(x=x)["output"] for x in batches]
    for _ in range(2):
        np.testing.assert_allclose([model.train_step(x=x)["output"] for x in batches], losses, rtol=1e-4)
        dimc.restore_state(model, tmp_path / "state")


encoder = rf.Module()
encoder.attention = rf.SelfAttention(
    width, width, key_dim_total=width, value_dim_total=width, num_heads=rf.Dim(2, name="heads")
)
encoder.expand = rf.Linear(width, hidden)
encoder.shrink = rf.Linear(hidden, width)
ENCODER_WEIGHTS = random_weights(encoder)


@dimc.export({"x": floats(batch, time, width)}, model=encoder)
def encode(x):
    return encoder.shrink(rf.gelu(encoder.expand(x + encoder.attention(x, axis=time))))


OPTIONS = {"weights": ENCODER_WEIGHTS, "mesh": "rows:2,cols:2", "layout": "batch:rows,heads:cols,hidden:cols"}


@pytest.fixture
def quiet_afterwards(backend):
    """IREE's threads spin on each rank's lavapipe device until the process ends, and would slow all later tests."""
    if backend != "vulkan":
        yield
        return
    open_device(find_target(backend, None).info, None, None)  # The first rank's, which other tests share.
    before = set(TASKS.iterdir())
    yield
    for task in set(TASKS.iterdir()) - before:
        with suppress(OSError):
            if "State:\tR" in (task / "status").read_text():
                os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))


@pytest.mark.usefixtures("quiet_afterwards")
@pytest.mark.parametrize("backend", ["cpu", "vulkan", "cuda"], indirect=True)
def test_an_encoder(backend, tmp_path, monkeypatch):
    artifact = dimc.compile(encode, target=backend, external_weights=backend == "cpu", **OPTIONS)
    artifact.save(path := tmp_path / "model.vmfb")
    model = dimc.load(path)
    reference = dimc.interpret(encode, weights=ENCODER_WEIGHTS)

    def check(lengths):
        x = random_rows(lengths, D)
        assert_rows(model.encode(x=x).rows("output"), reference(x=x).rows("output"), 1e-4)

    for lengths in ([5, 0, 19], [1], []):
        check(lengths)
    shapes = {
        info.name: (info.shape, [bool(cut) for cut in info.cuts]) for info in open_artifact(path).manifest.parameters
    }
    assert shapes["attention.qkv.weight"] == ([D, 3 * D], [False, True])
    if backend == "cpu":
        assert all(f"dimc.{kernel}" in artifact.text("stablehlo") for kernel in ("linear", "attention"))

    def failing(rank, *arguments, real=Rank.all_reduce):
        return 1 / 0 if rank.number == 3 else real(rank, *arguments)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Rank, "all_reduce", failing)
        check([2, 3])
    check([2, 3])


@pytest.mark.thorough
@pytest.mark.parametrize("first", [0, 3, *map(exhaustive, (6, 9))])
def test_random_programs(first):
    check_programs(range(first, first + 3), "cpu", sharded=True)
