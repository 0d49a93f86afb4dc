"""Translation by t5-small with a beam of 4, beside CTranslate2."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import ctranslate2
import torch
import transformers

import dimc
from benchmarks.decoders import PEER, converted, require_same
from benchmarks.options import Options
from benchmarks.timing import median_milliseconds, report, report_memory

REPOSITORY = "google-t5/t5-small"
MOST_TOKENS = 64
SENTENCES = [
    "The house is wonderful.",
    "The morning train was late again, so we walked along the river.",
    "Thank you very much for your help.",
    "The committee met on Monday, discussed the budget, and agreed to meet again in the spring.",
    "Where is the nearest station?",
    "It rained for seven days, and on the eighth day the river rose over its banks.",
    "The children are playing in the garden behind the school.",
    "We would like to book a table for four people at eight o'clock this evening.",
]

Translation = Callable[[], list[list[int]]]


def theirs(folder: Path, threads: int, rows: list[list[int]]) -> Translation:
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    peer = ctranslate2.Translator(str(folder), compute_type="float32", intra_threads=threads, inter_threads=1)
    words = [tokenizer.convert_ids_to_tokens(row) for row in rows]

    def translate() -> list[list[int]]:
        results = peer.translate_batch(words, beam_size=4, max_decoding_length=MOST_TOKENS, return_end_token=True)
        return [tokenizer.convert_tokens_to_ids(each.hypotheses[0]) for each in results]

    return translate


def ours(artifact: Path, threads: int, rows: list[list[int]]) -> Translation:
    model = dimc.load(artifact, threads=threads)
    return lambda: model.generate_beam(prompt=rows, max_new_tokens=MOST_TOKENS).rows("tokens")


def expected(rows: list[list[int]]) -> list[list[int]]:
    model = transformers.T5ForConditionalGeneration.from_pretrained(REPOSITORY)
    searches = (model.generate(torch.tensor([row]), num_beams=4, max_new_tokens=MOST_TOKENS) for row in rows)
    return [each[0, 1:].tolist() for each in searches]


def time(options: Options) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    rows = tokenizer([f"translate English to German: {each}" for each in SENTENCES]).input_ids
    sides = {
        PEER: partial(theirs, converted(REPOSITORY, "float32", options.folder), options.threads, rows),
        "dimc": partial(ours, options.built(f"hf:{REPOSITORY}"), options.threads, rows),
    }
    report_memory(sides)
    calls = [prepare() for prepare in sides.values()]
    found = calls[1]()
    require_same("against transformers", found, expected(rows))
    same = sum(list(own) == other for own, other in zip(found, calls[0](), strict=True))
    print(f"{same} rows as in {PEER}, which ends a search once 4 hypotheses have ended")
    report([PEER], {f"{len(rows)} sentences, with a beam of 4": median_milliseconds(calls, options.rounds or 7)})
