"""Decoders over an encoder's keys, as dimc builds them from a checkpoint's settings."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workloads.workload import Case, Scale, normal, random_weights
from dimc import models


def _case(files: Mapping[str, Mapping[str, Any]], function: str, arguments: Mapping[str, Any]) -> Case:
    with tempfile.TemporaryDirectory() as folder:
        for name, settings in files.items():
            Path(folder, f"{name}.json").write_text(json.dumps(settings))
        pretrained = models.build(Path(folder))
    (export,) = (each for each in pretrained.exports if each.name == function)
    return Case(export, arguments, "tokens", random_weights(pretrained.model))


def t5(scale: Scale) -> Case:
    """The prompts have 16 to 128 tokens. With random weights no hypothesis ends early."""
    heads = scale.pick(8, 2)
    vocab = scale.pick(32128, 2000)
    steps = scale.steps or scale.pick(32, 3)
    config = {
        "model_type": "t5",
        "vocab_size": vocab,
        "d_model": 64 * heads,
        "d_kv": 64,
        "d_ff": 256 * heads,
        "num_heads": heads,
        "num_layers": scale.layers or scale.pick(6, 1),
        "eos_token_id": vocab - 1,
    }
    generator = np.random.default_rng(0)
    lengths = [9, 20] if scale.is_small else generator.integers(16, 129, 32)
    prompt = [generator.integers(0, vocab, length, np.int32) for length in lengths]
    case = _case({"config": config}, "generate_beam", {"prompt": prompt, "max_new_tokens": steps})
    return replace(case, steps=steps)


def whisper(scale: Scale) -> Case:
    """The end is suppressed, so every row takes all the steps. Three of them read the prompt."""
    heads = scale.pick(12, 1)
    seconds = scale.pick(30, 1)
    vocab = scale.pick(51865, 4000)
    end = vocab - 1608
    stack = {"layers": scale.layers or scale.pick(12, 1), "attention_heads": heads, "ffn_dim": 256 * heads}
    config = {
        "model_type": "whisper",
        "vocab_size": vocab,
        "d_model": 64 * heads,
        "max_source_positions": 50 * seconds,
        "max_target_positions": 1 + (scale.steps or scale.pick(447, 6)),
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in stack.items()},
    }
    generation = {
        "eos_token_id": end,
        "suppress_tokens": [end],
        "decoder_start_token_id": end + 1,
        "lang_to_id": {"<|en|>": end + 2, "<|de|>": end + 4},
        "task_to_id": {"translate": end + 101, "transcribe": end + 102},
        "no_timestamps_token_id": end + 106,
    }
    files = {"config": config, "generation_config": generation, "preprocessor_config": {"chunk_length": seconds}}
    return _case(files, "transcribe", {"audio": [*normal(scale.pick(16, 2), 16000 * seconds)]})
