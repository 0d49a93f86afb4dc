"""SmolLM2 beside CTranslate2, and checked against transformers."""

import ctranslate2
import torch
import transformers

import dimc
from benchmarks.decoders import PEER, converted, require_same
from benchmarks.timing import median_milliseconds, report

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 5
TOKENS = 64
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


def check(model: dimc.Model, thorough: bool) -> None:
    rows, count = prompts(transformers.AutoTokenizer.from_pretrained(REPOSITORY)), TOKENS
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


def time(model: dimc.Model, threads: int, rounds: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    peer, prompt = converted(REPOSITORY, ctranslate2.Generator, threads), prompts(tokenizer)[0]
    words = tokenizer.convert_ids_to_tokens(prompt)

    def theirs() -> list[int]:
        return peer.generate_batch([words], max_length=TOKENS, include_prompt_in_result=False)[0].sequences_ids[0]

    def ours() -> list[int]:
        return model.generate(prompt=[prompt], max_new_tokens=TOKENS)["tokens"][0].tolist()

    require_same(f"against {PEER}", [ours()], [theirs()])
    count = len(ours())
    times = [each / count for each in median_milliseconds([theirs, ours], rounds)]
    report(PEER, {f"a token, of {count} after a prompt of {len(prompt)}": times})
