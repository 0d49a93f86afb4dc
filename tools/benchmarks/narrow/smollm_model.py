"""The SmolLM2 example, with the log-likelihood of a text."""

import runpy
from pathlib import Path

import dimc
import dimc.frontend as rf

example = runpy.run_path(str(Path(__file__).parents[3] / "examples/smollm.py"))
model = example["model"]
time = example["time"]
load_weights = example["load_weights"]
tokens = dimc.Spec([example["batch"], time], "int32", sparse_dim=example["vocab"])


@dimc.export({"text": tokens, "following": tokens}, model=model)
def surprisal(text: rf.Tensor, following: rf.Tensor) -> rf.Tensor:
    x = model.embed_tokens(text)
    for layer in model.layers:
        x, _ = layer(x, time, None)
    logits = rf.matmul(model.norm(x), model.embed_tokens.weight, reduce=example["width"])
    return rf.cross_entropy(estimated=logits, target=following, axis=example["vocab"], estimated_type="logits")
