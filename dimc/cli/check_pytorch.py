"""`dimc check` for a program of PyTorch, which is its own reference."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.format.manifest import Signature
from dimc.pytorch.program import read_program
from dimc.pytorch.reference import answer_alone
from dimc.runtime.checking.bundle import RecordedCall


def compare_rows(
    path: Path,
    function: Any,
    signature: Signature,
    batches: Iterable[Mapping[str, Array]],
    precision: str,
    tolerance: float | None,
) -> None:
    """Call the function on the rows of each batch that PyTorch takes, and compare each with PyTorch's result."""
    program = read_program(path)
    module = program.module()
    count = 0
    for batch in batches:
        rows = [_row(signature, batch, at) for at in range(len(batch[signature.inputs[0].name]))]
        taken = [(row, answer) for row in rows if (answer := answer_alone(program, module, row)) is not None]
        if not taken:
            continue
        result = function(**{name: [row[name] for row, _ in taken] for name in rows[0]})
        outputs = {name: result.rows(name) for name in taken[0][1]}
        for at, (row, answer) in enumerate(taken):
            got = {name: np.asarray(each[at]) for name, each in outputs.items()}
            wanted = {name: np.asarray(each).astype(got[name].dtype) for name, each in answer.items()}
            call = RecordedCall(signature.name, row, wanted, precision)
            if fault := call.fault(got, tolerance):
                raise DimcError(f"{call} differs from PyTorch: {fault}")
        count += len(taken)
    if not count:
        raise DimcError("PyTorch refuses every random row, so nothing was compared with it; try --size")
    print(f"{count} rows agree with PyTorch")


def _row(signature: Signature, batch: Mapping[str, Array], at: int) -> dict[str, Array]:
    """One row of each input, without its padding."""
    lengths = {index: batch[signature.dims[index].name][at] for index in signature.input_lengths}
    return {
        each.name: batch[each.name][at][(*(slice(lengths.get(dim)) for dim in each.dims[1:]), ...)]
        for each in signature.inputs
    }
