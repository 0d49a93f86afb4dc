"""Generating text: what generation_config.json says, and the exported functions of a language model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.format.manifest import GreedySearch
from dimc.frontend.exports.declaration import Export, Spec, export
from dimc.models.config import Config
from dimc.models.keys import MODEL_KEYS, Keys

GENERATION_KEYS = Keys(
    honoured="eos_token_id decoder_start_token_id",
    # A caller says whether to sample, and how long a text may get. The others are of beams, speed and further outputs.
    harmless="""
        do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff max_length max_new_tokens
        max_time num_return_sequences length_penalty early_stopping diversity_penalty renormalize_logits
        _* transformers_version bos_token_id pad_token_id output_* return_dict_in_generate remove_invalid_values
        use_cache cache_* max_cache_len low_memory prefill_chunk_size *compile* continuous_batching_config use_mtp
        *assistant* prompt_lookup_num_tokens max_matching_ngram_size target_lookbehind speculation_type
    """,
    refused={
        "assistant_ensemble_weight": [],
        "bad_words_ids": [[]],
        "begin_suppress_tokens": [[]],
        "constraints": [[]],
        "dola_layers": [],
        "encoder_no_repeat_ngram_size": [0],
        "encoder_repetition_penalty": [1],
        "exponential_decay_length_penalty": [],
        "force_words_ids": [[]],
        "forced_bos_token_id": [],
        "forced_decoder_ids": [[]],
        "forced_eos_token_id": [],
        "guidance_scale": [1],
        "min_length": [0],
        "min_new_tokens": [0],
        "no_repeat_ngram_size": [0],
        "num_beam_groups": [1],
        "num_beams": [1],
        "penalty_alpha": [0],
        "repetition_penalty": [1],
        "sequence_bias": [[], {}],
        "stop_strings": [[]],
        "suppress_tokens": [[]],
        "token_healing": [False],
        "watermarking_config": [],
    },
)
# An older config.json holds those too. They count only where `generation_config` finds no file of their own.
OLDER_KEYS = Keys(harmless=" ".join([GENERATION_KEYS.honoured, GENERATION_KEYS.harmless, *GENERATION_KEYS.refused]))
LANGUAGE_MODEL_KEYS = (
    MODEL_KEYS
    | OLDER_KEYS
    | Keys(honoured="vocab_size tie_word_embeddings", refused={"is_causal": [True], "attention_chunk_size": []})
)


def generation_config(config: Config, keys: Keys, end: int | None = None) -> Config:
    """Read and check generation_config.json, or without one the same options in config.json.

    `keys` are the further ones that the family knows, and `end` is its usual end token.
    """
    own = config.beside("generation_config.json")
    if own.options:
        return (GENERATION_KEYS | keys).checked(own)
    (GENERATION_KEYS | keys).require_neutral(config)
    return replace(config, options={"eos_token_id": end, **config.options})


class CausalBlock(rf.Module):
    """A decoder's layer: causal self attention and a feed-forward block, each after its norm."""

    def __init__(self, attention: rf.GroupedQueryAttention, feed_forward: Any, norm: Callable[[], Any]) -> None:
        self.attention = attention
        self.attention_norm = norm()
        self.ff = feed_forward
        self.ff_norm = norm()

    def __call__(self, x: rf.Tensor, axis: rf.Dim, cache: rf.State | None) -> rf.Tensor:
        x = x + self.attention(self.attention_norm(x), axis, state=cache)[0]
        fed: rf.Tensor = self.ff(self.ff_norm(x))
        return x + fed


class LanguageModel(rf.Module):
    """A decoder that generates tokens.

    Without `positions`, its attention has to encode them. Without a `head`, the embedding gives the logits.

    The embedding is multiplied by `input_scale`, and a `soft_cap` bounds the logits.
    """

    input_scale = 1.0
    soft_cap = 0.0

    def __init__(
        self, words: rf.Embedding, positions: rf.Embedding | None, layers: list[CausalBlock], norm: Any, is_tied: bool
    ) -> None:
        self.words = words
        self.positions = positions
        self.layers = rf.ModuleList(layers)
        self.norm = norm
        self.head: rf.Linear | None = None
        if not is_tied:
            self.untie()

    def untie(self) -> None:
        """Give the model an output layer of its own, in place of the tied embedding."""
        self.head = rf.Linear(self.words.out_dim, self.words.in_dim, with_bias=False)

    def feed(self, tokens: rf.Tensor, axis: rf.Dim, caches: list[rf.State]) -> rf.Tensor:
        """Append the tokens to the paged caches, and return the logits of the next token."""
        position = rf.combine_bc(caches[0].k_pages.position, "add", rf.range_over_dim(axis))
        x = self._hidden(tokens, position, axis, caches)
        return self._logits(rf.gather(x, indices=axis.get_size_tensor() - 1, axis=axis))

    def next_token_logits(self, tokens: rf.Tensor, source: rf.Tensor | None) -> rf.Tensor:
        """The logits of the token after each of these, without a cache."""
        if source is not None:
            raise DimcError("this model has no encoder, and so takes no source")
        axis = tokens.dims[-1]
        tokens = rf.set_sparse_dim(tokens, self.words.in_dim)
        return self._logits(self._hidden(tokens, rf.range_over_dim(axis), axis, [None] * len(self.layers)))

    def _hidden(
        self, tokens: rf.Tensor, position: rf.Tensor, axis: rf.Dim, caches: Sequence[rf.State | None]
    ) -> rf.Tensor:
        x = self.words(tokens) if self.input_scale == 1 else self.words(tokens) * self.input_scale
        if self.positions:
            x += self.positions(rf.set_sparse_dim(position, self.positions.in_dim))
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, axis, cache)
        return x

    def _logits(self, hidden: rf.Tensor) -> rf.Tensor:
        x = self.norm(hidden)
        logits = self.head(x) if self.head else rf.matmul(x, self.words.weight, reduce=self.words.out_dim)
        return rf.tanh(logits / self.soft_cap) * self.soft_cap if self.soft_cap else logits


def exported(
    model: LanguageModel, config: Config, context: int, usual_end: int | None
) -> tuple[list[Export], dict[str, Any]]:
    """Return the model's functions, and its settings for `dimc.Pipeline`."""
    generation = generation_config(config, Keys(honoured="repetition_penalty"), usual_end)
    end = generation.tokens("eos_token_id")
    penalty = generation.get("repetition_penalty", 1.0)
    batch = rf.Dim(name="batch")
    time = rf.Dim(name="time", over=batch, max=context)
    caches = [layer.attention.paged_state(max=context) for layer in model.layers]

    @export({"tokens": Spec([batch, time], "int32", sparse_dim=model.words.in_dim)}, model=model, caches=caches)
    def step(tokens: rf.Tensor) -> dict[str, rf.Tensor]:
        """Each row's logits after its stream's earlier tokens and these."""
        return {"logits": model.feed(tokens, time, caches)}

    step.greedy = GreedySearch("generate", end, penalty)
    return [step], {"end_tokens": end, "repetition_penalty": penalty}
