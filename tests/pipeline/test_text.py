"""Text through the artifacts of tiny checkpoints. The word `wN` is the token N."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dimc
from dimc.pipeline.processor import Processor
from dimc.support.host import cpu_features
from tests.support.reference import softmax
from tests.support.tiny_checkpoints import (
    NEW_TOKENS,
    TOKENS,
    WORDS,
    recording,
    text_of,
    write_chat_checkpoint,
    write_checkpoint,
)

TEXTS = [*map(text_of, TOKENS)]


def compiled(folder):
    dimc.compile(folder).save(folder / "model.vmfb")
    return folder / "model.vmfb"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """An older checkpoint, with only a list of word pieces. The first row lies between its special tokens."""
    folder = write_checkpoint(recording("bert"), tmp_path_factory.mktemp("bert"), id2label={0: "a", 1: "b", 2: "c"})
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n", encoding="utf-8-sig", newline="\r\n")
    special = {"cls_token": WORDS[TOKENS[0][0]], "sep_token": WORDS[TOKENS[0][-1]], "unk_token": "w0"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special | {"model_max_length": len(TOKENS[0])}))
    return compiled(folder)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return compiled(write_chat_checkpoint(tmp_path_factory.mktemp("gpt2")))


INNER = text_of(TOKENS[0][1:-1])
EMBEDDING = np.mean(recording("bert")["results"]["hidden"][0], axis=0)
CONTINUATIONS = [f" {text_of(tokens)}" for tokens in recording("gpt2")["results"]["tokens"]]


@pytest.mark.parametrize("batch_tokens", [1, 8192])
def test_embeddings_keep_their_order_and_a_long_text_is_cut(encoder, batch_tokens):
    pipeline = dimc.Pipeline(encoder, batch_tokens=batch_tokens)
    embeddings = pipeline.embed([INNER, "", f"{INNER.upper()} w5 w6"])
    np.testing.assert_allclose(embeddings[[0, 2]], [EMBEDDING, EMBEDDING], atol=1e-4)
    np.testing.assert_allclose(embeddings[1], pipeline.embed(""), atol=1e-5)
    assert pipeline.embed([]).shape == (0, 16)


def test_a_pair_has_two_segments(encoder):
    pipeline = dimc.Pipeline(encoder)
    first, last = TOKENS[0][[0, -1]]
    logits = pipeline.model.classify(ids=[[first, 1, last, 2, 2, last]], segments=[[0, 0, 0, 1, 1, 1]])["logits"][0]
    (result,) = pipeline.classify([("w1", "w2 w2")])
    assert result["logits"] == pytest.approx(dict(zip("abc", logits, strict=True)))
    assert result["label"] == "abc"[logits.argmax()]
    assert result["score"] == pytest.approx(softmax(logits).max())


def test_prompts_and_chats(decoder):
    pipeline = dimc.Pipeline(decoder)
    assert pipeline.generate(TEXTS, max_new_tokens=NEW_TOKENS) == CONTINUATIONS
    chat = [{"role": "user", "content": word} for word in TEXTS[1].split()]
    assert pipeline.generate(chat, max_new_tokens=NEW_TOKENS) == CONTINUATIONS[1]
    assert pipeline.generate([chat, TEXTS[0]], max_new_tokens=NEW_TOKENS) == CONTINUATIONS[1::-1]


def test_streaming_and_sampling(decoder):
    pipeline = dimc.Pipeline(decoder, cache_tokens=32)
    streams = pipeline.generate(TEXTS, max_new_tokens=NEW_TOKENS, stream=True)
    assert [[*each] for each in streams] == [[f" {word}" for word in each.split()] for each in CONTINUATIONS]
    assert pipeline.generate(TEXTS[0], stop=" w14") == CONTINUATIONS[0].partition(" w14")[0] != CONTINUATIONS[0]
    options = {"max_new_tokens": NEW_TOKENS, "temperature": 2, "top_p": 0.9, "top_k": 20, "seed": 3}
    sampled = pipeline.generate(TEXTS, **options)
    assert sampled == ["".join(pipeline.generate(each, stream=True, **options)) for each in TEXTS] != CONTINUATIONS


@pytest.mark.skipif("x86_64" not in cpu_features(), reason="the stored artifact holds x86-64 code")
def test_a_stored_artifact_keeps_its_tokenizer_and_template():
    pipeline = dimc.Pipeline(Path(__file__).parents[1] / "runtime/stored/format1-checkpoint.vmfb")
    assert pipeline.generate([{"role": "user", "content": TEXTS[0]}], max_new_tokens=3) == " w33 w33 w30"
    assert [*pipeline.generate(TEXTS[0], max_new_tokens=3, stream=True)] == [" w33 w33 w30"]
    with pytest.raises(dimc.DimcError, match="no step function"):
        pipeline.generate(TEXTS[0], temperature=1)


def test_generation_ends_where_the_context_is_full(decoder):
    assert len(dimc.Pipeline(decoder).generate("w5 " * 31).split()) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pipeline: pipeline.embed("w1"), "cannot embed; it can generate"),
        (lambda pipeline: pipeline.generate(b"w1"), "expected a text, not bytes"),
        (lambda pipeline: pipeline.generate("\udcff"), "not valid Unicode"),
        (lambda pipeline: pipeline.generate(""), "needs at least one token"),
        (lambda pipeline: pipeline.generate("w1 " * 33), "32"),
        (lambda pipeline: pipeline.generate("w1", max_new_tokens=0), "positive integer"),
        (lambda pipeline: pipeline.generate("w1", beam=True), "no beam search"),
        (lambda pipeline: pipeline.generate([{"role": "tool", "content": ""}]), "no tools"),
    ],
)
def test_bad_input(decoder, call, message):
    with pytest.raises(dimc.DimcError, match=message):
        call(dimc.Pipeline(decoder))


def test_the_command(encoder):
    command = [sys.executable, "-m", "dimc", "run", encoder, "--text", INNER]
    np.testing.assert_allclose(
        json.loads(subprocess.check_output([*command, "--function=encode"])), EMBEDDING, atol=1e-4
    )
    assert [*json.loads(subprocess.check_output(command))["logits"]] == ["a", "b", "c"]


@pytest.mark.thorough
@pytest.mark.parametrize("external_weights", [False, True])
def test_a_sharded_artifact_carries_its_tokenizer(encoder, external_weights, tmp_path):
    options = {"mesh": "all:2", "layout": "hidden:all", "external_weights": external_weights}
    dimc.compile(encoder.parent, **options).save(tmp_path / "sharded.vmfb")
    np.testing.assert_allclose(dimc.Pipeline(tmp_path / "sharded.vmfb").embed(INNER), EMBEDDING, atol=1e-4)


def test_a_chat_also_ends_at_the_end_token_of_the_tokenizer(tmp_path):
    words = CONTINUATIONS[0].split()
    (write_chat_checkpoint(tmp_path) / "tokenizer_config.json").write_text(json.dumps({"eos_token": "w14"}))
    chat = [{"role": "user", "content": TEXTS[0]}]
    answer, text = dimc.Pipeline(compiled(tmp_path)).generate([chat, TEXTS[0]], max_new_tokens=NEW_TOKENS)
    assert answer.split() == words[: words.index("w14")]
    assert text.split() == [each for each in words if each != "w14"] != answer.split()


def test_a_corpus_is_tokenized_in_portions(encoder, monkeypatch):
    counts = []
    tokenize = Processor.embedding_ids
    monkeypatch.setattr(
        Processor, "embedding_ids", lambda own, texts: counts.append(len(texts)) or tokenize(own, texts)
    )
    embeddings = dimc.Pipeline(encoder).embed(["w1", INNER] * 2500)
    np.testing.assert_allclose(embeddings[1::2], [EMBEDDING] * 2500, atol=1e-4)
    assert counts == [2048, 2048, 904]


def test_a_compiled_model_has_a_stored_head_that_differs(tmp_path):
    pipeline = dimc.Pipeline(compiled(write_chat_checkpoint(tmp_path, "llama", tie_word_embeddings=True)))
    tokens = pipeline.model.generate(prompt=TOKENS, max_new_tokens=NEW_TOKENS).rows("tokens")
    assert [row.tolist() for row in tokens] == recording("llama")["results"]["tokens"]
