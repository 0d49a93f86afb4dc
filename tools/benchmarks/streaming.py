"""Clients that stream from /v1/completions, beside one batched greedy `generate`. They share the server's cores."""

import http.client
import json
import statistics
import sys
import time as clock
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np

import dimc
from benchmarks.narrow.texts import paragraphs
from benchmarks.options import Options, serving
from benchmarks.timing import median_milliseconds

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS = 8
PROMPT_TOKENS = 39
NEW_TOKENS = 64
SHORT_PROMPTS = (8, PROMPT_TOKENS)
LONG_PROMPT = 2000
TRIALS = 11


class Client:
    def __init__(self, address: str, model: str) -> None:
        self.address = address
        self.model = model

    @contextmanager
    def streaming(self, prompt: list[int], count: int, **options: Any) -> Iterator[Iterator[str]]:
        """The texts as they come. No row ends early, so that each side has the same work."""
        body = {"model": self.model, "prompt": prompt, "max_tokens": count, "stream": True, "ignore_eos": True}
        with closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body | {"top_p": 0.9, "seed": 0} | options))
            with connection.getresponse() as response:
                events = (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))
                yield (each["choices"][0]["text"] for each in events)

    def text(self, prompt: list[int], **options: Any) -> str:
        with self.streaming(prompt, NEW_TOKENS, **options) as texts:
            return "".join(texts)

    def first_token_ms(self, prompt: list[int]) -> float:
        start = clock.perf_counter()
        with self.streaming(prompt, 2) as texts:
            next(texts)
            return 1000 * (clock.perf_counter() - start)


def time(options: Options) -> None:
    artifact = options.built(MODEL)
    pipeline = dimc.Pipeline(artifact, threads=options.threads)
    prose = pipeline._processor.prompt_ids(" ".join(paragraphs()))

    compiled_loop = dimc.load(options.example("smollm"), threads=options.threads)

    def generate(rows: list[list[int]]) -> dimc.Result:
        return compiled_loop.generate(prompt=rows, max_new_tokens=NEW_TOKENS)

    candidates = [prose[start : start + PROMPT_TOKENS] for start in range(0, 3000, 100)]
    lengths = generate(candidates).lengths("tokens")
    prompts = [each for each, length in zip(candidates, lengths, strict=True) if length == NEW_TOKENS][:CLIENTS]
    with (
        serving(artifact, options, "--no-prefix-cache", "--no-speculation") as address,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        client = Client(address, artifact.stem)
        calls = [partial(generate, prompts), lambda: [*pool.map(client.text, prompts)]]
        calls.append(lambda: [*map(client.text, prompts)])
        greedy = [pipeline._processor.decode(row.tolist()) for row in generate(prompts).rows("tokens")]
        if [*pool.map(partial(client.text, temperature=0), prompts)] != greedy or calls[1]() != calls[2]():
            sys.exit("error: a streamed text differs from that of generate, or from the request's own when it is alone")
        times = median_milliseconds(calls, options.rounds or 5)
        direct, together, in_turn = (len(prompts) * NEW_TOKENS / each * 1000 for each in times)
        print(f"the example's greedy loop on {len(prompts)} rows: {direct:.0f} tokens/s")
        print(f"{len(prompts)} clients with top-p: {together:.0f} tokens/s ({together / direct:.0%})")
        print(f"the same, one after another: {in_turn:.0f} tokens/s (together they get {together / in_turn:.2f}x)")
        for size in SHORT_PROMPTS:
            _first_tokens(client, prose[:size], prose)


def _first_tokens(client: Client, short: list[int], prose: list[int]) -> None:
    """A short request comes alone, and at a random time while a long one decodes or has its prompt read."""
    cases = {"alone": None, "during a long answer": prose[:PROMPT_TOKENS], "during a long prompt": prose[:LONG_PROMPT]}
    samples: dict[str, list[float]] = {name: [] for name in cases}
    for delay in np.random.default_rng(0).uniform(0.2, 2, TRIALS):
        for name, long in cases.items():
            clock.sleep(0.2)  # The step of an earlier request ends meanwhile.
            if not long:
                samples[name].append(client.first_token_ms(short))
                continue
            with client.streaming(long, 4000):
                clock.sleep(delay)
                samples[name].append(client.first_token_ms(short))
    alone = statistics.median(samples["alone"])
    for name, own in samples.items():
        median = statistics.median(own)
        ratios = f"{median / alone:.2f}x, and at worst {max(own) / alone:.2f}x"
        print(f"the first token after {len(short)}, {name}: {median:.0f} ms ({ratios})", flush=True)
