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
ENDED = [np.int32([*row[:-1], 2]) for row in TOKENS[:2]] + [np.int32([7, 2, 9, 2, 5, 6])]  # BART's end token is 2.
LANGUAGES = [38, 39, 38]
# Beams, with options of generation_config.json. Hypotheses end at many lengths in these prompts.
BEAM_TOKENS = 12
PROMPTS = [np.random.default_rng(seed).integers(3, 30, 2 + seed % 7, np.int32) for seed in range(16)]
BEAMS = {
    "usual": {},
    "early": {"early_stopping": True, "length_penalty": 2.0},
    "late": {"early_stopping": "never"},
    "short": {"length_penalty": 0.0},
}
SEGMENTS = [np.int32(np.arange(len(row)) >= len(row) // 2) for row in TOKENS]
PREVIOUS = [29, 5, 9]
ALIGNED = [[31, 32, 35, 36, 4, 7], [31, 33, 35, 36], [31, 33, 34, 36, 9, 9, 3]]
AUDIO = [np.random.default_rng(length).normal(0, 0.1, length).astype("float32") for length in (900, 250, 1600)]
# Noise whose loudness changes. The second has 16 whole hops, and the subsampling divides that.
LONGER_AUDIO = [
    np.float32(np.random.default_rng(length).normal(0, 0.1, length) * np.sin(np.arange(length) / 700))
    for length in (15000, 2600, 7777)
]
WORDS = [f"w{number}" for number in range(40)]
TEMPLATE = "{% for m in messages %}{{ raise_exception('no tools') if m.role == 'tool' }}{{ m.content }} {% endfor %}"


def random_tensor(name, shape):
    """A norm's scales have either sign, or else a decoder with tied embeddings would repeat its input."""
    is_scale = len(shape) == 1 and name.endswith("weight")
    deviation = 1 if is_scale else 0.05 if len(shape) == 1 else 0.4
    if name in ("shared.weight", "decoder.embedding.weight"):  # T5 and a transducer would drown a smaller embedding.
        deviation = 4
    if name.startswith("decoder.decoder_projector"):
        deviation *= 4
    tensor = np.random.default_rng(zlib.crc32(name.encode())).normal(0, deviation, shape).astype("float32")
    return np.exp(10 * tensor) if name.endswith("running_var") else np.asarray(tensor)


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


def write_adapter(recorded, folder, **options):
    """The folder of a LoRA adapter, beside that of its base. `options` replace those of its adapter_config.json."""
    base = write_checkpoint(recording(recorded["base"]), folder / "base")
    (folder := folder / "adapter").mkdir()
    config = recorded["config"] | {"base_model_name_or_path": str(base)} | options
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {name: random_tensor(name, shape) for name, shape in recorded["shapes"].items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def text_of(tokens):
    return " ".join(WORDS[token] for token in tokens)


def write_chat_checkpoint(folder, name="gpt2", **options):
    """A language model whose word `wN` is the token N, and whose chat template joins the messages."""
    write_checkpoint(recording(name), folder, **options)
    words = {"type": "WordLevel", "vocab": {word: number for number, word in enumerate(WORDS)}, "unk_token": "w0"}
    (folder / "tokenizer.json").write_text(json.dumps({"model": words, "pre_tokenizer": {"type": "WhitespaceSplit"}}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def random_llama(folder, layers, window=None, **options):
    """A checkpoint whose heads fill a GPU's tile. With a `window` it is a Mistral. `options` join its config.json."""
    config = {"model_type": "mistral", "sliding_window": window} if window else {"model_type": "llama"}
    config |= {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"num_hidden_layers": layers, "vocab_size": 40, "max_position_embeddings": 512}
    shapes = {"model.embed_tokens": (40, 64), "lm_head": (40, 64), "model.norm": (64,)}
    own = {"self_attn.k_proj": (32, 64), "self_attn.v_proj": (32, 64)}
    own |= dict.fromkeys(
        ["self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"], (64, 64)
    )
    own |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (64,))
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(layers) for name, shape in own.items()}
    tensors = {f"{name}.weight": shape for name, shape in shapes.items()}
    return write_checkpoint({"files": {"config.json": config}, "shapes": tensors}, folder, **options)
