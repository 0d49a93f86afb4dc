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
TOKENS = 128
PASSAGE = (
    "The old mill stood at the edge of the village, where the river bends towards the sea. Every morning, Marta "
    "unlocked its heavy door and swept the floor before the first farmers arrived with their sacks of grain. She had "
    "worked there since she was twelve, and she knew the sound of every wheel and every belt. In winter the water ran "
    "slowly, and there was time to mend the nets and to read the few books that her father had left her. In summer "
    "there was no time for anything at all. One evening in August, a stranger came along the road with a lame horse "
    "and asked whether he might stay for the night."
)
EDITS = [f"Repeat this text exactly, but change Marta to Anna:\n\n{PASSAGE}"]
EDITS.append(f"Correct the spelling in this text:\n\n{PASSAGE.replace('winter', 'wintr').replace('horse', 'hors')}")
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
    compiled_loop = dimc.load(options.example("smollm"), threads=options.threads)
    _prompts(pipeline.model, compiled_loop, prose, options.rounds or 3)
    nucleus = {"temperature": 1, "top_p": 0.9, "seed": 0}
    work = {
        "editing a passage": (EDITS, {}),
        "free text": (QUESTIONS, {}),
        "free text with top-p": (QUESTIONS, nucleus),
    }
    for name, (questions, sampling) in work.items():
        prompts = [pipeline._processor.prompt_ids([{"role": "user", "content": each}]) for each in questions]
        _guesses(pipeline.model, name, prompts, sampling, options.rounds or 3)


def _prompts(model: dimc.Model, compiled_loop: dimc.Model, prose: list[int], rounds: int) -> None:
    prompt = prose[:LONG_PROMPT]
    sharing = dimc.Scheduler(model.step)
    starts = itertools.count(LONG_PROMPT)

    def after_a_prefix() -> None:
        start = next(starts)
        sharing.submit(prose[:SHARED] + prose[start : start + LONG_PROMPT - SHARED], max_new_tokens=1).wait()

    served = plain_scheduler(model, chunk_tokens=small_chunk(model.step))
    calls = {
        "the example's loop": lambda: compiled_loop.generate(prompt=[prompt], max_new_tokens=1)["tokens"],
        "the scheduler": partial(generated, plain_scheduler(model), [prompt], 1),
        "the scheduler, in a server's chunks": partial(generated, served, [prompt], 1),
        f"the scheduler, after another with the same first {SHARED}": after_a_prefix,
    }
    times = median_milliseconds([*calls.values()], rounds)
    for name, each in zip(calls, times, strict=True):
        print(f"a prompt of {LONG_PROMPT} tokens through {name}: {each:.0f} ms ({times[0] / each:.2f}x)", flush=True)


def _guesses(model: dimc.Model, name: str, prompts: list[list[int]], sampling: Any, rounds: int) -> None:
    """Time one request at a time. Their prompts are cached, so that the time is that of decoding.

    The sides take turns on each request, since the machine's speed drifts by more than they differ.
    """
    schedulers = [dimc.Scheduler(model.step, speculate=each) for each in (False, True)]
    times = []
    for prompt in prompts:
        calls = [partial(generated, each, [prompt], TOKENS, **sampling) for each in schedulers]
        if calls[0]() != calls[1]():
            sys.exit(f"error: speculation has changed the tokens of {name}")
        times.append(median_milliseconds(calls, rounds))
    without, guessing = (sum(each) / TOKENS / len(prompts) for each in zip(*times, strict=True))
    print(
        f"{name}: {without:.2f} ms a token, and with speculation {guessing:.2f} ({without / guessing:.2f}x)", flush=True
    )
