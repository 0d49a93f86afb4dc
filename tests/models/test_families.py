"""A tiny checkpoint of each family gives what transformers gives for each row alone."""

from functools import partial

import numpy as np
import pytest

import dimc
from dimc import models
from dimc.driver.checkpoints.safetensors_file import open_safetensors
from dimc.models.families import t5
from dimc.passes import PIPELINE
from dimc.support.lazy_weights import LazyWeight
from tests.support.matrix import covering, exhaustive
from tests.support.programs import op_counts
from tests.support.suite import assert_rows, load
from tests.support.tiny_checkpoints import (
    AUDIO,
    ENDED,
    LANGUAGES,
    LONGER_AUDIO,
    NEW_TOKENS,
    SEGMENTS,
    TOKENS,
    recording,
    write_checkpoint,
)

pytestmark = pytest.mark.thorough_if_compiled

ENCODERS = ["bert", "roberta", "xlm-roberta", "mpnet", "distilbert"]
ENCODERS += ["bert-answers", "modernbert", "modernbert-tokens", "qwen3-reranker", "gemma3-embedder"]
DECODERS = ["llama", "mistral", "mistral-alternating", "qwen2", "qwen3", "gpt2", "t5", "flan-t5"]
DECODERS += ["qwen3-yarn", "phi3", "gemma2", "gemma3", "bart", "marian"]
DECODERS += ["mixtral", "mixtral-fused", "qwen3-moe", "qwen3-moe-fused"]
CTC = ["wav2vec2", "wav2vec2-norm-first"]
TOLERANCE = 1e-4


def tokens_of(result):
    return [row.tolist() for row in result.rows("tokens")]


def check_encoder(model, expected, ids=TOKENS):
    result = model.encode(ids=ids)
    assert_rows(result.rows("hidden"), expected["hidden"], TOLERANCE)
    assert_rows(result["embedding"], [np.mean(row, axis=0) for row in expected["hidden"]], TOLERANCE)
    head = "answer" if "answer" in model else "classify"
    assert (head in model) == ("logits" in expected)
    if "logits" in expected:
        assert_rows(model[head](ids=ids, segments=SEGMENTS).rows("logits"), expected["logits"], TOLERANCE)


def check_decoder(model, expected, forces_end=False, **options):
    assert tokens_of(model.generate(prompt=TOKENS, max_new_tokens=NEW_TOKENS)) == expected["tokens"]
    if "step" in model:
        scheduler = dimc.Scheduler(model.step, chunk_tokens=2)
        generations = [scheduler.submit(row, max_new_tokens=NEW_TOKENS, **options) for row in TOKENS]
        # A step does not know the limit, at which a search forces the checkpoint's end token.
        compared = NEW_TOKENS - forces_end
        assert [each.wait().tokens[:compared] for each in generations] == [row[:compared] for row in expected["tokens"]]
    if "logprobs" in expected:
        scored = [scheduler.submit(row, max_new_tokens=1, prompt_logprobs=0).wait().prompt_logprobs for row in TOKENS]
        assert_rows([np.array([each.logprob for each in row]) for row in scored], expected["logprobs"], TOLERANCE)
    if "beam" in expected:
        assert tokens_of(model.generate_beam(prompt=TOKENS, max_new_tokens=NEW_TOKENS)) == expected["beam"]


def check_translator(model, expected):
    inputs = {"prompt": TOKENS, "max_new_tokens": NEW_TOKENS, "language": LANGUAGES}
    assert tokens_of(model.generate(**inputs)) == expected["tokens"]
    assert tokens_of(model.generate_beam(**inputs)) == expected["beam"]
    submit = partial(dimc.Scheduler(model.step).submit, max_new_tokens=NEW_TOKENS - 1, end=2)
    generations = [submit(row, decoder_prompt=[first]) for row, first in zip(TOKENS, LANGUAGES, strict=True)]
    assert [each.wait().tokens for each in generations] == [row[1:] for row in expected["tokens"]]


def check_ctc(model, expected, audio=AUDIO):
    result = model.transcribe(audio=audio)
    assert_rows(result.rows("logits"), expected["logits"], TOLERANCE)
    paths = [np.argmax(row, axis=1) for row in expected["logits"]]
    assert tokens_of(result) == [path[(np.diff(path, prepend=0) != 0) & (path != 0)].tolist() for path in paths]


def check_transducer(model, expected):
    result = model.transcribe(audio=LONGER_AUDIO)
    assert {name: [row.tolist() for row in result.rows(name)] for name in expected} == expected


