"""Reads audio as one channel at a model's rate."""

import math
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.support.extras import require_extra

_BLOCK_SAMPLES = 2**21
_HIGHEST_RATE = 96_000  # A file that claims a higher one gets no more samples for that.
_MOST_CHANNELS = 64


def waveform(clip: Any, given_rate: int | None, rate: int) -> Array:
    """Of a file, or of an array of [samples] or [samples, channels] at `given_rate`."""
    if isinstance(clip, str | os.PathLike):
        name = os.fspath(clip)
        try:
            with Path(clip).open("rb") as file:
                return read_waveform(file, name, rate)
        except OSError as error:
            raise DimcError(f"cannot read {name}: {error.strerror}") from None
    return _at_rate(_mono(np.asarray(clip)), "an array of audio", given_rate or rate, rate)


def _at_rate(samples: Array, name: str, own_rate: int, rate: int) -> Array:
    if not samples.size:
        raise DimcError(f"{name} holds no samples")
    if not np.isfinite(samples).all():
        raise DimcError(f"{name} holds samples that are not finite")
    if own_rate == rate:
        return samples
    require_extra("hf", "soxr")
    import soxr

    return np.asarray(soxr.resample(samples, own_rate, rate))


def _mono(array: Array) -> Array:
    is_shaped = array.ndim == 1 or (array.ndim == 2 and 0 < array.shape[1] <= _MOST_CHANNELS)
    if not is_shaped or not (array.dtype.kind == "f" or array.dtype == np.int16):
        raise DimcError(
            f"audio is a file, or float or int16 [samples] or [samples, channels], not {array.dtype}{list(array.shape)}"
        )
    samples = array.astype(np.float32) / (2**15 if array.dtype == np.int16 else 1)
    return samples.mean(axis=1) if array.ndim == 2 else samples


def read_waveform(file: BinaryIO, name: str, rate: int, most_seconds: float = math.inf) -> Array:
    require_extra("hf", "soundfile")
    import soundfile

    blocks = [np.zeros(0, np.float32)]
    try:
        # With a descriptor, the contents tell the format and not the name. Blocks, since a header may claim any length.
        with soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            own_rate = sound.samplerate
            while len(block := sound.read(_BLOCK_SAMPLES // sound.channels, dtype="float32", always_2d=True)):
                blocks.append(block.mean(axis=1))
                if sum(map(len, blocks)) > most_seconds * min(own_rate, _HIGHEST_RATE):
                    raise DimcError(f"{name} is longer than {most_seconds:g} s")
    except soundfile.LibsndfileError as error:
        reason = error.error_string if os.fstat(file.fileno()).st_size else "it is empty"
        raise DimcError(f"cannot read {name} as WAV, FLAC, OGG or MP3: {reason}") from None
    return _at_rate(np.concatenate(blocks), name, own_rate, rate)
