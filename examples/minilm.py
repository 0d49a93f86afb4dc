"""all-MiniLM-L6-v2, a sentence encoder, as plain model code with no masks.

    dimc compile examples/minilm.py -o minilm.vmfb
    python examples/minilm.py minilm.vmfb "a query" "a sentence" "another one"

The weights come from Hugging Face, unless --weights names a folder or file that holds them.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import safetensors.numpy

import dimc
import dimc.frontend as rf

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"

batch = rf.Dim(name="batch")
time = rf.Dim(name="time", over=batch, max=512)
vocab = rf.Dim(30522, name="vocab")
positions = rf.Dim(512, name="positions")
segments = rf.Dim(2, name="segments")
width = rf.Dim(384, name="width")
inner = rf.Dim(1536, name="hidden")
heads = rf.Dim(12, name="heads")
head = rf.Dim(32, name="head")


class Layer(rf.Module):
    def __init__(self) -> None:
        self.query, self.key, self.value, self.mix = (rf.Linear(width, width) for _ in range(4))
        self.expand = rf.Linear(width, inner)
        self.shrink = rf.Linear(inner, width)
        self.attention_norm = rf.LayerNorm(width, eps=1e-12)
        self.output_norm = rf.LayerNorm(width, eps=1e-12)

    def __call__(self, x: rf.Tensor) -> rf.Tensor:
        q, k, v = (rf.split_dims(f(x), axis=width, dims=[heads, head]) for f in (self.query, self.key, self.value))
        attended = rf.dot_attention(q, k, v, key_dim=head, axis=time)
        attended, _ = rf.merge_dims(attended, dims=[heads, head], out_dim=width)
        x = self.attention_norm(x + self.mix(attended))
        return self.output_norm(x + self.shrink(rf.gelu(self.expand(x))))


class MiniLM(rf.Module):
    def __init__(self) -> None:
        self.word, self.position, self.segment = (rf.Embedding(dim, width) for dim in (vocab, positions, segments))
        self.norm = rf.LayerNorm(width, eps=1e-12)
        self.layers = rf.Sequential(Layer() for _ in range(6))

    def __call__(self, ids: rf.Tensor) -> rf.Tensor:
        position = self.position(rf.set_sparse_dim(rf.range_over_dim(time), positions))
        first_segment = self.segment(rf.zeros([], sparse_dim=segments))
        return self.layers(self.norm(self.word(ids) + first_segment + position))


model = MiniLM()


@dimc.export({"ids": dimc.Spec([batch, time], "int32", sparse_dim=vocab)}, model=model)
def encode(ids: rf.Tensor) -> dict[str, rf.Tensor]:
    hidden = model(ids)
    mean = rf.reduce_mean(hidden, axis=time)
    norm = rf.sqrt(rf.reduce_sum(rf.square(mean), axis=width))
    return {"hidden": hidden.copy_transpose([batch, time, width]), "embedding": mean / rf.maximum(norm, 1e-12)}


def fetch(name: str, source: str | None = None) -> Path:
    """A file of the model: `source` itself, from the folder `source`, or from Hugging Face."""
    if source:
        return Path(source) / name if Path(source).is_dir() else Path(source)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(REPOSITORY, name))


def load_weights(source: str | None) -> dict[str, np.ndarray]:
    """The checkpoint under this model's names. It stores a linear layer's weight as [out, in]."""
    checkpoint = safetensors.numpy.load_file(fetch("model.safetensors", source))
    weights = {
        "word.weight": checkpoint["embeddings.word_embeddings.weight"],
        "position.weight": checkpoint["embeddings.position_embeddings.weight"],
        "segment.weight": checkpoint["embeddings.token_type_embeddings.weight"],
    }
    modules = {"norm": "embeddings.LayerNorm"}
    for number in range(len(model.layers)):
        for ours, theirs in {
            "query": "attention.self.query",
            "key": "attention.self.key",
            "value": "attention.self.value",
            "mix": "attention.output.dense",
            "attention_norm": "attention.output.LayerNorm",
            "expand": "intermediate.dense",
            "shrink": "output.dense",
            "output_norm": "output.LayerNorm",
        }.items():
            modules[f"layers.{number}.{ours}"] = f"encoder.layer.{number}.{theirs}"
    for ours, theirs in modules.items():
        weights[f"{ours}.scale" if ours.endswith("norm") else f"{ours}.weight"] = checkpoint[f"{theirs}.weight"].T
        weights[f"{ours}.bias"] = checkpoint[f"{theirs}.bias"]
    return weights


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Rank sentences by how near their meaning is to a query.")
    parser.add_argument("artifact", help="this file, compiled")
    parser.add_argument("query")
    parser.add_argument("sentences", nargs="+")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_str(json.dumps(json.loads(fetch("tokenizer.json").read_bytes()) | {"padding": None}))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1 on.
    rows = [each.ids for each in tokenizer.encode_batch([arguments.query, *arguments.sentences])]
    query, *sentences = dimc.load(arguments.artifact).encode(ids=rows)["embedding"]
    print(arguments.query)
    for score, sentence in sorted(zip(sentences @ query, arguments.sentences, strict=True), reverse=True):
        print(f"{score:7.3f}  {sentence}")


if __name__ == "__main__":
    main()
