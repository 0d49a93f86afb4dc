"""SmolLM2's shape in PyTorch, with a static cache of keys and values, and the prompts on which it meets dimc's."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch.nn import functional

import dimc
from benchmarks.gpu.work import RecordedCall, Weights, Work, Wrapper, joined, layer_names, pinned, static, upload
from benchmarks.timing import token_rows

WHAT = "a call divided by its steps, from the prompts on the host to the new tokens there"
# Comparing tokens would not do: where two are nearly as likely, rounding picks one, and all later ones differ.
MEASURE = "most by which a chosen token's logit falls short of the best, given the tokens before it"
TOLERANCES = {"float32": 1e-3, "float16": 5e-2, "bfloat16": 4e-1}
_GROUPS = 3
_HEADS = 3  # In each group.
_HEAD = 64
_LONGEST = 512
_PRODUCTS = {
    "qkv": ["self_attn.q", "self_attn.k", "self_attn.v"],
    "mix": ["self_attn.proj"],
    "expand": ["mlp.gate_proj", "mlp.up_proj"],
    "shrink": ["mlp.down_proj"],
}

# Of a layer's number and its queries, keys and values, each as [batch, heads, time, head].
Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Caches = list[tuple[torch.Tensor, torch.Tensor]]


class Peer:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.table = weights["embed_tokens.weight"]
        self.layers = layer_names(weights)
        self.linears = {
            (layer, product): joined(weights, layer, names)
            for layer in self.layers
            for product, names in _PRODUCTS.items()
        }
        rates = 1e5 ** -(np.arange(_HEAD // 2) / (_HEAD // 2))
        angles = torch.from_numpy(np.outer(np.arange(_LONGEST), [*-rates, *rates]))
        self.cos = static(angles.cos().to(self.table))
        self.sin = static(angles.sin().to(self.table))

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.weights[f"{name}.scale"], 1e-5)

    def hidden(self, tokens: torch.Tensor, positions: torch.Tensor, attend: Attend) -> torch.Tensor:
        x = functional.embedding(tokens, self.table)
        cos = self.cos[positions]
        sin = self.sin[positions]
        for number, layer in enumerate(self.layers):
            qkv = functional.linear(self.norm(f"{layer}.input_layernorm", x), self.linears[layer, "qkv"])
            qk, v = qkv.unflatten(2, (-1, _HEAD)).transpose(1, 2).split([_GROUPS * (_HEADS + 1), _GROUPS], 1)
            q, k = (qk * cos + qk.roll(_HEAD // 2, -1) * sin).split([_GROUPS * _HEADS, _GROUPS], 1)
            x = x + functional.linear(attend(number, q, k, v).transpose(1, 2).flatten(2), self.linears[layer, "mix"])
            normed = self.norm(f"{layer}.post_attention_layernorm", x)
            gate, up = functional.linear(normed, self.linears[layer, "expand"]).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, self.linears[layer, "shrink"])
        return self.norm("norm", x)

    def read(self, tokens: torch.Tensor, count: int, caches: Caches | None = None) -> torch.Tensor:
        """The logits after each of the last `count` tokens of whole sequences."""

        def attend(number: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            if caches:
                for cache, new in zip(caches[number], (k, v), strict=True):
                    cache[:, :, : tokens.shape[1]] = new
            k, v = (each.repeat_interleave(_HEADS, 1) for each in (k, v))
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return functional.linear(self.hidden(tokens, positions, attend)[:, -count:], self.table)

    def step(self, token: torch.Tensor, position: torch.Tensor, caches: Caches, length: int | None) -> torch.Tensor:
        """Without a `length`, every step has the same shapes, and a mask hides the rest of the caches."""
        slots = caches[0][0].shape[2]
        mask = None if length else (torch.arange(slots, device=token.device) <= position)[None, None, None]

        def attend(number: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            keys, values = caches[number]
            keys.index_copy_(2, position, k)
            values.index_copy_(2, position, v)
            # The heads of a group stand in for a sequence of queries, so that no key is repeated.
            grouped = q.reshape(-1, _GROUPS, _HEADS, _HEAD)
            attended = functional.scaled_dot_product_attention(
                grouped, keys[:, :, :length], values[:, :, :length], mask
            )
            return attended.reshape(q.shape)

        return functional.linear(self.hidden(token, position, attend), self.table).argmax(-1)

    def call(self, prompts: np.ndarray, steps: int, wrap: Wrapper) -> RecordedCall:
        """It never waits to see whether a row has ended, as dimc does after each step."""
        rows, given = prompts.shape
        shape = (rows, _GROUPS, given + steps, _HEAD)
        caches = [(static(self.table.new_zeros(shape)), static(self.table.new_zeros(shape))) for _ in self.layers]
        positions = [torch.tensor([each], device=self.table.device) for each in range(given, given + steps - 1)]
        on_host = pinned(torch.from_numpy(prompts))
        read = wrap(self.read)
        step = wrap(self.step)
        is_compiled = step != self.step

        def call() -> torch.Tensor:
            tokens = [read(upload(on_host), 1, caches).argmax(-1)]
            for length, position in enumerate(positions, given + 1):
                # A CUDA graph writes each step's result to the same memory.
                token = step(tokens[-1], position, caches, None if is_compiled else length)
                tokens.append(token.clone() if is_compiled else token)
            return torch.cat(tokens, 1).cpu()

        return call


def work(model: dimc.Model, peer: Peer, reference: Peer, is_small: bool) -> Iterator[Work]:
    for rows, given, steps in [(2, 5, 2)] if is_small else [(1, 32, 64), (8, 32, 64)]:
        yield _on_prompts(model, peer, reference, np.stack(token_rows([given] * rows)), steps)


def _on_prompts(model: dimc.Model, peer: Peer, reference: Peer, prompts: np.ndarray, steps: int) -> Work:
    def ours() -> np.ndarray:
        return model.generate(prompt=[*prompts], max_new_tokens=steps)["tokens"]

    def error_of(answer: np.ndarray | torch.Tensor) -> float:
        tokens = np.asarray(answer)
        if tokens.shape != (len(prompts), steps) or tokens.min() < 0 or tokens.max() >= len(reference.table):
            return np.inf
        whole = upload(torch.from_numpy(np.concatenate([prompts, tokens], 1)).long())
        logits = reference.read(whole[:, :-1], steps)
        return (logits.amax(-1, keepdim=True) - logits.gather(-1, whole[:, -steps:, None])).max().item()

    name = f"{steps} tokens after {len(prompts)}x{prompts.shape[1]}"
    return Work(name, ours, partial(peer.call, prompts, steps), lambda: error_of(ours()), error_of, steps)
