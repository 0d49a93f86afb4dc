"""Random programs, and a check that the compiled result, the NumPy backend and each row alone all agree."""

import random

import numpy as np
from hypothesis import HealthCheck, example, given, settings
from hypothesis import seed as seeded
from hypothesis import strategies as st

import dimc
import dimc.frontend as rf
from tests.support.layouts import random_layout
from tests.support.programs import traced
from tests.support.random_steps import FEATURES, LAYERS, WEIGHTS, Steps, batch, heads, other, slots, time, vocab
from tests.support.suite import load

# The lengths of `time` and `other` in each row, and the size of `slots`.
BATCHES = [([(5, 3), (0, 2), (1, 0), (19, 7)], 3), ([(1, 1)], 1), ([(0, 2), (0, 0)], 0), ([], 2)]
_lengths = st.sampled_from([0, 1, 2, 3, 8, 17, 37])
batches = st.tuples(st.lists(st.tuples(_lengths, _lengths), max_size=4), st.integers(0, 5))


class RandomProgram:
    """`seed` chooses the inputs, and each of `steps` one step. So hypothesis can shrink a program step by step.

    With `gradients`, its outputs are a loss and that loss's gradient with respect to each float input.
    """

    def __init__(self, seed, steps=None, gradients=False, dtype="float32"):
        choices = random.Random(seed)
        feat = choices.choice(FEATURES)
        self.seed = seed
        self.may_mix_rows = choices.random() < 0.25
        self.specs = {
            "x": dimc.Spec([batch, time, feat], dtype),
            "y": dimc.Spec([other, batch, feat], dtype),
            "dense": dimc.Spec([batch, slots, feat], dtype),
            "v": dimc.Spec([batch, choices.choice(FEATURES)], dtype),
            "w": dimc.Spec([heads, feat], dtype),
            "ids": dimc.Spec([batch, time], "int32", sparse_dim=vocab),
        }

        self.compares_rows = not (self.may_mix_rows or gradients)
        self.steps = steps or [choices.getrandbits(32) for _ in range(choices.randint(2, 7))]

        def function(**inputs):
            outputs = Steps(inputs, self.may_mix_rows, only_scans=gradients).run(self.steps)
            if gradients:
                last = rf.sin(rf.cast(outputs["last"], dtype))
                while last.dims:
                    last = rf.reduce_sum(last, axis=last.dims)
                return {"loss": last} | dict(zip(inputs, rf.gradients(last, inputs.values()), strict=True))
            # With the batch first and everywhere, a row's own result is easy to cut out.
            return {name: rf.combine_bc(rf.zeros([batch]), "add", out) for name, out in outputs.items()}

        function.__name__ = f"program{seed}"
        self.export = dimc.export(self.specs, model=LAYERS)(function)
        self.interpreted = dimc.interpret(self.export, weights=WEIGHTS)

    def __repr__(self):
        return f"RandomProgram({self.seed}, {self.steps})"

    def inputs(self, rows, slot_count):
        """Buffers that are wider than need be, with poison in their padding."""
        times, others = np.reshape(rows, (-1, 2)).T.astype("int32")
        generator = np.random.default_rng(self.seed)
        lengths = {time: times, other: others}
        sizes = {batch: len(times), slots: slot_count} | {
            dim: max(each, default=0) + 2 for dim, each in lengths.items()
        }
        arrays = {}
        for name, spec in self.specs.items():
            shape = [sizes.get(dim, dim.dimension) for dim in spec.dims]
            array = generator.integers(0, vocab.size, shape) if spec.sparse_dim else generator.normal(size=shape)
            for dim in set(spec.dims) & set(lengths):
                rows = np.moveaxis(array, [spec.dims.index(batch), spec.dims.index(dim)], [0, 1])
                for row, length in zip(rows, lengths[dim], strict=True):
                    row[length:] = 10**9 if spec.sparse_dim else np.nan
            arrays[name] = array.astype(spec.dtype)
        return arrays | {"time": times, "other": others}

    def row(self, inputs, number):
        axes = {name: spec.dims.index(batch) for name, spec in self.specs.items() if batch in spec.dims}
        axes |= {"time": 0, "other": 0}
        return {name: array.take([number], axes[name]) if name in axes else array for name, array in inputs.items()}

    def check(self, function, sizes):
        inputs = self.inputs(*sizes)
        expected = self.interpreted(**inputs)
        result = function(**inputs)
        for name in expected:
            assert np.isfinite(expected[name]).all(), name
            _assert_close(result[name], expected[name], f"output {name} of {self}")
        for number in range(len(sizes[0]) if self.compares_rows and len(sizes[0]) > 1 else 0):
            alone = self.interpreted(**self.row(inputs, number))
            for name in expected:
                _assert_close(result.rows(name)[number], alone.rows(name)[0], f"row {number} of {self}")


def check_slope(function, inputs, names, step=1e-6, tolerance=1e-5):
    """`function` gives `loss`, and its gradient under each of `names`. Compare them with a central difference."""
    result = function(**inputs)
    generator = np.random.default_rng(0)
    for name in names:
        direction = generator.normal(size=inputs[name].shape)
        above, below = (function(**inputs | {name: inputs[name] + side * direction})["loss"] for side in (step, -step))
        slope = (result[name] * direction[tuple(map(slice, result[name].shape))]).sum()
        np.testing.assert_allclose(
            slope, (above - below) / (2 * step), tolerance, tolerance, equal_nan=False, err_msg=f"along {name}"
        )


programs = st.builds(RandomProgram, st.integers(0, 2**32), st.lists(st.integers(0, 2**32), min_size=1, max_size=7))


def _assert_close(actual, expected, where):
    assert actual.shape == expected.shape, f"{where}: shape {actual.shape}, not {expected.shape}"
    np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-4, err_msg=where)


def check_programs(seeds, target, gradients=False, sharded=False):
    """Compile the programs into one artifact, and check each on the awkward batches and on some that are drawn."""
    chosen = [RandomProgram(seed, gradients=gradients) for seed in seeds]
    exports = [program.export for program in chosen]
    options = {}
    if sharded:
        layout = random_layout(traced(exports), chosen[0].seed)
        options = {"mesh": str(layout.mesh), "layout": str(layout)}
    model = load(dimc.compile(exports, target=target, weights=WEIGHTS, **options))

    @given(batches)
    @settings(max_examples=3, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @seeded(chosen[0].seed)
    def check(sizes):
        for program in chosen:
            program.check(model[program.export.name], sizes)

    for sizes in BATCHES:
        check = example(sizes)(check)
    check()
