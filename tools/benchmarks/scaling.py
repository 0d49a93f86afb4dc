"""How time and memory grow with the batch, the length and the depth."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

import dimc
import dimc.frontend as rf
from benchmarks.minilm import ours
from benchmarks.options import Options
from benchmarks.timing import median_milliseconds, report_memory, token_rows

batch = rf.Dim(name="batch")
width = rf.Dim(256, name="width")
steps = rf.Dim(name="steps", over=batch)


def stack(options: Options, depth: int) -> Path:
    sizes = {"key_dim_total": width, "value_dim_total": width, "num_heads": 4}
    layers = rf.ModuleList(rf.SelfAttention(width, width, **sizes) for _ in range(depth))

    def forward(x: rf.Tensor) -> rf.Tensor:
        for layer in layers:
            x = rf.normalize(x + layer(x, axis=steps), axis=width)
        return x

    weights = {
        name: np.full([dim.size for dim in each.dims], 0.01, np.float32) for name, each in layers.named_parameters()
    }
    return options.compile(
        dimc.export({"x": dimc.Spec([batch, steps, width], "float32")}, model=layers)(forward), weights=weights
    )


def attend(artifact: Path, length: int) -> Callable[[], object]:
    return partial(dimc.load(artifact).forward, x=[np.ones((length, width.size), np.float32)])


def time(options: Options) -> None:
    model = dimc.load(options.example("minilm"), threads=options.threads)
    small, large = median_milliseconds([ours(model, token_rows([128] * rows)) for rows in (8, 80)], options.rounds or 3)
    print(f"MiniLM: a token of 80x128 takes {large / small / 10:.2f} times as long as one of 8x128")
    one = stack(options, 1)
    report_memory({f"attention over {length}:": partial(attend, one, length) for length in (1024, 2048, 4096, 8192)})
    for depth in (4, 16, 64):
        start = perf_counter()
        stack(options, depth)
        print(f"{depth} layers compile in {perf_counter() - start:.1f} s")
