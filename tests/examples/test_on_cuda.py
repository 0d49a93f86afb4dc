"""The examples on the simulator, with random weights. All but MiniLM are cut down to a layer or two."""

from pathlib import Path

import numpy as np
import pytest

import dimc
from dimc.driver.source import open_source
from dimc.driver.weights import resolve_weights
from tests.support.gpus import compile_for
from tests.support.ptx import spills
from tests.support.suite import assert_rows, load, random_rows
from tools import cudasim

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore:no weights were given")]


def changed(folder, name, changes):
    """An example's file, and its weights."""
    text = (EXAMPLES / name).read_text(encoding="utf-8")
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    (folder / name).write_text(text.replace("def load_weights", "def unused"), encoding="utf-8")
    with open_source(folder / name) as source:
        return folder / name, resolve_weights(source, None)


def both_results(example, function, build="cuda", **inputs):
    path, weights = example
    artifact = compile_for(build, path, weights=weights)
    assert spills(artifact.text("ptx")) == {0}
    return load(artifact)[function](**inputs), dimc.interpret(path, weights=weights)[function](**inputs)


def test_conformer(cuda, tmp_path):
    example = changed(tmp_path, "conformer.py", {"num_layers=12": "num_layers=1"})
    result, expected = both_results(example, "recognize", audio=random_rows([4000, 0, 900]))
    assert_rows(result.rows("log_probs"), expected.rows("log_probs"), 1e-4)
    assert_rows(result.rows("labels"), expected.rows("labels"), 0)


@pytest.mark.exhaustive  # tests/models/test_families.py runs Whisper on CUDA.
def test_whisper(cuda, tmp_path):
    changes = {"=1500": "=20", "layers=4": "layers=1", "=384": "=96", "=1536": "=64", "=448": "=7"}
    changes |= {"@exported\ndef transcribe_beam": "def transcribe_beam"}
    example = changed(tmp_path, "whisper.py", changes)
    result, expected = both_results(example, "transcribe", audio=random_rows([6400, 1000]))
    assert result.lengths("tokens").tolist() == [3, 3]
    assert_rows(result.rows("tokens"), expected.rows("tokens"), 0)


def test_smollm(cuda, tmp_path):
    example = changed(tmp_path, "smollm.py", {"range(30)": "range(2)", "49152": "500"})
    result, expected = both_results(example, "generate", prompt=[[5], list(range(3, 22))], max_new_tokens=4)
    assert result.lengths("tokens").tolist() == [4, 4]
    assert_rows(result.rows("tokens"), expected.rows("tokens"), 0)


@pytest.mark.parametrize(
    ("build", "precision", "tolerance", "most_ms", "ragged_share"),
    [
        ("cuda", "float32", 2e-5, [0.8, 1.6], 0.6),
        ("cuda", "float16", 1e-2, [0.35, 0.7], 0.65),
        ("cuda-mlir", "float32", 2e-5, [3, 6], 0.6),
    ],
)
def test_minilm(simulator, tmp_path, build, precision, tolerance, most_ms, ragged_share):
    """The estimates are sums over counted instructions and sectors. They show waste, and are no timings."""
    path, weights = changed(tmp_path, "minilm.py", {"30522": "100"})
    artifact = compile_for(build, path, weights=weights, precision=precision)
    assert spills(artifact.text("ptx")) == {0}
    model = load(artifact)
    ids = [[1, 99, 7], [], [4] * 9]
    expected = dimc.interpret(path, weights=weights, precision=precision).encode(ids=ids)
    assert_rows(model.encode(ids=ids).rows("hidden"), expected.rows("hidden"), tolerance)

    def estimate(lengths):
        with cudasim.recording(sample=8) as log:
            dict(model.encode(ids=[[1] * length for length in lengths]))
        return log

    one, full, ragged = map(estimate, ([128], [128] * 32, [128, *np.linspace(8, 103, 31).round().astype(int)]))
    assert one.estimated_kernel_ms <= most_ms[0]
    assert full.estimated_kernel_ms <= most_ms[1]
    # In instructions, since the estimate of so few of Hopper's large tiles is that of one tile, however many there are.
    work = [sum(each["warp_instructions"] for each in log.launches) for log in (ragged, full)]
    assert work[0] <= ragged_share * work[1]
    assert ragged.estimated_kernel_ms < full.estimated_kernel_ms
    assert not estimate([128]).allocations
