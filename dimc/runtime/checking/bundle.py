"""A folder with an artifact, some calls and what each should give. This is a stored format.

`model.vmfb` is the artifact. Each `call-N.npz` holds the name of a `function`, its arguments as `input.NAME`, and
either its results as `output.NAME` or the message of its `refusal`. The calls are made in order. A build with
rounded operands also has their type there, as `precision`.
"""

import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import FLOAT8, Array
from dimc.runtime.calls.result import with_lengths
from dimc.runtime.checking.array_files import read_npz, write_npz
from dimc.runtime.model import Functions, load

ARTIFACT = "model.vmfb"
# A value may differ by this share of the largest magnitude in its array, or of 1.
_TOLERANCES = {
    "float64": 1e-9,
    "complex128": 1e-9,
    "float32": 2e-4,
    "complex64": 2e-4,
    "float16": 4e-3,
    "bfloat16": 3e-2,
    "int8": 5e-2,
    FLOAT8: 1e-1,
}


@dataclass(frozen=True)
class RecordedCall:
    """A call's inputs, with the answer that the reference gave."""

    function: str
    inputs: Mapping[str, Array]
    answer: Mapping[str, Array] | str
    precision: str = "float32"

    @classmethod
    def made(cls, model: Functions, function: str, inputs: Mapping[str, Array], precision: str = "float32") -> Self:
        """Call the model, and record its outputs or the message of its error."""
        try:
            return cls(function, inputs, with_lengths(model[function](**inputs)), precision)
        except DimcError as error:
            return cls(function, inputs, error.message, precision)

    def __str__(self) -> str:
        return f"{self.function}({', '.join(f'{name}{list(array.shape)}' for name, array in self.inputs.items())})"

    def save(self, folder: Path, number: int) -> None:
        arrays = {"function": np.array(self.function)} | {f"input.{name}": each for name, each in self.inputs.items()}
        if self.precision != "float32":
            arrays["precision"] = np.array(self.precision)
        if isinstance(self.answer, str):
            arrays["refusal"] = np.array(self.answer)
        else:
            arrays |= {f"output.{name}": each for name, each in self.answer.items()}
        write_npz(folder / f"call-{number:05}.npz", arrays, compress=True)

    @classmethod
    def read(cls, path: Path) -> Self:
        arrays = read_npz(path)
        if "function" not in arrays:
            raise DimcError(f"{path} is not a recorded call")
        inputs, outputs = (
            {name.removeprefix(prefix): each for name, each in arrays.items() if name.startswith(prefix)}
            for prefix in ("input.", "output.")
        )
        answer = str(arrays["refusal"]) if "refusal" in arrays else outputs
        return cls(str(arrays["function"]), inputs, answer, str(arrays.get("precision", "float32")))

    def repeated(self, model: Functions) -> Self:
        return self.made(model, self.function, self.inputs, self.precision)

    def fault(self, got: Mapping[str, Array] | str, tolerance: float | None) -> str | None:
        """Say how another answer differs from this one, if it does."""
        wanted = self.answer
        if isinstance(got, str):
            return None if isinstance(wanted, str) else f"it failed: {got}"
        if isinstance(wanted, str):
            return f"it should have been refused: {wanted}"
        if got.keys() != wanted.keys():
            return f"its outputs are {', '.join(got)}, not {', '.join(wanted)}"
        faults = ((name, _difference(got[name], wanted[name], tolerance, self.precision)) for name in wanted)
        return next((f"{name} {fault}" for name, fault in faults if fault), None)


def _difference(got: Array, wanted: Array, tolerance: float | None, precision: str) -> str | None:
    """Describe how a result differs from the recorded one, or return None if it is within the tolerance."""
    if got.shape != wanted.shape:
        return f"has shape {got.shape}, not {wanted.shape}"
    if got.dtype.name in _TOLERANCES:
        if tolerance is None:
            tolerance = _TOLERANCES[got.dtype.name]
            if precision != "float32":  # An operand that differs in its last bit may round the other way.
                tolerance = max(tolerance, _TOLERANCES[precision])
        got, wanted = (each.astype(complex if got.dtype.kind == "c" else float) for each in (got, wanted))
        # Masks such as -1e30 must not hide the errors of the other values.
        scale = np.abs(wanted[np.abs(wanted) < 1e4]).max(initial=1)
        wrong = ~np.isclose(got, wanted, tolerance, tolerance * scale, equal_nan=True)
    else:
        wrong = got != wanted
    if not wrong.any():
        return None
    return f"differs in {wrong.sum()} of {wrong.size} values, such as {got[wrong][0]} for {wanted[wrong][0]}"


def verify(model: Functions, calls: Iterable[RecordedCall], tolerance: float | None = None) -> list[RecordedCall]:
    """Print a line for each call, and raise if any is wrong. Returns the calls as the model answered them."""
    faults = []
    repeats = []
    for call in calls:
        repeats.append(call.repeated(model))
        faults.append(fault := call.fault(repeats[-1].answer, tolerance))
        refused = ", refused as it should be" if isinstance(call.answer, str) else ""
        print(f"WRONG  {call}: {fault}" if fault else f"ok     {call}{refused}", flush=True)
    if wrong := sum(map(bool, faults)):
        raise DimcError(f"{wrong} of {len(faults)} calls differ from the NumPy backend")
    print(f"all {len(faults)} calls agree with the NumPy backend")
    return repeats


def replay(folder: Path, tolerance: float | None = None, **options: Any) -> None:
    """Check a bundle, or each bundle below a folder."""
    if (folder / ARTIFACT).exists():
        if not (calls := sorted(folder.glob("call-*.npz"))):
            raise DimcError(f"{folder} holds no recorded calls")
        verify(load(folder / ARTIFACT, **options), map(RecordedCall.read, calls), tolerance)
        return
    if not (bundles := sorted(path.parent for path in folder.rglob(ARTIFACT))):
        raise DimcError(f"{folder} holds no {ARTIFACT}; make a bundle with dimc check MODEL.py --record {folder}")
    flags = [f"--{name}={value}" for name, value in (options | {"tolerance": tolerance}).items() if value is not None]
    failed = 0
    for bundle in bundles:
        # In a process of its own, since a fault on a GPU spoils every later call.
        command = [sys.executable, "-m", "dimc", "check", *flags, "--", str(bundle)]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        shown = [line for line in finished.stdout.splitlines() if not line.startswith("ok")]
        print(f"{bundle}:", *shown, finished.stderr.strip(), flush=True)
        failed += finished.returncode != 0
    if failed:
        raise DimcError(f"{failed} of {len(bundles)} bundles failed")
    print(f"all {len(bundles)} bundles hold")
