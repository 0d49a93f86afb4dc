"""Random programs, and a check that the compiled result, the NumPy backend and each row alone all agree."""

import math
import random
import tempfile
from pathlib import Path

import numpy as np

import dimc
import dimc.frontend as rf

batch, slots = rf.Dim(name="batch"), rf.Dim(name="slots")
time, other = rf.Dim(name="time", over=batch), rf.Dim(name="other", over=batch, max=200)
vocab, heads = rf.Dim(7, name="vocab"), rf.Dim(2, name="heads")
FEATURES = [rf.Dim(size, name=f"feat{size}") for size in (1, 3, 8, 64, 257)]
MOST_ELEMENTS_IN_A_ROW = 300_000

# The lengths of `time` and `other`, and the size of `slots`.
BATCHES = [
    ([5, 0, 1, 19], [3, 2, 0, 7], 3),
    ([1], [1], 1),
    ([0, 0], [2, 0], 0),
    ([], [], 2),
    ([4, 37], [35, 1], 5),
]


class Layers(rf.Module):
    def __init__(self):
        self.linear = {(a.name, b.name): rf.Linear(a, b) for a in FEATURES for b in FEATURES}
        self.norm = {dim.name: [rf.LayerNorm(dim, eps=1e-2), rf.RMSNorm(dim, eps=1e-2)] for dim in FEATURES}
        self.embedding = {dim.name: rf.Embedding(vocab, dim) for dim in FEATURES}
        sizes = {"key_dim_total": rf.Dim(6, name="key"), "value_dim_total": rf.Dim(10, name="value"), "num_heads": 2}
        self.attention = {dim.name: rf.SelfAttention(dim, dim, **sizes) for dim in FEATURES}


LAYERS = Layers()
_generator = np.random.default_rng(0)
WEIGHTS = {
    name: _generator.normal(size=[dim.size for dim in parameter.dims]).astype("float32") / parameter.dims[0].size ** 0.5
    for name, parameter in LAYERS.named_parameters()
}


def _elements(dims):
    return math.prod(dim.dimension or (37 if dim.over else 4) for dim in set(dims))


