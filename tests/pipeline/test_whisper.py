"""Whisper's rules for windows, against a model whose answers the tests give."""

import numpy as np
import pytest

from dimc.pipeline.whisper import LongFormDecoder
from dimc.pipeline.whisper_windows import UnscoredDecoder, WindowDecoder

pytestmark = pytest.mark.fast

# The token 100 + N is the time of N samples, and each sample is a frame.
SETTINGS = {"window": 30, "stride": 1, "hop": 1, "margins": (2, 1), "first_timestamp": 100}
LOOP = [1, 2] * 30


class Reply(dict):
    def rows(self, name):
        return self[name]


def spell(tokens):
    return " ".join(f"word{token}" for token in tokens)


def said(tokens, score=-0.1, silence=0.0, language=7):
    return {"tokens": np.array(tokens, int), "avg_logprob": score, "no_speech_prob": silence, "language": language}


def transcribed(answer, *clips, timestamps=False, beam=False, thresholds=None):
    """`answer(seek, language, temperature, is_timed)` is the model. A beam's temperature is None."""

    class BySeek(WindowDecoder):
        def features(self, audio):
            return np.arange(len(audio))[:, None]

    def decode(features, language, translate, timestamps, temperature=None, seed=None):
        rows = [
            answer(own[0, 0], given, temperature, timestamps) for own, given in zip(features, language, strict=True)
        ]
        return Reply({name: [row[name] for row in rows] for name in rows[0]})

    settings = SETTINGS | {"thresholds": thresholds or {}}
    windows = BySeek({"decode_features": decode, "decode_features_beam": decode}, settings, spell, False, beam)
    return LongFormDecoder(windows, settings, 8192).run(clips, -1, timestamps)


def spans(transcript):
    return [(each.seek, each.start, each.end, each.tokens) for each in transcript.segments]


def sound(length):
    return np.arange(1.0, length + 1)


WINDOWS = {0: [100, 1, 110, 110, 2, 122, 122, 3], 22: [100, 3, 4, 125], 52: [101, 5, 106]}
SEGMENTS = [(0, 0, 10, [1]), (0, 10, 22, [2]), (22, 22, 47, [3, 4]), (52, 52, 58, [5])]


def test_a_window_goes_on_from_the_last_whole_segment():
    assert [*map(spans, transcribed(lambda seek, *_: said(WINDOWS[seek]), sound(60)))] == [SEGMENTS]


def test_an_artifact_without_scores():
    def decode(audio, **_):
        return Reply(tokens=[np.array(WINDOWS[row[0]]) for row in audio], language=[7])

    windows = UnscoredDecoder({"decode": decode}, SETTINGS, spell, False, False)
    transcripts = LongFormDecoder(windows, SETTINGS, 8192).run([np.arange(60), np.zeros(9)], -1, True)
    assert [*map(spans, transcripts)] == [SEGMENTS, []]
    assert transcripts[0].segments[0].scores.avg_logprob is None


@pytest.mark.parametrize(
    ("score", "silence", "thresholds", "has_text"),
    [
        (-1.1, 0.7, {}, False),
        (-0.9, 0.7, {}, True),
        (-1.1, 0.5, {}, True),
        (-1.1, 0.5, {"no_speech": 0.4}, False),
        (-0.9, 0.7, {"logprob": -0.5}, False),
    ],
)
def test_the_no_speech_rule(score, silence, thresholds, has_text):
    (transcript,) = transcribed(lambda *_: said([1], score, silence), sound(9), thresholds=thresholds)
    assert bool(transcript.segments) == has_text


def test_a_doubtful_clip_is_judged_with_timestamps_too():
    (transcript,) = transcribed(lambda _, __, ___, is_timed: said([1], -1.1 if is_timed else -0.8, 0.9), sound(9))
    assert transcript.segments == []


@pytest.mark.parametrize("level", [0, 0.25])
def test_digital_silence_is_not_decoded(level):
    silence = np.full(95, level)
    clips = [silence[:5], silence, np.concatenate([silence, sound(9)]), np.concatenate([sound(9), silence])]
    transcripts = transcribed(lambda *_: said([100, 1, 109]), *clips)
    assert [*map(spans, transcripts)] == [[], [], [(95, 95, 104, [1])], [(0, 0, 9, [1])]]


@pytest.mark.parametrize("score", [-1.5, -0.5])
def test_the_language_is_that_of_the_first_window_with_speech(score):
    def answer(seek, language, *_):
        heard = {0: 5, 30: 6, 60: 7}[seek] if language < 0 else language
        return said([heard], *((score, 0.9) if seek == 0 else (-0.1, 0)), heard)

    (transcript,) = transcribed(answer, sound(90))
    assert (transcript.language, [each.tokens for each in transcript.segments[-2:]]) == (6, [[6], [6]])


@pytest.mark.parametrize("beam", [False, True])
def test_a_loop_or_an_unlikely_text_is_decoded_again(beam):
    answers = {None if beam else 0: said(LOOP), 0.2: said([3], -1.2), 0.4: said([4], -0.9)}
    (transcript,) = transcribed(lambda _, __, temperature, ___: answers[temperature], sound(9), beam=beam)
    (segment,) = transcript.segments
    assert (segment.tokens, segment.scores.temperature, segment.scores.avg_logprob) == ([4], 0.4, -0.9)
    assert segment.scores.compression_ratio == 5 / 13  # zlib adds 8 bytes to "word4".


@pytest.mark.parametrize(
    ("second", "third", "tokens"),
    [
        (said([3], -3), said([4], -4), [3]),
        (said([3], -3), said([1, 2] * 6), [1, 2] * 6),
        (said([3], -1.2), said([1, 2] * 6), [3]),
    ],
)
def test_if_every_attempt_fails_the_least_bad_counts(second, third, tokens):
    answers = {0: said(LOOP), 0.2: second, 0.4: third}
    (transcript,) = transcribed(lambda _, __, temperature, ___: answers.get(temperature, said([5], -9)), sound(9))
    assert spans(transcript) == [(0, 0, 9, tokens)]


def test_a_checkpoints_own_compression_ratio_is_of_tokens():
    """The text of 30 different words shrinks to less than half, and their tokens do not shrink."""
    thresholds = {"compression_ratio": 1.35, "token_bytes": 1}
    answers = {0: said(LOOP), 0.2: said(range(30))}
    (transcript,) = transcribed(lambda _, __, temperature, ___: answers[temperature], sound(9), thresholds=thresholds)
    assert spans(transcript) == [(0, 0, 9, [*range(30)])]


def test_features_have_one_floor_and_no_seams():
    """This model's level of a frame is the sample before it."""
    functions = {"log_mel": lambda audio: {"levels": audio[:, 1:-2, None]}}
    windows = WindowDecoder(functions, SETTINGS, spell, False, False)
    audio = np.float32(np.arange(70) / 5)
    expected = np.maximum([audio[1], *audio[:-1]], audio[-2] - 8) / 4 + 1
    features = windows.features(audio)
    np.testing.assert_allclose(features[:, 0], expected)
    np.testing.assert_allclose(windows.cut(features, 50)[:, 0], [*expected[50:], *[0] * 10])
