"""`dimc.interpret`: runs a model's Python on every call, with NumPy values."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dimc.driver.signatures import signature_of
from dimc.driver.source import Exports, Source, open_source, written_for
from dimc.driver.weights import Weights, resolve_weights
from dimc.format.dtypes import Array
from dimc.format.manifest import ParameterInfo, Signature
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.trace import Trace
from dimc.frontend.exports.boundary import trace_function
from dimc.frontend.exports.declaration import Export, parameter_names
from dimc.ir import ops
from dimc.ir.evaluate import Evaluator
from dimc.ir.ops.contraction import require_precision
from dimc.ir.program import Program
from dimc.runtime.calls.inputs import Argument
from dimc.runtime.calls.result import Result
from dimc.runtime.model import Functions
from dimc.support.lazy_weights import Weight


def interpret(
    exports: Exports, *, weights: Weights = None, precision: str = "float32", from_: str | None = None
) -> Any:
    """Run without compiling. Tensors have values while the model's code runs, for `print` and debuggers.

    One export gives a function like a loaded model's; a list or a model file gives an object like a loaded model.
    `precision` and `from_` are as for `compile`.
    """
    require_precision(precision)
    with open_source(written_for(from_, exports, weights)) as source:
        interpreter = _Interpreter(source, resolve_weights(source, weights), precision)
    functions = Functions([signature_of(export, {}) for export in source.exports], interpreter)
    return functions[exports.name] if isinstance(exports, Export) else functions


def evaluate(program: Program, signatures: Sequence[Signature], weights: Mapping[str, Weight]) -> Functions:
    """Run a program that a pass has rewritten, which the model's Python knows nothing of."""
    return Functions(signatures, _ProgramRunner(program, weights))


class _NumpyRunner:
    def __init__(self, values: Mapping[str, Weight], parameters: Mapping[str, Parameter | ops.ReadParameter]) -> None:
        self.values = {name: np.asarray(value) for name, value in values.items()}
        self.parameters = [
            ParameterInfo(name, [], [dim.size for dim in each.dims], each.dtype, True, name, None, None, [])
            for name, each in parameters.items()
        ]
        self.lock = threading.RLock()

    def can_stop(self, signature: Signature) -> bool:
        return False  # Its loops are Python, and need no flag.

    def read(self) -> dict[str, Array]:
        with self.lock:
            return {name: np.array(value, order="C") for name, value in self.values.items()}

    def write(self, values: Mapping[str, Array]) -> None:
        with self.lock:
            self.values.update(values)


class _ProgramRunner(_NumpyRunner):
    def __init__(self, program: Program, values: Mapping[str, Weight]) -> None:
        super().__init__(values, program.parameters())
        self.functions = program.functions

    def run(self, signature: Signature, arguments: Sequence[Argument]) -> Result:
        with self.lock:
            results = Evaluator(self.values).function(self.functions[signature.name], [*map(np.asarray, arguments)])
        return Result(signature, [np.array(each, order="C") for each in results])


class _Interpreter(_NumpyRunner):
    def __init__(self, source: Source, values: Mapping[str, Weight], precision: str) -> None:
        self.names = parameter_names(source.exports)
        super().__init__(values, {name: each for each, name in self.names.items()})
        self.precision = precision
        self.exports = {export.name: export for export in source.exports}

    def run(self, signature: Signature, arguments: Sequence[Argument]) -> Result:
        export = self.exports[signature.name]
        trace = Trace(self.names, Evaluator(self.values), self.precision)
        with self.lock:
            traced = trace_function(export, trace, [*map(np.asarray, arguments)])
        arrays = [np.array(trace.arrays[value].array, order="C") for value in traced.body.results]
        return Result(signature_of(export, traced.outputs).with_pools, arrays)
