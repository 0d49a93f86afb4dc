"""Tables of small programs, each beside plain NumPy that says what it gives for one unpadded row."""

import inspect

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.suite import Suite, assert_rows, batch, floats, ints, other, time

feat = rf.Dim(4, name="feat")
vocab = rf.Dim(5, name="vocab")
height = rf.Dim(5, name="height")

# A program asks for inputs by these names.
INPUTS = {
    "x": floats(batch, time, feat),
    "z": floats(batch, other, feat),
    "s": floats(batch, time),
    "image": floats(batch, time, height, feat),
    "ids": ints(batch, time, sparse_dim=vocab),
    "ids2": ints(batch, other, sparse_dim=vocab),
    "n": ints(batch),
}
BACKENDS = ["numpy", "cpu", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("vulkan", "cuda", "xla"))]
BATCHES = [{time: [7, 0, 1, 12, 2], other: [3, 2, 0, 5, 9]}, {time: [0], other: [0]}, {time: [], other: []}]


def at_most(length):
    """A new ragged dim. XLA needs a bound on each size that comes from data."""
    return rf.Dim(over=batch, max=length)


def _rows(name, lengths):
    spec = INPUTS[name]
    generator = np.random.default_rng(list(INPUTS).index(name))
    shapes = [
        [lengths[dim][row] if dim.over else dim.size for dim in spec.dims[1:]] for row in range(len(lengths[time]))
    ]
    if spec.dtype == "int32":
        return [generator.integers(0, 5, shape, np.int32) for shape in shapes]
    return [generator.normal(size=shape).astype("float32") for shape in shapes]


def _poisoned(name, lengths):
    spec = INPUTS[name]
    shape = [max(lengths[dim], default=0) + 2 if dim.over else dim.dimension or len(lengths[time]) for dim in spec.dims]
    buffer = np.full(shape, 10**9 if spec.dtype == "int32" else np.nan, spec.dtype)
    for number, row in enumerate(_rows(name, lengths)):
        buffer[(number, *map(slice, row.shape))] = row
    return buffer


def _call(function, inputs):
    return function(**{name: inputs[name] for name in inspect.signature(function).parameters})


class Table:
    """`cases` maps a name to a program and its reference. All of them make one function of one artifact."""

    def __init__(self, cases, model=None, tolerance=2e-5):
        self.cases = cases
        self.tolerance = tolerance
        self.suite = Suite(model)
        self._results = {}
        self.inputs = {name for program, _ in cases.values() for name in inspect.signature(program).parameters}
        specs = {name: spec for name, spec in INPUTS.items() if name in self.inputs}
        self.suite.exports.append(dimc.export(specs, model=model)(self._forward))

    def _forward(self, **inputs):
        outputs = {name: _call(program, inputs) for name, (program, _) in self.cases.items()}
        return {name: out[0] if isinstance(out, tuple) else out for name, out in outputs.items()}

    def results(self, backend):
        if backend not in self._results:
            function = self.suite.on(backend)["_forward"]
            ragged = self.suite.exports[0].ragged_dims
            self._results[backend] = [
                function(
                    **{name: _poisoned(name, each) for name in self.inputs}, **{dim.name: each[dim] for dim in ragged}
                )
                for each in BATCHES
            ]
        return self._results[backend]

    def test(self):
        @pytest.mark.parametrize("name", self.cases)
        @pytest.mark.parametrize("backend", BACKENDS, indirect=True)
        def test(backend, name):
            for lengths, result in zip(BATCHES, self.results(backend), strict=True):
                rows = [{each: _rows(each, lengths)[row] for each in INPUTS} for row in range(len(lengths[time]))]
                assert_rows(result.rows(name), [_call(self.cases[name][1], row) for row in rows], self.tolerance)

        return test
