"""Reads audio as one channel at a model's rate."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.support.extras import require_extra

_BLOCK_FRAMES = 2**20
_MOST_CHANNELS = 64


def waveform(clip: Any, given_rate: int | None, rate: int) -> Array:
    """Of a file, or of an array of [samples] or [samples, channels] at `given_rate`."""
    if isinstance(clip, str | os.PathLike):
        name = os.fspath(clip)
        samples, own_rate = _read(Path(clip))
    else:
        name = "an array of audio"
        samples = _mono(np.asarray(clip))
        own_rate = given_rate or rate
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


def _read(path: Path) -> tuple[Array, int]:
    require_extra("hf", "soundfile")
    import soundfile

    blocks = []
    try:
        # With a descriptor, the contents tell the format and not the name. Blocks, since a header may claim any length.
        with path.open("rb") as file, soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            while len(block := sound.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)):
                blocks.append(block.mean(axis=1))
            return np.concatenate([np.zeros(0, np.float32), *blocks]), sound.samplerate
    except OSError as error:
        raise DimcError(f"cannot read {path}: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        reason = "it is empty" if not path.stat().st_size else error.error_string
        raise DimcError(f"cannot read {path} as WAV, FLAC, OGG or MP3: {reason}") from None
