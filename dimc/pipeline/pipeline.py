"""`dimc.Pipeline`."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from dimc.errors import DimcError, suggest
from dimc.format.assets import SETTINGS, TOKENIZER, unzipped
from dimc.format.dtypes import Array
from dimc.pipeline import ctc
from dimc.pipeline.audio import waveform
from dimc.pipeline.batches import map_batches
from dimc.pipeline.text import Tokenizer, checked_text, render_chat
from dimc.pipeline.whisper import LongFormDecoder
from dimc.runtime.artifact import StrPath, open_artifact
from dimc.runtime.model import TIMEOUT, Function, load_opened

# The artifact's function behind each method.
_FUNCTIONS = {"classify": "classify", "embed": "encode", "generate": "generate", "transcribe": "transcribe"}


class Pipeline:
    """An artifact of a Hugging Face checkpoint, with the tokenizer and the settings that it carries.

    Each method takes a list and gives a result for each item, or takes one item and gives one result. A call of the
    `model` gets about `batch_tokens` tokens. The other options are those of `dimc.load`.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        device: str | None = None,
        threads: int | None = None,
        weights: StrPath | None = None,
        timeout: float = TIMEOUT,
        batch_tokens: int = 8192,
    ) -> None:
        self._budget = _positive(batch_tokens, "batch_tokens")
        opened = open_artifact(path)
        self._assets = unzipped(opened.assets)
        if SETTINGS not in self._assets:
            raise DimcError(f"{path} was not compiled from a checkpoint such as hf:ORG/NAME; call it with dimc.load")
        self._settings = json.loads(self._assets[SETTINGS])
        self.model = load_opened(opened, device, threads, weights, timeout)

    @property
    def tasks(self) -> list[str]:
        """The names of the methods that this model has."""
        return [task for task, function in _FUNCTIONS.items() if function in self.model]

    def embed(self, texts: str | Iterable[str]) -> Array:
        """An embedding for each text, as [texts, features]. A text is cut to the length that the model's files give."""
        self._require("embed")
        items, is_alone = _listed(texts, lambda each: isinstance(each, str))
        items = [self._settings["prompt"] + checked_text(each) for each in items]
        items = [each.strip().lower() if self._settings["lowercase"] else each.strip() for each in items]
        ids = [each.ids for each in self._truncating_tokenizer.encode(items)]
        rows = map_batches(lambda rows: self.model.encode(ids=rows).rows("embedding"), ids, _sizes(ids), self._budget)
        if not rows:
            return self.model.encode(ids=[])["embedding"]
        return rows[0] if is_alone else np.stack(rows)

    def classify(self, texts: Any) -> Any:
        """For each text or pair of texts, a dict of the best `label`, its `score`, and the `logits` of all labels.

        A model that labels tokens gives a list of such dicts, each with its `token`, and cuts no text short.
        """
        self._require("classify")
        items, is_alone = _listed(texts, lambda each: isinstance(each, str))
        by_token = self._settings["classifies"] == "tokens"
        tokenizer = self._tokenizer if by_token else self._truncating_tokenizer
        encodings = tokenizer.encode([*map(_text_or_pair, items)])

        def call(group: list[Any]) -> list[Array]:
            # A model with one kind of segment takes both texts of a pair as that.
            segments = [np.minimum(each.type_ids, self._settings["segments"] - 1) for each in group]
            return self.model.classify(ids=[each.ids for each in group], segments=segments).rows("logits")

        rows = map_batches(call, encodings, _sizes(each.ids for each in encodings), self._budget)
        results = [*map(self._labelled_tokens, encodings, rows)] if by_token else [*map(self._labelled, rows)]
        return results[0] if is_alone else results

    def generate(self, prompts: Any, *, max_new_tokens: int = 256, beam: bool = False) -> Any:
        """The text that follows each prompt, decoded greedily or by `beam` search.

        A prompt is a text, or a chat: a list of messages such as `{"role": "user", "content": "Hello"}`.
        """
        self._require("generate")
        limit = _positive(max_new_tokens, "max_new_tokens")
        function = self._searching("generate", beam)
        prompts = list(prompts) if isinstance(prompts, Iterator | tuple) else prompts
        items, is_alone = _listed(prompts, lambda each: isinstance(each, str) or _is_chat(each))
        ids = [*map(self._prompt_ids, items)]
        sizes = [size + limit for size in _sizes(ids)]
        rows = map_batches(
            lambda rows: function(prompt=rows, max_new_tokens=limit).rows("tokens"), ids, sizes, self._budget
        )
        texts = [*map(self._continuation, ids, rows)]
        return texts[0] if is_alone else texts

    def transcribe(
        self,
        audio: Any,
        *,
        sampling_rate: int | None = None,
        timestamps: bool = False,
        language: str | None = None,
        translate: bool = False,
        beam: bool = False,
    ) -> Any:
        """The text of each file or array, which may be of any length. Arrays are at `sampling_rate`, or the model's.

        The other options are Whisper's. With `timestamps`, a result is a list of dicts of `start` and `end` in seconds,
        and `text`. `language` is a code such as "de", and is detected by default. `translate` gives English.
        """
        self._require("transcribe")
        rate = self._settings["sampling_rate"]
        given_rate = None if sampling_rate is None else _positive(sampling_rate, "sampling_rate")
        items, is_alone = _listed(audio, _is_clip)
        clips = [waveform(each, given_rate, rate) for each in items]
        if "whisper" in self._settings:
            results = self._whisper(clips, timestamps, language, translate, beam)
        elif timestamps or language or translate or beam:
            raise DimcError("a CTC model takes none of timestamps=, language=, translate= and beam=")
        elif not self._settings["ctc"]["characters"]:
            raise DimcError("this model was compiled without its vocab.json, so it gives only the numbers of tokens")
        else:
            results = ctc.transcribe(self.model, self._settings["ctc"], clips, self._budget)
        return results[0] if is_alone else results

    def _require(self, task: str) -> None:
        if task not in self.tasks:
            raise DimcError(f"this model cannot {task}; it can {' and '.join(self.tasks)}")

    def _searching(self, name: str, beam: bool) -> Function:
        if beam and f"{name}_beam" not in self.model:
            raise DimcError("this model has no beam search")
        return self.model[f"{name}_beam" if beam else name]

    def _description(self) -> bytes:
        if TOKENIZER not in self._assets:
            raise DimcError("this model was compiled without a tokenizer.json, so it takes only the numbers of tokens")
        return self._assets[TOKENIZER]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._description())

    @cached_property
    def _truncating_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._description(), self._settings["truncation"])

    def _labelled(self, logits: Array) -> dict[str, Any]:
        best = int(logits.argmax())
        log_total = {"softmax": np.logaddexp.reduce(logits), "sigmoid": np.logaddexp(0, logits[best])}
        kind = self._settings["scores"]
        score = np.exp(logits[best] - log_total[kind]) if kind in log_total else logits[best]
        labels = self._settings["labels"]
        return {"label": labels[best], "score": float(score), "logits": dict(zip(labels, logits.tolist(), strict=True))}

    def _labelled_tokens(self, encoding: Any, logits: Array) -> list[dict[str, Any]]:
        special = self._settings["special_tokens"]
        ends = {special.get("cls_token", "[CLS]"), special.get("sep_token", "[SEP]"), "<s>", "</s>"}
        tokens = zip(map(self._tokenizer.token, encoding.ids), logits, strict=True)
        return [{"token": token} | self._labelled(own) for token, own in tokens if token not in ends]

    def _prompt_ids(self, prompt: Any) -> list[int]:
        is_chat = isinstance(prompt, list | tuple)
        if is_chat:
            prompt = render_chat(self._settings["chat_template"], self._settings["special_tokens"], prompt)
        (encoding,) = self._tokenizer.encode([checked_text(prompt)], adds_special_tokens=not is_chat)
        return list(encoding.ids)

    def _continuation(self, prompt: list[int], tokens: Array) -> str:
        """Some tokenizers drop a text's first space, so a language model's tokens are decoded after their prompt."""
        if self._settings.get("continues_prompt"):
            before = self._tokenizer.decode(prompt)
            if (whole := self._tokenizer.decode([*prompt, *tokens])).startswith(before):
                return whole.removeprefix(before)
        return self._tokenizer.decode(tokens.tolist())

    def _whisper(
        self, clips: list[Array], timestamps: bool, language: str | None, translate: bool, beam: bool
    ) -> list[Any]:
        settings = self._settings["whisper"]
        languages = settings["languages"] or {"en": -1}
        if language not in (None, *languages):
            known = ", ".join(languages)
            raise DimcError(
                f"this model has no language {language!r}{suggest(str(language), languages)}; it has {known}"
            )
        decode = self._tokenizer.decode
        decoder = LongFormDecoder(self._searching("decode", beam), settings, bool(translate), self._budget)
        transcripts = decoder.run(clips, languages.get(language, -1), bool(timestamps))
        if not timestamps:
            return [decode([token for each in own for token in each.tokens]).strip() for own in transcripts]
        rate = self._settings["sampling_rate"]
        return [
            [{"start": each.start / rate, "end": each.end / rate, "text": decode(each.tokens).strip()} for each in own]
            for own in transcripts
        ]


def _positive(number: Any, name: str) -> int:
    if not isinstance(number, Integral) or not 0 < int(number) < 2**31:
        raise DimcError(f"{name} is a positive whole number, not {number!r}")
    return int(number)


def _listed(given: Any, is_item: Callable[[Any], bool]) -> tuple[list[Any], bool]:
    """The items, and whether one was given alone."""
    if is_item(given) or isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        return [given], True
    return list(given), False


def _sizes(rows: Iterable[list[int]]) -> list[int]:
    return [max(len(row), 1) for row in rows]


def _is_chat(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], Mapping)


def _is_clip(given: Any) -> bool:
    is_samples = isinstance(given, list) and bool(given) and isinstance(given[0], Real)
    return is_samples or isinstance(given, str | os.PathLike | np.ndarray)


def _text_or_pair(item: Any) -> str | tuple[str, str]:
    if isinstance(item, list | tuple) and len(item) == 2:
        return checked_text(item[0]), checked_text(item[1])
    return checked_text(item)
