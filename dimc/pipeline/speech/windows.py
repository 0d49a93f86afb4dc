"""Decodes windows with Whisper, and does so again at a higher temperature where a text loops or is unlikely."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dimc.format.dtypes import Array
from dimc.pipeline.speech.activity import Activity, is_steady
from dimc.pipeline.speech.alignment import Spell
from dimc.pipeline.speech.transcripts import WindowScores
from dimc.runtime.calls.result import Result

Functions = Mapping[str, Callable[..., Result]]

_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
# Multiples of the thresholds, which rank the attempts at a window if all have failed.
_ENDLESS = 3
_GIBBERISH = 2


@dataclass(frozen=True)
class Thresholds:
    """The thresholds by which an attempt at a window fails, by default Whisper's own.

    With `token_bytes`, the compression ratio is that of the token ids, written in that many bytes each.
    """

    no_speech: float = 0.6
    logprob: float = -1.0
    compression_ratio: float = 2.4
    token_bytes: int | None = None


@dataclass(frozen=True)
class Attempt:
    """One decoding of a window at one temperature. Its tokens include the timestamps."""

    tokens: list[int]
    language: int
    scores: WindowScores
    is_steady: bool = False  # Whether the window's sound is steady, as hiss and hum are.
    encoded: Array | None = None


@dataclass(frozen=True)
class WindowDecoder:
    """Decodes windows of audio with Whisper's functions.

    Every window sees the tokens of the `prompt` as the text before it. Attempts begin at the `temperature`.
    """

    functions: Functions
    settings: Mapping[str, Any]
    spell: Spell
    translate: bool = False
    beam: bool = False
    prompt: Sequence[int] = ()
    temperature: float = 0

    @property
    def hop(self) -> int:
        """The samples of a frame of features. The encoder makes one frame of two."""
        return int(self.settings["stride"] // 2)

    @property
    def size(self) -> int:
        """The frames of a window."""
        return int(self.settings["window"] // self.hop)

    def features(self, audio: Array) -> Array:
        """Return a whole recording's features as [frames, mels], so that their floor and edges depend on no window."""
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
        levels = np.concatenate(pieces)[: length // self.hop]
        return np.asarray(np.maximum(levels, levels.max() - 8) / 4 + 1)

    def activity(self, features: Array, is_flat: Array) -> Activity:
        return Activity.of(features, is_flat)

    def decode(self, windows: Sequence[Array], languages: Sequence[int], is_timed: bool) -> list[Attempt]:
        """Decode the windows, and return each one's first good attempt, or else its best.

        A language of -1 is detected.
        """
        # As in Whisper, zeros follow the last frame.
        features = np.stack([np.pad(each, [(0, self.size - len(each)), (0, 0)]) for each in windows])
        encoded = self.functions["encode_features"](features=features)["encoded"]
        inputs = {"previous": self._previous, "max_steps": self.settings["positions"]}
        inputs |= {"translate": self.translate, "timestamps": is_timed}
        if self.prompt and min(languages) < 0:  # The prompt's language must not count as the recording's.
            unprompted = inputs | {"previous": self._previous[:0], "max_steps": 0, "temperature": 0, "seed": 0}
            languages = self.functions["decode_encoded"](encoded=encoded, language=languages, **unprompted)[
                "language"
            ].tolist()
        attempts: list[list[Attempt]] = [[] for _ in windows]
        pending = [*range(len(windows))]
        for seed, temperature in enumerate([self.temperature, *(at for at in _TEMPERATURES if at > self.temperature)]):
            inputs |= {"encoded": encoded[pending], "language": [languages[row] for row in pending]}
            if self.beam and not temperature:
                result = self.functions["decode_encoded_beam"](**inputs)
            else:
                result = self.functions["decode_encoded"](**inputs, temperature=temperature, seed=seed)
            for row, attempt in zip(pending, self._attempts(result, temperature), strict=True):
                attempts[row].append(replace(attempt, is_steady=is_steady(windows[row]), encoded=encoded[row]))
            if not (pending := [row for row in pending if self._has_failed(attempts[row][-1])]):
                break
        return [max(own, key=self._merit) if row in pending else own[-1] for row, own in enumerate(attempts)]

    def cross_attention(self, attempt: Attempt, text: Sequence[int]) -> Array | None:
        """The scores [tokens, heads, frames] with which the model writes a text and its end, if it can give them."""
        task = self.settings["tasks"].get("translate" if self.translate else "transcribe")
        start = [self.settings["start"], *([] if task is None else [attempt.language, task])]
        tokens = [*start, self.settings["first_timestamp"] - 1, *text]
        result = self.functions["align"](encoded=[attempt.encoded], tokens=[tokens[: self.settings["positions"]]])
        # A text that has filled the decoder may lack the position for its end.
        return np.asarray(result.rows("scores")[0].take(range(len(start), len(tokens)), axis=0, mode="clip"))

    @cached_property
    def _previous(self) -> Array:
        """The tokens of the earlier text. As in Whisper, a prompt's end may fill half of the decoder's positions."""
        kept = self.prompt[1 - self.settings["positions"] // 2 :]
        return np.array([self.settings["previous"], *kept] if kept else [], np.int32)

    def doubts_speech(self, attempt: Attempt) -> bool:
        """Whether the model expected no speech before it began to write. A steady sound halves the threshold."""
        probability = attempt.scores.no_speech_prob
        return probability is not None and probability > self._thresholds.no_speech / (2 if attempt.is_steady else 1)

    def is_silent(self, attempt: Attempt) -> bool:
        """Whether a window has no speech, by Whisper's rule. In a steady sound, even a likely text does not count."""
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
        """Rank an attempt at a window.

        An endless loop is worst, and then gibberish. A text that repeats less may be what was said.
        """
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
    """Decodes with a stored artifact that has only the functions of audio, which neither score nor align."""

    def features(self, audio: Array) -> Array:
        """The audio itself as [frames, samples], of which the artifact takes each window's features."""
        return np.pad(audio, (0, -len(audio) % self.hop)).reshape(-1, self.hop)

    def activity(self, features: Array, is_flat: Array) -> Activity:
        """Find where there is sound. Without features, only digital silence is known."""
        return Activity(~is_flat, is_flat)

    def decode(self, windows: Sequence[Array], languages: Sequence[int], is_timed: bool) -> list[Attempt]:
        """Decode each window once, with no fallback."""
        function = self.functions["decode_beam" if self.beam else "decode"]
        audio = [each.ravel() for each in windows]
        result = function(audio=audio, language=languages, translate=self.translate, timestamps=is_timed)
        return self._attempts(result, 0.0)

    def cross_attention(self, attempt: Attempt, text: Sequence[int]) -> None:
        return None


def _compression_ratio(contents: bytes) -> float:
    return len(contents) / len(zlib.compress(contents))
