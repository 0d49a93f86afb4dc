"""Layers for every path of the narrow kernels, and what plain NumPy makes of them."""

import math

import numpy as np

import dimc
import dimc.frontend as rf
from dimc.format.dtypes import numpy_dtype
from dimc.passes.quantize import quantize
from tests.support import reference
from tests.support.programs import traced
from tests.support.suite import batch, floats, ints, random_weights, time

vocab = rf.Dim(70, name="vocab")
feat = rf.Dim(64, name="feat")
hidden = rf.Dim(192, name="hidden")
odd = rf.Dim(48, name="odd")  # Its groups have 16 features.
wide = rf.Dim(3200, name="wide")  # Several K blocks.
out = rf.Dim(101, name="out")
heads = rf.Dim(2, name="heads")
head = rf.Dim(32, name="head")

model = rf.Module()
model.embedding = rf.Embedding(vocab, feat)
model.norm = rf.LayerNorm(feat)
model.q, model.k, model.v, model.mix = (rf.Linear(feat, feat) for _ in range(4))
model.up = rf.Linear(feat, hidden)
model.down = rf.Linear(hidden, feat)
model.from_odd = rf.Linear(odd, out)
model.from_wide = rf.Linear(wide, out)
model.conv = rf.Conv1d(feat, out, 3, padding="same")
WEIGHTS = random_weights(model)
WEIGHTS["up.weight"][:, 3] = 0
WEIGHTS["up.weight"][:32, 5] = 0.25  # A group of one sign and one size, for sums that would saturate.
LAYERS = ["q", "k", "v", "mix", "up", "down", "from_odd", "from_wide"]


@dimc.export(
    {"x": floats(batch, time, feat), "y": floats(batch, wide), "ids": ints(batch, sparse_dim=vocab)}, model=model
)
def forward(x, y, ids):
    normal = model.norm(x)
    q, k, v = (rf.split_dims(layer(normal), axis=feat, dims=[heads, head]) for layer in (model.q, model.k, model.v))
    attended, _ = rf.merge_dims(rf.dot_attention(q, k, v, key_dim=head, axis=time), dims=[heads, head], out_dim=feat)
    up = model.up(x)
    return {
        "up": up,
        "stored": model.down(up),
        "staged": model.down(rf.relu(model.up(normal))),
        "attended": model.mix(attended),
        "odd": model.from_odd(rf.slice(y, axis=wide, start=5, size=odd)[0]),
        "wide": model.from_wide(y),
        "conv": model.conv(x, in_spatial_dim=time)[0],
        "embedded": model.embedding(ids),
        "best": rf.reduce_argmax(rf.matmul(x, model.embedding.weight, reduce=feat), axis=vocab),
    }


def inputs(lengths):
    generator = np.random.default_rng(0)
    x = [generator.normal(size=(length, 64)).astype("float32") for length in lengths]
    x[0][0] = np.tile([63.6, 63.4, -63.6, -63.4, *[0] * 28], 2)  # The largest pairs of both signs.
    x[0][1:2, 7] = 500  # An outlier.
    x[0][2:3, 32:] = 0
    y = generator.normal(size=(len(lengths), 3200)).astype("float32")
    return {"x": x, "y": y, "ids": generator.integers(0, 70, len(lengths), "int32")}


def in_int8(x):
    """Each group of 32 features, or fewer, in the finest steps at which a pair's features of one sign add up to 127 at
    most, and the even pairs and the odd ones each have a norm of 179 at most.
    """
    groups = np.reshape(x, (-1, math.gcd(x.shape[-1], 32))).astype(float)
    pairs = groups.reshape(len(groups), groups.shape[1] // 2, 2)
    steps = [np.maximum(sign * pairs, 0).sum(2).max(1) / 127 for sign in (1, -1)]
    steps += [np.linalg.norm(pairs[:, first::2], axis=(1, 2)) / 179 for first in (0, 1)]
    step = np.maximum(np.max(steps, 0), 1e-30)[:, None]
    return (np.rint(groups / step) * step).reshape(x.shape)


def in_bfloat16(array):
    return np.asarray(array, "float32").astype(numpy_dtype("bfloat16")).astype(float)


def in_float8(x):
    """Each row to 4 significant bits, in a unit of which its largest element has 448, and to steps of 2**-9 or more."""
    unit = np.maximum(abs(x).max(-1, keepdims=True, initial=0).astype(float), 1e-30) / 448
    step = 2.0 ** np.maximum(np.frexp(x / unit)[1] - 4, -9) * unit
    return np.rint(x / step) * step


def dequantized(export, weights, mode, rounded=np.asarray):
    """What the parameters that the pass makes stand for. Its own tests check their values."""
    stored = {name: np.asarray(each) for name, each in quantize(traced(export), weights, mode)[1].items()}
    values = dict(weights)
    for name in (each for each in weights if f"{each}:scale" in stored):
        levels = stored[name].astype(float)
        axis = int(name in ("conv.filter", "embedding.weight"))
        if f"{name}:zero" in stored:
            zero, scale = (stored[f"{name}:{each}"].repeat(32, axis) for each in ("zero", "group_scale"))
            levels = rounded((levels - zero) * scale)
        values[name] = (levels.T * stored[f"{name}:scale"]).T if axis else levels * stored[f"{name}:scale"]
    return values


def expected(weights, rounded, x, y, ids):
    """Each output's rows, from weights that are rounded already and a function that rounds a layer's input."""

    def layer(name, rows):
        return reference.linear(rounded(rows), weights, name)

    def attended(normal):
        q, k, v = (layer(name, normal).reshape(-1, 2, 32) for name in "qkv")
        return layer("mix", reference.attention(q, k, v).reshape(-1, 64))

    tied = np.asarray if rounded is in_float8 else rounded  # There a filter and an embedding are as in int8.
    normals = [reference.layer_norm(row, weights, "norm") for row in x]
    return {
        "up": [layer("up", row) for row in x],
        "stored": [layer("down", layer("up", row)) for row in x],
        "staged": [layer("down", np.maximum(layer("up", row), 0)) for row in normals],
        "attended": [*map(attended, normals)],
        "odd": layer("from_odd", y[:, 5:53]),
        "wide": layer("from_wide", y),
        "conv": [reference.conv(tied(row), weights, "conv") for row in x],
        "embedded": weights["embedding.weight"][ids],
        "best": [(tied(row) @ weights["embedding.weight"].T).argmax(-1) for row in x],
    }


def assert_agrees(outputs, wanted, step):
    """A last bit can tip a rounding, which moves a few values by a share of its `step`. Most must agree closely."""
    for name, rows in wanted.items():
        want = np.concatenate(rows)
        errors = abs(outputs[name].reshape(want.shape) - want) / max(np.median(abs(want)), 1)
        assert np.quantile(errors, 0.7) < (step if name == "attended" else 1e-5), name
        assert errors.max() < 10 * step, name


def flat(result):
    return {
        name: np.concatenate(result.rows(name) if result[name].ndim > 2 or name == "best" else result[name])
        for name in result
    }
