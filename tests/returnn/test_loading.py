"""What a config can use and say, each shown on a model of a few parameters."""

import gzip
import io
import sys
import textwrap
import types
import zipfile

import numpy as np
import pytest
import sentencepiece

import dimc
from dimc.errors import DimcError

pytestmark = pytest.mark.fast

BASE = """\
import returnn.frontend as rf
from returnn.config import get_global_config
from returnn.tensor import Dim, Tensor, batch_dim

time, feat, out = Dim(None, name="time"), Dim(2, name="feat"), Dim(1, name="out")
extern_data = {"data": {"dims": [batch_dim, time, feat]}}

def get_model(**_):
    return rf.Linear(feat, out)
"""
FORWARD = """
def forward_step(*, model, extern_data, **_):
    x = extern_data["data"]
    ({}).mark_as_default_output()
"""
TRAIN = """
def train_step(*, model, extern_data, **_):
    (model(extern_data["data"]) ** 2).mark_as_loss("square", scale=0.5)
    rf.reduce_sum(extern_data["data"], axis=feat).mark_as_loss("sum", as_error=True)
"""
WEIGHTS = {"weight": np.array([[1.0], [2.0]], "float32"), "bias": np.array([0.5], "float32")}
ROWS = [np.array([[1.0, 0.0], [0.0, 1.0]], "float32"), np.array([[1.0, 1.0]], "float32")]


@pytest.fixture
def config(tmp_path):
    def interpreted(*parts, weights=WEIGHTS):
        (tmp_path / "config.py").write_text("\n".join([BASE, *map(textwrap.dedent, parts)]))
        return dimc.interpret(tmp_path / "config.py", from_="returnn", weights=weights)

    return interpreted


def output(model):
    return [row.tolist() for row in model.forward_step(data=ROWS).rows("output")]


def test_operators_broadcast_and_the_global_config_is_the_files(config):
    outer = 'x * rf.range_over_dim(Dim(3), dtype="float32") * get_global_config().float("scale", 0)'
    assert output(config("scale = 2", FORWARD.format(outer)))[1] == [[[0, 2, 4], [0, 2, 4]]]


def test_the_outputs_of_layers_can_be_collected(config):
    forward = """
        from returnn.util.collect_outputs_dict import CollectOutputsDict

        def forward_step(*, model, extern_data):
            outputs = CollectOutputsDict(allowed_key_patterns=["0"])
            rf.Sequential(model, rf.tanh)(extern_data["data"], collected_outputs=outputs)
            outputs["0"].mark_as_default_output()
    """
    assert output(config(forward))[1] == [[3.5]]


def test_what_only_training_uses_may_be_absent(config):
    prolog = """
        from returnn.datasets import Dataset
        from returnn.util.basic import get_login_username

        class Own(Dataset): ...

        model = "/tmp/%s/model" % get_login_username()
        train = Own(name="train")
    """
    assert output(config(prolog, FORWARD.format("model(x)")))[1] == [[3.5]]


def test_returnn_is_stood_in_for_only_while_the_config_runs(config, monkeypatch):
    monkeypatch.setitem(sys.modules, "returnn", installed := types.ModuleType("returnn"))
    before = ([*sys.path], [*sys.meta_path])
    late_import = '__import__("returnn.frontend").frontend.relu(model(x))'
    assert output(config(FORWARD.format(late_import))) == [[[1.5], [2.5]], [[3.5]]]
    assert {name: each for name, each in sys.modules.items() if name.startswith("returnn")} == {"returnn": installed}
    assert (sys.path, sys.meta_path) == before


def test_a_module_of_the_user_is_read_anew_for_each_config(config, tmp_path):
    for factor in ("2", "30"):
        (tmp_path / "recipe_factor.py").write_text(f"import returnn.frontend as rf\nfactor = {factor}")
        model = config("from recipe_factor import factor", FORWARD.format("x * factor"))
        assert output(model)[1] == [[int(factor)] * 2]


