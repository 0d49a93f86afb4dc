"""Decodes windows with Whisper, and does so again at a higher temperature where a text loops or is unlikely."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dimc.format.dtypes import Array
from dimc.runtime.calls.result import Result

Functions = Mapping[str, Callable[..., Result]]

_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
# Multiples of the thresholds, which rank the attempts at a window if all have failed.
_ENDLESS = 3
_GIBBERISH = 2
# Over 0.1 s and an eighth of the mels, noise rises up to 3 dB above its median, and speech that Whisper hears over 10.
_STEADY_FRAMES = 10
_STEADY_BANDS = 8
_STEADY_RISE = 4.5 / 40  # A feature's unit is 40 dB.
_FEWEST_STEADY_SPANS = 5  # A single vowel may be steady.


@dataclass(frozen=True)
class Thresholds:
    """Whisper's own by default. With `token_bytes`, the compression ratio is that of tokens of so many bytes."""

    no_speech: float = 0.6
    logprob: float = -1.0
    compression_ratio: float = 2.4
    token_bytes: int | None = None


@dataclass(frozen=True)
class WindowScores:
    """What Whisper reports of a window. The probabilities are None if the artifact does not compute them."""

    temperature: float
    avg_logprob: float | None
    compression_ratio: float
    no_speech_prob: float | None


@dataclass(frozen=True)
class Attempt:
    """The tokens of a window, with their timestamps."""

    tokens: list[int]
    language: int
    scores: WindowScores
    is_steady: bool = False  # Whether the window's sound is, as hiss and hum are.


