"""Trains a small CTC model to read generated signals, with the whole training step in one artifact.

    python examples/train_ctc.py --state ctc.safetensors      # stop it and run it again, and it goes on

Each symbol of a sequence is a few noisy frames of its own pattern, with gaps of random length between the symbols.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from rich.progress import Progress

import dimc
import dimc.frontend as rf

BLANK = 0

batch = rf.Dim(name="batch")
time = rf.Dim(name="time", over=batch)
length = rf.Dim(name="length", over=batch)
feat = rf.Dim(16, name="feat")
hidden = rf.Dim(64, name="hidden")
symbols = rf.Dim(11, name="symbols")


class Reader(rf.Module):
    def __init__(self) -> None:
        self.convs = rf.ModuleList(rf.Conv1d(dim, hidden, 5, padding="same") for dim in (feat, hidden))
        self.norm = rf.BatchNorm(hidden)
        self.out = rf.Linear(hidden, symbols)

    def __call__(self, x: rf.Tensor) -> rf.Tensor:
        for conv in self.convs:
            x = rf.relu(conv(x, in_spatial_dim=time, out_spatial_dim=time)[0])
        return self.out(rf.dropout(self.norm(x), 0.1))


model = Reader()
model.steps = rf.Parameter([], "int32")
optimizer = rf.optim.AdamW(model)
signal = dimc.Spec([batch, time, feat], "float32")


@dimc.export({"x": signal, "targets": dimc.Spec([batch, length], "int32", sparse_dim=symbols)}, model=model, train=True)
def train_step(x: rf.Tensor, targets: rf.Tensor) -> dict[str, rf.Tensor]:
    losses = rf.ctc_loss(
        logits=model(x), targets=targets, input_spatial_dim=time, targets_spatial_dim=length, blank_index=BLANK
    )
    loss = rf.reduce_mean(losses, axis=batch)
    model.steps.assign_add(1)
    optimizer.minimize(loss, learning_rate=0.01 / (1 + model.steps / 100), max_norm=5)
    return {"loss": loss}


@dimc.export({"x": signal}, model=model)
def predict(x: rf.Tensor) -> dict[str, rf.Tensor]:
    return {"labels": rf.ctc_greedy_decode(model(x), in_spatial_dim=time, blank_index=BLANK)[0], "steps": model.steps}


def examples(seed: int, count: int) -> dict[str, list[np.ndarray]]:
    patterns = np.random.default_rng(0).normal(size=(symbols.size, feat.size))
    generator = np.random.default_rng([1, seed])
    targets = [generator.integers(1, symbols.size, generator.integers(1, 9)) for _ in range(count)]
    spelt = [np.stack([row, np.full_like(row, BLANK)], 1).ravel() for row in targets]
    frames = [patterns[row.repeat(generator.integers(2, 5, len(row)))] for row in spelt]
    return {"x": [row + generator.normal(0, 0.8, row.shape) for row in frames], "targets": targets}


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a CTC model on generated signals.")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--state", type=Path, help="a file to go on from, and to save to")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        dimc.compile([train_step, predict]).save(Path(folder) / "ctc.vmfb")
        loaded = dimc.load(Path(folder) / "ctc.vmfb")
    if arguments.state and arguments.state.exists():
        dimc.restore_state(loaded, arguments.state)
    first = int(loaded.predict(x=[])["steps"]) + 1
    with Progress() as progress:
        bar = progress.add_task("training", total=arguments.steps, completed=first - 1)
        for step in range(first, arguments.steps + 1):
            loss = loaded.train_step(**examples(step, 32))["loss"]
            progress.update(bar, advance=1, description=f"loss {loss:6.3f}")
            if arguments.state and (step % 100 == 0 or step == arguments.steps):
                dimc.save_state(loaded, arguments.state)
    held_out = examples(0, 500)
    right = map(np.array_equal, loaded.predict(x=held_out["x"]).rows("labels"), held_out["targets"])
    print(f"held-out sequences read without an error: {np.mean(list(right)):.1%}")


if __name__ == "__main__":
    main()