def check_whisper(model, expected):
    result = model.transcribe(audio=AUDIO)
    assert result["language"].tolist() == expected["language"]
    assert tokens_of(result) == expected["tokens"]


CHECKS = dict.fromkeys(ENCODERS, check_encoder) | dict.fromkeys(DECODERS, check_decoder) | dict.fromkeys(CTC, check_ctc)
CHECKS |= {"whisper": check_whisper, "m2m_100": check_translator, "bart-labels": partial(check_encoder, ids=ENDED)}
CHECKS["parakeet-ctc"] = partial(check_ctc, audio=LONGER_AUDIO)
CHECKS |= dict.fromkeys(["parakeet-rnnt", "parakeet-tdt"], check_transducer)


def check(name, folder, build):
    recorded = recording(name)
    options = {}
    if name in DECODERS:
        generation = recorded["files"].get("generation_config.json", recorded["files"]["config.json"])
        options = {
            "end": generation.get("eos_token_id") or (),
            "repetition_penalty": generation.get("repetition_penalty", 1),
            "forces_end": generation.get("forced_eos_token_id") is not None,
        }
    CHECKS[name](build(write_checkpoint(recorded, folder)), recorded["results"], **options)


@pytest.mark.fast
@pytest.mark.parametrize("name", CHECKS)
def test_interpreted(name, tmp_path):
    check(name, tmp_path, dimc.interpret)


# Each network that has operations of its own is compiled, and each target gets an encoder, a decoder, an
# encoder-decoder and a model of speech. The other checkpoints differ from these in options alone.
@covering(
    cpu=["bert", "modernbert", "gpt2", "gemma2", "t5", "m2m_100", "whisper", "parakeet-tdt"],
    vulkan=["mpnet", "phi3", "bart", "wav2vec2"],
    cuda=["bert", "qwen2", "mixtral", "whisper"],
    xla=["modernbert", "gemma2", "mixtral", "bart", "parakeet-tdt"],
)
def test_compiled(backend, name, tmp_path):
    check(name, tmp_path, lambda folder: load(dimc.compile(folder, target=backend)))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["mpnet", "qwen2", "t5", *map(exhaustive, ["bert", "gpt2", "wav2vec2", "whisper"])])
def test_on_a_mesh(name, tmp_path):
    check(name, tmp_path, lambda folder: load(dimc.compile(folder, mesh="all:2", layout="heads:all,hidden:all")))


@pytest.mark.fast
@pytest.mark.parametrize("name", ["mixtral", "mixtral-fused"])
def test_experts_stay_in_their_file(name, tmp_path):
    folder = write_checkpoint(recording(name), tmp_path)
    weight = models.build(folder).weights(open_safetensors(folder / "model.safetensors"))["layers.1.ff.up.weight"]
    assert isinstance(weight, LazyWeight)
    for axis in range(3):
        np.testing.assert_array_equal(weight.load_part(axis, slice(1, 3)), np.asarray(weight).take([1, 2], axis))
    np.testing.assert_array_equal(np.sort(np.concatenate([*weight.scan()], None)), np.sort(weight, None))


@pytest.mark.fast
@pytest.mark.parametrize("target", ["cpu", "vulkan", "cuda"])
def test_a_soft_cap_stays_in_the_paged_kernel(target, tmp_path):
    counts = op_counts(write_checkpoint(recording("gemma2"), tmp_path), PIPELINE, target)
    assert (counts["paged_attention"], counts["dot"]) == (2, 0)


@pytest.mark.thorough
def test_with_sharded_experts(tmp_path):
    check("qwen3-moe", tmp_path, lambda folder: load(dimc.compile(folder, mesh="all:2", layout="experts:all")))


@pytest.mark.fast
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mixtral", {"num_local_experts": 5}, "lacks layers.0.mlp.experts.4.w1.weight"),
        ("mixtral-fused", {"intermediate_size": 12}, r"gate_up_proj has the shape \(4, 48, 16\), not \(4, 24, 16\)"),
        ("qwen3-moe", {"num_experts_per_tok": 6}, "there are only 5 experts"),
    ],
)
def test_experts_that_do_not_fit(name, options, message, tmp_path):
    with pytest.raises(dimc.DimcError, match=message):
        dimc.interpret(write_checkpoint(recording(name), tmp_path, **options))


@pytest.mark.covered_on("cuda")
def test_t5_attends_to_long_prompts_in_blocks(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(t5, "_LONG", 5)
    monkeypatch.setattr(t5, "_BLOCK", 4)
    check(
        "t5",
        tmp_path,
        dimc.interpret if backend == "numpy" else lambda folder: load(dimc.compile(folder, target=backend)),
    )
