"""Reads audio as one channel at a model's rate."""

import math
import os
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.support.extras import require_extra

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

_BLOCK_SAMPLES = 2**16
_HIGHEST_RATE = 768_000  # The resampler's filter grows with the rate.
_MOST_CHANNELS = 64
# FFmpeg also knows playlists, with which an upload could make it open other files and addresses.
_CONTAINERS = "aac,aiff,amr,asf,au,avi,caf,flac,ircam,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,voc,w64,wav"
_OPTIONS = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}


def waveform(clip: Any, given_rate: int | None, rate: int) -> Array:
    """The samples of a file, or of an array of [samples] or [samples, channels] at `given_rate`."""
    if isinstance(clip, str | os.PathLike):
        name = os.fspath(clip)
        try:
            with Path(clip).open("rb") as file:
                return read_waveform(file, name, rate)
        except OSError as error:
            raise DimcError(f"cannot read {name}: {error.strerror}") from None
    name = "an array of audio"
    samples = _mono(np.asarray(clip))
    if given_rate and given_rate != rate:
        samples = _resampled(_within_limits(_frames(samples, given_rate), name, math.inf), rate)
    return _checked(samples, name)


def read_waveform(file: BinaryIO, name: str, rate: int, most_seconds: float = math.inf) -> Array:
    """The samples of a file's first audio track, which is decoded to its end whatever length its header claims."""
    require_extra("audio", "av")
    import av

    try:
        with av.open(file, "r", container_options=_OPTIONS) as container:
            if not container.streams.audio:
                raise DimcError(f"{name} has no audio track")
            samples = _resampled(_within_limits(_decoded(container), name, most_seconds), rate)
    except (av.FFmpegError, OSError) as error:
        reason = "it is empty" if file.seekable() and not file.seek(0, os.SEEK_END) else error.strerror
        raise DimcError(f"cannot read {name} as WAV, FLAC, OGG, MP3, M4A or WebM: {reason}") from None
    return _checked(samples, name)


def _decoded(container: "InputContainer") -> Iterator["AudioFrame"]:
    import av

    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # An MP3 may have tags or padding between its frames, which FFmpeg passes on as packets.
            if container.format.name != "mp3":
                raise


def _checked(samples: Array, name: str) -> Array:
    if not samples.size:
        raise DimcError(f"{name} holds no samples")
    if not np.isfinite(samples).all():
        raise DimcError(f"{name} holds samples that are not finite")
    return samples


def _mono(array: Array) -> Array:
    is_shaped = array.ndim == 1 or (array.ndim == 2 and 0 < array.shape[1] <= _MOST_CHANNELS)
    if not is_shaped or not (array.dtype.kind == "f" or array.dtype == np.int16):
        raise DimcError(
            f"audio is a file, or float or int16 [samples] or [samples, channels], not {array.dtype}{list(array.shape)}"
        )
    samples = array.astype(np.float32) / (2**15 if array.dtype == np.int16 else 1)
    return samples.mean(axis=1) if array.ndim == 2 else samples


def _frames(samples: Array, rate: int) -> Iterator["AudioFrame"]:
    require_extra("audio", "av")
    import av

    for start in range(0, len(samples), _BLOCK_SAMPLES):
        frame = av.AudioFrame.from_ndarray(samples[None, start : start + _BLOCK_SAMPLES], "flt", "mono")
        frame.sample_rate = rate
        yield frame


def _within_limits(frames: Iterable["AudioFrame"], name: str, most_seconds: float) -> Iterator["AudioFrame"]:
    seconds = 0.0
    for frame in frames:
        if not 0 < frame.sample_rate <= _HIGHEST_RATE:
            raise DimcError(f"{name} has a rate of {frame.sample_rate} Hz; dimc takes at most {_HIGHEST_RATE}")
        seconds += frame.samples / frame.sample_rate
        if round(seconds, 6) > most_seconds:
            raise DimcError(f"{name} is longer than {most_seconds:g} s")
        yield frame


def _resampled(frames: Iterable["AudioFrame"], rate: int) -> Array:
    """Resample to `rate`, and average the channels. Both may change within a file that was joined from several."""
    import av

    samples = bytearray()
    for _, alike in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler("flt", rate=rate, frame_size=_BLOCK_SAMPLES)
        for block in chain.from_iterable(map(resampler.resample, chain(alike, [None]))):
            samples += block.to_ndarray().reshape(block.samples, -1).mean(axis=1).tobytes()
    return np.frombuffer(samples, np.float32)
