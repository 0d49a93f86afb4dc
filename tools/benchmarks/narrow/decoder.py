"""SmolLM2 beside llama.cpp, in each of its three usual formats."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import transformers

import dimc
from benchmarks.narrow import llama_peer, texts
from benchmarks.options import Options
from benchmarks.scheduler import MODEL, generated, plain_scheduler
from benchmarks.smollm import REPOSITORY, TOKENS
from benchmarks.timing import median_milliseconds, report

# dimc's options, llama.cpp's format, and by how much perplexity may exceed that of float32 or else that of the peer.
MODES = {
    "bfloat16": ({"precision": "bfloat16"}, "BF16", 1.02),
    "w8a8": ({"quantize": "w8a8"}, "Q8_0", 1.02),
    "int4": ({"quantize": "int4"}, "Q4_0", None),
}
_MODEL = Path(__file__).with_name("smollm_model.py")
_OPENINGS = ["Once upon a time", "The capital of France", "In the beginning was", "To sort a list"]
_OPENINGS += ["It rained for seven", "The committee met on", "Dear Sir or Madam", "The best way to"]
_PROMPT = 512
_PASSAGES = 8


def time(options: Options) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    stream = tokenizer("\n\n".join(texts.paragraphs()[::3]), verbose=False).input_ids
    passages = np.reshape(stream[: _PASSAGES * (_PROMPT + 1)], (_PASSAGES, -1))
    openings = tokenizer(_OPENINGS).input_ids
    work = {
        f"decoding {TOKENS} tokens": (openings[:1], TOKENS),
        f"a prompt of {_PROMPT} tokens": ([passages[0, 1:].tolist()], 1),
        f"{len(openings)} rows of {TOKENS} tokens": (openings, TOKENS),
    }

    def perplexity(model: dimc.Model) -> float:
        losses = [model.surprisal(text=[each[:-1]], following=[each[1:]])["output"] for each in passages]
        return float(np.exp(np.mean(losses)))

    exact = perplexity(dimc.load(options.example(_MODEL, quantize=None)))
    for mode in [options.quantize] if options.quantize else MODES:
        changes, kind, allowance = MODES[mode]
        model = dimc.load(options.example(_MODEL, **changes), threads=options.threads)
        path = llama_peer.converted(REPOSITORY, kind, options.folder)
        peers = [llama_peer.Llama(path, options.threads, flash) for flash in (False, True)]
        ours = perplexity(model)
        theirs = np.exp(np.mean([peers[0].surprisal(each.tolist()) for each in passages]))
        print(
            f"perplexity of {passages[:, 1:].size} tokens: float32 {exact:.3f}, {mode} {ours:.3f}, {kind} {theirs:.3f}"
        )
        if not ours <= (exact * allowance if allowance else theirs):
            sys.exit(f"error: the perplexity in {mode} is too high")
        scheduler = plain_scheduler(dimc.load(options.built(MODEL, **changes), threads=options.threads))
        times = {}
        for name, (prompts, steps) in work.items():
            calls = [partial(peer.generate, prompts, steps) for peer in peers]
            calls.append(partial(generated, scheduler, prompts, steps))
            times[f"{mode}: {name}"] = median_milliseconds(calls, options.rounds or 3)
        report([f"{llama_peer.PEER} in {kind}", "with flash attention"], times)
