"""SmolLM2-135M-Instruct, a language model, with its decoding loop inside the artifact.

    dimc compile examples/smollm.py -o smollm.vmfb
    python examples/smollm.py smollm.vmfb "What is the capital of France?" "Name three fruits."

The weights come from Hugging Face, unless --weights names a folder or file that holds them. They stay in bfloat16.
"""

import argparse
from pathlib import Path

import numpy as np
import safetensors.numpy

import dimc
import dimc.frontend as rf

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = 2
CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)

batch = rf.Dim(name="batch")
time = rf.Dim(name="time", over=batch, max=8192)
vocab = rf.Dim(49152, name="vocab")
width = rf.Dim(576, name="width")
inner = rf.Dim(1536, name="hidden")
# Each group of three query heads shares one head of keys and values.
groups = rf.Dim(3, name="groups")
heads = rf.Dim(3, name="heads")
head = rf.Dim(64, name="head")
halves = rf.Dim(2, name="halves")
pairs = rf.Dim(32, name="pairs")


def rotated(x: rf.Tensor, position: rf.Tensor) -> rf.Tensor:
    """The rotary encoding, which pairs each feature in a head's first half with its counterpart in the second."""
    rates = rf.convert_to_tensor(np.outer([-1, 1], 1e5 ** -(np.arange(32) / 32)), dims=[halves, pairs], dtype="float32")
    angles = rf.combine_bc(rf.cast(position, "float32"), "mul", rates)
    x = rf.split_dims(x, axis=head, dims=[halves, pairs])
    x = x * rf.cos(angles) + rf.reverse_sequence(x, axis=halves) * rf.sin(angles)
    return rf.merge_dims(x, dims=[halves, pairs], out_dim=head)[0]


class Attention(rf.Module):
    def __init__(self) -> None:
        self.q_proj, self.o_proj = (rf.Linear(width, width, with_bias=False) for _ in range(2))
        self.k_proj, self.v_proj = (rf.Linear(width, groups * head, with_bias=False) for _ in range(2))

    def __call__(self, x: rf.Tensor, cache: rf.State | None, axis: rf.Dim) -> tuple[rf.Tensor, rf.State]:
        """Without a cache, `x` is a whole sequence along `axis`. With one, it is the frame that follows `axis`."""
        position = axis.get_size_tensor() if cache else rf.range_over_dim(axis)
        q = rotated(rf.split_dims(self.q_proj(x), axis=width, dims=[groups, heads, head]), position)
        k, v = (rf.split_dims(f(x), axis=groups * head, dims=[groups, head]) for f in (self.k_proj, self.v_proj))
        k = rotated(k, position)
        if cache:
            (k, _), (v, axis) = (
                rf.cum_concat_step(new, prev_accum=old, axis=axis) for old, new in ((cache.k, k), (cache.v, v))
            )
        out = rf.dot_attention(q, k, v, key_dim=head, axis=axis, causal_query_spatial_dim=None if cache else axis)
        return self.o_proj(rf.merge_dims(out, dims=[groups, heads, head], out_dim=width)[0]), rf.State(k=k, v=v)


class FeedForward(rf.Module):
    def __init__(self) -> None:
        self.gate_proj, self.up_proj = (rf.Linear(width, inner, with_bias=False) for _ in range(2))
        self.down_proj = rf.Linear(inner, width, with_bias=False)

    def __call__(self, x: rf.Tensor) -> rf.Tensor:
        return self.down_proj(rf.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(rf.Module):
    def __init__(self) -> None:
        self.self_attn = Attention()
        self.mlp = FeedForward()
        self.input_layernorm, self.post_attention_layernorm = (rf.RMSNorm(width, eps=1e-5) for _ in range(2))

    def __call__(self, x: rf.Tensor, cache: rf.State | None, axis: rf.Dim) -> tuple[rf.Tensor, rf.State]:
        attended, cache = self.self_attn(self.input_layernorm(x), cache, axis)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class SmolLM(rf.Module):
    def __init__(self) -> None:
        self.embed_tokens = rf.Embedding(vocab, width)
        self.norm = rf.RMSNorm(width, eps=1e-5)
        self.layers = rf.ModuleList(Layer() for _ in range(30))

    def read(self, tokens: rf.Tensor, axis: rf.Dim) -> rf.State:
        """The state after a whole sequence."""
        x = self.embed_tokens(tokens)
        caches = []
        for layer in self.layers:
            x, cache = layer(x, None, axis)
            caches.append(cache)
        return rf.State(caches=caches, history=axis)

    def step(self, token: rf.Tensor, state: rf.State) -> tuple[rf.Tensor, rf.State]:
        """The logits of the next token, and the state after this one."""
        x = self.embed_tokens(token)
        caches = []
        for layer, earlier in zip(self.layers, state.caches, strict=True):
            x, cache = layer(x, earlier, state.history)
            caches.append(cache)
        logits = rf.matmul(self.norm(x), self.embed_tokens.weight, reduce=width)
        return logits, rf.State(caches=caches, history=state.history + 1)


model = SmolLM()


@dimc.export(
    {"prompt": dimc.Spec([batch, time], "int32", sparse_dim=vocab), "max_new_tokens": dimc.Spec([], "int32")},
    model=model,
)
def generate(prompt: rf.Tensor, max_new_tokens: rf.Tensor) -> dict[str, rf.Tensor]:
    """Each row's new tokens, up to and with the end token."""
    rf.assert_(time.get_size_tensor() > 0, "a prompt needs at least one token")
    state = model.read(*rf.slice(prompt, axis=time, end=-1))
    last = rf.gather(prompt, indices=time.get_size_tensor() - 1, axis=time)
    tokens, _ = rf.search.greedy(model.step, first=last, state=state, end=END, max_steps=max_new_tokens, keep_end=True)
    return {"tokens": tokens}


def fetch(name: str, source: str | None = None) -> Path:
    """A file of the model: `source` itself, from the folder `source`, or from Hugging Face."""
    if source:
        return Path(source) / name if Path(source).is_dir() else Path(source)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(REPOSITORY, name))


def load_weights(source: str | None) -> dict[str, np.ndarray]:
    """The checkpoint under this model's names. It stores a linear layer's weight as [out, in]."""
    checkpoint = safetensors.numpy.load_file(fetch("model.safetensors", source))
    return {
        name.removeprefix("model.").replace("norm.weight", "norm.scale"): array.T if "_proj" in name else array
        for name, array in checkpoint.items()
    }


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Answer questions, all in one batch.")
    parser.add_argument("artifact", help="this file, compiled")
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--max-new-tokens", type=int, default=100)
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(fetch("tokenizer.json")))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1 on.
    prompts = [tokenizer.encode(CHAT.format(question)).ids for question in arguments.questions]
    result = dimc.load(arguments.artifact).generate(prompt=prompts, max_new_tokens=arguments.max_new_tokens)
    for question, tokens in zip(arguments.questions, result.rows("tokens"), strict=True):
        print(f"{question}\n  {tokenizer.decode(tokens.tolist())}")


if __name__ == "__main__":
    main()
