"""A checkpoint's `generate`, which the runtime makes of its step function."""

import json
import threading

import numpy as np
import pytest

import dimc
from dimc.runtime.caches import budgets
from tests.support.suite import load
from tests.support.tiny_checkpoints import random_llama

CONTEXT = 64
PROMPTS = [np.random.default_rng(length).integers(3, 30, length).tolist() for length in (40, 1, CONTEXT - 2, 17)]


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = random_llama(tmp_path_factory.mktemp("llama"), 1)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT, "eos_token_id": None}))
    return dimc.compile(folder)


def recomputed(model, prompt, count):
    """Each token from a call that reads the whole text."""
    text = [*prompt]
    while len(text) <= min(len(prompt) + count - 1, CONTEXT):
        text.append(int(model.step(tokens=[text])["logits"].argmax()))
    return text[len(prompt) :]


def generated(model, prompts, count):
    return [row.tolist() for row in model.generate(prompt=prompts, max_new_tokens=count).rows("tokens")]


def test_the_layers_are_compiled_once(artifact):
    assert artifact.text("dim").count('name = "layers.0.ff.up.weight"') == 1
    assert [*load(artifact)] == ["generate", "step"]


def test_rows_end_at_their_limit_or_with_the_context(artifact):
    model = load(artifact)
    assert generated(model, PROMPTS[1:2], 2) == [recomputed(model, PROMPTS[1], 2)]
    assert generated(model, PROMPTS, 9) == [recomputed(model, each, 9) for each in PROMPTS]
    assert [*map(len, generated(model, PROMPTS, 2**31 - 1))] == [25, CONTEXT, 3, 48]
    assert generated(model, PROMPTS, 0) == generated(model, PROMPTS, -1) == [[]] * 4
    assert generated(model, [], 5) == []


def test_no_row_is_cut_short_by_the_default_budget(artifact, monkeypatch):
    expected = generated(load(artifact), PROMPTS, 20)
    monkeypatch.setattr(budgets, "_DEFAULT_BYTES", 1)
    assert generated(load(artifact), PROMPTS, 20) == expected


def test_threads_take_turns(artifact):
    model = load(artifact)
    results = {}
    threads = [
        threading.Thread(target=lambda at=at: results.update({at: generated(model, [PROMPTS[at]], 6)[0]}))
        for at in range(len(PROMPTS))
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        [*map(step, threads)]
    assert [results[at] for at in range(len(PROMPTS))] == generated(model, PROMPTS, 6)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([], "needs at least one token"), ([3, 10**6], "prompt holds 1000000"), ([3] * 65, "above its max of 64")],
)
def test_bad_prompts_are_refused(artifact, prompt, message):
    with pytest.raises(dimc.DimcError, match=message):
        generated(load(artifact), [[3], prompt], 1)
