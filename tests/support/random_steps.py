"""The steps that random programs are made of."""

import copy
import functools
import math
import random

import numpy as np

import dimc
import dimc.frontend as rf

batch = rf.Dim(name="batch")
slots = rf.Dim(name="slots")
time = rf.Dim(name="time", over=batch)
other = rf.Dim(name="other", over=batch, max=200)
vocab = rf.Dim(7, name="vocab")
heads = rf.Dim(2, name="heads")
FEATURES = [rf.Dim(size, name=f"feat{size}") for size in (1, 3, 8, 64, 257)]
MOST_ELEMENTS_IN_A_ROW = 300_000


class Layers(rf.Module):
    def __init__(self):
        self.linear = {(a.name, b.name): rf.Linear(a, b) for a in FEATURES for b in FEATURES}
        self.norm = {dim.name: [rf.LayerNorm(dim, eps=1e-2), rf.RMSNorm(dim, eps=1e-2)] for dim in FEATURES}
        self.embedding = {dim.name: rf.Embedding(vocab, dim) for dim in FEATURES}
        sizes = {"key_dim_total": rf.Dim(6, name="key"), "value_dim_total": rf.Dim(10, name="value"), "num_heads": 2}
        self.attention = {dim.name: rf.SelfAttention(dim, dim, **sizes) for dim in FEATURES}
        self.relative = {dim.name: rf.RelPosSelfAttention(dim, dim, **sizes) for dim in FEATURES if dim.size % 2 == 0}
        self.causal = {
            dim.name: rf.RotaryPosCausalSelfAttention(dim, dim, **sizes | {"num_heads": 1}) for dim in FEATURES
        }
        self.conv = {
            dim.name: [
                rf.Conv1d(dim, dim, 3, padding="same"),
                rf.Conv1d(dim, dim, 4, padding="same", groups=dim.size),
                rf.Conv1d(dim, dim, 2, padding="valid", strides=2, dilation_rate=2),
                rf.TransposedConv1d(dim, dim, 3, padding="valid", strides=2),
            ]
            for dim in FEATURES
        }
        self.experts = {(a.name, b.name): rf.SegmentedLinear(a, b, experts=heads) for a in FEATURES for b in FEATURES}


LAYERS = Layers()
_generator = np.random.default_rng(0)
WEIGHTS = {
    name: _generator.normal(size=[dim.size for dim in parameter.dims]).astype("float32") / parameter.dims[0].size ** 0.5
    for name, parameter in LAYERS.named_parameters()
}


def _elements(dims):
    return math.prod(dim.dimension or (37 if dim.over else 4) for dim in set(dims))


def _scan_while(cond, body, initial):
    return rf.scan(cond_dims=[], cond=lambda _, now: cond(now), body=lambda _, now: (None, body(now)), initial=initial)[
        1
    ]


