"""State that training changes, and saving it."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import dimc
import dimc.frontend as rf
from tests.support.suite import (
    Suite,
    assert_rows,
    batch,
    floats,
    ints,
    load,
    poisoned,
    random_rows,
    random_weights,
    time,
)
from tools import cudasim

pytestmark = pytest.mark.thorough_if_compiled

feat = rf.Dim(4, name="feat")
hidden = rf.Dim(20, name="hidden")
three = rf.Dim(3, name="three")


class Net(rf.Module):
    def __init__(self):
        self.frozen = rf.Linear(feat, hidden)
        self.norm = rf.BatchNorm(hidden)
        self.out = rf.Linear(hidden, feat)
        self.frozen.weight.trainable = False

    def __call__(self, x):
        return self.out(rf.dropout(self.norm(self.frozen(x)), 0.2))


net = Net()
WEIGHTS = random_weights(net)
optimizer = rf.optim.AdamW(net, 0.01)
SPECS = {"x": floats(batch, time, feat)}


@dimc.export(SPECS, model=net, train=True)
def train_step(x):
    loss = rf.reduce_mean((net(x) - x) ** 2, axis=x.dims)
    optimizer.minimize(loss, max_norm=1.0)
    rf.assert_(rf.is_finite(loss), "the loss is not finite")
    return loss


@dimc.export(SPECS, model=net)
def predict(x):
    return net(x)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("training")


@pytest.fixture
def fresh(backend, folder):
    """Makes a model at the start of its training."""
    if backend == "numpy":
        return lambda: dimc.interpret([train_step, predict], weights=WEIGHTS)
    if not (path := folder / f"{backend}.vmfb").exists():
        dimc.compile([train_step, predict], target=backend, weights=WEIGHTS).save(path)
    return lambda: dimc.load(path)


def train(model, steps):
    return [float(model.train_step(x=random_rows([5, 0, 9], 4, seed=step))["output"]) for step in steps]


def saved(model, path):
    dimc.save_state(model, path)
    return {name: array.tobytes() for name, array in safetensors.numpy.load_file(path).items()}


def test_a_restored_run_has_the_same_bits(fresh, tmp_path):
    unbroken = fresh()
    first = fresh()
    second = fresh()
    losses = train(unbroken, range(30))
    start = train(first, range(12))
    dimc.save_state(first, tmp_path / "state")
    dimc.restore_state(second, tmp_path / "state")
    assert start + train(second, range(12, 30)) == losses
    assert saved(second, tmp_path / "a") == saved(unbroken, tmp_path / "b")
    assert np.mean(losses[-5:]) < 0.7 * np.mean(losses[:5])


def test_the_state_makes_an_inference_artifact(fresh, tmp_path):
    model = fresh()
    x = random_rows([3, 2], 4)
    before = model.predict(x=x)["output"]
    train(model, range(3))
    dimc.save_state(model, tmp_path / "state")
    state = safetensors.numpy.load_file(tmp_path / "state")
    assert set(WEIGHTS) | {"out.weight:mean", "out.weight:square", "random:draws"} <= set(state)
    assert np.array_equal(state["frozen.weight"], WEIGHTS["frozen.weight"])
    plain = Net()
    alone = dimc.interpret(dimc.export(SPECS, model=plain)(lambda x: plain(x)), weights=tmp_path / "state")
    assert_rows(alone(x=x).rows("output"), model.predict(x=x).rows("output"))
    assert not np.allclose(before, alone(x=x)["output"], atol=1e-3)


def test_a_refused_call_changes_nothing(fresh, tmp_path):
    model = fresh()
    before = saved(model, tmp_path / "state")
    with pytest.raises(dimc.DimcError, match="not finite"):
        model.train_step(x=[np.full((2, 4), np.inf)])
    assert saved(model, tmp_path / "state") == before


def test_calls_that_write_take_turns(fresh, tmp_path):
    model = fresh()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: train(model, range(5)), range(4)))
    assert np.frombuffer(saved(model, tmp_path / "state")["frozen.bias:steps"], "int32") == 20


def test_batch_norm_leaves_out_the_padding(fresh, tmp_path):
    model = fresh()
    rows = random_rows([5, 0, 9], 4)
    model.train_step(x=poisoned(rows), time=[5, 0, 9])
    model.train_step(x=[])
    state = saved(model, tmp_path / "state")
    frames = np.concatenate(rows) @ WEIGHTS["frozen.weight"]
    for name, moment in (("mean", frames.mean(0) + WEIGHTS["frozen.bias"]), ("variance", frames.var(0))):
        running = np.frombuffer(state[f"norm.running_{name}"], "float32")
        assert_rows(running, 0.9 * WEIGHTS[f"norm.running_{name}"] + 0.1 * moment)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_state_that_does_not_fit_changes_nothing(fresh, tmp_path):
    model = fresh()
    path = tmp_path / "state"
    before = saved(model, path)
    state = safetensors.numpy.load_file(path)
    state["out.wieght"] = state.pop("out.weight")
    safetensors.numpy.save_file(state | {"out.bias": np.ones(9), "frozen.weight": np.ones((4, 20))}, path)
    with pytest.raises(
        dimc.DimcError, match=r"(?s)frozen.weight differs.*out.bias is float64\[9\].*out.weight is missing"
    ):
        dimc.restore_state(model, path)
    path.write_bytes(b"no state")
    for bad, message in ((path, "as .safetensors"), (tmp_path / "absent", "No such file")):
        with pytest.raises(dimc.DimcError, match=message):
            dimc.restore_state(model, bad)
    assert saved(model, path) == before
    with pytest.raises(dimc.DimcError, match="no state to save"):
        dimc.save_state(load(dimc.compile(predict, weights=WEIGHTS)), path)


KILLED_WHILE_SAVING = """
import os, resource, signal, sys, dimc, safetensors.numpy
model = dimc.load(sys.argv[1])
# The system kills the process once it has written 500 bytes.
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
dimc.save_state(model, sys.argv[2])
"""


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_killed_save_leaves_the_old_file(fresh, folder, tmp_path):
    train(model := fresh(), range(2))
    dimc.save_state(model, tmp_path / "state")
    before = (tmp_path / "state").read_bytes()
    command = [sys.executable, "-B", "-c", KILLED_WHILE_SAVING]
    killed = subprocess.run([*command, folder / "cpu.vmfb", tmp_path / "state"], env=os.environ, check=False)
    assert killed.returncode == -signal.SIGXFSZ
    assert (tmp_path / "state").read_bytes() == before


model = rf.Module()
model.table, model.plain, model.heavy, model.adam = (
    rf.Parameter([three, feat]),
    *(rf.Parameter([three]) for _ in range(3)),
)
suite = Suite(model)
OPTIMIZERS = {
    "plain": rf.optim.SGD([model.plain], 0.1, weight_decay=0.5),
    "heavy": rf.optim.SGD([model.heavy], 0.1, momentum=0.9),
    "adam": rf.optim.AdamW([model.adam], 0.1, betas=(0.5, 0.9), weight_decay=0.5),
}


@suite.export
def descend(g=floats(three), start=ints()):
    for name, each in OPTIMIZERS.items():
        (parameter,) = each.parameters
        parameter.assign(rf.where(start > 0, 1.0, parameter))
        each.minimize(parameter * g, max_norm=5 if name == "plain" else None)
    return {name: getattr(model, name) for name in OPTIMIZERS}


def test_two_steps_worked_out_by_hand(backend):
    suite.on(backend).descend(g=[6, 8, 0], start=1)
    result = suite.on(backend).descend(g=[0, -1, 0], start=0)
    assert_rows(result["plain"], [0.6175, 0.6225, 0.9025])
    assert_rows(result["heavy"], [-0.14, -0.42, 1])
    assert_rows(result["adam"], [0.8075 - 0.2 / (3.24 / 0.19) ** 0.5, 0.8075 - 0.2 / (5.86 / 0.19) ** 0.5, 0.9025])


@suite.export
def write(rows=ints(batch), values=floats(batch, feat)):
    model.table.assign(0)
    model.table.assign_key(three, rows, None, values)
    model.table.assign_key([three, feat], [-2, slice(1, None, 2)], [None, None], 9)
    state = rf.get_random_state()
    first = rf.random_uniform([feat])
    rf.set_random_state(state)
    return {
        "table": model.table,
        "same": first == rf.random_uniform([feat]),
        "next": first == rf.random_uniform([feat]),
    }


def test_keys_and_the_random_state(backend):
    result = suite.on(backend).write(rows=[0, -1, 7, 0], values=np.arange(16.0).reshape(4, 4))
    assert result["table"].tolist() == [[12, 13, 14, 15], [0, 9, 0, 9], [4, 5, 6, 7]]
    assert result["same"].all() and not result["next"].any()


def test_a_parameter_and_its_slots_are_one_kernel(simulator):
    with cudasim.recording() as log:
        dict(suite.on("cuda").descend(g=[6, 8, 0], start=1))
    assert sum("update" in each["kernel"] for each in log.launches) == 2  # With momentum, and Adam.
