"""What lies between text or audio and an artifact's functions: its tokenizer, its labels and its settings."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from dimc.errors import DimcError, suggest
from dimc.format.assets import SETTINGS, TOKENIZER, unzipped
from dimc.format.dtypes import Array
from dimc.pipeline import ctc
from dimc.pipeline.text import Tokenizer, checked_text, render_chat
from dimc.pipeline.whisper import LongFormDecoder, Transcript
from dimc.runtime.artifact import Opened
from dimc.runtime.calls.result import Result
from dimc.runtime.generation.text import Decode


class Processor:
    def __init__(self, assets: Mapping[str, bytes]) -> None:
        self._assets = assets
        self.settings = json.loads(assets[SETTINGS])

    @classmethod
    def of(cls, opened: Opened) -> Self | None:
        """None unless the artifact was compiled from a checkpoint."""
        assets = unzipped(opened.assets)
        return cls(assets) if SETTINGS in assets else None

    @property
    def classifies_tokens(self) -> bool:
        return bool(self.settings["classifies"] == "tokens")

    @property
    def decode(self) -> Decode | None:
        """For a scheduler. The tokenizer is read when it is first needed."""
        return (lambda ids: self.tokenizer.decode(ids)) if TOKENIZER in self._assets else None

    @property
    def generation_options(self) -> dict[str, Any]:
        """What the checkpoint asks of a scheduler."""
        return {"end": self.settings["end_tokens"], "repetition_penalty": self.settings["repetition_penalty"]}

    def embedding_ids(self, texts: Sequence[Any]) -> list[list[int]]:
        texts = [(self.settings["prompt"] + checked_text(each)).strip() for each in texts]
        texts = [each.lower() if self.settings["lowercase"] else each for each in texts]
        return [each.ids for each in self._truncating_tokenizer.encode(texts)]

    def classifier_inputs(self, items: Sequence[Any]) -> list[tuple[list[int], Array]]:
        """The ids and the segments of each text or pair. A model with one kind of segment takes both texts as that."""
        tokenizer = self.tokenizer if self.classifies_tokens else self._truncating_tokenizer
        encodings = tokenizer.encode([*map(_text_or_pair, items)])
        return [(each.ids, np.minimum(each.type_ids, self.settings["segments"] - 1)) for each in encodings]

    def _description(self) -> bytes:
        if TOKENIZER not in self._assets:
            raise DimcError("this model was compiled without a tokenizer.json, so it takes only the numbers of tokens")
        return self._assets[TOKENIZER]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._description())

    @cached_property
    def _truncating_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._description(), self.settings["truncation"])

    def labelled(self, logits: Array) -> dict[str, Any]:
        best = int(logits.argmax())
        log_total = {"softmax": np.logaddexp.reduce(logits), "sigmoid": np.logaddexp(0, logits[best])}
        kind = self.settings["scores"]
        score = np.exp(logits[best] - log_total[kind]) if kind in log_total else logits[best]
        labels = self.settings["labels"]
        return {"label": labels[best], "score": float(score), "logits": dict(zip(labels, logits.tolist(), strict=True))}

    def labelled_tokens(self, ids: Sequence[int], logits: Array) -> list[dict[str, Any]]:
        special = self.settings["special_tokens"]
        ends = {special.get("cls_token", "[CLS]"), special.get("sep_token", "[SEP]"), "<s>", "</s>"}
        tokens = zip(map(self.tokenizer.token, ids), logits, strict=True)
        return [{"token": token} | self.labelled(own) for token, own in tokens if token not in ends]

    def prompt_ids(self, prompt: Any) -> list[int]:
        is_chat = isinstance(prompt, list | tuple)
        if is_chat:
            prompt = render_chat(self.settings["chat_template"], self.settings["special_tokens"], prompt)
        (encoding,) = self.tokenizer.encode([checked_text(prompt)], adds_special_tokens=not is_chat)
        return list(encoding.ids)

    def continuation(self, prompt: list[int], tokens: Array) -> str:
        """Some tokenizers drop a text's first space, so a language model's tokens are decoded after their prompt."""
        if self.settings.get("continues_prompt"):
            before = self.tokenizer.decode(prompt)
            if (whole := self.tokenizer.decode([*prompt, *tokens])).startswith(before):
                return whole.removeprefix(before)
        return self.tokenizer.decode(tokens.tolist())

    def ctc_texts(self, transcribe: Callable[..., Result], clips: Sequence[Array], budget: int) -> list[str]:
        if not self.settings["ctc"]["characters"]:
            raise DimcError("this model was compiled without its vocab.json, so it gives only the numbers of tokens")
        return ctc.transcribe(transcribe, self.settings["ctc"], clips, budget)

    @property
    def languages(self) -> Mapping[str, int]:
        """Whisper's, with their tokens."""
        return self.settings["whisper"]["languages"] or {"en": -1}

    def whisper_transcripts(
        self,
        decode: Callable[..., Result],
        clips: Sequence[Array],
        budget: int,
        *,
        timestamps: bool,
        language: str | None,
        translate: bool = False,
    ) -> list[Transcript]:
        if language is not None and language not in [*self.languages]:
            hint = suggest(str(language), self.languages)
            raise DimcError(f"this model has no language {language!r}{hint}; it has {', '.join(self.languages)}")
        decoder = LongFormDecoder(decode, self.settings["whisper"], translate, budget)
        return decoder.run(clips, self.languages.get(language or "", -1), timestamps)

    def text_of(self, transcript: Transcript) -> str:
        return self.tokenizer.decode([token for each in transcript.segments for token in each.tokens]).strip()

    def segments_of(self, transcript: Transcript) -> list[dict[str, Any]]:
        rate = self.settings["sampling_rate"]
        return [
            {"start": each.start / rate, "end": each.end / rate, "text": self.tokenizer.decode(each.tokens).strip()}
            for each in transcript.segments
        ]


def _text_or_pair(item: Any) -> str | tuple[str, str]:
    if isinstance(item, list | tuple) and len(item) == 2:
        return checked_text(item[0]), checked_text(item[1])
    return checked_text(item)