class Steps:
    """Each `step_` method makes a tensor from earlier ones, or gives None if it does not apply to `x`."""

    def __init__(self, inputs, may_mix_rows, only_scans=False):
        self.choices = None
        self.may_mix_rows = may_mix_rows
        self.depth = 0
        self.loop = _scan_while if only_scans else rf.while_loop
        # Whatever a result jumps on must come from these, in which no backend has rounded.
        self.ids = inputs.pop("ids")
        self.exact = list(inputs.values())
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

    def along(self, x):
        """A dim to work along. No dim that is ragged over it may stay behind."""
        return self.pick([dim for dim in self.axes(x) if not any(dim in each.over for each in x.dims)])

    def amount(self):
        return self.pick([0, 1, 3, other.get_size_tensor() % 4])

    def keeping_dims(self, x):
        """A few steps, as a function that keeps the dims of `x`. A loop may trace it more than once."""
        seeds = [self.choices.getrandbits(32) for _ in range(self.choices.randint(1, 2))]

        def function(start):
            inner = copy.copy(self)
            inner.pool = [*self.pool, start]
            inner.depth = self.depth + 1
            out = rf.tanh(inner.run(seeds)["last"])
            while extra := [dim for dim in out.dims if dim not in start.dims]:
                out = rf.reduce_mean(out, axis=extra)
            return 0.5 * start + rf.cast(out, start.dtype)

        return function

    def run(self, seeds):
        """One step for each seed."""
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for seed in seeds:
            self.choices = random.Random(seed)
            result = None
            while result is None or _elements(result.dims) > 4 * MOST_ELEMENTS_IN_A_ROW:
                x = self.pool[-1] if self.choices.random() < 0.7 else self.pick(self.pool)
                try:
                    result = self.pick(steps)(x)
                except dimc.DimcError as error:
                    if "twice" not in error.message:  # The step made a dim that the tensor holds already.
                        raise
            self.pool.append(result)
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
        axes = self.some(self.axes(x))
        mode = self.pick(["sum", "mean", "max", "min", "logsumexp"])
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
        if new and len(self.pool) % 2 and set(self.ids.dims) <= set(x.dims) and heads not in x.dims:
            return LAYERS.experts[old.name, new.name](x, self.ids % 2)
        return new and LAYERS.linear[old.name, new.name](x)

    def step_norm(self, x):
        dim = self.feature(x)
        return dim and self.pick(LAYERS.norm[dim.name])(x)

    def step_self_attention(self, x):
        dim = self.feature(x)
        axis = self.pick([each for each in self.axes(x) if each != dim and (each.dimension or 0) < 10])
        if not dim or not axis:
            return None
        layers = self.pick([LAYERS.attention, LAYERS.relative, LAYERS.causal])
        out = layers.get(dim.name, LAYERS.attention[dim.name])(rf.tanh(x), axis=axis)
        return out[0] if isinstance(out, tuple) else out

    def step_attention(self, x):
        dim = self.feature(x)
        keys = self.partner(x, [each for each in self.pool if dim in each.dims])
        axis = None if keys is None else self.pick([each for each in self.axes(keys) if each != dim])
        if axis is None or _elements(x.dims + keys.dims) * (axis.dimension or 37) > 30 * MOST_ELEMENTS_IN_A_ROW:
            return None
        if axis in x.dims or self.pick([True, False]):
            return rf.dot_attention(rf.tanh(x), rf.tanh(keys), keys, key_dim=dim, axis=axis)
        scores = rf.matmul(rf.tanh(x), rf.tanh(keys), reduce=dim)
        bias = rf.sin(rf.cast(rf.range_over_dim(self.pick(scores.dims)), scores.dtype))
        return rf.matmul(rf.softmax((scores + bias) * 0.25, axis=axis), keys, reduce=axis)

    def step_embed(self, x):
        return LAYERS.embedding[self.pick(FEATURES).name](self.ids)

    def step_gather(self, x):
        axis = self.pick(self.axes(x))
        if axis is None or _elements([*x.remaining_dims(axis), batch, time]) > MOST_ELEMENTS_IN_A_ROW:
            return None
        return rf.gather(
            x, indices=self.pick([self.ids - 2, 0, -1, time.get_size_tensor()]), axis=axis, clip_to_valid=True
        )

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
        first = rf.Dim(1, name="first")
        rest = rf.Dim(dim.size - 1, name="rest")
        head, tail = rf.split(x, axis=dim, out_dims=[first, rest])
        return rf.concat((tail, rest), (head, first), out_dim=dim)[0]

    def step_transpose(self, x):
        return x.copy_transpose(self.choices.sample(x.dims, len(x.dims)))

    def step_merge(self, x):
        dims = self.some(self.axes(x))
        if not dims or any(set(dim.over) & set(dims) for dim in x.remaining_dims(dims)):
            return None
        merged, dim = rf.merge_dims(x, dims=dims)
        return self.pick([merged, rf.split_dims(rf.reverse_sequence(merged, axis=dim), axis=dim, dims=dims)])

    def step_chunks(self, x):
        dim = self.along(x)
        return dim and rf.split_dims(
            x, axis=dim, dims=[dim.ceildiv_right(2), heads], pad_to_multiples=True, pad_value=1
        )

    def step_concat(self, x):
        dim = self.along(x)
        y = self.partner(x, self.pool)
        theirs = None if y is None else self.along(y)
        if not dim or not theirs or dim in y.remaining_dims(theirs) or theirs in x.remaining_dims(dim):
            return None
        return rf.concat((x, dim), (y, theirs), allow_broadcast=True)[0]

    def step_pad(self, x):
        dim = self.along(x)
        mode = self.pick(["constant", "reflect", "replicate", "circular"])
        if dim in (None, batch):
            return None
        return rf.pad(x, axes=[dim], padding=[(self.amount(), self.amount())], mode=mode, value=0.5)[0]

    def step_slice(self, x):
        dim = self.along(x)
        start = self.pick([-2, self.amount()])
        extent = self.pick([{}, {"end": -1}, {"end": 4}, {"size": 2}, {"step": 2}])
        return None if dim in (None, batch) else rf.slice(x, axis=dim, start=start, **extent)[0]

    def step_shift(self, x):
        dim = self.along(x)
        if dim in (None, batch):
            return None
        return rf.shift(
            rf.reverse_sequence(x, axis=dim), axis=dim, offset=1 - self.amount(), wrap=self.pick([True, False])
        )

    def step_window(self, x):
        dim = self.along(x)
        options = {"padding": self.pick(["same", "valid"]), "stride": self.pick([1, 2])}
        return dim and rf.window(x, spatial_dim=dim, window_dim=heads, **options)[0]

    def step_pool(self, x):
        dim = self.along(x)
        options = {"padding": self.pick(["same", "valid"]), "strides": self.pick([1, 2])}
        return dim and rf.pool1d(x, mode=self.pick(["max", "avg"]), pool_size=3, in_spatial_dim=dim, **options)[0]

    def step_conv(self, x):
        dim = self.feature(x)
        axis = self.along(x)
        return self.pick(LAYERS.conv[dim.name])(x, in_spatial_dim=axis)[0] if dim and axis not in (None, dim) else None

    def step_stft(self, x):
        dim = self.along(x)
        return dim and rf.abs(rf.stft(x, in_spatial_dim=dim, frame_step=2, frame_length=4, fft_length=5)[0])

    def step_cumsum(self, x):
        dim = self.pick(self.axes(x))
        return dim and rf.tanh(0.1 * rf.cumsum(x, spatial_dim=dim))

    def step_sort(self, x):
        if not (dim := self.along(x)):
            return None
        if self.choices.random() < 0.5:
            return rf.sort(x, axis=dim, descending=self.pick([True, False]))[0]
        return rf.maximum(rf.top_k(x, axis=dim, k=min(dim.dimension, 2) if dim.is_static() else 2)[0], -3)

    def step_scatter(self, x):
        if time not in x.dims:
            return None
        mode = self.pick(["sum", "mean", "max", "logsumexp"])
        out_dim = self.pick([vocab, other])
        return rf.scatter(x, indices=self.ids - 1, indices_dim=time, mode=mode, fill_value=1, out_dim=out_dim)

    def step_select(self, x):
        if time not in x.dims:
            return None
        kept, dim = rf.masked_select(x, mask=self.ids > 2, dims=[time])
        return self.pick([kept, rf.masked_scatter(rf.tanh(kept), mask=self.ids > 3, dims=[time], in_dim=dim)])

    def step_repeat(self, x):
        return rf.repeat(x, in_spatial_dim=time, repeats=self.ids % 3)[0] if time in x.dims else None

    def step_noise(self, x):
        dims = [dim for dim in x.dims if dim != batch]  # A value depends on its row's index.
        return x + rf.random_uniform(dims, seed=self.choices.randrange(9), static=True)

    def with_rows(self, x):
        """`x` as the state of a region: with every dim that its lengths range over."""
        outer = [each for dim in (batch, *x.dims) for each in (dim, *dim.over) if each not in x.dims]
        return rf.expand_dims(x, list(dict.fromkeys(outer)))

    def step_branch(self, x):
        if self.depth > 1:
            return None
        x = self.with_rows(x)
        dim = self.pick([slots, batch] if self.may_mix_rows else [slots])
        sides = [self.keeping_dims(x), self.pick([self.keeping_dims(x), rf.copy])]
        return rf.cond(dim.get_size_tensor() % 2 == 1, *(functools.partial(side, x) for side in sides))

    def step_branch_on_lengths(self, x):
        dim = self.along(x)
        if dim in (None, batch) or dim.is_static():
            return None
        return rf.cond(slots.get_size_tensor() > 1, lambda: rf.slice(x, axis=dim, start=1)[0], lambda: x + 1)

    def step_loop(self, x):
        if self.depth > 1:
            return None
        count = slots.get_size_tensor()
        body = self.keeping_dims(x := self.with_rows(x))
        return self.loop(lambda now: now[0] < count, lambda now: (now[0] + 1, body(now[1])), (0, x))[1]

    def step_scan(self, x):
        dim = self.along(x := self.with_rows(x))
        if dim in (None, batch) or (dim.dimension or 0) > 10 or self.depth > 1:
            return None
        start = rf.zeros(x.remaining_dims(dim), dtype=x.dtype)
        body = self.keeping_dims(start)
        ys, last, _ = rf.scan(spatial_dim=dim, xs=x, initial=start, ys=start, body=lambda x, h: (h + x, body(h + x)))
        return self.pick([ys, last])

    def step_rows_stop(self, x):
        if self.depth > 1:
            return None
        limit = other.get_size_tensor() % 4
        body = self.keeping_dims(x := self.with_rows(x))
        ys, (_, last), _ = rf.scan(
            cond_dims=[batch],
            cond=lambda _, now: now[0] < limit,
            initial=(0, x),
            ys=x,
            body=lambda _, now: (now[1], (now[0] + 1, body(now[1]))),
        )
        return self.pick([ys, last])

    def step_grow(self, x):
        """A cache that begins as `x`, and gets a frame in each step."""
        dim = self.along(x := self.with_rows(x))
        count = slots.get_size_tensor()
        if dim in (None, batch) or dim.is_static():
            return None

        def body(now):
            frame = rf.tanh(rf.reduce_sum(now[1], axis=now[2]) * 0.1 + 1)
            return now[0] + 1, *rf.cum_concat_step(frame, prev_accum=now[1], axis=now[2])

        return self.loop(lambda now: now[0] < count, body, (0, x, dim))[1]
