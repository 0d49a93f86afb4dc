"""Ranks the kernels of the library's test programs and of the examples by their estimate over what they need.

Each function runs on the simulated CUDA device with random arguments, on some rows and on ten times as many. Nothing
here is a measurement of time.
"""

import importlib
import runpy
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cudasim.estimate import Event, launch_us, needed_us

import dimc
from benchmarks.options import EXAMPLES, Options
from benchmarks.simulated import has_simulator, print_header, recorded
from benchmarks.workloads.workload import random_weights
from dimc.format.dtypes import INTEGERS, numpy_dtype

ROOT = EXAMPLES.parent
ROWS = (8, 80)
LONGEST = 200
_SMALL_INTEGERS = 4  # An integer without a sparse dim may be a count of steps.
# With the length of their longest row. The others search for minutes, as the workloads of `simulated` do.
_EXAMPLES = {"examples/conformer.py": 16000, "examples/minilm.py": LONGEST, "examples/train_ctc.py": LONGEST}


@dataclass(frozen=True)
class Ranked:
    """A kernel's costliest launch on the many rows, and on the few if it ran there."""

    function: str
    many: Event
    few: Event | None

    @property
    def excess(self) -> float:
        return launch_us(self.many) / needed_us(self.many)

    def __str__(self) -> str:
        growth = f"{self.many['longest_warp'] / self.few['longest_warp']:.1f}" if self.few else "-"
        figures = f"{launch_us(self.many):.0f} | {needed_us(self.many):.1f} | {self.excess:.1f} | {growth}"
        return f"| {self.function} | {self.many['kernel']} | {figures} |"


def _programs(source: str) -> Iterator[tuple[Sequence[Any], Mapping[str, np.ndarray] | None]]:
    """The exports of each of a file's artifacts, and their weights. Training starts from initial values."""
    if source.startswith("examples"):
        names = runpy.run_path(str(ROOT / source))
        exports = {each: None for each in names.values() if hasattr(each, "specs")}
        yield [*exports], None if any(each.train for each in exports) else random_weights(names["model"])
        return
    module = importlib.import_module(source.removesuffix(".py").replace("/", "."))
    suites = [each.suite if type(each).__name__ == "Table" else each for each in vars(module).values()]
    yield from ((each.exports, each.weights) for each in dict.fromkeys(filter(_is_suite, suites)))


def _is_suite(candidate: object) -> bool:
    return type(candidate).__name__ == "Suite"


def arguments(export: Any, rows: int, longest: int) -> dict[str, np.ndarray]:
    """An input's first dim counts the rows. Those of a ragged dim are between half full and full."""
    generator = np.random.default_rng(0)
    outer = {spec.dims[0] for spec in export.specs.values() if spec.dims}

    def size(dim: Any) -> int:
        return dim.size if dim.is_static() else min(rows if dim in outer else longest, dim.max or sys.maxsize)

    given = {}
    for name, spec in export.specs.items():
        shape = [*map(size, spec.dims)]
        bound = spec.sparse_dim.dimension if spec.sparse_dim else None
        if spec.dtype in (*INTEGERS, "bool"):
            values = generator.integers(0, 2 if spec.dtype == "bool" else bound or _SMALL_INTEGERS, shape)
        else:
            values = generator.standard_normal(shape)
        given[name] = np.asarray(values).astype(numpy_dtype(spec.dtype))
    for dim in export.ragged_dims:
        given[dim.name] = generator.integers(size(dim) // 2, size(dim) + 1, [*map(size, dim.over)])
    return given


def costliest_launches(model: dimc.Model, export: Any, rows: int, longest: int) -> dict[str, Event]:
    log = recorded(lambda: dict(model[export.name](**arguments(export, rows, longest))))
    return {launch["kernel"]: launch for launch in sorted(log.launches, key=launch_us)}


def _ranked(source: str, folder: Path) -> Iterator[Ranked]:
    for exports, weights in _programs(source):
        dimc.compile(exports, target="cuda", weights=weights).save(path := folder / "cliffs.vmfb")
        model = dimc.load(path)
        for export in exports:
            function = f"{Path(source).stem}.{export.name}"
            try:
                few, many = (costliest_launches(model, export, rows, _EXAMPLES.get(source, LONGEST)) for rows in ROWS)
            except dimc.DimcError as error:
                print(f"left out, since it refuses random arguments: {function}: {error}", flush=True)
                continue
            yield from (Ranked(function, launch, few.get(name)) for name, launch in many.items())


def time(options: Options) -> None:
    if not has_simulator():
        return
    sys.path.append(str(ROOT))
    tests = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("tests/frontend/**/test_*.py"))
    ranked = [each for source in options.sources or [*tests, *_EXAMPLES] for each in _ranked(source, options.folder)]
    print(f"Of {len(ranked)} kernels on {ROWS[1]} rows. The growth is that of the longest thread, from {ROWS[0]} rows.")
    print_header("function", "kernel", "estimated µs", "needed µs", "ratio", "growth")
    for each in sorted(ranked, key=lambda each: -each.excess)[: options.kernels or 20]:
        print(each)
