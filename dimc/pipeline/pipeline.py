"""`dimc.Pipeline`: text, audio and images in, and a checkpoint's answers out."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import compress, islice
from numbers import Integral
from typing import Any

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.pipeline.audio import waveform
from dimc.pipeline.batches import map_batches, map_texts
from dimc.pipeline.embeddings import shortened
from dimc.pipeline.language.chats import Chat, ChatRequest
from dimc.pipeline.language.constraints import output_rule
from dimc.pipeline.language.logprobs import described
from dimc.pipeline.language.tools import Tools
from dimc.pipeline.media import MEDIA, is_one_item, map_media
from dimc.pipeline.processor import Processor
from dimc.pipeline.questions import ContextWindow, Question
from dimc.pipeline.speech.transcription import transcribe_clips
from dimc.pipeline.speech.transcripts import Segment, SpeechOptions, segment_fields, text_of, text_pieces
from dimc.pipeline.text import checked_text, text_or_pair
from dimc.pipeline.translation import Direction
from dimc.runtime.artifact import StrPath, open_artifact
from dimc.runtime.function import Function
from dimc.runtime.generation.logprobs import Logprobs
from dimc.runtime.generation.results import Generation
from dimc.runtime.generation.scheduler import Scheduler, large_chunk
from dimc.runtime.model import TIMEOUT, load, load_opened
from dimc.support.progress import progress

# The artifact's function behind each method.
_FUNCTIONS = {
    "answer": "answer",
    "classify": "classify",
    "embed": "encode",
    "generate": "generate",
    "transcribe": "transcribe",
}


class Pipeline:
    """An artifact of a Hugging Face checkpoint, with the tokenizer and the settings that it carries.

    Each method takes a list and gives a result for each item, or takes one item and gives one result. A call of the
    `model` gets about `batch_tokens` tokens. `cache_tokens` is the budget of a language model's KV cache, as for
    `dimc.Scheduler`, and `draft` the artifact of a smaller one that guesses its tokens. The other
    options are those of `dimc.load`.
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
        cache_tokens: int | None = None,
        draft: StrPath | None = None,
    ) -> None:
        self._budget = _positive(batch_tokens, "batch_tokens")
        opened = open_artifact(path)
        if not (processor := Processor.of(opened)):
            raise DimcError(f"{path} was not compiled from a checkpoint such as hf:ORG/NAME; call it with dimc.load")
        self._processor = processor
        self.model = load_opened(opened, device, threads, weights, timeout)
        self._lock = threading.Lock()
        self._schedule: Callable[[], Scheduler] | None = None
        if draft is not None or "step" in self.model:
            schedule = partial(
                Scheduler,
                self.model.step,
                decode=processor.decode,
                cache_tokens=cache_tokens,
                max_queue=sys.maxsize,
                chunk_tokens=min(self._budget, large_chunk(self.model.step)),
                draft=None if draft is None else load(draft, device=device, threads=threads, timeout=timeout).step,
            )
            self._schedule = cache(schedule)
            if not processor.has_encoder or draft is not None:  # A cache takes memory that a beam would never use.
                self._schedule()

    @property
    def _scheduler(self) -> Scheduler | None:
        with self._lock:
            return self._schedule() if self._schedule else None

    @property
    def tasks(self) -> list[str]:
        """The names of the methods that this model has."""
        return [task for task, function in _FUNCTIONS.items() if function in self.model or self._medium(function)]

    def tokenize(self, texts: str | Iterable[str]) -> Any:
        """Each text's token ids, as the model gets them. A model that embeds cuts a long text short."""
        items, is_alone = _listed(texts, _is_text)
        is_cut = "truncation" in self._processor.settings
        framed = Direction.of_source(self._processor.settings).framed
        rows = (
            self._processor.embedding_ids(items) if is_cut else [*map(framed, map(self._processor.prompt_ids, items))]
        )
        return rows[0] if is_alone else rows

    def embed(self, texts: Any, *, dimensions: int | None = None, sampling_rate: int | None = None) -> Array:
        """An embedding for each text, image or clip, as [items, features]. A text is cut as the model's files say.

        `dimensions` truncates each embedding. If the model normalises its embeddings, they are normalised again.
        `sampling_rate` is that of arrays of audio. To a model of both texts and images, a `str` is a text.
        """
        self._require("embed")
        medium = self._medium("encode")
        items, is_alone = _listed(texts, partial(is_one_item, medium=medium) if medium else _is_text)
        is_text = ["encode" in self.model and (not medium or _is_text(each)) for each in items]
        others = [each for each, own in zip(items, is_text, strict=True) if not own]
        of_media = iter(self._of_media("encode", "embedding", others, sampling_rate))

        def call(ids: list[list[int]]) -> list[Array]:
            return [*self.model.encode(ids=ids)["embedding"].copy()]  # A view may keep the call's other results alive.

        texts = [*map(checked_text, compress(items, is_text))]
        of_texts = iter(map_texts(call, self._processor.embedding_ids, len, texts, self._budget))
        rows = [next(of_texts if each else of_media) for each in is_text]
        if not rows:
            empty = self.model[f"encode_{medium}"](**{MEDIA[medium][0]: []}) if medium else self.model.encode(ids=[])
            return shortened(empty["embedding"], dimensions)
        return shortened(rows[0] if is_alone else np.stack(rows), dimensions)

    def classify(self, texts: Any, *, sampling_rate: int | None = None) -> Any:
        """Classify each text, pair of texts, image or clip.

        A result is a dict of the best `label`, its `score`, and all `logits`.
        A model that labels tokens gives a list of such dicts, each with its `token`, and cuts no text short.
        """
        self._require("classify")
        processor = self._processor
        if medium := self._medium("classify"):
            items, is_alone = _listed(texts, partial(is_one_item, medium=medium))
            labelled = [*map(processor.labelled, self._of_media("classify", "logits", items, sampling_rate))]
            return labelled[0] if is_alone else labelled
        items, is_alone = _listed(texts, _is_text)

        def call(group: list[tuple[list[int], Array]]) -> list[Any]:
            ids = [each for each, _ in group]
            rows = self.model.classify(ids=ids, segments=[each for _, each in group]).rows("logits")
            by_token = processor.classifies_tokens
            return [*map(processor.labelled_tokens, ids, rows)] if by_token else [*map(processor.labelled, rows)]

        items = [*map(text_or_pair, items)]
        results = map_texts(call, processor.classifier_inputs, lambda each: len(each[0]), items, self._budget)
        return results[0] if is_alone else results

    def _medium(self, function: str) -> str | None:
        """Return the medium other than text, such as "images", for which the model has this function."""
        return next((each for each in MEDIA if f"{function}_{each}" in self.model), None)

    def _of_media(self, function: str, output: str, items: Sequence[Any], sampling_rate: int | None) -> list[Array]:
        medium = self._medium(function)
        if sampling_rate is not None and medium != "audio":
            raise DimcError("this model takes no audio, and so no sampling_rate=")
        if not medium or not items:
            return []
        rate = None if sampling_rate is None else _positive(sampling_rate, "sampling_rate")
        own = self.model[f"{function}_{medium}"]
        return map_media(own, output, medium, items, self._processor.settings, self._budget, rate)

    def answer(self, questions: Any, *, max_answer_tokens: int = 15) -> Any:
        """Return, for each pair of a question and its context, a dict of the `answer`, its `start` and `end`, and its
        `score`.

        The answer is `context[start:end]`. A long context is read in windows that overlap.
        """
        self._require("answer")
        longest = _positive(max_answer_tokens, "max_answer_tokens")
        items, is_alone = _listed(questions, lambda each: isinstance(each, str) or _is_pair(each))
        if not all(map(_is_pair, items)):
            raise DimcError("answer takes a pair of texts, a question and its context, or a list of such pairs")
        asked = [Question(self._processor, *map(checked_text, each)) for each in items]
        windows = [window for each in asked for window in each.windows]

        def call(group: list[ContextWindow]) -> list[Array]:
            result = self.model.answer(ids=[each.ids for each in group], segments=[each.segments for each in group])
            return [*result.rows("logits")]

        logits = iter(map_batches(call, windows, [len(each.ids) for each in windows], self._budget))
        results = [each.answer([*islice(logits, len(each.windows))], longest) for each in asked]
        return results[0] if is_alone else results

    def generate(
        self,
        prompts: Any,
        *,
        max_new_tokens: int = 256,
        beam: bool | None = None,
        stream: bool = False,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        min_p: float = 0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        response_format: Mapping[str, Any] | None = None,
        regex: str | None = None,
        choice: Sequence[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        source_language: str | None = None,
        target_language: str | None = None,
    ) -> Any:
        """The text that follows each prompt. With `stream`, a result is an iterator over its pieces as they come.

        A prompt is a text, or a chat: a list of messages such as `{"role": "user", "content": "Hello"}`. The options
        of sampling and `stop` are those of `dimc.Scheduler.submit`. A model with an encoder has `beam` search too, by
        default if its checkpoint asks for that and the caller does not sample or stop. One that translates between many
        languages takes their codes as `source_language` and `target_language`.

        A language model's text may be held to one of these: a `response_format` as OpenAI takes it, a `regex` that it
        matches whole, or a `choice` among texts. `chat_template_kwargs` are further variables of the chat template.
        """
        self._require("generate")
        limit = _positive(max_new_tokens, "max_new_tokens")
        prompts = list(prompts) if isinstance(prompts, Iterator | tuple) else prompts
        items, is_alone = _listed(prompts, lambda each: isinstance(each, str) or _is_chat(each))
        stop = list(stop) if isinstance(stop, Iterator) else stop
        rule = output_rule(response_format, regex, choice)
        processor = self._processor
        direction = Direction.of(processor.settings, source_language, target_language)
        if processor.has_encoder and (rule or chat_template_kwargs):
            raise DimcError("a model with an encoder takes no constraint and no chat_template_kwargs")
        needs_steps = bool(temperature or stop or rule or chat_template_kwargs)
        beam = processor.settings.get("beam", False) and not needs_steps if beam is None else beam
        function = self._search_function("generate", beam)
        if needs_steps and (beam or not self._schedule):
            reason = "a beam search" if beam else "this model has no step function, and so"
            raise DimcError(f"{reason} takes no temperature=, stop= or constraint")
        results: list[Any]
        is_searched = beam or (processor.has_encoder and not (needs_steps or stream))
        if not is_searched and (scheduler := self._scheduler):
            options: dict[str, Any] = {"max_new_tokens": limit, "stop": stop, "seed": seed}
            options |= {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
            if processor.has_encoder:  # A search counts a language's token and a forced end token too.
                unwritten = len(direction.decoder_prompt) + processor.settings["forces_end"]
                options |= {"max_new_tokens": max(limit - unwritten, 1), "decoder_prompt": direction.decoder_prompt}
            submissions = self._submissions(items, rule, chat_template_kwargs)
            generations = scheduler._submit_all([(direction.framed(ids), own | options) for ids, own in submissions])
            results = [*map(_pieces, generations)] if stream else [each.text for each in _ended(generations)]
        else:
            texts = self._searched(
                function, [direction.framed(processor.prompt_ids(each)) for each in items], limit, direction
            )
            results = [iter([each]) for each in texts] if stream else texts
        return results[0] if is_alone else results

    def _submissions(
        self, prompts: Sequence[Any], rule: str | None, variables: Mapping[str, Any] | None
    ) -> Iterator[tuple[list[int], dict[str, Any]]]:
        """Each prompt's tokens, with its checkpoint's options and any constraint."""
        plain_options = cache(partial(self._processor.constrained_options, rule))
        for prompt in prompts:
            if isinstance(prompt, list | tuple):
                chat = Chat(self._processor, ChatRequest(prompt, rule=rule, variables=variables))
                yield chat.prompt, chat.options()
            else:
                yield self._processor.prompt_ids(prompt), plain_options()()

    def chat(
        self,
        chats: Any,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        logprobs: int | None = None,
        max_new_tokens: int | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        min_p: float = 0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        response_format: Mapping[str, Any] | None = None,
        regex: str | None = None,
        choice: Sequence[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """The assistant's next message in each chat: a dict of `role`, `content` and `finish_reason`.

        It has `tool_calls` and `reasoning_content` if the model wrote any, and can be appended to its chat as it is.
        The options about tools are OpenAI's. With `logprobs`, it lists its tokens under that key as `score` does, each
        with that many likeliest ones. The other options are those of `generate`.
        """
        scheduler = self._language_model("chat")
        items, is_alone = _listed(chats, _is_chat)
        own_tools = Tools.of(tools, tool_choice, parallel_tool_calls)
        rule = output_rule(response_format, regex, choice)
        options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "seed": seed, "logprobs": logprobs}
        options |= {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        options["stop"] = list(stop) if isinstance(stop, Iterator) else stop
        planned = [Chat(self._processor, ChatRequest(each, own_tools, rule, chat_template_kwargs)) for each in items]
        generations = _ended(scheduler._submit_all([(each.prompt, each.options() | options) for each in planned]))
        messages = []
        for chat, generation in zip(planned, generations, strict=True):
            answer = chat.answer()
            for piece in generation:
                answer.add(piece)
            scores = {} if logprobs is None else {"logprobs": self._described(generation.logprobs)}
            messages.append(answer.message | {"finish_reason": answer.finish_reason} | scores)
        return messages[0] if is_alone else messages

    def score(self, texts: str | Iterable[str], *, top: int = 0) -> Any:
        """How likely a language model finds each text: a dict for each of its tokens but the first.

        That has the `token`, its `bytes` and its `logprob`, and in `top_logprobs` the same of the `top` likeliest.
        """
        scheduler = self._language_model("score")
        items, is_alone = _listed(texts, _is_text)
        options = {"max_new_tokens": 1, "prompt_logprobs": top}
        generations = _ended(scheduler._submit_all([(self._processor.prompt_ids(each), options) for each in items]))
        results = [self._described(each.prompt_logprobs) for each in generations]
        return results[0] if is_alone else results

    def _language_model(self, task: str) -> Scheduler:
        if self._processor.has_encoder or not (scheduler := self._scheduler):
            raise DimcError(f"this model cannot {task}: that takes a language model with no encoder")
        return scheduler

    def _described(self, logprobs: Sequence[Logprobs]) -> list[dict[str, Any]]:
        return [described(self._processor.tokenizer, each) for each in logprobs]

    def _searched(self, search: Function, prompts: list[list[int]], limit: int, direction: Direction) -> list[str]:
        sizes = [size + limit for size in _sizes(prompts)]
        rows = map_batches(
            lambda rows: search(**direction.search_inputs(rows, limit)).rows("tokens"), prompts, sizes, self._budget
        )
        return [*map(self._processor.continuation, prompts, rows)]

    def transcribe(
        self,
        audio: Any,
        *,
        sampling_rate: int | None = None,
        timestamps: bool = False,
        words: bool = False,
        stream: bool = False,
        language: str | None = None,
        translate: bool | None = None,
        beam: bool | None = None,
        prompt: str | None = None,
        temperature: float = 0,
        batched: bool = False,
    ) -> Any:
        """The text of each file or array, which may be of any length. Arrays are at `sampling_rate`, or the model's.

        With `timestamps`, a result is a list of segments: dicts of `start` and `end` in seconds, and `text`. With
        `words`, each also has its `words`, as dicts of `word`, `start` and `end`. With `stream`, a result is an
        iterator over its segments, or the pieces of its text, as they are ready.

        The other options are Whisper's. `language` is a code such as "de", and is detected by default. `translate`
        gives English. A checkpoint's own language, task and beam are the defaults. Each window sees the `prompt` as
        the text before it, and is first tried at the `temperature`. `batched` cuts a recording at its pauses, leaves
        out its silences, and decodes the pieces together.
        """
        self._require("transcribe")
        given_rate = None if sampling_rate is None else _positive(sampling_rate, "sampling_rate")
        items, is_alone = _listed(audio, partial(is_one_item, medium="audio"))
        clips = [waveform(each, given_rate, self._processor.settings["sampling_rate"]) for each in items]
        options = SpeechOptions(timestamps, words, language, translate, beam, prompt, temperature, batched)
        functions = {name: self.model[name] for name in self.model}
        segments_of = partial(transcribe_clips, self._processor, functions, budget=self._budget, options=options)
        fields = partial(segment_fields, with_words=words)
        results: list[Any]
        if stream:
            results = [
                map(fields, segments_of([each])) if options.is_timed else text_pieces(segments_of([each]))
                for each in clips
            ]
        else:
            transcripts: list[list[Segment]] = [[] for _ in clips]
            for segment in segments_of(clips):
                transcripts[segment.clip].append(segment)
            results = [[*map(fields, each)] if options.is_timed else text_of(each) for each in transcripts]
        return results[0] if is_alone else results

    def _require(self, task: str) -> None:
        if task not in self.tasks:
            raise DimcError(f"this model cannot {task}; it can {' and '.join(self.tasks)}")

    def _search_function(self, name: str, beam: bool) -> Function:
        if beam and f"{name}_beam" not in self.model:
            raise DimcError("this model has no beam search")
        return self.model[f"{name}_beam" if beam else name]


def _pieces(generation: Generation) -> Iterator[str]:
    return (piece.text for piece in generation if piece.text)


def _ended(generations: Sequence[Generation]) -> Sequence[Generation]:
    """Wait for all generations under a progress bar, and cancel the rest if that is interrupted."""
    try:
        with progress(len(generations), "text") as bar:
            for generation in generations:
                generation.wait()
                bar.update()
    finally:
        for generation in generations:
            generation.cancel()
    return generations


def _positive(number: Any, name: str) -> int:
    if not isinstance(number, Integral) or not 0 < int(number) < 2**31:
        raise DimcError(f"{name} is a positive integer, not {number!r}")
    return int(number)


def _listed(given: Any, is_item: Callable[[Any], bool]) -> tuple[list[Any], bool]:
    """Return the given items as a list, and whether a single item was given in place of a list."""
    if is_item(given) or isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        return [given], True
    return list(given), False


def _sizes(rows: Iterable[list[int]]) -> list[int]:
    return [max(len(row), 1) for row in rows]


def _is_pair(given: Any) -> bool:
    return isinstance(given, list | tuple) and len(given) == 2 and all(isinstance(each, str) for each in given)


def _is_chat(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], Mapping)


def _is_text(given: Any) -> bool:
    return isinstance(given, str)
