"""Whether a mixture's time follows its active experts: random Mixtrals of two layers, beside transformers."""

import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

import dimc
from benchmarks.options import Options
from benchmarks.timing import median_milliseconds, report

_SIZES = {"vocab_size": 1000, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2}
_MIXTURES = [(8, 2), (64, 2), (64, 8)]  # The experts, and how many of them are active.
_PROMPTS = 64  # They take turns, so that a token's experts are not those in the processor's cache.


def _checkpoint(options: Options, experts: int, active: int) -> Path:
    if not (folder := options.folder / f"mixtral-{active}-of-{experts}").exists():
        torch.manual_seed(0)
        config = transformers.MixtralConfig(num_local_experts=experts, num_experts_per_tok=active, **_SIZES)
        model = transformers.MixtralForCausalLM(config)
        # With the usual small embedding, all tokens of a prompt would choose the same few experts.
        torch.nn.init.normal_(model.model.embed_tokens.weight)
        model.save_pretrained(folder)
    return folder


def _calls(peer: torch.nn.Module, streams: dimc.Streams, length: int) -> list[Callable[[], np.ndarray]]:
    """Each reads its next prompt from the start, and gives the logits after it."""
    prompts = np.random.default_rng(0).integers(0, _SIZES["vocab_size"], (_PROMPTS, 1, length))
    their_prompts, our_prompts = itertools.tee(itertools.cycle(prompts))

    @torch.inference_mode()
    def theirs() -> np.ndarray:
        return peer(torch.from_numpy(next(their_prompts)), logits_to_keep=1).logits[0].numpy()

    def ours() -> np.ndarray:
        with streams.open() as stream:
            return streams([stream], tokens=[*next(our_prompts)])["logits"]

    return [theirs, ours]


def time(options: Options) -> None:
    torch.set_num_threads(options.threads)
    times = {}
    for experts, active in _MIXTURES:
        folder = _checkpoint(options, experts, active)
        peer = transformers.MixtralForCausalLM.from_pretrained(folder, use_kernels=False)
        streams = dimc.Streams(dimc.load(options.built(folder), threads=options.threads).step)
        for length in (1, 512):
            calls = _calls(peer, streams, length)
            expected, logits = (call() for call in calls)
            if not options.quantize:
                np.testing.assert_allclose(logits, expected, atol=1e-4)
            work = f"{active} of {experts} experts, {length} token{'s' if length > 1 else ''}"
            times[work] = median_milliseconds(calls, options.rounds or 5)
    report([f"transformers {transformers.__version__} in float32"], times)
