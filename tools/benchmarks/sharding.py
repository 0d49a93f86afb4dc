"""Two single-threaded ranks under mpiexec beside one, and sharded examples checked against unsharded ones."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from time import sleep

import numpy as np

import dimc
from benchmarks.options import Options
from benchmarks.timing import median_milliseconds, process_kibibytes, token_rows

MESH = "all:2"
LAYOUTS = ["batch:all", "heads:all,hidden:all"]


def launch(*arguments: object) -> None:
    mpiexec = Path(sysconfig.get_path("scripts")) / "mpiexec"
    here = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run([mpiexec, "-n", "2", sys.executable, "-m", __name__, *map(str, arguments)], check=True, env=here)


def check(options: Options) -> None:
    for name, layouts in {"minilm": LAYOUTS, "smollm": ["hidden:all,vocab:all"]}.items():
        for layout in layouts:
            launch("compare", options.example(name), options.example(name, mesh=MESH, layout=layout))


def time(options: Options) -> None:
    for layout in LAYOUTS:
        launch(options.rounds or 7, options.example("minilm"), options.example("minilm", mesh=MESH, layout=layout))


def loaded(path: str) -> tuple[dimc.Model, float]:
    """A model, and the megabytes that loading it took."""

    def resident() -> float:
        return process_kibibytes("VmRSS") * 1024 / 1e6

    before = resident()
    return dimc.load(path, threads=1), resident() - before


def on_each_rank(rounds: str, whole: str, sharded: str) -> None:
    from dimc.runtime.artifact import open_artifact

    _first = dimc.load(sharded, threads=1)  # So that starting MPI does not count as memory.
    (split, its_memory) = loaded(sharded)
    (alone, memory) = loaded(whole)
    manifest = open_artifact(sharded).manifest
    (name,) = alone
    rows = token_rows([128] * 8 if rounds != "compare" else [20, 3, 11])
    inputs = {"ids": rows} if name == "encode" else {"prompt": rows, "max_new_tokens": 24}
    is_first = os.environ["PMI_RANK"] == "0"
    got = split[name](**inputs)
    expected = alone[name](**inputs)
    for output in expected:
        np.testing.assert_allclose(got[output], expected[output], atol=2e-4)
    line = f"{name}, {manifest.layout}: results agree; a rank takes {its_memory:.1f} MB"
    line += f" for {manifest.weight_bytes / 1e6:.1f} MB of weights, and one alone {memory:.1f} MB"
    if rounds != "compare":
        if is_first:
            one, two = median_milliseconds(
                [lambda: alone[name](**inputs), lambda: both(split[name], inputs)], int(rounds)
            )
            line += f"\n8x128 takes {one:.1f} ms on one rank and {two:.1f} ms on two: {one / two:.2f}x"
        follow(split[name], inputs, is_first)
    print(line if is_first else "", end="\n" * is_first)


def both(function: object, inputs: dict[str, object]) -> None:
    from mpi4py import MPI

    MPI.COMM_WORLD.send(True, 1)
    function(**inputs)


def follow(function: object, inputs: dict[str, object], is_first: bool) -> None:
    """The second rank calls when the first says so, and sleeps while that one works alone."""
    from mpi4py import MPI

    if is_first:
        MPI.COMM_WORLD.send(False, 1)
    while not is_first:
        while not MPI.COMM_WORLD.iprobe(0):
            sleep(0.0002)
        if not MPI.COMM_WORLD.recv(source=0):
            return
        function(**inputs)


if __name__ == "__main__":
    on_each_rank(*sys.argv[1:])
