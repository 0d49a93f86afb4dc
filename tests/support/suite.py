"""Puts a test file's functions into one artifact for each target, since a compilation takes far longer than a call."""

import inspect
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import dimc
import dimc.frontend as rf
from dimc.runtime.artifact import open_artifact
from dimc.runtime.model import load_opened

batch = rf.Dim(name="batch")
time = rf.Dim(name="time", over=batch)
other = rf.Dim(name="other", over=batch)


def floats(*dims):
    return dimc.Spec(dims, "float32")


def ints(*dims, sparse_dim=None):
    return dimc.Spec(dims, "int32", sparse_dim=sparse_dim)


def load(artifact, **options):
    with tempfile.TemporaryDirectory() as folder:
        artifact.save(Path(folder) / "model.vmfb")
        return dimc.load(Path(folder) / "model.vmfb", **options)


def load_without_plan(artifact):
    """A GPU's artifact on IREE's own driver, which calls the entry points that stock IREE does."""
    with tempfile.TemporaryDirectory() as folder:
        artifact.save(Path(folder) / "model.vmfb")
        return load_opened(replace(open_artifact(Path(folder) / "model.vmfb"), launch_plan=b""), None, None, None, 1)


def random_weights(model):
    generator = np.random.default_rng(0)
    weights = {}
    for name, parameter in model.named_parameters():
        shape = [dim.size for dim in parameter.dims]
        values = generator.normal(0, [*shape, 1][0] ** -0.5, shape)
        weights[name] = (values**2 + 0.5 if name.endswith("variance") else values).astype("float32")
    return weights


def random_rows(lengths, *shape, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.normal(size=(length, *shape)).astype("float32") for length in lengths]


def poisoned(rows, spare=2):
    """The rows in a buffer that is wider than need be, with NaN in its padding."""
    padded = np.full((len(rows), max(map(len, rows)) + spare, *rows[0].shape[1:]), np.nan, "float32")
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


def assert_rows(actual, expected, tolerance=1e-5):
    assert [np.shape(row) for row in actual] == [np.shape(row) for row in expected]
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


class Suite:
    def __init__(self, model=None):
        self.model = model
        self.exports = []
        self._built = {}
        self.weights = random_weights(model) if model else None

    def export(self, function):
        """Export a function whose parameters have their specs as defaults."""
        specs = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
        self.exports.append(dimc.export(specs, model=self.model)(function))
        return self.exports[-1]

    def on(self, backend):
        if backend not in self._built:
            self._built[backend] = None  # So that a failed compilation is not repeated for each test.
            if backend == "numpy":
                self._built[backend] = dimc.interpret(self.exports, weights=self.weights)
            else:
                self._built[backend] = load(dimc.compile(self.exports, target=backend, weights=self.weights))
        assert self._built[backend], f"the functions of this file do not compile for {backend}"
        return self._built[backend]
