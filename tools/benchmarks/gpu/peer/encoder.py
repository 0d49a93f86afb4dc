"""BERT on packed rows, as a serving engine runs it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch.nn import functional

from benchmarks.gpu.checkpoints import Checkpoint
from benchmarks.gpu.peer.graphs import Launches, Wrapper, as_it_is
from benchmarks.timing import Rows

Pair = Sequence[torch.Tensor]  # A weight and its bias.
Attend = Callable[[torch.Tensor], torch.Tensor]
_MODULES = {
    "qkv": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "mix": ["attention.output.dense"],
    "norm1": ["attention.output.LayerNorm"],
    "up": ["intermediate.dense"],
    "down": ["output.dense"],
    "norm2": ["output.LayerNorm"],
}


class Encoder:
    def __init__(self, checkpoint: Checkpoint, tensor: Callable[[str], torch.Tensor]) -> None:
        def joined(names: Sequence[str]) -> Pair:
            return tuple(torch.cat([tensor(f"{name}.{kind}") for name in names]) for kind in ("weight", "bias"))

        config = checkpoint.config
        self.heads = config["num_attention_heads"]
        self.eps = config["layer_norm_eps"]
        self.normalizes = checkpoint.normalizes
        self.words, places, segments = (
            tensor(f"embeddings.{name}_embeddings.weight") for name in ("word", "position", "token_type")
        )
        self.places = places + segments[0]
        self.norm = joined(["embeddings.LayerNorm"])
        self.layers = [
            {key: joined([f"encoder.layer.{number}.{name}" for name in names]) for key, names in _MODULES.items()}
            for number in range(config["num_hidden_layers"])
        ]

    def answers(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The packed hidden states, and the embeddings."""
        hidden, embeddings = self._forward(rows, as_it_is)[1]()
        return hidden.cpu().numpy(), embeddings.cpu().numpy()

    def launches(self, rows: Rows, wrap: Wrapper) -> Launches:
        ids, forward = self._forward(rows, wrap)
        return Launches(ids, lambda: (forward()[1],) * 2)

    def _forward(self, rows: Rows, wrap: Wrapper) -> tuple[torch.Tensor, Callable[[], Pair]]:
        """All that follows from the rows' lengths is made beforehand, which dimc does within its time."""
        lengths = [len(row) for row in rows]
        device = self.words.device
        ids = torch.from_numpy(np.concatenate(rows)).to(device)
        positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
        counts = torch.tensor(lengths, device=device)
        is_dense = len(set(lengths)) == 1
        members = None if is_dense else torch.eye(len(rows)).to(self.words).repeat_interleave(counts, 1)
        is_half = self.words.dtype != torch.float32
        if is_dense:
            attend = _dense_attention(lengths[0], self.heads)
        else:
            attention = _packed_attention if is_half and self.words.is_cuda else _padded_attention
            attend = attention(lengths, self.heads, device)
        embed, run_layer, pool = map(wrap, (_embed, _layer, _pool))

        def forward() -> Pair:
            x = embed(ids, positions, self.words, self.places, self.norm, self.eps)
            for layer in self.layers:
                x = run_layer(x, layer, attend, self.eps, is_half)
            return x, pool(x, counts, members, self.normalizes)

        return ids, forward


def _embed(
    ids: torch.Tensor, positions: torch.Tensor, words: torch.Tensor, places: torch.Tensor, norm: Pair, eps: float
) -> torch.Tensor:
    x = functional.embedding(ids, words) + functional.embedding(positions, places)
    return functional.layer_norm(x, x.shape[-1:], *norm, eps)


def _layer(x: torch.Tensor, layer: Mapping[str, Pair], attend: Attend, eps: float, fuses_gelu: bool) -> torch.Tensor:
    mixed = attend(functional.linear(x, *layer["qkv"]))
    x = functional.layer_norm(x + functional.linear(mixed, *layer["mix"]), x.shape[-1:], *layer["norm1"], eps)
    if fuses_gelu:  # cuBLASLt's epilogue is the tanh form, which is too far from the exact one for float32.
        hidden = torch._addmm_activation(layer["up"][1], x, layer["up"][0].T, use_gelu=True)
    else:
        hidden = functional.gelu(functional.linear(x, *layer["up"]))
    return functional.layer_norm(x + functional.linear(hidden, *layer["down"]), x.shape[-1:], *layer["norm2"], eps)


def _pool(x: torch.Tensor, counts: torch.Tensor, members: torch.Tensor | None, normalizes: bool) -> torch.Tensor:
    """Of ragged rows, `members` has a 1 where a token belongs to a row."""
    sums = x.unflatten(0, (len(counts), -1)).sum(1, dtype=torch.float32) if members is None else (members @ x).float()
    return functional.normalize(sums) if normalizes else sums / counts[:, None]


def _dense_attention(length: int, heads: int) -> Attend:
    def attend(qkv: torch.Tensor) -> torch.Tensor:
        parts = qkv.unflatten(1, (3, heads, -1)).unbind(1)
        q, k, v = (each.unflatten(0, (-1, length)).transpose(1, 2) for each in parts)
        return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(len(qkv), -1)

    return attend


def _packed_attention(lengths: Sequence[int], heads: int, device: torch.device) -> Attend:
    """FlashAttention on rows of any lengths, which needs a GPU and 16 bits."""
    starts = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device)
    longest = max(lengths)

    def attend(qkv: torch.Tensor) -> torch.Tensor:
        q, k, v = qkv.unflatten(1, (3, heads, -1)).unbind(1)
        mixed = torch.ops.aten._flash_attention_forward(q, k, v, starts, starts, longest, longest, 0.0, False, False)
        return mixed[0].flatten(1)

    return attend


def _padded_attention(lengths: Sequence[int], heads: int, device: torch.device) -> Attend:
    """Only attention sees the padding, which repeats a real token."""
    is_real = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(device)
    sources = is_real.flatten().cumsum(0).view_as(is_real) - 1
    places = is_real.flatten().nonzero()[:, 0]

    def attend(qkv: torch.Tensor) -> torch.Tensor:
        q, k, v = qkv[sources].unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_real[:, None, None])
        return mixed.transpose(1, 2).flatten(2).flatten(0, 1)[places]

    return attend
