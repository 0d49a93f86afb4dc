"""Reading audio, and joining the windows of a long clip."""

from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import dimc
from dimc.pipeline import ctc
from dimc.pipeline.audio import waveform
from dimc.pipeline.whisper import LongFormDecoder, Segment

pytestmark = pytest.mark.fast


def tone(rate):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3"])
def test_a_stereo_file_becomes_one_channel_at_the_models_rate(kind, tmp_path):
    soundfile.write(tmp_path / "töne.raw", np.outer(tone(44100), [1.5, 0.5]), 44100, format=kind)
    samples = waveform(tmp_path / "töne.raw", None, 16000)
    assert len(samples) == 16000
    np.testing.assert_allclose(samples[1000:-1000], tone(16000)[1000:-1000], atol=0.03)


def test_an_array_of_int16():
    samples = waveform(np.int16(tone(8000) * 2**15), 8000, 16000)
    np.testing.assert_allclose(samples[500:-500], tone(16000)[500:-500], atol=1e-3)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"", "it is empty"),
        (b"no audio " * 99, "as WAV, FLAC"),
        (b"RIFF\0\0\0\0WAVE", "as WAV"),
    ],
)
def test_a_file_that_is_no_audio(contents, message, tmp_path):
    if contents is not None:
        (tmp_path / "clip.wav").write_bytes(contents)
    with pytest.raises(dimc.DimcError, match=f"clip.wav.*{message}"):
        waveform(tmp_path / "clip.wav", None, 16000)


def test_a_flac_file_that_breaks_off(tmp_path):
    soundfile.write(path := tmp_path / "clip.flac", tone(44100), 44100)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(dimc.DimcError, match="cannot read"):
        waveform(path, None, 16000)


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.zeros(0), "no samples"), (np.full(9, np.nan), "not finite"), (np.zeros((2, 900)), "samples, channels")],
)
def test_an_array_that_is_no_audio(array, message):
    with pytest.raises(dimc.DimcError, match=message):
        waveform(array, None, 16000)


@pytest.mark.parametrize("frames", [1, 1500, 1501, 2700, 2701, 5000])
def test_each_frame_of_a_ctc_model_counts_once(frames):
    """This model hears a frame's label in its first sample."""

    def transcribe(audio):
        return SimpleNamespace(rows=lambda _: [np.eye(4)[row[::2].astype(int)] for row in audio])

    labels = 1 + np.arange(frames) % 3
    settings = {"stride": 2, "blank": 0, "characters": {"1": "a", "2": "b", "3": "c"}}
    texts = ctc.transcribe(transcribe, settings, [labels.repeat(2)], 8192)
    assert texts == [("abc" * frames)[:frames]]


def test_whisper_goes_on_from_the_last_whole_segment():
    """The token 100 + N is the time of N samples. A clip's samples count upwards, and so tell where a window begins."""
    heard = {0: [100, 1, 110, 110, 2, 122, 122, 3], 22: [100, 3, 4, 125], 52: [101, 5, 106]}

    class Heard(dict):
        def rows(self, name):
            return self[name]

    def decode(audio, **_):
        return Heard(tokens=[np.array(heard[row[0]]) for row in audio], language=[7])

    decoder = LongFormDecoder(decode, {"window": 30, "stride": 1, "first_timestamp": 100}, False, 8192)
    expected = [Segment(0, 10, [1]), Segment(10, 22, [2]), Segment(22, 47, [3, 4]), Segment(52, 58, [5])]
    assert [each.segments for each in decoder.run([np.arange(60)], -1, True)] == [expected]
