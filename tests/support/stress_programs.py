"""Short random programs under what ordinary ones rarely see: every dtype, rows of a million, skewed batches, and huge,
tiny and non-finite values. Their reference shares no code with dimc."""

import random
from dataclasses import replace

import ml_dtypes
import numpy as np

import dimc
import dimc.frontend as rf
from tests.support.stress_steps import HALVES, INTEGERS, PREFIXES, STEPS, Sequence
from tests.support.suite import batch, load, other, time

FEATURES = [rf.Dim(size, name=f"feat{size}") for size in (1, 2, 16)]
DTYPES = ["float32"] * 5 + ["float64", *HALVES, *INTEGERS]
PORTABLE_DTYPES = ["float32"] * 5 + ["int32"]
# The simulator is slow, and Vulkan refuses a contraction over more than 32768 elements.
LONG_ROW = {"cpu": 1_000_000, "vulkan": 1_000_000, "cuda": 40_000}
LONG_CONTRACTION = {"cpu": 1_000_000, "vulkan": 32_000, "cuda": 10_000}
# Relative to a result's magnitude. A 16-bit step may round its operands once more.
TOLERANCES = {"float64": 1e-9, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}
_TINY = 1e-37  # A device may flush smaller numbers to zero.


def numpy_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


class StressProgram:
    def __init__(self, seed, target):
        choices = random.Random(seed)
        self.seed = seed
        self.target = target
        self.step = None
        self.dtype = choices.choice(PORTABLE_DTYPES if target == "vulkan" else DTYPES)
        self.feat = choices.choice(FEATURES)
        while not self.step:
            self.step = choices.choice(STEPS)(choices, self.dtype)
        self.prefixes = choices.sample([*PREFIXES], choices.choice([0, 0, 1, 2]))
        # A linear layer makes dimc pack the rows. This one only moves the features, but a GPU may round them.
        self.is_packed = self.dtype == "float32" and not self.step.is_discontinuous and choices.random() < 0.4
        self.has_long_row = self.step.takes_long_rows and choices.random() < 0.4

        def function(x, y):
            sequence = Sequence(self.rolled(x) if self.is_packed else x, time, y, self.feat)
            for name in self.prefixes:
                moved, dim = PREFIXES[name][0](sequence)
                sequence = replace(sequence, x=moved.copy_transpose([batch, dim, self.feat]), time=dim)
            result = self.step.program(sequence)
            return result.copy_transpose([batch, *result.remaining_dims(batch)])

        function.__name__ = f"program{seed}"
        specs = {name: dimc.Spec([batch, dim, self.feat], self.dtype) for name, dim in (("x", time), ("y", other))}
        self.export = dimc.export(specs)(function)

    def __repr__(self):
        steps = [*["a linear layer"] * self.is_packed, *self.prefixes, self.step.name]
        return f"stress program {self.seed} ({self.dtype}, {self.feat}: {', '.join(steps)})"

    def rolled(self, x):
        columns = rf.Dim(self.feat.size, name="columns")
        weight = np.roll(np.eye(self.feat.size, dtype="float32"), 1, 1)
        product = rf.matmul(x, rf.convert_to_tensor(weight, dims=[self.feat, columns]), reduce=self.feat)
        return rf.replace_dim(product, in_dim=columns, out_dim=self.feat)[0]

    def batches(self):
        """The lengths of `time` and of `other`, and the kind of values."""
        yield [5, 0, 1, 19], [3, 2, 0, 7], "normal"
        yield [], [], "normal"
        if self.step.takes_long_rows:
            yield [2, 300, *[0, 1, 3] * 7], [1, 2, *[2, 0, 1] * 7], "normal"
        if self.step.takes_extremes and not self.is_packed:
            yield [1, 2, 3, 3, 0, 9], [2, 1, 0, 3, 1, 1], "extreme"
        if self.has_long_row:
            length = (LONG_CONTRACTION if self.step.is_contraction else LONG_ROW)[self.target]
            yield [3, length // (4 if self.feat.size > 2 else 1) + 1], [2, 2], "nearly equal"

    def values(self, generator, length, kind):
        shape = length, self.feat.size
        if self.dtype in INTEGERS:
            largest = {"int32": 2**20, "int64": 2**45}[self.dtype] if kind == "extreme" else 100
            return generator.integers(-largest, largest, shape).astype(self.dtype)
        values = generator.normal(size=shape)
        if kind == "nearly equal":
            values = 0.1 + 1e-5 * values
        elif kind == "extreme":
            huge = 6e4 if self.dtype == "float16" else 1e30
            extremes = generator.choice([0, huge, -huge, 1 / huge, 1e4, np.inf, -np.inf, np.nan], shape)
            values = np.where(generator.random(shape) < 0.3, extremes, values)
        return values.astype(numpy_dtype(self.dtype))

    def expected(self, x, y):
        x, y = (each.astype("int64" if self.dtype in INTEGERS else "float64") for each in (x, y))
        x = np.roll(x, 1, 1) if self.is_packed else x
        for name in self.prefixes:
            x = PREFIXES[name][1](x, y)
        return self.step.reference(x, y)

    def check(self, function):
        generator = np.random.default_rng(self.seed)
        for times, others, kind in self.batches():
            xs, ys = ([self.values(generator, length, kind) for length in lengths] for lengths in (times, others))
            rows = function(x=xs, y=ys).rows("output")
            assert len(rows) == len(xs), self
            for number, row in enumerate(rows):
                with np.errstate(all="ignore"):
                    exact, magnitude = self.expected(xs[number], ys[number])
                    assert_within(row, exact, magnitude, f"{self}, row {number} of {times[:6]}, {kind} values")


def assert_within(actual, exact, magnitude, where):
    """The result must be what some number near the exact one rounds to. That may be infinite."""
    actual = np.asarray(actual)
    exact = np.asarray(exact)
    assert actual.shape == exact.shape, f"{where}: shape {actual.shape}, not {exact.shape}"
    if actual.dtype.name in TOLERANCES:
        slack = TOLERANCES[actual.dtype.name] * magnitude + _TINY
        low, high = (np.asarray(exact + side * slack).astype(actual.dtype).astype(float) for side in (-1, 1))
        actual = actual.astype(float)
        is_right = np.where(np.isnan(exact), np.isnan(actual), (low <= actual) & (actual <= high))
    else:
        is_right = actual == exact
    wrong = np.flatnonzero(~is_right)[:3]
    assert is_right.all(), f"{where}: {actual.flat[wrong]} at {wrong}, not {exact.flat[wrong]}"


def check_programs(seeds, target):
    programs = [StressProgram(seed, target) for seed in seeds]
    model = load(dimc.compile([program.export for program in programs], target=target))
    for program in programs:
        program.check(model[program.export.name])
