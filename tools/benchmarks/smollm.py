"""SmolLM2 beside CTranslate2, and checked against transformers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import ctranslate2
import torch
import transformers

import dimc
from benchmarks.decoders import PEER, converted, require_same
from benchmarks.options import Options
from benchmarks.scheduler import MODEL, plain_scheduler
from benchmarks.timing import median_milliseconds, report, report_memory

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64
END = 2
QUESTIONS = [
    "Write a long story about a lighthouse keeper.",
    "What is the capital of France?",
    "Hi",
    "Summarise this: " + "The committee met on Monday, discussed the budget, and agreed to meet again. " * 20,
    "Explain, step by step, how to sort a list in Python.",
]


def prompts(tokenizer: transformers.PreTrainedTokenizerBase) -> list[list[int]]:
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return [*tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False), [504]]


def check(options: Options) -> None:
    model = dimc.load(options.example("smollm"))
    thorough = options.target == "cpu"
    rows = prompts(transformers.AutoTokenizer.from_pretrained(REPOSITORY))
    count = TOKENS
    rows, count = (rows, count) if thorough else (rows[1:3], 4)
    peer = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    expected = [
        peer.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)[
            0, ids.shape[1] :
        ]
        for ids in (torch.tensor([row]) for row in rows)
    ]
    alone = [model.generate(prompt=[row], max_new_tokens=count)["tokens"][0] for row in rows]
    require_same("each row alone, against transformers", alone, expected)
    require_same("one batch", model.generate(prompt=rows, max_new_tokens=count).rows("tokens"), expected)


def theirs(folder: Path, kind: str, threads: int, words: list[str]) -> Callable[[], list[int]]:
    peer = ctranslate2.Generator(str(folder), compute_type=kind, intra_threads=threads, inter_threads=1)
    return lambda: peer.generate_batch([words], max_length=TOKENS, include_prompt_in_result=False)[0].sequences_ids[0]


def ours(artifact: Path, threads: int, prompt: list[int]) -> Callable[[], list[int]]:
    scheduler = plain_scheduler(dimc.load(artifact, threads=threads))
    return lambda: scheduler.submit(prompt, max_new_tokens=TOKENS, end=END).wait().tokens


def time(options: Options) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    kind = "int8" if options.quantize else "float32"
    prompt = prompts(tokenizer)[0]
    folder = converted(REPOSITORY, kind, options.folder)
    sides = {
        PEER: partial(theirs, folder, kind, options.threads, tokenizer.convert_ids_to_tokens(prompt)),
        "dimc": partial(ours, options.built(MODEL), options.threads, prompt),
    }
    report_memory(sides)
    calls = [prepare() for prepare in sides.values()]
    tokens = [call() for call in calls]
    if options.quantize:  # Each side rounds in its own way, and a different token changes all later ones.
        print(*(f"{side}: {tokenizer.decode(own)!r}" for side, own in zip(sides, tokens, strict=True)), sep="\n")
    else:
        require_same(f"against {PEER}", tokens[1:], tokens[:1])
    times = [each / len(own) for each, own in zip(median_milliseconds(calls, options.rounds or 5), tokens, strict=True)]
    report([f"{PEER} in {kind}"], {f"a token, of {len(tokens[1])} after a prompt of {len(prompt)}": times})
