"""Reshaping along ragged dims."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.suite import Suite, batch, floats, ints, other, poisoned, time
from tests.support.table import Table, at_most, feat

pytestmark = pytest.mark.thorough_if_compiled

two = rf.Dim(2, name="two")
three = rf.Dim(3, name="three")


def padded(row, left, right, mode):
    return np.pad(row, (left, right), mode) if len(row) else np.zeros(left + right)


def windows(row, size, left, stride=1, count=None, fill=0):
    wide = np.concatenate([np.full(left, fill), row, np.full(size, fill)])
    return np.reshape(
        [wide[start : start + size] for start in range(0, len(row) if count is None else count, stride)], (-1, size)
    )


def pad_time(source, left, right, **options):
    return rf.pad(source, axes=[time], padding=[(left, right)], **options)


def chunks(s, **options):
    return rf.split_dims(s, axis=time, dims=[rf.Dim(name="chunks", over=batch), three], **options)


def limited(s, ids):
    once = np.minimum(ids, 1)
    room = max(1.5 * len(s) - np.minimum(ids, 1).sum(), 0)
    return np.repeat(
        s, ids if (ids - once).sum() <= room else once + ((ids - once) * (room / (ids - once).sum())).astype(int)
    )


def cut_again(x, z):
    joined, both = rf.concat((x, time), (z, other))
    return rf.split(joined, axis=both, out_dims=[other, time])[1]


test_rows = Table(
    {
        "merge": (lambda x: rf.merge_dims(x, dims=[time, feat]), lambda x: x.ravel()),
        "merge static first": (lambda x: rf.merge_dims(x, dims=[feat, time]), lambda x: x.T.ravel()),
        "merge two ragged": (
            lambda s, ids2: rf.merge_dims(rf.combine_bc(s, "+", ids2), dims=[other, time]),
            lambda s, ids2: np.add.outer(ids2, s).ravel(),
        ),
        "chunks": (lambda s: chunks(s, pad_value=9), lambda s: np.append(s, [9] * (-len(s) % 3)).reshape(-1, 3)),
        "reshape": (lambda x: rf.reshape(x, [time, feat], [two, 2 * time]), lambda x: x.reshape(2, 2 * len(x))),
        "split padded": (
            lambda x: rf.split_dims(x, axis=feat, dims=[two, three], pad_to_multiples=True),
            lambda x: np.pad(x, [(0, 0), (0, 2)]).reshape(-1, 2, 3),
        ),
        "concat": (lambda x, z: rf.concat((z, other), (x, time), (z, other)), lambda x, z: np.concatenate([z, x, z])),
        "concat broadcast": (
            lambda x: rf.concat((rf.range_over_dim(two), two), (x, time), allow_broadcast=True)[0].copy_transpose(
                [batch, two + time, feat]
            ),
            lambda x: np.concatenate([[[0] * 4, [1] * 4], x]),
        ),
        "concat_features": (lambda x: rf.concat_features(x, -x), lambda x: np.hstack([x, -x])),
        "split": (cut_again, lambda x, z: np.concatenate([x, z])[len(z) :]),
        "stack": (lambda s: rf.stack([s, -s, s * 2]), lambda s: np.stack([s, -s, s * 2])),
        "unstack": (lambda x: rf.unstack(x, axis=feat)[2], lambda x: x[:, 2]),
        "gating": (lambda x: rf.gating(x), lambda x: x[:, :2] / (1 + np.exp(-x[:, 2:]))),
        "pad": (lambda s: pad_time(s, 2, 1, value=7), lambda s: np.r_[7, 7, s, 7]),
        "pad by rows": (
            lambda s, n: pad_time(s, n, other, out_dims=[at_most(30)]),
            lambda s, n, z: np.pad(s, (n, len(z))),
        ),
        "pad with a tensor": (
            lambda z, x: pad_time(x, 0, 1, value=rf.reduce_sum(z, axis=other)),
            lambda x, z: np.vstack([x, z.sum(0)]),
        ),
        "crop": (lambda s: pad_time(s, -2, 1), lambda s: np.r_[s, 0][2:]),
        "pad two": (
            lambda x: rf.pad(x, axes=[feat, time], padding=[(1, 0), (0, 2)]),
            lambda x: np.pad(x, [(0, 2), (1, 0)]),
        ),
        "replicate": (lambda s: pad_time(s, 2, 3, mode="replicate"), lambda s: padded(s, 2, 3, "edge")),
        "reflect": (lambda s: pad_time(s, 4, 3, mode="reflect"), lambda s: padded(s, 4, 3, "reflect")),
        "circular": (lambda s: pad_time(s, 4, 3, mode="circular"), lambda s: padded(s, 4, 3, "wrap")),
        "window": (
            lambda s: rf.window(s, spatial_dim=time, window_dim=feat, pad_value=5),
            lambda s: windows(s, 4, 1, fill=5),
        ),
        "window left": (
            lambda s: rf.window(s, spatial_dim=time, window_dim=three, window_left=2, stride=2),
            lambda s: windows(s, 3, 2, 2),
        ),
        "window right": (
            lambda s, n: rf.window(s, spatial_dim=time, window_dim=three, window_right=2, stride=n + 1),
            lambda s, n: windows(s, 3, 0, n + 1),
        ),
        "window valid": (
            lambda s: rf.window(s, spatial_dim=time, window_dim=three, padding="valid", stride=2),
            lambda s: windows(s, 3, 0, 2, len(s) - 2),
        ),
        "slice": (lambda s: rf.slice(s, axis=time, start=1, end=-2, step=2), lambda s: s[1:-2:2]),
        "slice head": (lambda s: rf.slice(s, axis=time, end=3), lambda s: s[:3]),
        "slice tail": (lambda s: rf.slice(s, axis=time, start=-3), lambda s: s[-3:]),
        "slice by rows": (
            lambda s, n: rf.slice(s, axis=time, start=n, end=n + 6, step=n + 1, out_dim=at_most(6)),
            lambda s, n: s[n : n + 6 : n + 1],
        ),
        "slice a size": (lambda s: rf.slice(s, axis=time, start=1, size=3), lambda s: np.r_[s, 0, 0, 0, 0][1:4]),
        "slice a size by rows": (
            lambda s, n: rf.slice(s, axis=time, start=n, size=other),
            lambda s, n, z: s.take(n + np.arange(len(z)), mode="clip") if len(s) else np.zeros(len(z)),
        ),
        "slice features": (lambda x: rf.slice(x, axis=feat, start=-3, end=3), lambda x: x[:, 1:3]),
        "shift_right": (
            lambda s: rf.shift_right(s, axis=time, pad_value=3, amount=2),
            lambda s: np.r_[3, 3, s][: len(s)],
        ),
        "shift_left": (lambda ids: rf.shift_left(ids, axis=time, pad_value=3), lambda ids: np.r_[ids, 3][1:]),
        "shift around": (lambda s, n: rf.shift(s, axis=time, offset=-n, wrap=True), lambda s, n: np.roll(s, -n)),
        "reverse": (lambda x: rf.reverse_sequence(x, axis=time), lambda x: x[::-1]),
        "repeat": (
            lambda x, ids: rf.repeat(x, in_spatial_dim=time, repeats=ids, out_spatial_dim=at_most(48)),
            lambda x, ids: np.repeat(x, ids, 0),
        ),
        "repeat limited": (
            lambda s, ids: rf.repeat(
                s, in_spatial_dim=time, repeats=ids, max_len_factor=1.5, out_spatial_dim=at_most(48)
            ),
            limited,
        ),
        "cumsum": (lambda x: rf.cumsum(x, spatial_dim=time), lambda x: x.cumsum(0)),
        "cumsum of many dims": (
            lambda image, z: rf.cumsum(rf.combine_bc(image, "+", z), spatial_dim=time),
            lambda image, z: (image[..., None] + z.T).cumsum(0),
        ),
        "cumsum exclusive": (
            lambda ids: rf.cumsum(ids, spatial_dim=time, exclusive=True),
            lambda ids: ids.cumsum() - ids,
        ),
        "transpose": (lambda x: rf.transpose(x, [feat, batch, time]), lambda x: x.T),
        "broadcast": (lambda s: rf.broadcast(s, [batch, two, time]), lambda s: np.stack([s, s])),
        "anonymize": (lambda x: rf.anonymize(x), lambda x: x),
        "einsum": (
            lambda x, z, s: rf.einsum([x, z, s], out_dims=[batch, other]),
            lambda x, z, s: np.einsum("tf,of,t->o", x, z, s),
        ),
    }
).test()

suite = Suite()


@suite.export
def across_rows(s=floats(batch, time)):
    packed, tokens = rf.pack_padded(s, dims=[batch, time])
    return {
        "packed": packed,
        "time first": rf.merge_dims(s, dims=[time, batch])[0],
        "longest first": rf.pack_padded(s, dims=[batch, time], enforce_sorted=True)[0],
        "unpacked": rf.pad_packed(rf.cumsum(packed, spatial_dim=tokens), in_dim=tokens, dims=[batch, time]),
        "beams": rf.merge_dims(rf.expand_dim(s, two), dims=[batch, two])[0],
        "rows reversed": rf.reverse_sequence(rf.reduce_sum(s, axis=time), axis=batch),
        "dense concat": rf.concat((s, time), (s, time), handle_dynamic_dims=False)[0],
        "dense pad": pad_time(s, 0, 1, value=9, handle_dynamic_dims=False)[0],
        "mask": rf.sequence_mask([batch, time]),
        "einsum": rf.einsum([s, s]),
    }


def test_programs_that_mix_rows(backend):
    result = suite.on(backend).across_rows(s=poisoned([np.array([1]), np.array([]), np.array([2, 3])]), time=[1, 0, 2])
    assert {name: array.tolist() for name, array in result.items()} == {
        "packed": [1, 2, 3],
        "time first": [1, 2, 3],
        "longest first": [2, 3, 1],
        "unpacked": [[1, 0], [0, 0], [3, 6]],
        "beams": [[1, 0], [1, 0], [0, 0], [0, 0], [2, 3], [2, 3]],
        "rows reversed": [5, 0, 1],
        "dense concat": [[1, 0, 1, 0], [0, 0, 0, 0], [2, 3, 2, 3]],
        "dense pad": [[1, 0, 9], [0, 0, 9], [2, 3, 9]],
        "mask": [[True, False], [False, False], [True, True]],
        "einsum": 14,
    }
    assert suite.on(backend).across_rows(s=[[1, 2], [3]])["time first"].tolist() == [1, 3, 2]
    assert suite.on(backend).across_rows(s=[])["packed"].shape == (0,)


@suite.export
def exact_chunks(ids=ints(batch, time)):
    return chunks(ids, pad_to_multiples=False)


def test_a_split_that_does_not_come_out_even_is_refused(backend):
    assert suite.on(backend).exact_chunks(ids=[[1, 2, 3], []]).lengths("output").tolist() == [1, 0]
    with pytest.raises(dimc.DimcError, match="do not make the lengths of time"):
        suite.on(backend).exact_chunks(ids=[[1, 2, 3], [4]])
