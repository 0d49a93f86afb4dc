"""A Llama checkpoint in llama.cpp, through its C interface. Build llama-cpp-python from source, for this CPU."""

import ctypes
import json
from collections.abc import Sequence
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download

PEER = f"llama.cpp (llama-cpp-python {llama_cpp.__version__})"
_MOST_ROWS = 8
_MOST_TOKENS = 512  # In one call.

Rows = Sequence[Sequence[int]]

_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_SILENCE, None)
llama_cpp.llama_backend_init()


def converted(repository: str, kind: str, folder: Path) -> Path:
    """A GGUF file without a tokenizer. llama.cpp quantises it itself, and so chooses each tensor's type."""
    if (path := folder / f"{Path(repository).name}-{kind}.gguf").exists():
        return path
    if kind == "BF16":
        _write_bfloat16(repository, path)
        return path
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(converted(repository, "BF16", folder)), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise to {kind}")
    return path


def _write_bfloat16(repository: str, path: Path) -> None:
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())
    head = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in safetensors.numpy.load_file(hf_hub_download(repository, "model.safetensors")).items():
        own = names.get_name(name, try_suffixes=[".weight"])
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and the checkpoint a head's halves.
            tensor = tensor.reshape(-1, 2, head // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        if tensor.ndim == 1:
            writer.add_tensor(own, tensor.astype(np.float32))
        else:
            writer.add_tensor(own, tensor.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Llama:
    def __init__(self, path: Path, threads: int, has_flash_attention: bool) -> None:
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = _MOST_ROWS * 2 * _MOST_TOKENS
        options.n_seq_max = _MOST_ROWS
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(has_flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch = llama_cpp.llama_batch_init(_MOST_TOKENS, 0, 1)

    def _logits(self, rows: Rows, starts: Sequence[int], of_all: bool = False) -> np.ndarray:
        """After each row's last token, or after all."""
        batch = self._batch
        batch.n_tokens = at = 0
        for number, (row, start) in enumerate(zip(rows, starts, strict=True)):
            for position, token in enumerate(row):
                batch.token[at] = token
                batch.pos[at] = start + position
                batch.n_seq_id[at] = 1
                batch.seq_id[at][0] = number
                batch.logits[at] = of_all or position == len(row) - 1
                at += 1
        batch.n_tokens = at
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode a batch")
        shape = (at if of_all else len(rows), self._vocab)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)

    def _forget(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def generate(self, prompts: Rows, steps: int) -> np.ndarray:
        self._forget()
        tokens = [self._logits(prompts, [0] * len(prompts)).argmax(1)]
        for step in range(steps - 1):
            tokens.append(self._logits(tokens[-1][:, None].tolist(), [len(each) + step for each in prompts]).argmax(1))
        return np.stack(tokens, 1)

    def surprisal(self, text: Sequence[int]) -> np.ndarray:
        self._forget()
        logits = self._logits([text[:-1]], [0], of_all=True)
        shifted = logits - logits.max(1, keepdims=True)
        return np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(shifted)), text[1:]]
