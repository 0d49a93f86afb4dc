"""The requests on which a language model is checked and timed, through `dimc.Scheduler`."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import dimc
from benchmarks.gpu.settings import Job
from benchmarks.gpu.work import Work, difference, random_rows

TOLERANCES = {"float32": 1e-3, "float16": 5e-2, "bfloat16": 4e-1}
_TOP_P = 0.9

# Gives the logits after the last token of each of [rows, length].
Reference = Callable[[np.ndarray], np.ndarray]


def answers(model: dimc.Model, tokens: np.ndarray) -> np.ndarray:
    """With a model bound to it, this is a `Reference`."""
    return np.array(model.step(tokens=[*tokens])["logits"])


def work(job: Job, model: dimc.Model, reference: Reference) -> Iterator[Work]:
    rows, given, steps, long = (3, 5, 2, 20) if job.settings.is_small else (64, 32, 64, 2048)
    # The requests are repeated, and a random model repeats itself. The peer does all of the work all the same.
    with dimc.Scheduler(model.step, cache_prefixes=False, speculate=False) as scheduler:
        requests = partial(_on_requests, job, model, scheduler, reference)
        yield requests("a served token", 1, given, steps)
        yield requests(f"a step of {rows} rows", rows, given, steps)
        yield requests(f"a step of {rows} rows, where only dimc samples", rows, given, steps, _TOP_P)
        yield requests(f"a served prompt of {long:,} tokens", 1, long, 0)


def shortfall(logits: np.ndarray, chosen: np.ndarray, top_p: float) -> float:
    """The most by which a row's chosen logit lies below all that make up `top_p`, or with 0 below the best.

    Comparing tokens would not do: where two are nearly as likely, rounding picks one, and all later ones differ.
    """
    ordered = -np.sort(-logits)
    mass = np.exp(ordered - ordered[:, :1], dtype=np.float64).cumsum(1)
    last = (mass < top_p * mass[:, -1:]).sum(1)
    rows = np.arange(len(logits))
    return float(np.max(ordered[rows, last] - logits[rows, chosen], initial=0))


def _on_requests(
    job: Job,
    model: dimc.Model,
    scheduler: dimc.Scheduler,
    reference: Reference,
    name: str,
    rows: int,
    given: int,
    steps: int,
    top_p: float = 0,
) -> Work:
    """Of the `steps` that follow the first token after prompts of `given` tokens, or without any of that token."""
    # The peer repeats one step, whose rows are as long as dimc's are on average.
    tokens = np.stack(random_rows([given + steps // 2] * rows, job.checkpoint.config["vocab_size"]))
    prompts = tokens[:, :given]
    error_of = partial(difference, wanted=reference(tokens))
    sampling = {"temperature": 1, "top_p": top_p} if top_p else {}

    def serve(count: int) -> list[list[int]]:
        requests = [
            scheduler.submit(prompt, max_new_tokens=count, seed=seed, **sampling) for seed, prompt in enumerate(prompts)
        ]
        return [each.wait().tokens for each in requests]

    def our_error() -> float:
        whole = np.concatenate([prompts, serve(steps + 1)], 1, dtype=np.int32)
        places = {given, given + min(steps, 1), given + steps // 2, given + steps}
        shortfalls = [shortfall(reference(whole[:, :at]), whole[:, at], top_p) for at in places]
        return np.max([error_of(answers(model, tokens)), *shortfalls])

    if not steps:
        return Work(name, partial(serve, 1), our_error, error_of, (tokens, given))
    return Work(name, partial(serve, steps + 1), our_error, error_of, (tokens, 1), partial(serve, 1), steps)
