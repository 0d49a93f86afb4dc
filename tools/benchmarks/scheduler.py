"""What the scheduler's paged attention, shared pages and guesses gain on SmolLM2."""

import itertools
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import dimc
from benchmarks.narrow.texts import paragraphs
from benchmarks.options import Options
from benchmarks.timing import median_milliseconds
from dimc.runtime.generation.scheduler import small_chunk

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
LONG_PROMPT = 2000
SHARED = 1900
PASSAGE = 200
FREE_TOKENS = 128
QUESTIONS = ["Write a long story about a lighthouse keeper.", "Why is the sky blue?", "Describe a walk in the rain."]


def plain_scheduler(model: dimc.Model, **options: Any) -> dimc.Scheduler:
    """One that does all the work of each request, however often that is repeated."""
    return dimc.Scheduler(model.step, **{"cache_prefixes": False, "speculate": False} | options)


def generated(scheduler: dimc.Scheduler, prompts: Sequence[list[int]], count: int, **options: Any) -> list[list[int]]:
    generations = [scheduler.submit(prompt, max_new_tokens=count, **options) for prompt in prompts]
    return [each.wait().tokens for each in generations]


def time(options: Options) -> None:
    pipeline = dimc.Pipeline(options.built(MODEL), threads=options.threads)
    prose = pipeline._processor.prompt_ids(" ".join(paragraphs()))
    _prompts(pipeline.model, prose, options.rounds or 3)
    passage = pipeline._processor.decode(prose[:PASSAGE])
    edited = passage.replace(" the ", " this ", 2).replace(" is ", " was ", 2)
    # The second copy has begun, and the model goes on with it.
    copying = f"Original:\n{passage}\n\nCorrected:\n{edited}\n\nOriginal:\n{passage[:40]}"
    chats = [pipeline._processor.prompt_ids([{"role": "user", "content": each}]) for each in QUESTIONS]
    work = {
        "copying a passage": ([pipeline._processor.prompt_ids(copying)], PASSAGE - 20, {}),
        "free text": (chats, FREE_TOKENS, {}),
        "free text with top-p": (chats, FREE_TOKENS, {"temperature": 1, "top_p": 0.9, "seed": 0}),
    }
    for name, (prompts, count, sampling) in work.items():
        _guesses(pipeline.model, name, prompts, count, sampling, options.rounds or 3)


def _prompts(model: dimc.Model, prose: list[int], rounds: int) -> None:
    prompt = prose[:LONG_PROMPT]
    sharing = dimc.Scheduler(model.step)
    starts = itertools.count(LONG_PROMPT)

    def after_a_prefix() -> None:
        start = next(starts)
        sharing.submit(prose[:SHARED] + prose[start : start + LONG_PROMPT - SHARED], max_new_tokens=1).wait()

    served = plain_scheduler(model, chunk_tokens=small_chunk(model.step))
    calls = {
        "generate": lambda: model.generate(prompt=[prompt], max_new_tokens=1)["tokens"],
        "the scheduler": partial(generated, plain_scheduler(model), [prompt], 1),
        "the scheduler, in a server's chunks": partial(generated, served, [prompt], 1),
        f"the scheduler, after another with the same first {SHARED}": after_a_prefix,
    }
    times = median_milliseconds([*calls.values()], rounds)
    for name, each in zip(calls, times, strict=True):
        print(f"a prompt of {LONG_PROMPT} tokens through {name}: {each:.0f} ms ({times[0] / each:.2f}x)", flush=True)


def _guesses(model: dimc.Model, name: str, prompts: list[list[int]], count: int, sampling: Any, rounds: int) -> None:
    """One request at a time. Their prompts are cached, so that the time is that of decoding."""

    def in_turn(scheduler: dimc.Scheduler) -> list[list[list[int]]]:
        return [generated(scheduler, [prompt], count, **sampling) for prompt in prompts]

    calls = [partial(in_turn, dimc.Scheduler(model.step, speculate=each)) for each in (False, True)]
    if calls[0]() != calls[1]():
        sys.exit(f"error: speculation has changed the tokens of {name}")
    without, guessing = (each / count / len(prompts) for each in median_milliseconds(calls, rounds))
    print(
        f"{name}: {without:.2f} ms a token, and with speculation {guessing:.2f} ({without / guessing:.2f}x)", flush=True
    )
