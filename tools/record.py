"""Records the test programs as bundles, which `dimc check FOLDER` replays on a machine with only the runtime.

    python tools/record.py --target=cuda FOLDER                     # the library's tests, and random programs
    python tools/record.py --target=cuda FOLDER script.py ARGUMENTS # whatever a script compiles and calls

What the programs compile for the CPU is compiled for the target instead, and the NumPy backend answers their calls. So
their own checks vouch for the answers.
"""

import argparse
import itertools
import runpy
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import dimc
from dimc.frontend.exports.declaration import Export
from dimc.runtime.calls.inputs import prepare_arguments
from dimc.runtime.calls.result import with_lengths
from dimc.runtime.checking.bundle import ARTIFACT, RecordedCall

ROOT = Path(__file__).parent.parent
_NAMES = "control elementwise indexing layers networks ragged recurrence search sequences shape signals"
TESTS = [
    str(path.relative_to(ROOT)) for name in _NAMES.split() for path in ROOT.glob(f"tests/frontend/**/test_{name}.py")
]
TESTS += ["tests/targets/test_targets.py::test_random_programs_on_the_cpu"]
LARGEST_CALL = 2**18


class Recording:
    """Stands in for an artifact, and for the model that is loaded from it."""

    def __init__(self, folder: Path | None, model: Any, precision: str) -> None:
        self.precision = precision
        self.folder = folder
        self.model = model
        self.numbers = itertools.count()

    def save(self, path: Path) -> None:
        Path(path).write_text(str(id(self)))

    def __getitem__(self, name: str) -> Any:
        def call(**given: Any) -> dimc.Result:
            signature = self.model[name]._signature
            arguments = zip(signature.arguments, prepare_arguments(signature, given), strict=True)
            inputs = {tensor.name: np.asarray(array) for tensor, array in arguments}
            try:
                result = self.model[name](**inputs)
            except dimc.DimcError as error:
                self.note(RecordedCall(name, inputs, error.message, self.precision), signature.writes_state)
                raise
            self.note(RecordedCall(name, inputs, with_lengths(result), self.precision), signature.writes_state)
            return result

        return call

    __getattr__ = __getitem__

    def note(self, call: RecordedCall, is_needed: bool) -> None:
        arrays = [*call.inputs.values(), *(() if isinstance(call.answer, str) else call.answer.values())]
        if self.folder and (is_needed or sum(array.nbytes for array in arrays) <= LARGEST_CALL):
            call.save(self.folder, next(self.numbers))


def record_into(folder: Path, target: str, arch: str | None) -> None:
    real_compile = dimc.compile
    recordings = {}

    def compile(exports: Any, **options: Any) -> Recording:
        own: Path | None = folder / f"{len(recordings):03}"
        try:
            # The tests turn warnings into errors, and an --arch may bring one.
            with warnings.catch_warnings(action="default", category=UserWarning):
                artifact = real_compile(exports, **options | {"target": target, "arch": arch})
            own.mkdir(parents=True)
            artifact.save(own / ARTIFACT)
        except dimc.DimcError as error:
            print(f"left out, since it does not compile for {target}: {error}", file=sys.__stderr__)
            own = None
        precision = options.get("precision", "float32")
        listed = [exports] if isinstance(exports, Export) else exports
        model = dimc.interpret(listed, weights=options.get("weights"), precision=precision)
        recording = Recording(own, model, precision)
        return recordings.setdefault(str(id(recording)), recording)

    dimc.compile = compile
    dimc.load = lambda path, **_: recordings[Path(path).read_text()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", required=True, choices=["cpu", "cuda", "vulkan", "xla"])
    parser.add_argument("--arch")
    parser.add_argument("--test", action="append", help="a test file to record in place of the usual ones")
    parser.add_argument("folder", type=Path)
    parser.add_argument("script", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if given.folder.exists():
        parser.error(f"{given.folder} exists already")
    record_into(given.folder.resolve(), given.target, given.arch)
    try:
        if given.script:
            sys.argv = given.script
            sys.path[0] = str(Path(given.script[0]).parent)
            runpy.run_path(given.script[0], run_name="__main__")
        else:
            sys.exit(pytest.main(["-q", "-k", "cpu", *(str(ROOT / test) for test in given.test or TESTS)]))
    finally:
        for artifact in given.folder.glob(f"*/{ARTIFACT}"):
            if not any(artifact.parent.glob("call-*")):
                artifact.unlink()
        size = sum(path.stat().st_size for path in given.folder.rglob("*.*"))
        print(f"{given.folder} holds {len([*given.folder.glob('*/call-*')])} calls in {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