def test_the_model_gets_the_epoch_and_step_of_its_checkpoint(config, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "epoch.042.pt", "w") as archive:
        archive.writestr("epoch.042/data.pkl", b"")
    saved = {"model": WEIGHTS, "epoch": 42, "step": 1000}
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(load=lambda *_, **__: saved, __version__=(2, 1)))
    get_model = """
        def get_model(*, epoch, step):
            model = rf.Linear(feat, out)
            model.progress = epoch + step
            return model
    """
    model = config(get_model, FORWARD.format("model(x) + model.progress"), weights=tmp_path / "epoch.042.pt")
    assert output(model)[1] == [[1045.5]]


def test_preloaded_files_replace_parameters(config, tmp_path):
    np.savez(tmp_path / "main.npz", **WEIGHTS)
    np.savez(tmp_path / "other.npz", bias=np.float32([10]), weight=np.float32([[0], [0]]))
    preload = {"other": {"filename": str(tmp_path / "other.npz"), "ignore_params": ["weight"]}}
    model = config(f"preload_from_files = {preload}", FORWARD.format("model(x)"), weights=tmp_path / "main.npz")
    assert output(model)[1] == [[13]]


def updated(optimizer, rate):
    """The gradient of half the sum of squares, and PyTorch's first step."""
    x = np.concatenate(ROWS)
    y = x @ WEIGHTS["weight"] + WEIGHTS["bias"]
    grads = {"weight": x.T @ y, "bias": y.sum(0)}
    decay = {"weight": optimizer.get("weight_decay", 0), "bias": 0}
    steps = {
        "sgd": lambda name: grads[name] + decay[name] * WEIGHTS[name],
        "adam": lambda name: np.sign(grads[name] + decay[name] * WEIGHTS[name]),
        "adamw": lambda name: np.sign(grads[name]) + decay[name] * WEIGHTS[name],
    }
    new = {name: WEIGHTS[name] - rate * steps[optimizer["class"]](name) for name in WEIGHTS}
    return ROWS[1] @ new["weight"] + new["bias"]


@pytest.mark.parametrize("kind", ["sgd", "adam", "adamw"])
def test_one_update(config, kind):
    optimizer = {"class": kind, "weight_decay": 0.25}
    model = config(f"optimizer = {optimizer}\nlearning_rate = 0.1", TRAIN, FORWARD.format("model(x)"))
    squares = 1.5**2 + 2.5**2 + 3.5**2
    losses = {name: float(each) for name, each in model.train_step(data=ROWS).items()}
    assert losses == pytest.approx({"square": squares / 3, "sum": 4 / 3, "total_loss": squares / 2})
    np.testing.assert_allclose(output(model)[1], updated(optimizer, 0.1), rtol=1e-5)


def test_a_scheduled_learning_rate_is_an_input(config):
    model = config('optimizer = {"class": "sgd"}\nlearning_rates = [0.1, 0.2]', TRAIN, FORWARD.format("model(x)"))
    model.train_step(data=ROWS, learning_rate=0.05)
    np.testing.assert_allclose(output(model)[1], updated({"class": "sgd"}, 0.05), rtol=1e-5)


@pytest.mark.parametrize(
    ("training", "cause"),
    [
        (f'optimizer = {{"class": "adamw"}}\ngradient_noise = 0.1{TRAIN}', "gradient_noise"),
        (f'optimizer = {{"class": "radam"}}{TRAIN}', "not 'radam'"),
        (f'optimizer = {{"class": "adam", "amsgrad": True}}{TRAIN}', "amsgrad"),
        ('optimizer = {"class": "sgd"}\ndef train_step(**_): pass', "marks no loss"),
    ],
)
def test_training_that_cannot_be_compiled_does_not_keep_a_model_from_being_deployed(config, training, cause):
    with pytest.warns(UserWarning, match=f"train_step is left out: .*{cause}"):
        assert output(config(training, FORWARD.format("model(x)")))[1] == [[3.5]]
    with pytest.raises(DimcError, match=cause):
        config(training).train_step(data=ROWS)