class Steps:
    """Each `step_` method makes a tensor from earlier ones, or gives None if it does not apply to `x`."""

    def __init__(self, choices, inputs, may_mix_rows):
        self.choices, self.may_mix_rows = choices, may_mix_rows
        self.ids, self.exact = inputs.pop("ids"), list(inputs.values())
        self.pool = list(self.exact)

    def pick(self, options):
        return self.choices.choice(options) if options else None

    def axes(self, x):
        return [dim for dim in x.dims if self.may_mix_rows or dim != batch]

    def some(self, dims):
        return self.choices.sample(dims, self.choices.randint(1, min(len(dims), 2))) if dims else None

    def partner(self, x, pool):
        return self.pick([y for y in pool if _elements(x.dims + y.dims) <= MOST_ELEMENTS_IN_A_ROW])

    def use_mask(self):
        return not self.may_mix_rows or self.choices.random() < 0.7

    def feature(self, x):
        return self.pick([dim for dim in x.dims if dim in FEATURES])

    def run(self, count):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        while count:
            x = self.pool[-1] if self.choices.random() < 0.7 else self.pick(self.pool)
            result = self.pick(steps)(x)
            if result is not None:
                self.pool.append(result)
                count -= 1
        return {"last": self.pool[-1], "earlier": self.pick(self.pool[len(self.exact) :])}

    def step_unary(self, x):
        return self.pick([rf.tanh, rf.gelu, rf.relu, rf.sigmoid, rf.abs, rf.neg, rf.silu, rf.elu, rf.sin])(x)

    def step_binary(self, x):
        y = self.partner(x, self.pool)
        return None if y is None else rf.combine_bc(x, self.pick(["add", "sub", "mul", "maximum"]), rf.tanh(y))

    def step_where(self, x):
        condition = self.partner(x, self.exact)
        return None if condition is None else rf.where(condition > 0.2, x, -0.5, allow_broadcast_all_sources=True)

    def step_count(self, x):
        y = self.partner(x, self.exact)
        if y is None or not (axes := self.some(self.axes(y))):
            return None
        count = rf.reduce_sum(rf.cast(y > 0, "int32") * rf.cast(y * 3, "int32"), axis=axes)
        return rf.combine_bc(x * rf.cast(rf.is_finite(x), "float32"), "add", count % 3 - count // 100)

    def step_reduce(self, x):
        axes, mode = self.some(self.axes(x)), self.pick(["sum", "mean", "max", "min", "logsumexp"])
        return axes and rf.clip_by_value(rf.reduce(x, mode=mode, axis=axes, use_mask=self.use_mask()), -3, 3)

    def step_centre(self, x):
        axes = self.some(self.axes(x))
        return axes and rf.combine_bc(x, "sub", rf.reduce_mean(x, axis=axes))

    def step_softmax(self, x):
        axis = self.pick(self.axes(x))
        return axis and self.pick([rf.softmax, rf.log_softmax])(x, axis=axis, use_mask=self.use_mask())

    def step_matmul(self, x):
        y = self.partner(x, self.pool)
        axes = None if y is None else self.some([dim for dim in self.axes(x) if dim in y.dims])
        return axes and rf.tanh(0.1 * rf.matmul(x, y, reduce=axes, use_mask=self.use_mask()))

    def step_linear(self, x):
        old = self.feature(x)
        fitting = [dim for dim in FEATURES if old and dim not in x.remaining_dims(old)]
        new = self.pick([dim for dim in fitting if _elements([*x.remaining_dims(old), dim]) <= MOST_ELEMENTS_IN_A_ROW])
        return new and LAYERS.linear[old.name, new.name](x)

    def step_norm(self, x):
        dim = self.feature(x)
        return dim and self.pick(LAYERS.norm[dim.name])(x)

    def step_self_attention(self, x):
        dim = self.feature(x)
        axis = self.pick([each for each in self.axes(x) if each != dim and (each.dimension or 0) < 10])
        return dim and axis and LAYERS.attention[dim.name](rf.tanh(x), axis=axis)

    def step_attention(self, x):
        dim = self.feature(x)
        keys = self.partner(x, [each for each in self.pool if dim in each.dims])
        axis = None if keys is None else self.pick([each for each in self.axes(keys) if each != dim])
        if axis is None or _elements(x.dims + keys.dims) * (axis.dimension or 37) > 30 * MOST_ELEMENTS_IN_A_ROW:
            return None
        return rf.dot_attention(rf.tanh(x), rf.tanh(keys), keys, key_dim=dim, axis=axis)

    def step_embed(self, x):
        return LAYERS.embedding[self.pick(FEATURES).name](self.ids)

    def step_gather(self, x):
        axis = self.pick(self.axes(x))
        if axis is None or _elements([*x.remaining_dims(axis), batch, time]) > MOST_ELEMENTS_IN_A_ROW:
            return None
        return rf.gather(x, indices=self.pick([self.ids - 2, 0, -1, time.get_size_tensor()]), axis=axis)

    def step_positions(self, x):
        dim = self.pick(self.axes(x))
        return dim and x + rf.cast(rf.range_over_dim(dim), "float32") / 64

    def step_new_lengths(self, x):
        counted = rf.reduce_sum(rf.cast(self.ids > 3, "int32"), axis=time) - 1
        dim = self.pick([time + 1, time // 2, other - 2, time + other, slots + 1, rf.Dim(counted)])
        if dim in x.dims or _elements([*x.dims, dim]) > MOST_ELEMENTS_IN_A_ROW:
            return None
        return rf.combine_bc(x, "mul", rf.cos(rf.range_over_dim(dim)))

    def step_rename(self, x):
        dim = self.pick([dim for dim in x.dims if dim != batch])
        return dim and rf.replace_dim(x, in_dim=dim)[0]

    def step_reshape(self, x):
        dim = self.pick([dim for dim in x.dims if dim.is_static() and dim.size % 2 == 0 and dim // 2 not in x.dims])
        if dim is None or heads in x.dims:
            return None
        halves = rf.split_dims(x, axis=dim, dims=[heads, dim // 2])
        return self.pick([halves, rf.merge_dims(halves, dims=[dim // 2, heads], out_dim=dim)[0]])

    def step_rotate(self, x):
        dim = self.pick([dim for dim in x.dims if (dim.dimension or 0) > 1])
        if dim is None:
            return None
        first, rest = rf.Dim(1, name="first"), rf.Dim(dim.size - 1, name="rest")
        head, tail = rf.split(x, axis=dim, out_dims=[first, rest])
        return rf.concat((tail, rest), (head, first), out_dim=dim)[0]

    def step_transpose(self, x):
        return x.copy_transpose(self.choices.sample(x.dims, len(x.dims)))


class RandomProgram:
    def __init__(self, seed):
        choices = random.Random(seed)
        feat, count = choices.choice(FEATURES), choices.randint(2, 7)
        self.seed, self.may_mix_rows = seed, choices.random() < 0.25
        self.specs = {
            "x": dimc.Spec([batch, time, feat], "float32"),
            "y": dimc.Spec([other, batch, feat], "float32"),
            "dense": dimc.Spec([batch, slots, feat], "float32"),
            "v": dimc.Spec([batch, choices.choice(FEATURES)], "float32"),
            "w": dimc.Spec([heads, feat], "float32"),
            "ids": dimc.Spec([batch, time], "int32", sparse_dim=vocab),
        }

        def function(**inputs):
            outputs = Steps(random.Random(seed), inputs, self.may_mix_rows).run(count)
            # With the batch first and everywhere, a row's own result is easy to cut out.
            return {name: rf.combine_bc(rf.zeros([batch]), "add", out) for name, out in outputs.items()}

        function.__name__ = f"program{seed}"
        self.export = dimc.export(self.specs, model=LAYERS)(function)

    def inputs(self, times, others, slot_count):
        """Buffers that are wider than need be, with poison in their padding."""
        generator, lengths = np.random.default_rng(self.seed), {time: times, other: others}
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
        return arrays | {"time": np.array(times, "int32"), "other": np.array(others, "int32")}

    def row(self, inputs, number):
        axes = {name: spec.dims.index(batch) for name, spec in self.specs.items() if batch in spec.dims}
        axes |= {"time": 0, "other": 0}
        return {name: array.take([number], axes[name]) if name in axes else array for name, array in inputs.items()}

    def check(self, compiled):
        reference = dimc.interpret(self.export, weights=WEIGHTS)
        for lengths in BATCHES:
            inputs = self.inputs(*lengths)
            expected, result = reference(**inputs), compiled(**inputs)
            for name in expected:
                where = f"output {name} of program {self.seed} on {lengths}"
                assert np.isfinite(expected[name]).all(), where
                _assert_close(result[name], expected[name], where)
            if lengths is BATCHES[0] and not self.may_mix_rows:
                for number in range(len(lengths[0])):
                    alone = reference(**self.row(inputs, number))
                    for name in expected:
                        _assert_close(result.rows(name)[number], alone.rows(name)[0], f"row {number} of {self.seed}")


def _assert_close(actual, expected, where):
    assert actual.shape == expected.shape, f"{where}: shape {actual.shape}, not {expected.shape}"
    np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-4, err_msg=where)


def check_programs(seeds, target):
    """Compile the programs into one artifact, and check each."""
    programs = [RandomProgram(seed) for seed in seeds]
    artifact = dimc.compile([program.export for program in programs], target=target, weights=WEIGHTS)
    if target == "cuda":
        return
    with tempfile.TemporaryDirectory() as folder:
        artifact.save(Path(folder) / "programs.vmfb")
        model = dimc.load(Path(folder) / "programs.vmfb")
    for program in programs:
        program.check(model[program.export.name])
