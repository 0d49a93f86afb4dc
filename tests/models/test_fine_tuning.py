"""A checkpoint as a trainable module."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import dimc
import dimc.frontend as rf
from tests.support.suite import assert_rows, batch, ints, load, time
from tests.support.tiny_checkpoints import TOKENS, recording, text_of, write_chat_checkpoint, write_checkpoint

pytestmark = pytest.mark.thorough_if_compiled


def negative_log_likelihood(logits, targets):
    (classes,) = logits.remaining_dims(targets.dims)
    return -rf.gather(rf.log_softmax(logits, axis=classes), indices=targets, axis=classes)


def classifier_step(model):
    optimizer = rf.optim.AdamW(model, learning_rate=0.01)

    @dimc.export({"ids": ints(batch, time), "label": ints(batch)}, model=model, train=True)
    def train_step(ids, label):
        loss = rf.reduce_mean(negative_log_likelihood(model.classify(ids)["logits"], label), axis=batch)
        optimizer.minimize(loss)
        return loss

    return train_step


def test_it_begins_with_the_checkpoints_weights(tmp_path):
    recorded = recording("bert")
    model = dimc.Checkpoint(write_checkpoint(recorded, tmp_path))
    assert_rows(dimc.interpret(model.exports).encode(ids=TOKENS).rows("hidden"), recorded["results"]["hidden"], 1e-4)


@pytest.mark.parametrize("name", ["phi3", "gemma2"])
def test_a_decoder_scores_a_whole_text_as_transformers_does(tmp_path, name):
    recorded = recording(name)
    model = dimc.Checkpoint(write_checkpoint(recorded, tmp_path))

    @dimc.export({"tokens": ints(batch, time), "targets": ints(batch, time)}, model=model)
    def score(tokens, targets):
        return -negative_log_likelihood(model.next_token_logits(tokens), targets)

    result = dimc.interpret(score)(tokens=[row[:-1] for row in TOKENS], targets=[row[1:] for row in TOKENS])
    assert_rows(result.rows("output"), recorded["results"]["logprobs"], 1e-4)


def test_a_decoder_with_an_encoder_predicts_a_whole_text_and_learns_it(tmp_path):
    recorded = recording("t5")
    model = dimc.Checkpoint(write_checkpoint(recorded, tmp_path))
    written = rf.Dim(name="written", over=batch)
    optimizer = rf.optim.AdamW(model, learning_rate=1e-3)

    @dimc.export({"source": ints(batch, time), "targets": ints(batch, written)}, model=model, train=True)
    def train_step(source, targets):
        logits = model.next_token_logits(rf.shift_right(targets, axis=written, pad_value=0), source)
        loss = rf.reduce_mean(negative_log_likelihood(logits, targets), axis=[batch, written])
        optimizer.minimize(loss)
        return {"loss": loss, "best": rf.reduce_argmax(logits, axis=model.network.words.in_dim)}

    step = dimc.interpret(train_step)
    first, second = (step(source=TOKENS, targets=recorded["results"]["tokens"]) for _ in range(2))
    assert [row.tolist() for row in first.rows("best")] == recorded["results"]["tokens"]
    assert second["loss"] < first["loss"]


def test_a_new_head_learns(tmp_path, backend):
    folder = write_checkpoint(recording("mpnet"), tmp_path, num_hidden_layers=1)
    step = classifier_step(dimc.Checkpoint(folder, labels=["a", "b", "c", "d", "e"]))
    model = dimc.interpret([step]) if backend == "numpy" else load(dimc.compile(step, target=backend))
    losses = [float(model.train_step(ids=TOKENS, label=[4, 0, 2, 1][: len(TOKENS)])["output"]) for _ in range(30)]
    assert losses[-1] < losses[0] / 10


@pytest.mark.thorough
def test_what_was_trained_is_deployed_with_its_tokenizer_and_labels(tmp_path):
    model = dimc.Checkpoint(
        write_chat_checkpoint(tmp_path, "bert", tokenizer_class="TokenizersBackend"), labels=[*"abcde"]
    )
    trained = dimc.interpret([classifier_step(model)])
    for _ in range(40):
        trained.train_step(ids=TOKENS[:2], label=[4, 1])
    dimc.save_state(trained, tmp_path / "state")
    assert "network.words.weight" in load_file(tmp_path / "state")
    dimc.compile(model.exports, weights=tmp_path / "state").save(tmp_path / "tuned.vmfb")
    pipeline = dimc.Pipeline(tmp_path / "tuned.vmfb")
    texts = [*map(text_of, TOKENS[:2])]
    assert pipeline.tokenize(texts) == [np.asarray(each).tolist() for each in TOKENS[:2]]
    assert [each["label"] for each in pipeline.classify(texts)] == ["e", "b"]


def test_mistakes(tmp_path):
    folder = write_checkpoint(recording("mpnet"), tmp_path)
    for options in ({"labels": "ab"}, {"labels": ["a", "a"]}, {"labels": []}, {"per_token": True}):
        with pytest.raises(dimc.DimcError, match="labels are a list of different names"):
            dimc.Checkpoint(folder, **options)
    with pytest.raises(dimc.DimcError, match="neither of the form hf:ORG/NAME nor a folder"):
        dimc.Checkpoint("org/name")
    with pytest.raises(AttributeError, match="has no function classify"):
        dimc.Checkpoint(folder).classify  # noqa: B018
