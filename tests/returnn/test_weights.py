"""Where a config's weights come from: its checkpoints, its preloads and its hooks."""

import pickle
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest

from dimc.errors import DimcError

pytestmark = pytest.mark.fast

NAMES = ("first.a", "first.b", "second.a", "second.b")
FORWARD = 'task = "forward"'
TRAIN = 'task = "train"'


@pytest.fixture(autouse=True)
def torch_that_unpickles(monkeypatch):
    def load(path, **_):
        return pickle.loads(zipfile.Path(path, "saved/data.pkl").read_bytes())

    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(load=load, __version__=(2, 1)))


def save(name, **contents):
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("saved/data.pkl", pickle.dumps(contents))


def numbers(names, first):
    return {name: np.float32(first + number) for number, name in enumerate(names)}


def values(model):
    return [float(each) for each in model.forward_step(data=[0.0]).values()]


@pytest.fixture
def checkpoints(four_scalars):
    for epoch in (1, 2, 3):
        save(f"net.{epoch:03}.pt", model=numbers(NAMES, 10 * epoch), epoch=epoch, step=100 * epoch)
    for epoch in (1, 2):
        save(f"net.{epoch:03}.opt.pt", optimizer={"state": {}}, param_names=[])
    save("other.pt", model=numbers(NAMES, 70), epoch=7, step=700)
    save("part.pt", model=numbers("ab", 5), ema=numbers("ab", 8))
    save("half.pt", model=numbers("ax", 5))
    return four_scalars


@pytest.mark.parametrize(
    ("options", "first"),
    [
        ('load = "other.pt"', 70),
        ('load = "other"\nmodel = "net"', 70),
        ('from pathlib import Path\nload = Path("other.pt")', 70),
        ('model = "net"', 30),
        ('model = "net"\nnum_epochs = 2', 20),
        ('model = "net"\nload_epoch = 1', 10),
        ('model = "net"\ntask = "eval"\nepoch = 2', 20),
    ],
)
def test_the_checkpoint_of_a_forward_step(checkpoints, options, first):
    assert values(checkpoints(FORWARD, options)) == [first, first + 1, first + 2, first + 3]


@pytest.mark.parametrize(
    ("options", "first", "epoch"),
    [
        ('load = "other.pt"', 70, 8),
        ('load = "other.pt"\nmodel = "net"', 20, 3),
        ('model = "net"\nstart_epoch = 2', 10, 2),
        ('model = "net"\nstart_epoch = 1', -1, 1),
        ('import_model_train_epoch1 = "other"\nmodel = "new"', 70, 1),
    ],
)
def test_the_checkpoint_from_which_training_goes_on(checkpoints, options, first, epoch):
    model = checkpoints(options)
    assert (values(model)[0], model.train_step(data=[0.0])["epoch"]) == (first, epoch)


def test_given_weights_take_the_place_of_the_configs(checkpoints):
    assert values(checkpoints(FORWARD, 'load = "gone.pt"', weights=Path("net.001.pt"))) == [10, 11, 12, 13]


def test_tensors_that_the_model_lacks_are_left_out(checkpoints):
    with pytest.warns(UserWarning, match="no use for 1 .* head"):
        assert values(checkpoints(FORWARD, weights=numbers([*NAMES, "head"], 0))) == [0, 1, 2, 3]


def test_the_optimizer_goes_on_from_its_saved_state(checkpoints):
    state = {"step": np.float32(3), "exp_avg": np.float32(2), "exp_avg_sq": np.float32(6)}
    save("other.opt.pt", optimizer={"state": {0: state}}, param_names=["first.b"])
    model = checkpoints('load = "other"\noptimizer = {"class": "adam", "betas": (0.5, 0.75)}')
    model.train_step(data=[4.0])
    mean, square = (0.5 * 2 + 0.5 * 4) / (1 - 0.5**4), (0.75 * 6 + 0.25 * 16) / (1 - 0.75**4)
    assert values(model)[1] == pytest.approx(71 - mean / np.sqrt(square))


def preloading(**options):
    return f"preload_from_files = {{'entry': { ({'filename': 'part.pt', 'prefix': 'second.'} | options) }}}"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [5, 6]),
        ({"checkpoint_key": "ema"}, [8, 9]),
        ({"ignore_params": ["second.a"]}, [72, 6]),
        ({"ignore_params": ["a"]}, [5, 6]),
        ({"ignore_params_prefixes": ["second.b"]}, [5, 73]),
        ({"filename": "half.pt", "var_name_mapping": {"second.b": "second.x"}}, [5, 6]),
        ({"init_for_train": True}, [72, 73]),
        ({"init_for_train": "always"}, [5, 6]),
    ],
)
def test_a_preload_for_a_forward_step(checkpoints, options, expected):
    assert values(checkpoints(FORWARD, 'load = "other"', preloading(**options))) == [70, 71, *expected]


