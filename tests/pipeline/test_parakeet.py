"""The words of Parakeet's pieces and their times, with CTC and with a transducer."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import dimc
from dimc import models
from dimc.models.preprocessing import assets
from dimc.pipeline.processor import Processor
from dimc.pipeline.speech import ctc, transducer
from dimc.pipeline.speech.transcription import transcribe_clips
from dimc.pipeline.speech.transcripts import SpeechOptions, segment_fields
from tests.support.tiny_checkpoints import LONGER_AUDIO, recording, write_checkpoint

pytestmark = pytest.mark.fast

PIECES = ["<unk>", "<pad>", "▁", ".", "▁a", "b"]
CHARACTERS = {"0": "", "2": " ", "3": ".", "4": " a", "5": "b"}
TOKENIZER = {
    "added_tokens": [{"id": at, "content": PIECES[at], "special": True} for at in (0, 1)],
    "model": {"type": "BPE", "vocab": {piece: at for at, piece in enumerate(PIECES)}, "merges": []},
    "decoder": {"type": "Metaspace", "replacement": "▁"},
}


def heard(folder, clips, **options):
    processor = Processor(assets(models.build(folder).settings, None))
    return [
        *transcribe_clips(
            processor, {"transcribe": dimc.interpret(folder).transcribe}, clips, 8192, SpeechOptions(**options)
        )
    ]


def timed(words):
    return [(each.text, round(each.start, 2), round(each.end, 2)) for each in words]


def test_a_transducers_words_have_the_times_of_transformers(tmp_path):
    write_checkpoint(recording("parakeet-tdt"), tmp_path)
    with pytest.raises(dimc.DimcError, match=r"without its tokenizer\.json"):
        heard(tmp_path, LONGER_AUDIO)
    (tmp_path / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    segments = heard(tmp_path, [*LONGER_AUDIO, np.zeros(0, "float32"), np.ones(100, "float32")], words=True)
    assert [each.clip for each in segments] == [0, 1]
    expected = [("b", 0, 0.16), (" a", 0.16, 0.32), (" a", 0.48, 0.64), (" a", 0.64, 0.8), (" a", 0.8, 0.88)]
    assert timed(segments[0].words) == expected
    with pytest.raises(dimc.DimcError, match="a transducer takes no language"):
        heard(tmp_path, LONGER_AUDIO, language="en")


def test_pieces_join_to_words_and_sentences():
    settings = {"characters": CHARACTERS, "blank": 1, "stride": 1}
    segments = ctc.segments(0, np.array([4, 4, 5, 1, 5, 3, 2, 1, 5, 0, 4, 2]), settings, 10, True)
    assert [segment_fields(each, with_words=True)["words"] for each in segments] == [
        [{"word": "abb.", "start": 0, "end": 0.6}],
        [{"word": "b", "start": 0.8, "end": 0.9}, {"word": "a", "start": 1, "end": 1.1}],
    ]


@pytest.mark.parametrize("delay", [-1, 1])
def test_no_word_is_lost_or_doubled_where_windows_time_it_differently(delay):
    """A sample is a frame, and holds the token that is spoken there. The second window hears each a frame off."""

    def transcribe(audio):
        frames = [np.flatnonzero(row) for row in audio]
        rows = {
            "tokens": [row[at].astype(int) for row, at in zip(audio, frames, strict=True)],
            "frames": [at + (delay if len(row) < 1500 else 0) for row, at in zip(audio, frames, strict=True)],
            "durations": [np.ones_like(at) for at in frames],
        }
        return SimpleNamespace(rows=rows.get)

    clip = np.zeros(2000, "float32")
    clip[[10, 1300, 1349 + (delay < 0), 1400, 1900]] = 4
    clip[1950] = 3
    (words,) = transducer.timed_words(transcribe, {"characters": CHARACTERS, "stride": 1}, [clip], 10, 8192)
    assert [each.text for each in words] == [" a"] * 4 + [" a."]
    assert words[-1].end == pytest.approx((1901 + delay) / 10)
