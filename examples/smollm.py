"""SmolLM2-135M-Instruct, a language model, with its decoding loop inside the artifact.

    dimc compile examples/smollm.py -o smollm.vmfb
    python examples/smollm.py smollm.vmfb "What is the capital of France?" "Name three fruits."

The weights come from Hugging Face, unless --weights names a folder or file that holds them. They stay in bfloat16.
"""

import argparse
import re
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
rotary = rf.RotaryEncoding(head, base=1e5)


class FeedForward(rf.Module):
    def __init__(self) -> None:
        self.gate_proj, self.up_proj = (rf.Linear(width, inner, with_bias=False) for _ in range(2))
        self.down_proj = rf.Linear(inner, width, with_bias=False)

    def __call__(self, x: rf.Tensor) -> rf.Tensor:
        return self.down_proj(rf.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(rf.Module):
    def __init__(self) -> None:
        self.self_attn = rf.GroupedQueryAttention(width, heads=groups, group=heads, head_dim=head, rotary=rotary)
        self.mlp = FeedForward()
        self.input_layernorm, self.post_attention_layernorm = (rf.RMSNorm(width, eps=1e-5) for _ in range(2))

    def __call__(self, x: rf.Tensor, axis: rf.Dim, cache: rf.State | None) -> tuple[rf.Tensor, rf.State]:
        attended, cache = self.self_attn(self.input_layernorm(x), axis, state=cache)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class SmolLM(rf.Module):
    def __init__(self) -> None:
        self.embed_tokens = rf.Embedding(vocab, width)
        self.norm = rf.RMSNorm(width, eps=1e-5)
        self.layers = rf.ModuleList(Layer() for _ in range(30))

    def read(self, tokens: rf.Tensor, axis: rf.Dim) -> list[rf.State]:
        """The KV caches after a whole sequence."""
        x = self.embed_tokens(tokens)
        caches = []
        for layer in self.layers:
            x, cache = layer(x, axis, None)
            caches.append(cache)
        return caches

    def step(self, token: rf.Tensor, caches: list[rf.State]) -> tuple[rf.Tensor, list[rf.State]]:
        """The logits of the next token, and the KV caches after this one."""
        x = self.embed_tokens(token)
        following = []
        for layer, earlier in zip(self.layers, caches, strict=True):
            x, cache = layer(x, rf.single_step_dim, earlier)
            following.append(cache)
        return rf.matmul(self.norm(x), self.embed_tokens.weight, reduce=width), following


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
    weights = {}
    for name, array in safetensors.numpy.load_file(fetch("model.safetensors", source)).items():
        own = name.removeprefix("model.").replace("norm.weight", "norm.scale").replace("o_proj", "proj")
        weights[re.sub(r"\b([qkv])_proj", r"\1", own)] = array.T if "_proj" in name else array
    return weights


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
