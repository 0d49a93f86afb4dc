"""Hugging Face checkpoints with the shapes of real models, and random weights."""

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from dimc.format.dtypes import numpy_dtype

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Checkpoint:
    """It is timed in each of `precisions` by default, and its weights are exact in the first."""

    config: Mapping[str, Any]
    precisions: Sequence[str]
    normalizes: bool = False

    @property
    def is_encoder(self) -> bool:
        return self.config["model_type"] == "bert"

    @property
    def shapes(self) -> Shapes:
        return (_bert_shapes if self.is_encoder else _llama_shapes)(self.config)

    def shrunk(self) -> Self:
        config = {**self.config, **_sizes(2, 64, 2, 128, 256)}
        if not self.is_encoder:
            config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
        if "rope_scaling" in config:  # So that it changes the angles of a short row.
            config["rope_scaling"] = config["rope_scaling"] | {"original_max_position_embeddings": 32}
        return replace(self, config=config)

    def write(self, folder: Path) -> None:
        """config.json comes last, so a folder that has it is whole."""
        folder.mkdir(exist_ok=True)
        shapes = self.shapes
        with ThreadPoolExecutor(8) as threads:
            tensors = dict(zip(shapes, threads.map(self._random, shapes, shapes.values()), strict=True))
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")
        for name, contents in ((_NORMALIZING if self.normalizes else {}) | {"config.json": self.config}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(contents))

    def _random(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Uniform values, scaled so that each layer matters to the result."""
        deviation = 1 / math.sqrt(shape[1]) if len(shape) == 2 else 0.1
        values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
        values -= 0.5
        values *= deviation * math.sqrt(12)
        if name.lower().endswith("norm.weight"):
            values += 1
        return values.astype(numpy_dtype(self.precisions[0])).astype(numpy_dtype(self.config["dtype"]), copy=False)


def _sizes(layers: int, width: int, heads: int, hidden: int, vocabulary: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": hidden,
        "vocab_size": vocabulary,
    }


def _bert(layers: int, width: int, hidden: int) -> dict[str, Any]:
    options = {"model_type": "bert", "dtype": "float32", "max_position_embeddings": 512, "layer_norm_eps": 1e-12}
    return options | _sizes(layers, width, 12, hidden, 30522)


def _llama(sizes: Mapping[str, int], key_heads: int, is_tied: bool, base: float, factor: float = 1) -> dict[str, Any]:
    """A `factor` stretches a context of 8,192 tokens to 131,072."""
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        **sizes,
        "num_key_value_heads": key_heads,
        "head_dim": sizes["hidden_size"] // sizes["num_attention_heads"],
        "tie_word_embeddings": is_tied,
        "rms_norm_eps": 1e-5,
        "rope_theta": base,
        "max_position_embeddings": 8192,
    }
    if factor == 1:
        return config
    scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 8192
    return config | {"rope_scaling": scaling, "max_position_embeddings": 131072}


def _bert_shapes(config: Mapping[str, Any]) -> Shapes:
    width, hidden = config["hidden_size"], config["intermediate_size"]
    layer: Shapes = {f"attention.{name}": (width, width) for name in ("self.query", "self.key", "self.value")}
    layer |= {"attention.output.dense": (width, width), "attention.output.LayerNorm": (width,)}
    layer |= {"intermediate.dense": (hidden, width), "output.dense": (width, hidden), "output.LayerNorm": (width,)}
    modules = {"embeddings.LayerNorm": (width,)} | _repeated("encoder.layer", layer, config)
    tables = {"word": config["vocab_size"], "position": config["max_position_embeddings"], "token_type": 2}
    return (
        {f"embeddings.{name}_embeddings.weight": (count, width) for name, count in tables.items()}
        | {f"{name}.weight": shape for name, shape in modules.items()}
        | {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    )


def _llama_shapes(config: Mapping[str, Any]) -> Shapes:
    width, hidden = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[name] * config["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    layer: Shapes = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
    layer |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width), "mlp.down_proj": (width, hidden)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    tables = ["model.embed_tokens"] if config["tie_word_embeddings"] else ["model.embed_tokens", "lm_head"]
    modules = dict.fromkeys(tables, (config["vocab_size"], width)) | {"model.norm": (width,)}
    return {f"{name}.weight": shape for name, shape in (modules | _repeated("model.layers", layer, config)).items()}


def _repeated(prefix: str, layer: Shapes, config: Mapping[str, Any]) -> Shapes:
    numbers = range(config["num_hidden_layers"])
    return {f"{prefix}.{number}.{name}": shape for number in numbers for name, shape in layer.items()}


# The files by which sentence-transformers says that an embedding is the mean, scaled to a length of 1.
_NORMALIZING = {
    "modules.json": [
        {"type": f"sentence_transformers.models.{kind}", "path": path}
        for kind, path in [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    ],
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
}
CHECKPOINTS = {
    "minilm": Checkpoint(_bert(6, 384, 1536), ["float16", "float32"], normalizes=True),
    "bert-base": Checkpoint(_bert(12, 768, 3072), ["float16"]),
    "smollm2-135m": Checkpoint(_llama(_sizes(30, 576, 9, 1536, 49152), 3, True, 1e5), ["bfloat16"]),
    "llama-1b": Checkpoint(_llama(_sizes(16, 2048, 32, 8192, 128256), 8, True, 5e5, 32.0), ["bfloat16"]),
    "llama-8b": Checkpoint(_llama(_sizes(32, 4096, 32, 14336, 128256), 8, False, 5e5, 8.0), ["bfloat16"]),
}
