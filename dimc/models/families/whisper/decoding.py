"""Whisper's prompt, and its rules for which tokens may follow."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

import dimc.frontend as rf
from dimc.frontend.core.arithmetic import broadcasting
from dimc.models.beams import BEAM_KEYS
from dimc.models.config import Config
from dimc.models.families.whisper.network import Whisper
from dimc.models.families.whisper.prompt import PromptTokens
from dimc.models.generation import generation_config
from dimc.models.keys import Keys

DECODING_KEYS = BEAM_KEYS | Keys(
    honoured="""
        suppress_tokens begin_suppress_tokens no_timestamps_token_id max_initial_timestamp_index lang_to_id task_to_id
        is_multilingual forced_decoder_ids language task
        no_speech_threshold logprob_threshold compression_ratio_threshold alignment_heads prev_sot_token_id
    """,
    harmless="num_frames return_token_timestamps return_timestamps prompt_condition_type",
    refused={"condition_on_prev_tokens": [False], "force_unique_generate_call": [False]},
)


class Transcriber:
    """Prepares the searches of a Whisper model: their prompt, their step and its rules."""

    def __init__(self, config: Config, model: Whisper, batch: rf.Dim, samples: rf.Dim) -> None:
        generation = generation_config(config, DECODING_KEYS)
        tokens = PromptTokens.of(config, generation)
        self.generation = generation
        self.prompt_tokens = tokens
        self.model = model
        self.batch = batch
        self.samples = samples
        self.vocab = model.words.in_dim
        self.start = generation.count("decoder_start_token_id")
        self.end = min(generation.tokens("eos_token_id") or [generation.count("eos_token_id")])
        self.no_timestamps = generation.count("no_timestamps_token_id")
        self.no_speech = self.no_timestamps - 1
        self.first_timestamp = self.no_timestamps + 1
        self.latest_start = self.first_timestamp + generation.get("max_initial_timestamp_index", self.vocab.size)
        self.never = generation.tokens("suppress_tokens")
        self.not_first = generation.tokens("begin_suppress_tokens")
        self.tasks = tokens.tasks
        self.candidates = [*tokens.languages.values()] if tokens.language is None else [tokens.language]

    def search(
        self, audio: rf.Tensor, language: rf.Tensor, translate: rf.Tensor | bool, timestamps: rf.Tensor | bool
    ) -> tuple[dict[str, Any], rf.State]:
        """`search_encoded` for clips of at most one window, with no earlier text."""
        memories = self.model.memories(self.model.encode(*self.model.features(audio, self.samples)))
        caches = [layer.attention.default_initial_state(batch_dims=[self.batch]) for layer in self.model.decoder]
        return self.search_encoded(memories, caches, language, translate, timestamps)

    def search_encoded(
        self,
        memories: list[rf.State],
        caches: list[rf.State],
        language: rf.Tensor,
        translate: rf.Tensor | bool,
        timestamps: rf.Tensor | bool,
    ) -> tuple[dict[str, Any], rf.State]:
        """Prefill the prompt. Return the arguments of a search, and each row's `language` and `no_speech_prob`.

        The `caches` hold what comes before the start token. A language that is given as -1 is detected.
        """
        prompt = self._prefill_prompt(memories, caches, language, translate, timestamps)
        begin = prompt.caches[0].accum_axis.get_size_tensor()

        def step(token: rf.Tensor, state: rf.State) -> tuple[rf.Tensor, rf.State]:
            count = state.caches[0].accum_axis.get_size_tensor() - begin
            logits, caches = self.model.step(memories, token, state.caches)
            is_barred = self._is_among(self.never) | ((count == 0) & self._is_among(self.not_first))
            logits += rf.where(is_barred, -math.inf, 0.0)  # As a bias, it joins the layer's kernel.
            latest = rf.where(token >= self.first_timestamp, token, state.latest)
            if timestamps is not False:
                logits = rf.where(timestamps, self._timed(logits, count, token, state.previous, latest), logits)
            return logits, rf.State(caches=caches, previous=token, latest=latest)

        state = rf.State(caches=prompt.caches, previous=prompt.token, latest=rf.zeros_like(prompt.token))
        limit = self.model.decoder_positions.in_dim.size - begin - 1
        return {"step": step, "first": prompt.token, "state": state, "end": self.end, "max_steps": limit}, prompt

    def _is_among(self, tokens: Collection[Any]) -> rf.Tensor:
        return rf.convert_to_tensor(np.isin(np.arange(self.vocab.size), [*tokens]), dims=[self.vocab])

    def _likeliest_language(self, logits: rf.Tensor) -> rf.Tensor | int:
        if len(self.candidates) == 1:
            return self.candidates[0]
        return rf.reduce_argmax(logits + rf.where(self._is_among(self.candidates), 0.0, -math.inf), axis=self.vocab)

    def _prefill_prompt(
        self,
        memories: list[rf.State],
        earlier: list[rf.State],
        language: rf.Tensor,
        translate: rf.Tensor | bool,
        timestamps: rf.Tensor | bool,
    ) -> rf.State:
        """Feed the prompt to the decoder, and return its last token with the KV caches of those before it.

        A prompt is the start token, any language and task, and perhaps the token that rules out timestamps.
        """
        length = (4 if self.tasks else 2) - rf.cast(rf.convert_to_tensor(timestamps), "int32")

        def place(now: rf.State) -> rf.Tensor:
            cached: rf.Tensor = now.caches[0].accum_axis.get_size_tensor() - earlier[0].accum_axis.get_size_tensor()
            return cached

        def read(now: rf.State) -> rf.State:
            position = place(now)
            logits, caches = self.model.step(memories, now.token, now.caches)
            token = rf.full(dims=[self.batch], fill_value=self.no_timestamps)
            language = now.language
            if self.tasks:
                language = rf.where(language < 0, self._likeliest_language(logits), language)
                task = rf.where(translate, self.tasks["translate"], self.tasks["transcribe"])
                token = rf.where(position == 0, language, rf.where(position == 1, task, token))
            silence = rf.gather(rf.softmax(logits, axis=self.vocab), indices=self.no_speech, axis=self.vocab)
            return rf.State(
                token=rf.set_sparse_dim(token, self.vocab),
                language=language,
                no_speech_prob=rf.where(position == 0, rf.cast(silence, "float32"), now.no_speech_prob),
                caches=caches,
            )

        first = rf.State(
            token=rf.full(dims=[self.batch], fill_value=self.start, sparse_dim=self.vocab),
            language=language,
            no_speech_prob=rf.zeros([self.batch], dtype="float32"),
            caches=earlier,
        )
        prompt = rf.while_loop(lambda now: place(now) < length - 1, read, first)
        # A model that knows only English may have no prompt but the start token, which the loop then does not read.
        return prompt if self.tasks else rf.State(prompt, no_speech_prob=read(first).no_speech_prob)

    @broadcasting()
    def _timed(
        self, logits: rf.Tensor, count: rf.Tensor, token: rf.Tensor, previous: rf.Tensor, latest: rf.Tensor
    ) -> rf.Tensor:
        """Apply Whisper's rules for timestamps to the logits after `count` tokens.

        Each segment lies between two timestamps, and time does not run backwards.
        """
        ids = rf.range_over_dim(self.vocab)
        is_time = ids >= self.first_timestamp
        is_after_time = token >= self.first_timestamp
        has_opened = is_after_time & ((count < 2) | (previous >= self.first_timestamp))
        has_closed = is_after_time & ~has_opened
        is_barred = (ids == self.no_timestamps) | (has_opened & is_time) | (has_closed & (ids < self.end))
        is_barred |= is_time & (ids < rf.where(has_closed, latest, latest + 1))
        is_barred |= (count == 0) & (~is_time | (ids > self.latest_start))
        logits = rf.where(is_barred, -math.inf, logits)
        all_times = rf.reduce_logsumexp(rf.where(is_time, logits, -math.inf), axis=self.vocab)
        best_word = rf.reduce_max(rf.where(is_time, -math.inf, logits), axis=self.vocab)
        return rf.where((all_times > best_word) & ~is_time, -math.inf, logits)
