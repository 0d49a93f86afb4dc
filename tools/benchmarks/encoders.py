"""One Transformer encoder with a classifier for each token, in dimc and in PyTorch, and a training step of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import dimc
import dimc.frontend as rf

Rows = Sequence[np.ndarray]
LEARNING_RATE = 1e-3
MAX_NORM = 1.0


@dataclass(frozen=True)
class Sizes:
    vocab: int
    width: int
    inner: int
    heads: int
    layers: int
    positions: int = 512
    classes: int = 16

    def weights(self) -> dict[str, np.ndarray]:
        """Under the names that both sides use, with linear layers as [in, out]."""
        shapes = {"word.weight": (self.vocab, self.width), "position.weight": (self.positions, self.width)}
        linears = {"out": (self.width, self.classes)}
        norms = ["norm"]
        for layer in (f"layers.{number}" for number in range(self.layers)):
            linears |= {f"{layer}.{name}": (self.width, self.width) for name in ("query", "key", "value", "mix")}
            linears |= {f"{layer}.expand": (self.width, self.inner), f"{layer}.shrink": (self.inner, self.width)}
            norms += [f"{layer}.attention_norm", f"{layer}.output_norm"]
        for name, shape in linears.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[1:]}
        generator = np.random.default_rng(0)
        weights = {name: 0.04 * generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        for name in norms:
            weights |= {
                f"{name}.scale": np.ones(self.width, np.float32),
                f"{name}.bias": np.zeros(self.width, np.float32),
            }
        return weights


MINILM = Sizes(vocab=30522, width=384, inner=1536, heads=12, layers=6)
SMALL = Sizes(vocab=30000, width=32, inner=64, heads=4, layers=2)


def export(sizes: Sizes) -> Any:
    """`train_step(ids)`. A token's class is its id modulo the number of classes."""
    batch = rf.Dim(name="batch")
    time = rf.Dim(name="time", over=batch, max=sizes.positions)
    vocab, width, inner, heads, positions, classes = (
        rf.Dim(getattr(sizes, name), name=name) for name in ("vocab", "width", "inner", "heads", "positions", "classes")
    )

    class Layer(rf.Module):
        def __init__(self) -> None:
            self.query, self.key, self.value, self.mix = (rf.Linear(width, width) for _ in range(4))
            self.expand = rf.Linear(width, inner)
            self.shrink = rf.Linear(inner, width)
            self.attention_norm, self.output_norm = (rf.LayerNorm(width, eps=1e-5) for _ in range(2))

        def __call__(self, x: rf.Tensor) -> rf.Tensor:
            by_head = [heads, width // heads]
            q, k, v = (rf.split_dims(f(x), axis=width, dims=by_head) for f in (self.query, self.key, self.value))
            attended = rf.dot_attention(q, k, v, key_dim=by_head[1], axis=time)
            x = self.attention_norm(x + self.mix(rf.merge_dims(attended, dims=by_head, out_dim=width)[0]))
            return self.output_norm(x + self.shrink(rf.gelu(self.expand(x))))

    model = rf.Module()
    model.word = rf.Embedding(vocab, width)
    model.position = rf.Embedding(positions, width)
    model.norm = rf.LayerNorm(width, eps=1e-5)
    model.out = rf.Linear(width, classes)
    model.layers = rf.Sequential(Layer() for _ in range(sizes.layers))
    optimizer = rf.optim.AdamW(model, LEARNING_RATE)

    @dimc.export({"ids": dimc.Spec([batch, time], "int32", sparse_dim=vocab)}, model=model, train=True)
    def train_step(ids: rf.Tensor) -> dict[str, rf.Tensor]:
        x = model.word(ids) + model.position(rf.set_sparse_dim(rf.range_over_dim(time), positions))
        logits = model.out(model.layers(model.norm(x)))
        target = rf.set_sparse_dim(ids % classes.size, classes)
        losses = rf.cross_entropy(estimated=logits, target=target, axis=classes, estimated_type="logits")
        optimizer.minimize(loss := rf.reduce_mean(losses, axis=[batch, time]), max_norm=MAX_NORM)
        return {"loss": loss}

    return train_step


def torch_step(sizes: Sizes, threads: int) -> Callable[[Rows], float]:
    """The same step on the padded batch, with PyTorch's fused attention and its fused optimiser."""
    import torch
    from torch.nn import functional

    torch.set_num_threads(threads)
    weights = {name: torch.as_tensor(array).requires_grad_() for name, array in sizes.weights().items()}
    optimizer = torch.optim.AdamW(weights.values(), LEARNING_RATE, fused=True)

    def linear(name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, weights[f"{name}.weight"].T, weights[f"{name}.bias"])

    def norm(name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, [sizes.width], weights[f"{name}.scale"], weights[f"{name}.bias"])

    def step(rows: Rows) -> float:
        ids = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(row).long() for row in rows], batch_first=True)
        ids = ids.to(torch.get_default_device())
        is_token = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        x = norm("norm", functional.embedding(ids, weights["word.weight"]) + weights["position.weight"][: ids.shape[1]])
        for layer in (f"layers.{number}" for number in range(sizes.layers)):
            q, k, v = (
                linear(f"{layer}.{name}", x).unflatten(2, (sizes.heads, -1)).transpose(1, 2)
                for name in ("query", "key", "value")
            )
            attended = functional.scaled_dot_product_attention(q, k, v, is_token[:, None, None])
            x = norm(f"{layer}.attention_norm", x + linear(f"{layer}.mix", attended.transpose(1, 2).flatten(2)))
            hidden = functional.gelu(linear(f"{layer}.expand", x))
            x = norm(f"{layer}.output_norm", x + linear(f"{layer}.shrink", hidden))
        loss = functional.cross_entropy(linear("out", x)[is_token], ids[is_token] % sizes.classes)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
