"""Checks GPU builds on a machine that has no compiler.

    python tools/replay.py record FOLDER -m pytest tests/frontend -k cpu      # here: any script or module
    python tools/replay.py check FOLDER                                       # there: needs only the runtime

While recording, whatever the program compiles for the CPU is compiled for the GPU targets instead, and the NumPy
backend answers its calls. So the program's own checks vouch for the answers, which `check` then asks of the GPU.
The calls are pickled: check only folders that you recorded.
"""

import argparse
import lzma
import pickle
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import dimc
from dimc.runtime.result import with_lengths

TOLERANCES = {"float64": 1e-9, "float32": 2e-4, "complex64": 2e-4, "float16": 4e-3, "bfloat16": 3e-2}
SECONDS_PER_ARTIFACT = 120

Answer = Mapping[str, np.ndarray] | dimc.DimcError


class Recording:
    """Stands in for an artifact, and for the model that is loaded from it."""

    def __init__(self, folder: Path, model: Any) -> None:
        self.folder, self.model = folder, model

    def save(self, path: Path) -> None:
        Path(path).write_text(str(self.folder))

    def __getitem__(self, name: str) -> Any:
        def call(**inputs: Any) -> dimc.Result:
            try:
                result = self.model[name](**inputs)
            except dimc.DimcError as error:
                self.note(name, inputs, dimc.DimcError(str(error)))
                raise
            self.note(name, inputs, with_lengths(result))
            return result

        return call

    __getattr__ = __getitem__

    def note(self, name: str, inputs: Mapping[str, Any], answer: Answer) -> None:
        with lzma.open(self.folder / "calls.xz", "ab", preset=0) as file:
            pickle.dump((name, inputs, answer), file)


def record(folder: Path, targets: Sequence[str], command: Sequence[str]) -> None:
    from dimc.frontend.export import Export

    real_compile, recordings = dimc.compile, {}
    folder.mkdir(parents=True, exist_ok=True)

    def compile(exports: Any, *, weights: Any = None, **_: Any) -> Recording:
        own = Path(tempfile.mkdtemp(dir=folder))
        for target in targets:
            try:
                real_compile(exports, target=target, weights=weights).save(own / "plain.vmfb")
            except dimc.DimcError as error:
                print(f"{own.name} does not compile for {target}: {error}", file=sys.__stderr__)
                continue
            (own / f"{target}.vmfb.xz").write_bytes(lzma.compress((own / "plain.vmfb").read_bytes(), preset=1))
            (own / "plain.vmfb").unlink()
        model = dimc.interpret([exports] if isinstance(exports, Export) else exports, weights=weights)
        return recordings.setdefault(str(own), Recording(own, model))

    dimc.compile, dimc.load = compile, lambda path, **_: recordings[Path(path).read_text()]
    if command[0] == "-m":
        sys.argv = list(command[1:])
        runpy.run_module(command[1], run_name="__main__")
    else:
        sys.argv, sys.path[0] = list(command), str(Path(command[0]).parent)
        runpy.run_path(command[0], run_name="__main__")


def difference(got: Answer, expected: Answer) -> str | None:
    if isinstance(got, dimc.DimcError) or isinstance(expected, dimc.DimcError):
        return None if type(got) is type(expected) else f"gave {str(got)[:300]}, not {str(expected)[:100]}"
    for name, want in expected.items():
        if got[name].shape != want.shape:
            return f"{name} has shape {got[name].shape}, not {want.shape}"
        tolerance, wide = TOLERANCES.get(want.dtype.name, 0), np.complex128 if want.dtype.name in TOLERANCES else None
        wrong = ~np.isclose(np.asarray(got[name], wide), np.asarray(want, wide), tolerance, tolerance, equal_nan=True)
        if wrong.any():
            return f"{name} differs in {wrong.sum()} of {wrong.size}: {got[name][wrong][:3]}, not {want[wrong][:3]}"
    return None


def replay(artifact: Path) -> None:
    with tempfile.NamedTemporaryFile() as plain:
        Path(plain.name).write_bytes(lzma.decompress(artifact.read_bytes()))
        model, faults = dimc.load(plain.name), {}
    with lzma.open(artifact.with_name("calls.xz")) as calls:
        while calls.peek(1):
            name, inputs, expected = pickle.load(calls)
            try:
                got: Answer = with_lengths(model[name](**inputs))
            except dimc.DimcError as error:
                got = error
            if fault := difference(got, expected):
                faults.setdefault(name, f"{name}: {fault}")
    sys.exit("\n".join(faults.values()) or None)


def check(folder: Path, target: str, jobs: int) -> bool:
    def holds(artifact: Path) -> bool:
        """In a process of its own, since a fault on a GPU spoils every later call."""
        command = ["timeout", str(SECONDS_PER_ARTIFACT), sys.executable, __file__, "replay", str(artifact)]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        if finished.returncode:
            print(f"{artifact} ended with status {finished.returncode}\n{finished.stderr[-2000:]}", flush=True)
        return not finished.returncode

    artifacts = [each for each in sorted(folder.rglob(f"{target}.vmfb.xz")) if each.with_name("calls.xz").exists()]
    with ThreadPoolExecutor(jobs) as pool:
        held = sum(pool.map(holds, artifacts))
    print(f"{held} of {len(artifacts)} artifacts in {folder} hold on {target}", flush=True)
    return 0 < held == len(artifacts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--targets", default="cuda,vulkan", type=lambda text: text.split(","))
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("action", choices=["record", "check", "replay"], help="replay checks one .vmfb.xz")
    parser.add_argument("path", type=Path)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if arguments.action == "record":
        record(arguments.path, arguments.targets, arguments.command)
    elif arguments.action == "replay":
        replay(arguments.path)
    else:
        sys.exit(not all(check(arguments.path, target, arguments.jobs) for target in arguments.targets))


if __name__ == "__main__":
    main()
