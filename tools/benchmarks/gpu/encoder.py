"""MiniLM's shape in PyTorch, and the batches on which it meets dimc's."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import torch
from torch.nn import functional

import dimc
from benchmarks.gpu.work import RecordedCall, Weights, Work, Wrapper, joined, layer_names, pinned, upload
from benchmarks.timing import Rows, token_rows, workloads

WHAT = "a call, from ids on the host to each row's embedding there"
MEASURE = "largest difference of a hidden state or an embedding"
TOLERANCES = {"float32": 2e-4, "float16": 2e-2, "bfloat16": 2e-1}
_HEADS = 12
_PRODUCTS = {"qkv": ["query", "key", "value"], "mix": ["mix"], "expand": ["expand"], "shrink": ["shrink"]}


class Peer:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.layers = layer_names(weights)
        self.linears = {
            (layer, product): (joined(weights, layer, names), joined(weights, layer, names, "bias"))
            for layer in self.layers
            for product, names in _PRODUCTS.items()
        }

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(
            x, x.shape[-1:], self.weights[f"{name}.scale"], self.weights[f"{name}.bias"], 1e-12
        )

    def encode(
        self, ids: torch.Tensor, mask: torch.Tensor | None = None, places: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """With `places`, the flat positions of the real tokens, only attention sees the padding."""

        def pack(x: torch.Tensor) -> torch.Tensor:
            return x if places is None else x.flatten(0, 1)[places]

        def pad(x: torch.Tensor) -> torch.Tensor:
            if places is None:
                return x
            return x.new_zeros(ids.numel(), x.shape[1]).index_copy_(0, places, x).unflatten(0, ids.shape)

        x = functional.embedding(ids, self.weights["word.weight"]) + self.weights["segment.weight"][0]
        x = self.norm("norm", pack(x + self.weights["position.weight"][: ids.shape[1]]))
        keys = None if mask is None else mask[:, None, None]
        for layer in self.layers:
            qkv = pad(functional.linear(x, *self.linears[layer, "qkv"]))
            q, k, v = qkv.unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
            attended = pack(functional.scaled_dot_product_attention(q, k, v, keys).transpose(1, 2).flatten(2))
            x = self.norm(f"{layer}.attention_norm", x + functional.linear(attended, *self.linears[layer, "mix"]))
            hidden = functional.gelu(functional.linear(x, *self.linears[layer, "expand"]))
            x = self.norm(f"{layer}.output_norm", x + functional.linear(hidden, *self.linears[layer, "shrink"]))
        x = pad(x)
        # The sum has the direction of the mean.
        total = (x if mask is None else x * mask[..., None]).sum(1, dtype=torch.float32)
        return x, functional.normalize(total)

    def call(self, rows: Rows, wrap: Wrapper, packs: bool = False) -> RecordedCall:
        """Padding and masks are made beforehand, which dimc does within its time."""
        ids = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        inputs = [ids] if mask.all() else [ids, mask]
        if packs:
            inputs.append(mask.flatten().nonzero()[:, 0])
        inputs = [*map(pinned, inputs)]
        encode = wrap(self.encode)

        def call() -> tuple[torch.Tensor, torch.Tensor]:
            hidden, embedding = encode(*map(upload, inputs))
            return hidden, embedding.cpu()

        return call


def batches(is_small: bool) -> dict[str, Rows]:
    if is_small:
        return {"2x8": token_rows([8, 8]), "3 ragged rows": token_rows([9, 1, 20])}
    *dense, ragged = workloads().items()
    return dict([*dense, ("32x128", token_rows([128] * 32)), ragged])


def work(model: dimc.Model, peer: Peer, reference: Peer, is_small: bool) -> Iterator[Work]:
    for name, rows in batches(is_small).items():
        yield from _on_batch(model, peer, reference, name, rows)


def _on_batch(model: dimc.Model, peer: Peer, reference: Peer, name: str, rows: Rows) -> Iterator[Work]:
    def arrays(answer: tuple[object, object]) -> list[np.ndarray]:
        hidden, embedding = (torch.as_tensor(each).float().cpu().numpy() for each in answer)
        return [*(padded[: len(row)] for padded, row in zip(hidden, rows, strict=True)), embedding]

    expected = arrays(reference.call(rows, lambda function: function)())

    def error_of(answer: tuple[object, object]) -> float:
        return np.max([np.abs(got - wanted).max() for got, wanted in zip(arrays(answer), expected, strict=True)])

    @cache
    def our_error() -> float:
        result = model.encode(ids=rows)
        return error_of((np.array(result["hidden"]), np.array(result["embedding"])))

    def ours() -> np.ndarray:
        return model.encode(ids=rows)["embedding"]

    yield Work(name, ours, partial(peer.call, rows), our_error, error_of)
    if len({*map(len, rows)}) > 1:
        yield Work("the same, PyTorch on packed rows", ours, partial(peer.call, rows, packs=True), our_error, error_of)
