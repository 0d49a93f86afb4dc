"""Reading audio, and joining the windows of a long clip."""

import io
import tracemalloc
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile
import soxr

import dimc
from dimc.pipeline.audio import read_waveform, waveform
from dimc.pipeline.speech import ctc
from dimc.pipeline.speech.transcripts import segment_fields

pytestmark = pytest.mark.fast


def tone(rate, seconds=1):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(seconds * rate) / rate)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3"])
def test_a_stereo_file_becomes_one_channel_at_the_models_rate(kind, tmp_path):
    soundfile.write(tmp_path / "töne.raw", np.outer(tone(44100, 10), [1.5, 0.5]), 44100, format=kind)
    samples = waveform(tmp_path / "töne.raw", None, 16000)
    assert len(samples) == 160_000
    np.testing.assert_allclose(samples[1000:-1000], tone(16000, 10)[1000:-1000], atol=0.03)


def encoded(samples, kind, rate=44100, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind, **options)
    return file.getvalue()


def seconds_of(contents, **options):
    return len(read_waveform(io.BytesIO(contents), "the file", 16000, **options)) / 16000


@pytest.mark.parametrize(("kind", "codec"), [("ipod", "aac"), ("webm", "libopus")])
def test_m4a_and_webm(kind, codec, tmp_path):
    with av.open(tmp_path / "clip", "w", kind) as container:
        stream = container.add_stream(codec, rate=48000, layout="mono", bit_rate=192_000)
        frame = av.AudioFrame.from_ndarray(np.float32([tone(48000)]), "flt", "mono")
        frame.sample_rate = 48000
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    samples = waveform(tmp_path / "clip", None, 16000)
    np.testing.assert_allclose(samples[1000:15000], tone(16000)[1000:15000], atol=0.03)


def test_a_file_is_read_to_its_end_whatever_its_header_says():
    sound = np.concatenate([np.random.default_rng(0).normal(size=44100) / 8, tone(44100), tone(44100)])
    mp3 = encoded(sound, "MP3", bitrate_mode="VARIABLE", compression_level=0.2)
    flac = bytearray(encoded(sound, "FLAC"))
    flac[22:42] = bytes(20)  # The count of samples and the MD5 sum.
    wav = bytearray(encoded(sound, "WAV"))
    wav[4:8] = (36).to_bytes(4, "little")
    wav[40:44] = bytes(4)
    piped = [mp3[mp3.index(b"\xff\xfb", mp3.index(b"Xing")) :], flac, wav]
    assert [*map(seconds_of, piped)] == pytest.approx([3, 3, 3], abs=0.05)
    other = encoded(np.outer(sound[::2], [1, 1]), "MP3", 22050)
    tag = b"ID3\4\0\0\0\0\0\x20" + bytes(32)
    joined = [tag + mp3 + tag + mp3 + bytes(3000), mp3 + other, encoded(sound, "OGG") + encoded(sound, "OGG")]
    assert [*map(seconds_of, joined)] == pytest.approx([6, 6, 6], abs=0.15)


def test_a_title_need_not_be_utf8():
    with soundfile.SoundFile(file := io.BytesIO(), "w", 16000, 1, format="WAV") as sound:
        sound.title = "Grxxe"
        sound.write(tone(16000))
    assert seconds_of(file.getvalue().replace(b"Grxxe", "Grüße".encode("latin-1"))) == 1


@pytest.mark.parametrize("channels", [1, 3, 12])
def test_every_channel_counts_alike(channels):
    contents = encoded(np.outer(tone(16000), np.eye(channels)[-1]), "WAV", 16000, subtype="FLOAT")
    np.testing.assert_allclose(read_waveform(io.BytesIO(contents), "", 16000), tone(16000) / channels, atol=1e-7)


@pytest.mark.parametrize("rate", [8000, 44100, 192_000])
def test_the_limit_counts_seconds_at_any_rate(rate):
    assert seconds_of(encoded(np.zeros(2 * rate), "FLAC", rate), most_seconds=2) == 2
    with pytest.raises(dimc.DimcError, match="longer than 2 s"):
        seconds_of(encoded(np.zeros(2 * rate + 9), "FLAC", rate), most_seconds=2)


def test_a_rate_beyond_the_highest():
    with pytest.raises(dimc.DimcError, match="rate of 1000000000 Hz"):
        seconds_of(encoded(np.zeros(9999), "WAV", 10**9))


def test_a_file_is_never_held_at_its_own_rate():
    contents = encoded(np.ones(30 * 96000, np.int16), "FLAC", 96000)
    tracemalloc.start()
    try:
        assert seconds_of(contents) == 30
        assert tracemalloc.get_traced_memory()[1] < 2 * 30 * 16000 * 4
    finally:
        tracemalloc.stop()


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("other.wav", tone(16000), 16000)
    with pytest.raises(dimc.DimcError, match="cannot read"):
        seconds_of(b"ffconcat version 1.0\nfile other.wav\n")


def test_resampling_agrees_with_soxr_across_blocks():
    times = np.arange(5 * 48000) / 48000
    sound = np.float32(sum(np.sin(2 * np.pi * hertz * times) / 4 for hertz in (300, 4100, 13000)))
    expected = soxr.resample(sound, 48000, 16000)
    np.testing.assert_allclose(waveform(sound, 48000, 16000)[500:-500], expected[500:-500], atol=1e-3)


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
    (path,) = ctc.best_paths(transcribe, settings, [labels.repeat(2)], 8192)
    assert path.tolist() == labels.tolist()


def test_the_words_of_a_ctc_model_last_from_their_first_letter_to_their_last():
    settings = {"stride": 10, "blank": 0, "characters": {"1": "a", "2": "b", "3": " "}}
    path = np.array([0, 0, 1, 1, 0, 1, 0, 3, 2, 2, 0, 3, *[0] * 8, 2, 1])
    found = [segment_fields(each, with_words=True) for each in ctc.segments(0, path, settings, 100, True)]
    words = [[(each["word"], each["start"], each["end"]) for each in own.pop("words")] for own in found]
    assert words == [[("aa", 0.2, 0.6), ("b", 0.8, 1.0)], [("ba", 2.0, 2.2)]]
    assert found == [{"start": 0.2, "end": 1.0, "text": "aa b"}, {"start": 2.0, "end": 2.2, "text": "ba"}]
