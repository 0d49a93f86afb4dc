"""Llama with a static cache of keys and values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.checkpoints import Checkpoint
from benchmarks.gpu.peer.graphs import Launches, Wrapper, as_it_is

Caches = Sequence[Sequence[torch.Tensor]]  # Each layer's keys and values, as [rows, heads, length, size].


class Decoder:
    def __init__(self, checkpoint: Checkpoint, tensor: Callable[[str], torch.Tensor]) -> None:
        def layer(number: int) -> dict[str, torch.Tensor]:
            def weight(name: str) -> torch.Tensor:
                return tensor(f"model.layers.{number}.{name}.weight")

            return {
                "norm1": weight("input_layernorm"),
                "qkv": torch.cat([weight(f"self_attn.{name}_proj") for name in "qkv"]),
                "mix": weight("self_attn.o_proj"),
                "norm2": weight("post_attention_layernorm"),
                "up": torch.stack([weight("mlp.gate_proj"), weight("mlp.up_proj")], 1).flatten(0, 1),
                "down": weight("mlp.down_proj"),
            }

        self.config = config = checkpoint.config
        self.words = tensor("model.embed_tokens.weight")
        self.head = self.words if config["tie_word_embeddings"] else tensor("lm_head.weight")
        self.norm = tensor("model.norm.weight")
        self.layers = [*map(layer, range(config["num_hidden_layers"]))]

    def answers(self, tokens: np.ndarray) -> np.ndarray:
        """The logits after each row."""
        return self.launches(tokens, tokens.shape[1], as_it_is).run()[1].cpu().numpy()

    def launches(self, tokens: np.ndarray, new: int, wrap: Wrapper) -> Launches:
        """Of the last `new` tokens, which are all or one. The caches are as long as the rows, so nothing is masked."""
        rows, length = tokens.shape
        shape = (rows, self.config["num_key_value_heads"], length, self.config["head_dim"])
        caches = [[self.words.new_zeros(shape) for _ in "kv"] for _ in self.layers]
        if earlier := length - new:
            with sdpa_kernel(SDPBackend.MATH):  # It takes any strides.
                history = [[each[:, :, :earlier] for each in pair] for pair in caches]
                self._launches(tokens[:, :earlier], history, as_it_is).run()
        return self._launches(tokens[:, earlier:], caches, wrap)

    def _launches(self, tokens: np.ndarray, caches: Caches, wrap: Wrapper) -> Launches:
        config = self.config
        device = self.words.device
        ids = torch.tensor(tokens, device=device).contiguous()
        length = caches[0][0].shape[2]
        positions = torch.arange(length - ids.shape[1], length)
        turns = torch.outer(positions.double(), torch.from_numpy(_rates(config)))
        angles = torch.cat([turns.cos(), turns.sin()], 1).to(device, torch.float32)
        positions = positions.to(device)
        zeros = self.words.new_zeros(*ids.shape, config["hidden_size"])
        group = config["num_attention_heads"] // config["num_key_value_heads"]
        eps = config["rms_norm_eps"]
        # With this option, Inductor writes its own kernels for a single row's products.
        run_layer = wrap(_layer, coordinate_descent_tuning=ids.numel() == 1)

        def run() -> tuple[torch.Tensor, torch.Tensor]:
            x, delta = functional.embedding(ids, self.words), zeros
            for layer, cache in zip(self.layers, caches, strict=True):
                x, delta = run_layer(x, delta, layer, *cache, positions, angles, group, eps)
            last = functional.rms_norm(x[:, -1] + delta[:, -1], self.norm.shape, self.norm, eps)
            logits = functional.linear(last, self.head)
            return logits.argmax(-1), logits

        return Launches(ids, run)


def _rates(config: Mapping[str, Any]) -> np.ndarray:
    """The angle by which each pair of features turns from one position to the next."""
    pairs = config["head_dim"] // 2
    rates = config["rope_theta"] ** -(np.arange(pairs) / pairs)
    if not (scaling := config.get("rope_scaling")):
        return rates
    # Llama 3 slows down the pairs that made few turns in the context that it was first trained on.
    turns = rates * scaling["original_max_position_embeddings"] / (2 * np.pi)
    return rates * np.interp(
        turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [1 / scaling["factor"], 1]
    )


def _layer(
    x: torch.Tensor,
    delta: torch.Tensor,
    layer: Mapping[str, torch.Tensor],
    keys: torch.Tensor,
    values: torch.Tensor,
    positions: torch.Tensor,
    angles: torch.Tensor,
    group: int,
    eps: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """It leaves its last residual sum to the next layer, whose norm can then take it in."""
    x = x + delta
    _, new, width = x.shape
    heads, size = keys.shape[1], keys.shape[3]
    qkv = functional.linear(functional.rms_norm(x, [width], layer["norm1"], eps), layer["qkv"])
    qk, v = qkv.unflatten(2, (-1, size)).transpose(1, 2).split([heads * (group + 1), heads], 1)
    (low, high), (cos, sin) = qk.chunk(2, -1), angles.chunk(2, -1)
    q, k = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype).split([heads * group, heads], 1)
    keys[:, :, positions] = k
    values[:, :, positions] = v
    mixed = functional.scaled_dot_product_attention(q, keys, values, is_causal=new > 1, enable_gqa=True)
    x = x + functional.linear(mixed.transpose(1, 2).flatten(2), layer["mix"])
    both = functional.linear(functional.rms_norm(x, [width], layer["norm2"], eps), layer["up"])
    gate, up = both.unflatten(2, (-1, 2)).unbind(3)
    return x, functional.linear(functional.silu(gate) * up, layer["down"])
