"""The exported functions of a model that reads a text with its encoder, and writes another with its decoder."""

from collections.abc import Sequence
from typing import Any

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.frontend.exports.declaration import Export, Spec, export
from dimc.frontend.nn.kv_cache import GrowingKVCache, KVCache
from dimc.models.beams import BEAM_KEYS, RULE_KEYS, Beam, TokenRules
from dimc.models.config import Config
from dimc.models.layers import AttentionMemory
from dimc.models.shared_pages import SharedPages, StreamLayout

SEARCH_KEYS = BEAM_KEYS | RULE_KEYS
_USUAL_BEAM = 4


class EncoderDecoder(rf.Module):
    """A network that reads and writes at most `longest` tokens each. Without a `head`, `words` gives the logits."""

    words: rf.Embedding
    decoder: rf.ModuleList
    longest: int | None = None
    head: rf.Linear | None = None

    def untie(self) -> None:
        """Give the model an output layer of its own, in place of the tied embedding."""
        self.head = rf.Linear(self.words.out_dim, self.words.in_dim, with_bias=False)

    def encode(self, ids: rf.Tensor, time: rf.Dim) -> rf.Tensor:
        """Return the encoder's hidden states."""
        raise NotImplementedError

    def memories(self, encoded: rf.Tensor, time: rf.Dim) -> list[rf.State]:
        """Return what each layer of the decoder attends to."""
        return [layer.cross.memory(encoded, time) for layer in self.decoder]

    def decode(
        self, tokens: rf.Tensor, axis: rf.Dim, caches: Sequence[KVCache], memories: Sequence[AttentionMemory]
    ) -> tuple[rf.Tensor, list[rf.State]]:
        """Return the decoder's hidden states for the tokens that follow the caches, and each layer's next state."""
        raise NotImplementedError

    def logits(self, hidden: rf.Tensor) -> rf.Tensor:
        return self.head(hidden) if self.head else rf.matmul(hidden, self.words.weight, reduce=self.words.out_dim)

    def next_token_logits(self, tokens: rf.Tensor, source: rf.Tensor | None) -> rf.Tensor:
        """Return the logits of the token after each of these, which begin with the decoder's start token."""
        if source is None:
            raise DimcError("this model has an encoder, and so needs the source that it reads")
        tokens, source = (rf.set_sparse_dim(each, self.words.in_dim) for each in (tokens, source))
        return self.logits(self.decode_whole(tokens, tokens.dims[-1], source, source.dims[-1]))

    def decode_whole(self, tokens: rf.Tensor, axis: rf.Dim, source: rf.Tensor, time: rf.Dim) -> rf.Tensor:
        """Return the decoder's hidden states for a whole text, without a cache."""
        memories = self.memories(self.encode(source, time), time)
        return self.decode(tokens, axis, [KVCache()] * len(memories), memories)[0]


def text_to_text(
    model: EncoderDecoder, generation: Config, start: int, *, takes_language: bool = False
) -> tuple[list[Export], dict[str, Any]]:
    """Return the model's functions, and its settings for `dimc.Pipeline`.

    If it `takes_language`, the searches get each row's `language`, as the token that they have to write first.
    """
    vocab = model.words.in_dim
    beam = Beam.of(generation, _USUAL_BEAM)
    rules = TokenRules.of(generation, vocab)
    has_rules = rules.are_any or takes_language
    batch = rf.Dim(name="batch")
    time = rf.Dim(name="time", over=batch, max=model.longest)
    specs = {"prompt": Spec([batch, time], "int32", sparse_dim=vocab), "max_new_tokens": Spec([], "int32")}
    if takes_language:
        specs["language"] = Spec([batch], "int32", sparse_dim=vocab)

    def search(prompt: rf.Tensor, max_new_tokens: rf.Tensor, language: rf.Tensor | None = None) -> dict[str, Any]:
        limit = rf.minimum(max_new_tokens, model.longest) if model.longest else max_new_tokens
        memories = model.memories(model.encode(prompt, time), time)

        def step(token: rf.Tensor, state: rf.State) -> tuple[rf.Tensor, rf.State]:
            hidden, caches = model.decode(token, rf.single_step_dim, [*map(GrowingKVCache, state.caches)], memories)
            logits = model.logits(hidden)
            if not has_rules:
                return logits, rf.State(caches=caches)
            tokens, axis = rf.cum_concat_step(token, prev_accum=state.tokens, axis=state.caches[0].accum_axis)
            scores = rf.log_softmax(rf.cast(logits, "float32"), axis=vocab)
            return rules.applied(scores, vocab, tokens, axis, limit, language), rf.State(caches=caches, tokens=tokens)

        state = rf.State(caches=[layer.attention.default_initial_state(batch_dims=[batch]) for layer in model.decoder])
        if has_rules:
            state.tokens = rf.zeros([batch, state.caches[0].accum_axis], sparse_dim=vocab)
        first = rf.full(dims=[batch], fill_value=start, sparse_dim=vocab)
        return {"step": step, "first": first, "state": state, "end": rules.end, "max_steps": limit, "keep_end": True}

    @export(specs, model=model)
    def generate(**inputs: Any) -> dict[str, rf.Tensor]:
        return {"tokens": rf.search.greedy(**search(**inputs))[0]}

    @export(specs, model=model)
    def generate_beam(**inputs: Any) -> dict[str, rf.Tensor]:
        tokens, score = beam.search(**search(**inputs), normalises=not has_rules or rules.renormalizes)
        return {"tokens": tokens, "score": score}

    settings = {
        "beam": beam.is_default,
        "end_tokens": rules.end,
        "repetition_penalty": 1,
        "forces_end": bool(rules.last),
    }
    if takes_language:
        settings["forced_language"] = rules.first[:1]
    return [generate, generate_beam, _step(model, rules, start, batch)], settings


def _step(model: EncoderDecoder, rules: TokenRules, start: int, batch: rf.Dim) -> Export:
    """Export the function through which a scheduler batches requests continuously."""
    vocab = model.words.in_dim
    time = rf.Dim(name="time", over=batch, max=model.longest and model.longest + 1)
    longest_stream = model.longest and 2 * model.longest
    pages = [layer.attention.paged_state(max=longest_stream) for layer in model.decoder]
    source_length = rf.SlotCache([], "int32")
    written = rf.PagedCache([], "int32", max=longest_stream)
    caches = [pages, source_length, *([written] if rules.are_any else [])]

    @export({"tokens": Spec([batch, time], "int32", sparse_dim=vocab)}, model=model, caches=caches)
    def step(tokens: rf.Tensor) -> dict[str, rf.Tensor]:
        """Each row's logits after its last token. The tokens before that one are a new stream's prompt."""
        layout = StreamLayout.of(time, pages[0].k_pages.position, source_length, model.longest)
        token = rf.gather(tokens, indices=layout.prompt.get_size_tensor(), axis=time)
        prompt, _ = rf.slice(tokens, axis=time, size=layout.prompt)
        memories = model.memories(model.encode(prompt, layout.prompt), layout.prompt)
        layers = [SharedPages(layout, *each) for each in zip(pages, memories, strict=True)]
        logits = model.logits(model.decode(token, rf.single_step_dim, layers, layers)[0])
        if rules.are_any:
            written.extend(tokens, axis=time)
            logits = rules.applied(logits, vocab, layout.decoder_timesteps(written), layout.target)
        return {"logits": logits.copy_transpose([batch, vocab])}

    step.decoder_start = start
    return step
