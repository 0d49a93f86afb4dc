"""distilbert-base-uncased. It is measured, but nothing is tuned on it."""

import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download

import dimc
import dimc.frontend as rf

REPOSITORY = "distilbert/distilbert-base-uncased"
batch = rf.Dim(name="batch")
time = rf.Dim(name="time", over=batch, max=512)
vocab = rf.Dim(30522, name="vocab")
positions = rf.Dim(512, name="positions")
width = rf.Dim(768, name="width")
hidden = rf.Dim(3072, name="hidden")
heads = rf.Dim(12, name="heads")


class Layer(rf.Module):
    def __init__(self) -> None:
        self.q_lin, self.k_lin, self.v_lin, self.out_lin = (rf.Linear(width, width) for _ in range(4))
        self.lin1 = rf.Linear(width, hidden)
        self.lin2 = rf.Linear(hidden, width)
        self.sa_layer_norm, self.output_layer_norm = (rf.LayerNorm(width, eps=1e-12) for _ in range(2))

    def __call__(self, x: rf.Tensor) -> rf.Tensor:
        by_head = [heads, width // heads]
        q, k, v = (rf.split_dims(f(x), axis=width, dims=by_head) for f in (self.q_lin, self.k_lin, self.v_lin))
        attended, _ = rf.merge_dims(
            rf.dot_attention(q, k, v, key_dim=by_head[1], axis=time), dims=by_head, out_dim=width
        )
        x = self.sa_layer_norm(x + self.out_lin(attended))
        return self.output_layer_norm(x + self.lin2(rf.gelu(self.lin1(x))))


model = rf.Module()
model.word_embeddings = rf.Embedding(vocab, width)
model.position_embeddings = rf.Embedding(positions, width)
model.LayerNorm = rf.LayerNorm(width, eps=1e-12)
model.layer = rf.Sequential(Layer() for _ in range(6))


@dimc.export({"ids": dimc.Spec([batch, time], "int32", sparse_dim=vocab)}, model=model)
def encode(ids: rf.Tensor) -> dict[str, rf.Tensor]:
    x = model.word_embeddings(ids) + model.position_embeddings(rf.set_sparse_dim(rf.range_over_dim(time), positions))
    hidden = model.layer(model.LayerNorm(x))
    mean = rf.reduce_mean(hidden, axis=time)
    return {
        "hidden": hidden.copy_transpose([batch, time, width]),
        "embedding": mean * rf.rsqrt(rf.reduce_sum(mean * mean, axis=width)),
    }


def load_weights(_: str | None) -> dict[str, np.ndarray]:
    weights = {}
    for name, array in safetensors.numpy.load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        top, *path, kind = (
            part for part in name.split(".") if part not in ("embeddings", "transformer", "attention", "ffn")
        )
        if top == "distilbert":
            kind = "scale" if kind == "weight" and array.ndim == 1 else kind
            weights[".".join([*path, kind])] = array.T if "lin" in path[-1] else array
    return weights