@dataclass(frozen=True)
class WindowDecoder:
    functions: Functions
    settings: Mapping[str, Any]
    spell: Callable[[Sequence[int]], str]
    translate: bool
    beam: bool

    def features(self, audio: Array) -> Array:
        """[frames, mels] of a whole recording, so that neither their floor nor their edges depend on the windows."""
        window = self.settings["window"]
        before, after = self.settings["margins"]
        length = max(len(audio), window)
        pieces = []
        for start in range(0, length, window):
            # Silence fills a short recording's window, and both ends are mirrored.
            places = np.abs(np.arange(start - before, start + window + after))
            places = np.minimum(places, 2 * (length - 1) - places)
            heard = np.where(places < len(audio), audio.take(places, mode="clip"), np.float32(0))
            pieces.append(self.functions["log_mel"](audio=heard[None])["levels"][0].copy())
        levels = np.concatenate(pieces)[: length // self.settings["hop"]]
        return np.asarray(np.maximum(levels, levels.max() - 8) / 4 + 1)

    def cut(self, features: Array, seek: int) -> Array:
        """The window that begins at a sample. As in Whisper, zeros follow the last frame."""
        frames = self.settings["window"] // self.settings["hop"]
        own = features[seek // self.settings["hop"] :][:frames]
        return np.pad(own, [(0, frames - len(own)), (0, 0)])

    def decode(self, windows: Sequence[Array], languages: Sequence[int], is_timed: bool) -> list[Attempt]:
        """The first good attempt of each window, or else the best. A language of -1 is detected."""
        attempts: list[list[Attempt]] = [[] for _ in windows]
        pending = [*range(len(windows))]
        for seed, temperature in enumerate(_TEMPERATURES):
            inputs = {
                "features": np.stack([windows[row] for row in pending]),
                "language": [languages[row] for row in pending],
                "translate": self.translate,
                "timestamps": is_timed,
            }
            if self.beam and not temperature:
                result = self.functions["decode_features_beam"](**inputs)
            else:
                result = self.functions["decode_features"](**inputs, temperature=temperature, seed=seed)
            for row, attempt in zip(pending, self._attempts(result, temperature), strict=True):
                attempts[row].append(replace(attempt, is_steady=_is_steady(windows[row])))
            if not (pending := [row for row in pending if self._has_failed(attempts[row][-1])]):
                break
        return [max(own, key=self._merit) if row in pending else own[-1] for row, own in enumerate(attempts)]

    def doubts_speech(self, attempt: Attempt) -> bool:
        """Whether the model expected no speech before it began to write. In a steady sound, half the doubt does."""
        probability = attempt.scores.no_speech_prob
        return probability is not None and probability > self._thresholds.no_speech / (2 if attempt.is_steady else 1)

    def is_silent(self, attempt: Attempt) -> bool:
        """Whisper's no-speech rule. But the words that it is sure of in a steady sound do not count."""
        return self.doubts_speech(attempt) and (attempt.is_steady or self._is_unlikely(attempt))

    @cached_property
    def _thresholds(self) -> Thresholds:
        return Thresholds(**self.settings.get("thresholds", {}))

    def _has_failed(self, attempt: Attempt) -> bool:
        return not self.is_silent(attempt) and (self._loops(attempt) or self._is_unlikely(attempt))

    def _is_unlikely(self, attempt: Attempt, factor: float = 1) -> bool:
        score = attempt.scores.avg_logprob
        return score is not None and score < factor * self._thresholds.logprob

    def _loops(self, attempt: Attempt, factor: float = 1) -> bool:
        ratio = attempt.scores.compression_ratio
        if size := self._thresholds.token_bytes:
            ratio = _compression_ratio(b"".join(token.to_bytes(size, "little") for token in attempt.tokens))
        return ratio > factor * self._thresholds.compression_ratio

    def _merit(self, attempt: Attempt) -> tuple[bool, bool, bool, float | None]:
        """An endless loop is worst, and then gibberish. A text that repeats less may be what was said."""
        is_endless = self._loops(attempt, _ENDLESS)
        is_gibberish = self._is_unlikely(attempt, _GIBBERISH)
        return not is_endless, not is_gibberish, not self._loops(attempt), attempt.scores.avg_logprob

    def _attempts(self, result: Result, temperature: float) -> list[Attempt]:
        found = []
        for row, tokens in enumerate(result.rows("tokens")):
            text = self.spell(tokens[tokens < self.settings["first_timestamp"]].tolist()).strip()
            score, silence = (
                float(result[name][row]) if name in result else None for name in ("avg_logprob", "no_speech_prob")
            )
            scores = WindowScores(temperature, score, _compression_ratio(text.encode()), silence)
            found.append(Attempt(tokens.tolist(), int(result["language"][row]), scores))
        return found


class UnscoredDecoder(WindowDecoder):
    """Decodes with a stored artifact that has only the functions of audio, which neither score nor sample."""

    def features(self, audio: Array) -> Array:
        """The audio itself, of which the artifact takes each window's features."""
        return audio

    def cut(self, features: Array, seek: int) -> Array:
        """The window that begins at a sample."""
        return features[seek:][: self.settings["window"]]

    def decode(self, windows: Sequence[Array], languages: Sequence[int], is_timed: bool) -> list[Attempt]:
        """The one attempt of each window."""
        function = self.functions["decode_beam" if self.beam else "decode"]
        result = function(audio=windows, language=languages, translate=self.translate, timestamps=is_timed)
        return self._attempts(result, 0.0)


def _is_steady(features: Array) -> bool:
    """Whether no band of a window ever rises much above its usual level. Frames without sound are left out."""
    heard = features[np.ptp(features, axis=1) > 0]
    count = len(heard) // _STEADY_FRAMES
    if count < _FEWEST_STEADY_SPANS:
        return False
    spans = heard[: count * _STEADY_FRAMES].reshape(count, _STEADY_FRAMES, -1).mean(1)
    bands = [each.mean(1) for each in np.array_split(spans, _STEADY_BANDS, axis=1) if each.size]
    return all(each.max() - np.median(each) < _STEADY_RISE for each in bands)


def _compression_ratio(contents: bytes) -> float:
    return len(contents) / len(zlib.compress(contents))