LABELS = "<s>\né\nb\n"


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("labels.txt", LABELS.encode()),
        ("labels.txt", LABELS.replace("\n", "\r\n").encode("utf-8-sig")),
        ("labels.txt.gz", gzip.compress(LABELS.encode())),
        ("bpe.vocab", "{\n'<s>': 0,\n'</s>': 0,\n'é': 1,\n'b': 2,\n}".encode()),
    ],
    ids=["plain", "windows", "gzip", "dict"],
)
def test_vocabularies(config, tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    vocab = {"vocab_file": str(tmp_path / name), "unknown_label": None, "bos_label": "<s>", "eos_label": "b"}
    ids = 'rf.constant(100 * vocab.num_labels + 10 * vocab.eos_label_id + vocab.label_to_id("é"), dims=[])'
    model = config(f"vocab = Dim(3, vocab={vocab}).vocab", FORWARD.format(ids))
    assert model.forward_step(data=ROWS)["output"] == 321


def test_sentence_pieces(config, tmp_path):
    sentences = iter(["a cat sat", "a bat"] * 5)
    options = {"vocab_size": 10, "bos_id": 2, "eos_id": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=(file := io.BytesIO()), **options
    )
    (tmp_path / "spm.model").write_bytes(file.getvalue())
    vocab = {"class": "SentencePieces", "model_file": str(tmp_path / "spm.model")}
    ids = "rf.constant(100 * vocab.num_labels + 10 * vocab.bos_label_id + vocab.eos_label_id, dims=[])"
    model = config(f"vocab = Dim(10, vocab={vocab}).vocab", FORWARD.format(ids))
    assert model.forward_step(data=ROWS)["output"] == 1021


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "neither a forward_step nor a train_step"),
        ("del get_model", "has no get_model"),
        ("def get_model(**_): return 1", "gives a int"),
        ("behavior_version = 99", "knows those up to 38"),
        ("def forward_step(**_): pass", "marks no output"),
        ('model_outputs = {"scores": {"dims": []}}\ndef forward_step(**_): pass', "not been marked: scores"),
        (FORWARD.format('extern_data["classes"]'), r"config.py:\d+.*there is no 'classes' here, only data"),
        ("from returnn.util.basic import is_running_on_cluster as f\nif f(): pass", r"config.py:12.*_cluster has no"),
        (FORWARD.format('__import__("returnn").torch.util.array_.nonzero(x)'), r"config.py:14.*nonzero has no counter"),
        ("rf.no_such_function()", "no_such_function has no counterpart"),
        ('Dim(3, vocab="absent.txt")', "cannot read the vocabulary absent.txt"),
        (FORWARD.format("time.declare_same_as(t := Dim(None)) or x + rf.ones([t])"), "do not line up"),
    ],
)
def test_refusals(config, text, message):
    with pytest.raises(DimcError, match=message):
        output(config(text))


@pytest.mark.parametrize("test", ["if ended.raw_tensor: pass", "while not ended.raw_tensor: pass"])
def test_python_that_depends_on_values_is_pointed_to_the_searches(tmp_path, test):
    step = f"def forward_step(**_):\n    ended = rf.reduce_all(time.get_size_tensor() < 2, axis=batch_dim)\n    {test}"
    (tmp_path / "config.py").write_text(BASE + step)
    with pytest.raises(DimcError, match=r"config.py:12.*ctc_prefix_beam_search"):
        dimc.compile(tmp_path / "config.py", from_="returnn", weights=WEIGHTS)


def test_a_config_without_the_flag_is_told_of_it(tmp_path):
    (tmp_path / "config.py").write_text(BASE)
    with pytest.raises(DimcError, match="needs --from=returnn"):
        dimc.interpret(tmp_path / "config.py")
