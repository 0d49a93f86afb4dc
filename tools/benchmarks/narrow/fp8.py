"""How close fp8 keeps SmolLM2 and MiniLM to float32. It times nothing, since only a GPU multiplies float8 faster."""

import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import dimc
from benchmarks.narrow import texts
from benchmarks.options import Options
from dimc.pipeline.text import Tokenizer

_DECODER = Path(__file__).with_name("smollm_model.py")
_PASSAGES = 8, 513
_MOST_PERPLEXITY = 1.02
_LEAST_COSINE = 0.995


def _tokens(repository: str, paragraphs: list[str]) -> list[list[int]]:
    description = json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_bytes())
    return [[*each.ids] for each in Tokenizer(description).encode(paragraphs)]


def time(options: Options) -> None:
    def both(source: str | Path) -> list[dimc.Model]:
        return [dimc.load(options.example(source, quantize=each), threads=options.threads) for each in (None, "fp8")]

    sentences = [each[:512] for each in _tokens("sentence-transformers/all-MiniLM-L6-v2", texts.paragraphs()[::6])]
    exact, rounded = (model.encode(ids=sentences)["embedding"] for model in both("minilm"))
    cosine = (exact * rounded).sum(1).min()
    print(f"MiniLM, least cosine to float32 of {len(sentences)} paragraphs: {cosine:.4f}")
    decoders = both(_DECODER)
    ratios = []
    for first in range(3):
        (stream,) = _tokens("HuggingFaceTB/SmolLM2-135M-Instruct", ["\n\n".join(texts.paragraphs()[first::3])])
        passages = np.reshape(stream[: np.prod(_PASSAGES)], _PASSAGES)
        before, after = (
            np.exp(np.mean([model.surprisal(text=[each[:-1]], following=[each[1:]])["output"] for each in passages]))
            for model in decoders
        )
        print(f"SmolLM2, perplexity of {passages[:, 1:].size} tokens: float32 {before:.3f}, fp8 {after:.3f}")
        ratios.append(after / before)
    if not (cosine > _LEAST_COSINE and np.max(ratios) <= _MOST_PERPLEXITY):
        sys.exit("error: fp8 is too far from float32")
