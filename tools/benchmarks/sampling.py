"""Nucleus sampling of 8 rows from SmolLM2, beside CTranslate2."""

from pathlib import Path

import ctranslate2
import transformers

import dimc
from benchmarks.decoders import PEER, converted, require_same
from benchmarks.options import Options
from benchmarks.smollm import REPOSITORY, TOKENS
from benchmarks.timing import median_milliseconds, report

TOP_P = 0.9
# Only the likeliest token is left to draw, so both sides must give the same.
NARROWEST = 1e-6
TOPICS = ["a lighthouse", "a fox", "a train", "a garden", "a storm", "a king", "a robot", "a river"]


def time(options: Options) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    chats = [[{"role": "user", "content": f"Write a long story about {topic}."}] for topic in TOPICS]
    rows = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    words = [tokenizer.convert_ids_to_tokens(row) for row in rows]
    folder = converted(REPOSITORY, "float32", options.folder)
    peer = ctranslate2.Generator(str(folder), compute_type="float32", intra_threads=options.threads, inter_threads=1)
    model = dimc.load(options.example(Path(__file__).with_name("sampling_model.py")), threads=options.threads)

    def theirs(top_p: float = TOP_P) -> list[list[int]]:
        results = peer.generate_batch(
            words, max_length=TOKENS, include_prompt_in_result=False, end_token=[], sampling_topk=0, sampling_topp=top_p
        )
        return [each.sequences_ids[0] for each in results]

    def ours(top_p: float = TOP_P) -> list[list[int]]:
        return model.sample(prompt=rows, max_new_tokens=TOKENS, top_p=top_p).rows("tokens")

    require_same(f"the narrowest nucleus, against {PEER}", ours(NARROWEST), theirs(NARROWEST))
    work = f"{len(rows)} rows of {TOKENS} tokens, with top_p={TOP_P}"
    report([PEER], {work: median_milliseconds([theirs, ours], options.rounds or 3)})
