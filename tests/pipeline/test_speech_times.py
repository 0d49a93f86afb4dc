"""Where speech is, the frames of its words, and subtitles."""

from itertools import product

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from dimc.pipeline.speech import alignment
from dimc.pipeline.speech.activity import Activity, runs
from dimc.pipeline.speech.transcripts import Segment, subtitles, text_of, text_pieces

pytestmark = pytest.mark.fast


def activity(frames, *sounds, steps=()):
    """Of faint noise, with a band that rises by 20 dB in each sound, and all by 30 dB from each step on."""
    features = np.random.default_rng(0).normal(0, 0.1, (frames, 80))
    for start, stop in sounds:
        features[start:stop, 20:30] += 0.5
    for start in steps:
        features[start:] += 0.75
    return Activity.of(features, np.zeros(frames, bool))


def test_a_sound_is_active_and_a_louder_hiss_is_not():
    found = activity(1500, (300, 350), (400, 480), steps=[900])
    assert runs(found.is_active) == [[300, 350], [400, 480]]
    assert runs(found.is_silent) == [[0, 250], [530, 1500]]


def test_passages_leave_out_silence_and_end_in_the_clearest_late_pause():
    sounds = [(0, 100), (120, 200), (240, 330), (340, 400), (1000, 1100), (1150, 1200)]
    passages = activity(1600, *sounds).passages(360)
    assert [runs(np.isin(np.arange(1600), each)) for each in passages] == [[[0, 220]], [[220, 450]], [[950, 1250]]]


def test_speech_without_a_pause_is_not_cut():
    is_active = np.ones(1000, bool)
    is_active[700:740] = False
    assert [*map(len, Activity(is_active, np.zeros(1000, bool)).passages(300))] == [720, 280]


@pytest.mark.parametrize("seed", range(20))
def test_warping_finds_the_path_of_a_plain_table(seed):
    random = np.random.default_rng(seed)
    gains = random.normal(size=random.integers(1, 12, 2))
    best = {(-1, -1): (0, [])}
    for row, column in product(*map(range, gains.shape)):
        before = [(row - 1, column - 1), (row - 1, column), (row, column - 1)]
        total, path = max(best[each] for each in before if each in best)
        best[row, column] = total + gains[row, column], [*path, (row, column)]
    path = best[row, column][1]
    assert alignment.warping_path(gains).tolist() == [
        min(at for own, at in path if own == row) for row in range(len(gains))
    ]


def test_the_median_filter():
    values = np.random.default_rng(0).normal(size=(2, 3, 30))
    windows = sliding_window_view(np.pad(values, [(0, 0), (0, 0), (3, 3)], "reflect"), 7, axis=2)
    np.testing.assert_array_equal(alignment._median_filtered(values), np.median(windows, axis=3))


def test_a_word_leaves_out_the_pause_and_the_noise_before_it():
    scores = np.zeros((4, 1, 300))
    is_active = np.zeros(300, bool)
    for row, (start, stop) in enumerate([(100, 110), (110, 120), (200, 215), (290, 300)]):
        scores[row, :, start:stop] = 9
        is_active[start:stop] = True
    is_active[20:60] = True
    assert alignment.word_frames(scores, [0, 2], is_active) == [(100, 120), (200, 215)]


def test_a_sentence_does_not_begin_at_the_end_of_the_one_before():
    spans = [(0, 20), (20, 30), (70, 90)]
    assert alignment.reunited(spans, [" Yes.", " It", " is"]) == [(0, 30), (70, 80), (80, 90)]
    assert (
        alignment.reunited(spans, [" Yes.", " So,", " we"]) == alignment.reunited(spans, [" so", " it", " is"]) == spans
    )


@pytest.mark.parametrize(
    ("pieces", "is_spaced", "starts"),
    [
        ([b' "', b"He", b"llo", b",", b" w", b"\xc3", b"\xb6", b"rld", b"!"], True, [0, 4]),
        ([b"\xe4\xbd", b"\xa0", b"\xe5", b"\xa5\xbd", b"\xe3\x80\x82", b"\xe6\x88\x91"], False, [0, 2, 5]),
    ],
)
def test_the_words_of_tokens(pieces, is_spaced, starts):
    assert (
        alignment.word_starts(pieces, lambda own: b"".join(own).decode(errors="replace"), is_spaced=is_spaced) == starts
    )


def test_a_segment_ends_with_a_sentence_that_ends_nearby():
    words = [" a", " b", " c.", *[" d"] * 10, " e?"]
    assert [alignment.nearest_sentence(words, at) for at in (1, 3, 7, 8, 10)] == [3, 3, 3, 8, 14]


def test_streamed_pieces_join_to_the_text():
    segments = [Segment(0, 0, 1, text, [], []) for text in (" ", " One ", " ", "two.", " Three ")]
    assert [*text_pieces(segments)] == ["One", "  two.", " Three"]
    assert text_of(segments) == "One  two. Three"


def test_subtitles():
    cues = [{"start": 0.5, "end": 59.9996, "text": "a < b"}, {"start": 3725.042, "end": 3726, "text": "c\n\n--> d."}]
    srt = "1\n00:00:00,500 --> 00:01:00,000\na < b\n\n2\n01:02:05,042 --> 01:02:06,000\nc --> d.\n\n"
    vtt = "WEBVTT\n\n00:00:00.500 --> 00:01:00.000\na &lt; b\n\n01:02:05.042 --> 01:02:06.000\nc --&gt; d.\n\n"
    assert ["".join(subtitles(cues, format)) for format in ("srt", "vtt")] == [srt, vtt]
