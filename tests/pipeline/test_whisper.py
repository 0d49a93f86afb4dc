"""Whisper's rules for windows, against a model whose answers the tests give."""

from unittest import mock

import numpy as np
import pytest

from dimc.pipeline.speech.activity import Activity
from dimc.pipeline.speech.transcripts import SpeechOptions
from dimc.pipeline.speech.whisper import LongFormDecoder
from dimc.pipeline.speech.windows import UnscoredDecoder, WindowDecoder

pytestmark = pytest.mark.fast

# The token 100 + N is the time of N seconds, which have four samples each, and two frames.
SETTINGS = {"window": 120, "stride": 4, "margins": (2, 1), "first_timestamp": 100}
SETTINGS |= {"positions": 8, "previous": 98, "start": 90, "tasks": {}, "languages": {}}
LOOP = [1, 2] * 30


class Reply(dict):
    def rows(self, name):
        return self[name]


def spell(tokens):
    return " ".join(f"word{token}" for token in tokens)


def said(tokens, score=-0.1, silence=0.0, language=7):
    return {"tokens": np.array(tokens, int), "avg_logprob": score, "no_speech_prob": silence, "language": language}


def transcribed(answer, *clips, timestamps=False, batched=False, thresholds=None, calls=None, **options):
    """`answer(seek, language, temperature, is_timed)` is the model. A beam's temperature is None."""

    class BySeek(WindowDecoder):
        activity = UnscoredDecoder.activity
        cross_attention = UnscoredDecoder.cross_attention

        def features(self, audio):
            return np.arange(len(audio) // 2)[:, None]

    def decode(encoded, language, translate, timestamps, previous, max_steps, temperature=None, seed=None):
        seeks = (encoded[:, 0, 0] // 2).tolist()
        if calls is not None:
            calls.append((seeks, [*language], [*previous], max_steps))
        rows = [answer(seek, given, temperature, timestamps) for seek, given in zip(seeks, language, strict=True)]
        reply = Reply({name: [row[name] for row in rows] for name in rows[0]})
        return Reply(reply, language=np.array(reply["language"]))

    functions = {"encode_features": lambda features: {"encoded": features}}
    functions |= {"decode_encoded": decode, "decode_encoded_beam": decode}
    windows = BySeek(functions, SETTINGS | {"thresholds": thresholds or {}}, spell, **options)
    return by_clip(windows, clips, SpeechOptions(timestamps=timestamps, batched=batched))


def by_clip(windows, clips, options):
    segments = [*LongFormDecoder(windows, options, 4, 8192).run(clips, -1)]
    return [[each for each in segments if each.clip == number] for number in range(len(clips))]


def spans(transcript):
    return [(each.seek // 2, each.start, each.end, each.tokens) for each in transcript]


def sound(seconds):
    return np.arange(4 * seconds) / 4


WINDOWS = {0: [100, 1, 110, 110, 2, 122, 122, 3], 22: [100, 3, 4, 125], 52: [101, 5, 106]}
SEGMENTS = [(0, 0, 10, [1]), (0, 10, 22, [2]), (22, 22, 47, [3, 4]), (52, 52, 58, [5])]


def test_a_window_goes_on_from_the_last_whole_segment():
    assert [*map(spans, transcribed(lambda seek, *_: said(WINDOWS[seek]), sound(60)))] == [SEGMENTS]


def test_an_artifact_without_scores():
    def decode(audio, **_):
        return Reply(tokens=[np.array(WINDOWS[row[0]]) for row in audio], language=[7])

    windows = UnscoredDecoder({"decode": decode}, SETTINGS, spell)
    transcripts = by_clip(windows, [sound(60), np.zeros(36)], SpeechOptions(timestamps=True))
    assert [*map(spans, transcripts)] == [SEGMENTS, []]
    assert transcripts[0][0].scores.avg_logprob is None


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
    assert bool(transcript) == has_text


def test_a_doubtful_clip_is_judged_with_timestamps_too():
    (transcript,) = transcribed(lambda _, __, ___, is_timed: said([1], -1.1 if is_timed else -0.8, 0.9), sound(9))
    assert transcript == []


@pytest.mark.parametrize("level", [0, 0.25])
def test_digital_silence_is_not_decoded(level):
    silence = np.full(4 * 95, level)
    clips = [silence[:5], silence, np.concatenate([silence, sound(9)]), np.concatenate([sound(9), silence])]
    transcripts = transcribed(lambda *_: said([100, 1, 109]), *clips)
    assert [*map(spans, transcripts)] == [[], [], [(95, 95, 104, [1])], [(0, 0, 9, [1])]]


@pytest.mark.parametrize("score", [-1.5, -0.5])
def test_the_language_is_that_of_the_first_window_with_speech(score):
    def answer(seek, language, *_):
        heard = {0: 5, 30: 6, 60: 7}[seek] if language < 0 else language
        return said([heard], *((score, 0.9) if seek == 0 else (-0.1, 0)), heard)

    (transcript,) = transcribed(answer, sound(90))
    assert (transcript[-1].language, [each.tokens for each in transcript[-2:]]) == (6, [[6], [6]])


@pytest.mark.parametrize("beam", [False, True])
def test_a_loop_or_an_unlikely_text_is_decoded_again(beam):
    answers = {None if beam else 0: said(LOOP), 0.2: said([3], -1.2), 0.4: said([4], -0.9)}
    (transcript,) = transcribed(lambda _, __, temperature, ___: answers[temperature], sound(9), beam=beam)
    (segment,) = transcript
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
    windows = WindowDecoder(functions, SETTINGS | {"window": 30, "stride": 2}, spell)
    audio = np.float32(np.arange(70) / 5)
    expected = np.maximum([audio[1], *audio[:-1]], audio[-2] - 8) / 4 + 1
    features = windows.features(audio)
    np.testing.assert_allclose(features[:, 0], expected)


def test_attempts_begin_at_the_given_temperature():
    answers = {0.5: said(LOOP), 0.6: said([4])}
    (transcript,) = transcribed(lambda _, __, temperature, ___: answers[temperature], sound(9), temperature=0.5)
    assert [each.scores.temperature for each in transcript] == [0.6]


def test_every_window_sees_the_prompts_end_and_the_language_is_detected_without_it():
    calls = []
    transcribed(lambda *_: said([1]), sound(40), prompt=[11, 12, 13, 14, 15], calls=calls)
    assert calls == [([0], [-1], [], 0), ([0], [7], [98, 13, 14, 15], 8), ([30], [7], [98, 13, 14, 15], 8)]


def test_passages_are_decoded_together_and_come_in_order():
    """The second passage ends in mid-segment, and so takes a further window."""
    calls = []
    answers = {0: [100, 1, 120], 25: [100, 2, 110, 110, 9], 35: [100, 3, 115], 50: [100, 4, 105]}
    with mock.patch.object(Activity, "passages", lambda *_: np.split(np.arange(110), [50, 100])):
        (transcript,) = transcribed(
            lambda seek, *_: said(answers[seek]), sound(55), timestamps=True, batched=True, calls=calls
        )
    assert [seeks for seeks, *_ in calls] == [[0], [25, 50], [35]]
    assert [each[1:] for each in spans(transcript)] == [(0, 20, [1]), (25, 35, [2]), (35, 50, [3]), (50, 55, [4])]


def test_a_segment_comes_before_the_next_window_is_decoded():
    seeks = []

    def decode(audio, **_):
        seeks.append(audio[0][0])
        return Reply(tokens=[np.array(WINDOWS[seeks[-1]])], language=[7])

    decoder = LongFormDecoder(UnscoredDecoder({"decode": decode}, SETTINGS, spell), SpeechOptions(), 4, 8192)
    assert [len(seeks) for _ in decoder.run([sound(60)], -1)] == [1, 1, 2, 3]
