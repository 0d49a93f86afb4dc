"""What lies between text or audio and an artifact's functions: its tokenizer, its labels and its settings."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from dimc.errors import DimcError
from dimc.format.assets import SENTENCE_PIECES, SETTINGS, TOKENIZER, unzipped
from dimc.format.dtypes import Array
from dimc.pipeline.chat import ChatEncoder, checked_messages
from dimc.pipeline.language.constraints import Grammars
from dimc.pipeline.sentence_pieces import PieceSplitter
from dimc.pipeline.text import OPEN_ENDINGS, Item, Tokenizer, checked_text, text_or_pair
from dimc.pipeline.truncation import Truncator
from dimc.runtime.artifact import Opened
from dimc.runtime.generation.text import Decode, Spelling
from dimc.support.extras import require_extra


class Processor:
    """The tokenizer, the chat template and the settings that an artifact carries."""

    def __init__(self, assets: Mapping[str, bytes]) -> None:
        self._assets = assets
        self._chat_encoders: dict[str, ChatEncoder] = {}
        self.settings = json.loads(assets[SETTINGS])

    @classmethod
    def of(cls, opened: Opened) -> Self | None:
        """Read an artifact's processor, or return None unless it was compiled from a checkpoint."""
        assets = unzipped(opened.assets)
        return cls(assets) if SETTINGS in assets else None

    @property
    def classifies_tokens(self) -> bool:
        return bool(self.settings["classifies"] == "tokens")

    @property
    def has_encoder(self) -> bool:
        """Whether it writes a new text for a prompt, where a language model continues the prompt."""
        return "beam" in self.settings

    @property
    def has_tokenizer(self) -> bool:
        return TOKENIZER in self._assets

    @property
    def decode(self) -> Decode | None:
        """The function that decodes tokens for a scheduler. The tokenizer is read when it is first needed."""
        if not self.has_tokenizer:
            return None
        endings = OPEN_ENDINGS if self.settings.get("cleans_up_spaces") else ()
        return Spelling(
            lambda ids: self.tokenizer.decode(ids),
            lambda: self.tokenizer.special_tokens,
            endings,
            lambda ids: self.tokenizer.verbatim(ids),
        )

    @property
    def generation_options(self) -> dict[str, Any]:
        """What the checkpoint asks of a scheduler."""
        return {"end": self.settings["end_tokens"], "repetition_penalty": self.settings["repetition_penalty"]}

    @property
    def chat_options(self) -> dict[str, Any]:
        """The scheduler's options for a chat, which also ends at the tokenizer's end token.

        A fine-tuned model may list only the end tokens of its base model.
        """
        options = self.generation_options
        end = self.tokenizer.number(self.settings["special_tokens"].get("eos_token", ""))
        return options if end is None else options | {"end": [*options["end"], end]}

    def embedding_ids(self, texts: Sequence[Any]) -> list[list[int]]:
        return [each.ids for each in self.truncator.encode([self._prompted(checked_text(each)) for each in texts])]

    def cuts(self, text: str) -> bool:
        """Whether the embedding of this text leaves some of it out."""
        return self.truncator.cuts(self.settings["prompt"] + text)

    def classifier_inputs(self, items: Sequence[Any]) -> list[tuple[list[int], Array]]:
        """The ids and the segments of each text or pair. A model with one kind of segment takes both texts as that."""
        tokenizer = self.tokenizer if self.classifies_tokens else self.truncator
        encodings = tokenizer.encode([self._prompted(text_or_pair(each)) for each in items])
        return [(each.ids, np.minimum(each.type_ids, self.settings["segments"] - 1)) for each in encodings]

    def _prompted(self, item: Item) -> Item:
        prompt: str = self.settings["prompt"]
        return prompt + item if isinstance(item, str) else (prompt + item[0], item[1])

    def require_packages(self) -> None:
        """Refuse to go on without a package that some request to this model would need."""
        if self.has_tokenizer:
            require_extra("hf", "tokenizers")
        if SENTENCE_PIECES in self._assets:
            require_extra("hf", "sentencepiece")
        if self.settings.get("chat_template"):
            require_extra("hf", "jinja2")
        if self.has_tokenizer and "end_tokens" in self.settings and not self.has_encoder:
            require_extra("hf", "llguidance")
        if "sampling_rate" in self.settings:
            require_extra("audio", "av")

    def require_tokenizer(self) -> None:
        if not self.has_tokenizer:
            reason = self.settings.get("no_tokenizer", "it was compiled without a tokenizer.json or another vocabulary")
            raise DimcError(f"this model takes only token ids, since {reason}")

    def _description(self) -> dict[str, Any]:
        self.require_tokenizer()
        description: dict[str, Any] = json.loads(self._assets[TOKENIZER])
        if self.settings.get("lowercase"):
            steps = [{"type": "Lowercase"}, description.get("normalizer")]
            description["normalizer"] = {"type": "Sequence", "normalizers": [*filter(None, steps)]}
        return description

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._description(), cleans_up_spaces=self.settings.get("cleans_up_spaces", False))

    @cached_property
    def _plain_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._description() | {"added_tokens": [], "post_processor": None})

    def plain_ids(self, text: str) -> list[int]:
        """The tokens of a text in which nothing counts as a special token."""
        return list(self._plain_tokenizer.encode([text])[0].ids)

    @cached_property
    def truncator(self) -> Truncator:
        side = self.settings.get("truncation_side", "right")
        return Truncator(self._description(), self.settings["truncation"], side, lambda: self.tokenizer)

    def chat_encoder(self, *, has_tools: bool) -> ChatEncoder:
        """Return the encoder of chats.

        As in transformers, a checkpoint may have a template of its own for chats with tools.
        """
        settings = self.settings
        key = "tool_template" if has_tools and settings.get("tool_template") else "chat_template"
        if not settings[key]:
            raise DimcError("this model has no chat template; give it plain text")
        if key not in self._chat_encoders:
            control = settings.get("control_tokens", [])
            self._chat_encoders[key] = ChatEncoder(
                settings[key], settings["special_tokens"], control, self._description()
            )
        return self._chat_encoders[key]

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self._description(), self.chat_options["end"])

    def constrained_options(self, rule: str | None) -> Callable[[], dict[str, Any]]:
        """Return a function that makes the options of a plain prompt, with any `rule` as its constraint."""
        if not rule:
            return lambda: self.generation_options
        constraint = self.grammars.compiled("response_format", {"start": rule})
        return lambda: self.chat_options | {"constraint": constraint()}

    def labelled(self, logits: Array) -> dict[str, Any]:
        """Return the best label for these logits, with its score and the logit of every label."""
        best = int(logits.argmax())
        log_total = {"softmax": np.logaddexp.reduce(logits), "sigmoid": np.logaddexp(0, logits[best])}
        kind = self.settings["scores"]
        score = np.tanh(logits[best]) if kind == "tanh" else logits[best]
        if kind in log_total:
            score = np.exp(score - log_total[kind])
        named = dict(zip(self._distinct_labels, logits.tolist(), strict=True))
        return {"label": self.settings["labels"][best], "score": float(score), "logits": named}

    @cached_property
    def _distinct_labels(self) -> list[str]:
        """The labels, made unique. One that comes again, as ImageNet's "crane" does, is followed by its index."""
        first: dict[str, int] = {}
        labels = enumerate(self.settings["labels"])
        return [name if first.setdefault(name, number) == number else f"{name} ({number})" for number, name in labels]

    def labelled_tokens(self, ids: Sequence[int], logits: Array) -> list[dict[str, Any]]:
        special = self.settings["special_tokens"]
        ends = {special.get("cls_token", "[CLS]"), special.get("sep_token", "[SEP]"), "<s>", "</s>"}
        tokens = zip(map(self.tokenizer.token, ids), logits, strict=True)
        return [{"token": token} | self.labelled(own) for token, own in tokens if token not in ends]

    def prompt_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, list | tuple):
            return self.chat_encoder(has_tools=False).encode(checked_messages(prompt))
        return self.text_ids(checked_text(prompt))

    def text_ids(self, text: str, *, adds_special_tokens: bool = True) -> list[int]:
        if SENTENCE_PIECES in self._assets:
            return self._splitter.encode(text)[: None if adds_special_tokens else -1]
        return list(self.tokenizer.encode([text], adds_special_tokens=adds_special_tokens)[0].ids)

    @cached_property
    def _splitter(self) -> PieceSplitter:
        end = self.settings["special_tokens"]["eos_token"]
        finds_codes = self.settings["languages"]["place"] == "target"
        return PieceSplitter(self._assets[SENTENCE_PIECES], self._description(), end=end, finds_codes=finds_codes)

    def continuation(self, prompt: list[int], tokens: Array) -> str:
        """Return the text of generated tokens.

        Some tokenizers drop a text's first space, so a language model's tokens are decoded after their prompt.
        """
        if self.settings.get("continues_prompt"):  # Only stored artifacts say so. New ones generate with `step`.
            before = self.tokenizer.decode(prompt)
            if (whole := self.tokenizer.decode([*prompt, *tokens])).startswith(before):
                return whole.removeprefix(before)
        return self.tokenizer.decode(tokens.tolist())
