"""`dimc.interpret`: runs a model's Python on every call, with NumPy values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dimc.driver.signatures import signature_of
from dimc.driver.source import Exports, open_source
from dimc.driver.weights import Weights, parameter_names, resolve_weights
from dimc.frontend.export import Export
from dimc.frontend.function import trace_function
from dimc.frontend.trace import Trace
from dimc.ir.evaluate import Evaluator
from dimc.runtime.inputs import Argument
from dimc.runtime.manifest import Signature
from dimc.runtime.model import Functions
from dimc.runtime.result import Result


def interpret(exports: Exports, *, weights: Weights = None) -> Any:
    """Run without compiling. Tensors have values while the model's code runs, for `print` and debuggers.

    One export gives a function like a loaded model's; a list or a model file gives an object like a loaded model.
    """
    with open_source(exports) as source:
        names, parameters = parameter_names(source), resolve_weights(source, weights)
    by_name = {export.name: export for export in source.exports}

    def run(signature: Signature, arguments: Sequence[Argument]) -> Result:
        export, trace = by_name[signature.name], Trace(names, Evaluator(parameters))
        traced = trace_function(export, trace, [*map(np.asarray, arguments)])
        arrays = [np.array(trace.arrays[value].array, order="C") for value in traced.body.results]
        return Result(signature_of(export, traced.outputs), arrays)

    functions = Functions([signature_of(export, {}) for export in source.exports], run)
    return functions[exports.name] if isinstance(exports, Export) else functions
