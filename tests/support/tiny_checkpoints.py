"""Tiny checkpoints of each model family, with what transformers computes from them.

`tools/record_checkpoints.py` writes the recordings. One holds a checkpoint's JSON files, the shapes of its tensors,
and transformers' results for each row alone. The weights and the inputs come from a seed.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RECORDINGS = Path(__file__).parents[1] / "models" / "recordings"
NEW_TOKENS = 7
TOKENS = [np.random.default_rng(length).integers(3, 30, length, np.int32) for length in (11, 2, 6)]
SEGMENTS = [np.int32(np.arange(len(row)) >= len(row) // 2) for row in TOKENS]
AUDIO = [np.random.default_rng(length).normal(0, 0.1, length).astype("float32") for length in (900, 250, 1600)]


def random_tensor(name, shape):
    """A norm's scales have either sign, or else a decoder with tied embeddings would repeat its input."""
    is_scale = len(shape) == 1 and name.endswith("weight")
    deviation = 1 if is_scale else 0.05 if len(shape) == 1 else 0.4
    if name == "shared.weight":  # T5's layers would drown a smaller embedding.
        deviation = 4
    return np.random.default_rng(zlib.crc32(name.encode())).normal(0, deviation, shape).astype("float32")


def recording(name):
    return json.loads((RECORDINGS / f"{name}.json").read_text())


def write_checkpoint(recorded, folder, **options):
    """`options` replace those of its config.json."""
    folder.mkdir(exist_ok=True)
    files = recorded["files"] | {"config.json": recorded["files"]["config.json"] | options}
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
    tensors = {name: random_tensor(name, shape) for name, shape in recorded["shapes"].items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
