"""Answers a completion with a beam search, which an artifact runs whole and not in its scheduler's steps."""

from collections.abc import Mapping, Sequence
from typing import Any

from dimc.pipeline.batches import groups
from dimc.pipeline.translation import Direction
from dimc.runtime.generation.results import Generation
from dimc.runtime.generation.text import Speller
from dimc.serve.generating import Generations
from dimc.serve.handling import Exchange
from dimc.serve.openai.context import Context, invalid
from dimc.serve.openai.decoding_options import DecodingOptions

# Options that a beam cannot follow, with the values that ask for nothing.
_NEUTRAL: Mapping[str, Any] = {
    "temperature": 0,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": None,
    "prompt_logprobs": None,
}
_MOST_TOKENS = 2**31 - 1


def obstacle_to_beam(options: DecodingOptions) -> str | None:
    """Name a field of the request that a beam search cannot honour, if there is one."""
    asked = {name: options.scheduled.get(name, neutral) != neutral for name, neutral in _NEUTRAL.items()}
    asked |= {"n": options.choices > 1, "ignore_eos": options.ignores_end, "stop_token_ids": bool(options.stop_tokens)}
    return next((name for name, is_asked in asked.items() if is_asked), None)


async def searched(
    context: Context, exchange: Exchange, prompts: Sequence[list[int]], options: DecodingOptions, direction: Direction
) -> Generations:
    """Return each prompt's best hypothesis as a generation that has ended."""
    if name := obstacle_to_beam(options):
        raise invalid(name, f"a beam search takes no {name}")
    if not all(prompts):
        raise invalid("prompt", "a prompt needs at least one token")
    task = context.task(exchange, options.model, "generate_beam", "search with a beam")
    limit = min(options.scheduled["max_new_tokens"], _MOST_TOKENS)
    context.metrics.tokens.labels(exchange.model).inc(sum(map(len, prompts)))
    found: dict[int, list[int]] = {}
    for group in groups([len(each) + limit for each in prompts], task.artifact.batch_tokens):
        result = await task.function.call_async(**direction.search_inputs([prompts[at] for at in group], limit))
        found.update(zip(group, (row.tolist() for row in result.rows("tokens")), strict=True))
    end = task.processor.generation_options["end"]
    generations = []
    for _, tokens in sorted(found.items()):
        # A checkpoint may force its end token at the limit.
        is_cut = tokens[-1] not in end or (len(tokens) == limit and task.processor.settings["forces_end"])
        speller = Speller(task.processor.decode, [], options.scheduled["stop"])
        generations.append(Generation._of(tokens, "length" if is_cut else "stop", speller))
    return Generations(None, generations, exchange, context.metrics)
