"""The SmolLM2 example with nucleus sampling. No token ends a row, so that both sides take as many steps."""

import runpy
from pathlib import Path

import dimc
import dimc.frontend as rf

example = runpy.run_path(str(Path(__file__).parents[2] / "examples/smollm.py"))
model = example["model"]
time = example["time"]
load_weights = example["load_weights"]
specs = {
    "prompt": dimc.Spec([example["batch"], time], "int32", sparse_dim=example["vocab"]),
    "max_new_tokens": dimc.Spec([], "int32"),
    "top_p": dimc.Spec([], "float32"),
}


@dimc.export(specs, model=model)
def sample(prompt: rf.Tensor, max_new_tokens: rf.Tensor, top_p: rf.Tensor) -> dict[str, rf.Tensor]:
    state = model.read(*rf.slice(prompt, axis=time, end=-1))
    last = rf.gather(prompt, indices=time.get_size_tensor() - 1, axis=time)
    tokens, _ = rf.search.sample(model.step, first=last, state=state, end=None, max_steps=max_new_tokens, top_p=top_p)
    return {"tokens": tokens}
