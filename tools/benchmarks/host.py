"""The host's share of a decoding step on CUDA, measured on the simulator with its launches stubbed out."""

import itertools
from time import perf_counter

import cudasim

import dimc
from benchmarks.depth import small_llama
from benchmarks.options import Options
from benchmarks.scheduler import plain_scheduler
from benchmarks.simulated import has_simulator

LAYERS = 32
STEPS = 2000
_REAL_STEPS = 3  # A stubbed step returns what the last real one has left, so that has to decode all rows.


def time(options: Options) -> None:
    if not has_simulator(prints_estimates=False):
        return
    path = options.built(small_llama(options, LAYERS), target="cuda", arch=None, precision="bfloat16")
    model = dimc.load(path)
    for rows in (1, 64):
        with plain_scheduler(model, cache_tokens=rows * 2 * STEPS) as scheduler:
            sampling = {"max_new_tokens": STEPS, "temperature": 1, "top_p": 0.9}
            generations = scheduler._submit_all(([1, 2, row], sampling) for row in range(rows))
            tokens = iter(generations[-1])
            [*itertools.islice(tokens, _REAL_STEPS)]
            with cudasim.stubbed():
                [*itertools.islice(tokens, _REAL_STEPS)]
                steps = scheduler.steps
                start = perf_counter()
                generations[-1].wait()
                seconds = (perf_counter() - start) / (scheduler.steps - steps)
        print(f"a step of {rows} rows and {LAYERS} layers takes the host {1e3 * seconds:.2f} ms", flush=True)
