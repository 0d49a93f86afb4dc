"""The SmolLM2 example, with a search that no token ends, and with the log-likelihood of a text."""

import runpy
from pathlib import Path

import dimc
import dimc.frontend as rf

example = runpy.run_path(str(Path(__file__).parents[3] / "examples/smollm.py"))
model = example["model"]
time = example["time"]
load_weights = example["load_weights"]
tokens = dimc.Spec([example["batch"], time], "int32", sparse_dim=example["vocab"])


@dimc.export({"prompt": tokens, "steps": dimc.Spec([], "int32")}, model=model)
def generate(prompt: rf.Tensor, steps: rf.Tensor) -> dict[str, rf.Tensor]:
    state = model.read(*rf.slice(prompt, axis=time, end=-1))
    last = rf.gather(prompt, indices=time.get_size_tensor() - 1, axis=time)
    return {"tokens": rf.search.greedy(model.step, first=last, state=state, end=None, max_steps=steps)[0]}


@dimc.export({"text": tokens, "following": tokens}, model=model)
def surprisal(text: rf.Tensor, following: rf.Tensor) -> rf.Tensor:
    x = model.embed_tokens(text)
    for layer in model.layers:
        x, _ = layer(x, time, None)
    logits = rf.matmul(model.norm(x), model.embed_tokens.weight, reduce=example["width"])
    return rf.cross_entropy(estimated=logits, target=following, axis=example["vocab"], estimated_type="logits")