@pytest.mark.parametrize(
    ("checkpoint", "options", "expected"),
    [
        ("", {}, [-1, -2, -3, -4]),
        ("", {"init_for_train": True}, [-1, -2, 5, 6]),
        ("", {"init_for_train": True, "filename": "half.pt", "ignore_missing": True}, [-1, -2, 5, -4]),
        ('load = "other"', {"init_for_train": True}, [70, 71, 72, 73]),
        ('import_model_train_epoch1 = "other"', {"init_for_train": True}, [70, 71, 5, 6]),
    ],
)
def test_a_preload_for_training(checkpoints, checkpoint, options, expected):
    assert values(checkpoints(TRAIN, checkpoint, preloading(**options))) == expected


def test_what_is_always_preloaded_is_not_trained(checkpoints):
    model = checkpoints(preloading(init_for_train="always"), weights=numbers(NAMES[:2], 0))
    model.train_step(data=[2.0])
    assert values(model) == [-2, -1, 5, 6]


def test_of_two_preloads_the_first_by_name_counts(checkpoints):
    entries = {"b": {"filename": "other.pt"}, "a": {"filename": "part.pt", "prefix": "first."}}
    assert values(checkpoints(FORWARD, f"preload_from_files = {entries}")) == [5, 6, 72, 73]


@pytest.mark.parametrize("chosen", [{"prefix": "second."}, {"pattern": "s*.[ab]"}])
def test_a_preload_without_a_file_keeps_initial_values(checkpoints, chosen):
    entries = {"new": {"filename": None, **chosen}}
    assert values(checkpoints(FORWARD, f"preload_from_files = {entries}", weights=numbers(NAMES[:2], 0))) == [
        0,
        1,
        -3,
        -4,
    ]


def test_a_function_makes_what_a_preload_lacks(checkpoints):
    function = """
        def make(*, name, shape, preload_model_state, **_):
            return np.full(shape, 2 * preload_model_state["second.x"]) if name == "second.b" else None
        preload_from_files["entry"]["custom_missing_load_func"] = make
    """
    assert values(checkpoints(FORWARD, 'load = "other"', preloading(filename="half.pt"), function)) == [70, 71, 5, 12]


def test_a_preload_replaces_a_tied_parameter(checkpoints):
    tied = """
        def get_model(**_):
            model = rf.Module()
            model.first = model.second = part(0.0, 0.0)
            return model
    """
    assert values(checkpoints(FORWARD, tied, preloading(), weights=numbers(NAMES[:2], 0))) == [5, 6]


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        ("model.first.a.assign(model.first.b * model.second.a)", [2, 1, 2, 3]),
        ("model.first.b.initial = 9.0", [0, 9, 2, 3]),
        ("model.first.b = model.second.b; del model.second", [0, 3]),
        ("model.first.c = rf.Parameter([], initial=5.0); model.first.c.assign_add(model.first.b)", [0, 1, 6, 2, 3]),
        ("model.first.a = rf.Parameter(model.second.b * 2)", [6, 1, 2, 3]),
    ],
)
def test_hooks_change_the_loaded_model(checkpoints, hook, expected):
    hooks = f"def hook(*, model, **_):\n    {hook}\nload_model_post_hooks = [hook]"
    assert values(checkpoints(FORWARD, hooks, weights=numbers(NAMES, 0))) == expected


def test_hooks_run_in_order_on_initial_values_and_may_freeze(checkpoints):
    hooks = """
        load_model_post_hooks = [
            lambda model, **_: model.first.a.assign_add(4),
            lambda model, **_: model.first.a.assign(model.first.a * 2),
            lambda model, **_: setattr(model.first.a, "trainable", False),
        ]
    """
    model = checkpoints(hooks)
    model.train_step(data=[1.0])
    assert values(model) == [6, -3, -4, -5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('load = "gone"', "load names gone, which does not exist"),
        ('model = "net"\nload_epoch = 4', "load_epoch needs epoch 4"),
        (preloading(), 'set task to "forward" or to "train"'),
        (preloading(init_for_train="once"), "not 'once'"),
        (preloading(init_for_train=True, prefix="secnd."), "no parameter has the prefix 'secnd.'.*second"),
        (preloading(init_for_train=True, prefix=""), "finds none of the model's parameters"),
        (preloading(init_for_train=True, filename="half.pt"), "second.b is missing"),
        (preloading(init_for_train=True, checkpoint_key="best"), "checkpoint_key 'best'"),
        (preloading(init_for_train=True, var_name_mapping={"second.a": "x"}), "takes x"),
        (preloading(ignore_missng=True), "'ignore_missng'.*ignore_missing"),
        (f"{FORWARD}\n{preloading()}", "first.a is missing"),
        ("load_model_post_hooks = [lambda model: model.third]", r"config.py:\d+: .*third"),
    ],
)
def test_refusals(checkpoints, options, message):
    with pytest.raises(DimcError, match=message):
        checkpoints(options)
