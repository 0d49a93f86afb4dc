"""What the files of a speech checkpoint say, and the scores of Whisper's windows."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import dimc
from dimc.models.config import Config
from dimc.models.tokenizer.ctc import spelling
from dimc.pipeline.audio import waveform
from dimc.pipeline.speech import ctc
from dimc.pipeline.speech.transcripts import text_of as joined
from dimc.pipeline.speech.windows import WindowDecoder
from tests.support.suite import load
from tests.support.tiny_checkpoints import ALIGNED, AUDIO, PREVIOUS, WORDS, recording, text_of, write_checkpoint

GENERATION = "generation_config.json"
FEATURES = "preprocessor_config.json"
SETTINGS = {"window": 16000, "stride": 320, "margins": (200, 199)}
ENGLISH = {"is_multilingual": False}


def checkpoint(name, folder, files):
    """`files` add to those of the recording."""
    recorded = recording(name)
    recorded["files"] |= {file: recorded["files"].get(file, {}) | options for file, options in files.items()}
    return write_checkpoint(recorded, folder)


def tokens_of(result):
    return [row.tolist() for row in result.rows("tokens")]


def window_inputs(model, language):
    windows = WindowDecoder(model, SETTINGS, str, False, False)
    features = np.stack([windows.features(each) for each in AUDIO])
    inputs = {"encoded": model.encode_features(features=features)["encoded"], "language": [language] * len(AUDIO)}
    return inputs | {"translate": False, "timestamps": False, "previous": np.zeros(0, np.int32), "max_steps": 99}


def check_scores(model):
    expected = recording("whisper")["results"]
    inputs = window_inputs(model, -1)
    greedy = model.decode_encoded(**inputs, temperature=0, seed=0)
    assert (tokens_of(greedy), greedy["language"].tolist()) == (expected["tokens"], expected["language"])
    np.testing.assert_allclose(greedy["avg_logprob"], expected["avg_logprob"], rtol=1e-3)
    np.testing.assert_allclose(greedy["no_speech_prob"], expected["no_speech_prob"], rtol=1e-3)

    beam = model.decode_encoded_beam(**inputs)
    alike = model.decode_beam(audio=AUDIO, language=[-1] * 3, translate=False, timestamps=False)
    assert tokens_of(beam) == tokens_of(alike)
    np.testing.assert_allclose(beam["no_speech_prob"], expected["no_speech_prob"], rtol=1e-3)

    drawn = tokens_of(model.decode_encoded(**inputs, temperature=1, seed=5))
    alone = inputs | {"encoded": inputs["encoded"][2:], "language": [-1]}
    assert drawn != expected["tokens"]
    assert tokens_of(model.decode_encoded(**alone, temperature=1, seed=5)) == drawn[2:]

    prompted = model.decode_encoded(**inputs | {"previous": PREVIOUS, "language": [33] * 3}, temperature=0, seed=0)
    assert tokens_of(prompted) == expected["prompted"]
    np.testing.assert_allclose(prompted["no_speech_prob"], expected["prompted_no_speech_prob"], rtol=1e-3)

    rows = model.align(encoded=inputs["encoded"], tokens=ALIGNED).rows("scores")
    for scores, weights in zip(rows, expected["cross_attention"], strict=True):
        np.testing.assert_allclose(
            (np.exp(scores) / np.exp(scores).sum(2, keepdims=True))[..., ::10], weights, rtol=1e-3, atol=1e-6
        )


@pytest.mark.fast
def test_the_scores_of_a_window(tmp_path):
    check_scores(dimc.interpret(checkpoint("whisper", tmp_path, {})))


@pytest.mark.thorough
@pytest.mark.covered_on("cpu", "cuda")  # test_families.py compiles these too, so they come from the cache.
@pytest.mark.parametrize("backend", ["cpu", "vulkan", "cuda"], indirect=True)
def test_the_scores_of_a_window_compiled(backend, tmp_path):
    check_scores(load(dimc.compile(checkpoint("whisper", tmp_path, {}), target=backend)))


def pipeline_on_xla(folder, options):
    words = {"type": "WordLevel", "vocab": {word: number for number, word in enumerate(WORDS)}, "unk_token": "w0"}
    checkpoint("whisper", folder, {GENERATION: options, "tokenizer.json": {"model": words}})
    dimc.compile(folder, target="xla").save(folder / "model.xla")
    return dimc.Pipeline(folder / "model.xla")


@pytest.mark.thorough
def test_a_translating_checkpoint_on_xla(tmp_path):
    pipeline = pipeline_on_xla(tmp_path, {"task": "translate", "logprob_threshold": -99})
    check_scores(pipeline.model)
    translated = pipeline.model.decode(audio=AUDIO, language=[-1] * 3, translate=True, timestamps=False)
    transcribed = [*map(text_of, recording("whisper")["results"]["tokens"])]
    assert pipeline.transcribe(AUDIO) == [*map(text_of, tokens_of(translated))] != transcribed
    assert pipeline.transcribe(AUDIO, translate=False) == transcribed


@pytest.mark.thorough
def test_a_model_that_knows_only_english_cannot_translate(tmp_path):
    with pytest.raises(dimc.DimcError, match="only English"):
        pipeline_on_xla(tmp_path, ENGLISH).transcribe(AUDIO[0], translate=True)


@pytest.mark.fast
def test_no_speech_is_judged_after_the_start_token_whatever_the_prompt(tmp_path):
    model = dimc.interpret(checkpoint("whisper", tmp_path, {GENERATION: ENGLISH}))
    result = model.decode_encoded(**window_inputs(model, -1) | {"timestamps": True}, temperature=0, seed=0)
    np.testing.assert_allclose(result["no_speech_prob"], recording("whisper")["results"]["no_speech_prob"], rtol=1e-3)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("generation", "config", "language", "translate"),
    [
        ({"forced_decoder_ids": [[1, 33], [2, 34], [3, 36]]}, None, 33, True),
        ({}, [[1, 32], [2, 34]], 32, True),
        ({}, [[1, 33], [2, 35]], 33, False),
        ({"forced_decoder_ids": [[1, None], [2, 35]]}, [[1, 33], [2, 34]], -1, False),
        ({"language": "German"}, [[1, 32], [2, 34]], 33, False),
        ({"language": "<|en|>", "task": "translate"}, None, 32, True),
        ({"task": "translate", "forced_decoder_ids": [[1, 33]]}, None, -1, True),
    ],
)
def test_a_forced_language_and_task(generation, config, language, translate, tmp_path):
    files = {GENERATION: generation, "config.json": {"forced_decoder_ids": config}}
    found = dimc.interpret(checkpoint("whisper", tmp_path / "tuned", files)).transcribe(audio=AUDIO)
    plain = dimc.interpret(checkpoint("whisper", tmp_path / "plain", {}))
    expected = plain.decode(audio=AUDIO, language=[language] * 3, translate=translate, timestamps=False)
    assert (tokens_of(found), found["language"].tolist()) == (tokens_of(expected), expected["language"].tolist())


@pytest.mark.fast
@pytest.mark.parametrize("is_tied", [True, False])
def test_whisper_uses_a_stored_head(is_tied, tmp_path):
    """With a head of zeros, all 48 tokens are equally likely."""
    path = checkpoint("whisper", tmp_path, {"config.json": {"tie_word_embeddings": is_tied}}) / "model.safetensors"
    save_file(load_file(path) | {"proj_out.weight": np.zeros((48, 16), np.float32)}, path)
    model = dimc.interpret(tmp_path)
    result = model.decode_encoded(**window_inputs(model, 32), temperature=0, seed=0)
    np.testing.assert_allclose(result["no_speech_prob"], 1 / 48, rtol=1e-5)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("name", "file", "key", "value"),
    [
        ("whisper", GENERATION, "language", "klingon"),
        ("whisper", GENERATION, "task", "sing"),
        ("whisper", GENERATION, "forced_decoder_ids", [[1, 33], [2, 35], [3, 36], [4, 5]]),
        ("whisper", GENERATION, "condition_on_prev_tokens", True),
        ("whisper", GENERATION, "no_speech_threshold", "high"),
        ("whisper", "config.json", "forced_decoder_ids", [33]),
        ("whisper", "config.json", "scale_embedding", True),
        ("whisper", FEATURES, "chunk_length", 2),
        ("whisper", FEATURES, "feature_size", 80),
        ("whisper", FEATURES, "padding_value", 1),
        ("wav2vec2", FEATURES, "feature_size", 80),
        ("wav2vec2", "config.json", "adapter_attn_dim", 16),
    ],
)
def test_a_key_that_is_refused(name, file, key, value, tmp_path):
    with pytest.raises(dimc.DimcError, match=f"^{file} has {key}="):
        dimc.interpret(checkpoint(name, tmp_path, {file: {key: value}}))


LETTERS = {"<pad>": 0, "<unk>": 1, "|": 2, "A": 3, "Σ": 4, "?": 5}
NO_ENDS = {"bos_token": None, "eos_token": None}


@pytest.mark.fast
@pytest.mark.parametrize(
    ("options", "files", "path", "text"),
    [
        ({}, {}, [2, 3, 3, 0, 3, 2, 4, 6, 7, 8], "AA Σ<s></s><unk>"),
        ({"pad_token": "?"}, {}, [3, 5, 3, 0], "AA<pad>"),
        ({"word_delimiter_token": "?", "replace_word_delimiter_char": "_"}, {}, [3, 5, 3, 2], "A_A|"),
        ({"do_lower_case": True}, {}, [4, 3, 4], "\N{GREEK SMALL LETTER SIGMA}aς"),
        ({"clean_up_tokenization_spaces": True}, {}, [3, 2, 5], "A?"),
        (NO_ENDS | {"added_tokens_decoder": {"7": {"content": "ñ"}}}, {}, [3, 7, 6], "Añ<unk>"),
        (NO_ENDS, {"added_tokens.json": {"á": 7, "ñ": 6}}, [6, 7], "ñá"),
        ({"target_lang": "el"}, {"vocab.json": {"en": {"<pad>": 0}, "el": LETTERS}}, [3, 4], "AΣ"),
    ],
)
def test_the_text_of_a_ctc_model(options, files, path, text, tmp_path):
    for name, contents in ({"vocab.json": LETTERS, "tokenizer_config.json": options} | files).items():
        (tmp_path / name).write_text(json.dumps(contents))
    settings = json.loads(json.dumps(spelling(Config(tmp_path, "config.json", {"vocab_size": 9, "pad_token_id": 1}))))
    assert joined(ctc.segments(0, np.array(path), settings | {"stride": 1}, 1, False)) == text


@pytest.mark.fast
def test_the_tokens_of_a_ctc_model_leave_out_the_tokenizers_blank(tmp_path):
    paths = [np.argmax(row, axis=1) for row in recording("wav2vec2")["results"]["logits"]]
    blank = next(label for label in paths[0] if label)
    files = {"vocab.json": LETTERS, "tokenizer_config.json": {"pad_token": [*LETTERS][blank]}}
    result = dimc.interpret(checkpoint("wav2vec2", tmp_path, files)).transcribe(audio=AUDIO)
    assert tokens_of(result) == [path[(np.diff(path, prepend=-1) != 0) & (path != blank)].tolist() for path in paths]


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_whisper_tiny_on_silence_loops_and_edges(tmp_path):
    def spoken(text, voice="en-us", speed=150):
        subprocess.run(["espeak-ng", "-v", voice, "-s", str(speed), "-w", tmp_path / "speech.wav", text], check=True)
        return waveform(tmp_path / "speech.wav", None, 16000)

    dimc.compile("hf:openai/whisper-tiny").save(tmp_path / "whisper.vmfb")
    whisper = dimc.Pipeline(tmp_path / "whisper.vmfb")
    hiss = np.random.default_rng(0).standard_normal(60 * 16000).astype(np.float32) / 1000
    english = spoken("The train to the coast leaves early in the morning. Please bring your ticket and a warm coat.")
    german = spoken(
        "Guten Morgen. Heute ist das Wetter sehr schön, und wir gehen mit den Kindern in den Park.", "de", 130
    )
    counting = spoken("one, two, one, two, one, two, one, two, testing")
    clips = [(english, hiss), (hiss[: 32 * 16000], german), (np.zeros(28 * 16000), english), (counting,)]
    trailing, late, at_the_edge, repeated = whisper.transcribe([*map(np.concatenate, clips)])
    assert trailing.rstrip(".").endswith("coat")
    assert "Kindern" in late
    assert at_the_edge.lower().startswith("the train")
    assert 0 < len(repeated.split()) <= 27
    assert whisper.transcribe(counting) == repeated
    noises = [np.zeros(16000), hiss[: 5 * 16000], hiss[: 2 * 16000] / 100, hiss[: 10 * 16000] / 10]
    assert whisper.transcribe(noises) == [""] * len(noises)
    assert whisper.transcribe(english / 100 + hiss[: len(english)] / 10).rstrip(".").endswith("coat")

    noise = hiss * 10
    recording = np.concatenate([noise[: 12 * 16000], english, np.zeros(40 * 16000), english, noise[: 20 * 16000]])
    starts = [12, 52 + len(english) / 16000]
    for batched in (False, True):
        segments = whisper.transcribe(recording, words=True, batched=batched)
        words = [word for each in segments for word in each["words"]]
        assert " ".join(each["word"] for each in words) == " ".join(each["text"] for each in segments)
        firsts = [each["start"] for each in words if each["word"] == "The"]
        np.testing.assert_allclose(firsts, starts, atol=0.3)
        assert all(any(-0.3 < each["start"] - at < len(english) / 16000 for at in starts) for each in words)
    assert whisper.transcribe(english, prompt="all in small letters, with no stops").startswith("the train")
