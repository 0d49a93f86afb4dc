"""Nested state whose rows have their own lengths, and the functions that resize and number rows."""

import numpy as np
import pytest

import dimc.frontend as rf
from tests.support.suite import Suite, assert_rows, batch, floats, ints, other, poisoned, random_rows, time

pytestmark = pytest.mark.thorough_if_compiled

feat = rf.Dim(6, name="feat")
suite = Suite()
XS = random_rows([3, 0, 5, 1])
ZS = random_rows([1, 2, 0, 4], seed=1)
BOTH = {"x": poisoned(XS), "time": [3, 0, 5, 1], "z": poisoned(ZS), "other": [1, 2, 0, 4]}


@suite.export
def states(x=floats(batch, time), z=floats(batch, other), picks=ints(batch)):
    total = rf.reduce_sum(x, axis=time)
    state = rf.State(frames=x, dim=time, inner=[total, None], constant=rf.convert_to_tensor(7))
    second = rf.State(frames=z, dim=other, inner=[-total, None], constant=state.constant)
    is_odd = picks % 2 == 1
    gathered = rf.nested.gather_nested(state, indices=rf.set_sparse_dim(picks, batch))
    either = rf.nested.where_nested(state, second, condition=is_odd)
    kept = rf.nested.mask_nested(state, mask=is_odd, mask_value=second, allow_dim_extension=False)
    zeroed = rf.nested.mask_nested(state, mask=is_odd, mask_value=0)
    assert gathered.dim in gathered.frames.dims and either.dim in either.frames.dims and kept.dim == either.dim
    assert kept.constant.dims == zeroed.constant.dims == () and gathered.inner[1] is None

    (chosen, dim), rows, dim_map = rf.nested.masked_select_nested((x, time), mask=is_odd, dims=[batch])
    back = {"mask": is_odd, "dims": [batch], "in_dim": rows, "masked_select_dim_map": dim_map}
    doubled, same_dim = rf.nested.masked_scatter_nested((chosen * 2, dim), (x, time), **back)
    assert same_dim == time
    longer = rf.cum_concat_step(rf.ones([rows]), prev_accum=chosen, axis=dim)
    grown, grown_dim = rf.nested.masked_scatter_nested(longer, (z, other), **back)
    return {
        "gathered": gathered.frames.copy_transpose([batch, gathered.dim]),
        "gathered_total": gathered.inner[0],
        "either": either.frames,
        "either_total": either.inner[0],
        "kept": kept.frames,
        "zeroed": zeroed.frames,
        "doubled": doubled,
        "grown": grown.copy_transpose([batch, grown_dim]),
    }


@pytest.mark.parametrize("picks", [[3, 3, 0, 1], [2, 0, 2, 2]])
def test_rows_take_their_lengths_along(backend, picks):
    result = suite.on(backend).states(**BOTH, picks=picks)
    rows = [(x, z, pick % 2) for x, z, pick in zip(XS, ZS, picks, strict=True)]
    assert_rows(result.rows("gathered"), [XS[pick] for pick in picks])
    assert_rows(result["gathered_total"], [XS[pick].sum() for pick in picks])
    assert_rows(result.rows("either"), [x if is_odd else z for x, z, is_odd in rows])
    assert_rows(result.rows("kept"), [x if is_odd else z for x, z, is_odd in rows])
    assert_rows(result["either_total"], [x.sum() if is_odd else -x.sum() for x, _, is_odd in rows])
    assert_rows(result.rows("zeroed"), [x * is_odd for x, _, is_odd in rows])
    assert_rows(result.rows("doubled"), [x * (1 + is_odd) for x, _, is_odd in rows])
    assert_rows(result.rows("grown"), [np.append(x, 1) if is_odd else z for x, z, is_odd in rows])


@suite.export
def resizing(x=floats(batch, time), z=floats(batch, other)):
    total = rf.reduce_sum(z, axis=other)
    lengths = time.get_size_tensor()
    return {
        "fitted": rf.replace_dim_v2(x, in_dim=time, out_dim=other),
        "filled": rf.expand_make_non_empty(x, axis=time)[0],
        "updated": rf.slice_update(x, total, axis=time, start=other.get_size_tensor()),
        "stacked": rf.stack([total + step for step in range(5)], out_dim=time)[0].copy_transpose([batch, time]),
        "masked": rf.gather(x.copy_masked(9.0), indices=rf.convert_to_tensor(2), axis=time),
        "strided": rf.ones([batch], dtype="int32").copy_compatible_to_dims(
            [batch, time.ceildiv_right(2)], unbroadcast=True
        )
        * rf.range_over_dim_strided(time, stride=2)[0],
        "numbers": rf.range_over_merged_dims([batch, time]),
        "line": rf.linspace_over_dim(time, 1.0, 3.0).copy_transpose([batch, time]),
        "last": rf.last_frame_position_of_dim(time),
        "fraction": rf.masked_fraction_of_shape([batch, time]),
        "convolved": rf.calc_conv_out_length(lengths, filter_size=2, stride=2, padding="valid"),
        "transposed": rf.calc_transposed_conv_out_length(lengths, filter_size=3, stride=2, padding="valid"),
    }


def test_resizing_and_numbering(backend):
    result = suite.on(backend).resizing(**BOTH)
    pairs = list(zip(XS, ZS, strict=True))
    assert_rows(result.rows("fitted"), [np.append(x, np.zeros(5))[: len(z)] for x, z in pairs])
    assert_rows(result.rows("filled"), [x if len(x) else [0] for x in XS])
    assert_rows(result.rows("updated"), [np.where(np.arange(len(x)) == len(z), z.sum(), x) for x, z in pairs])
    assert_rows(result.rows("stacked"), [z.sum() + np.arange(len(x)) for x, z in pairs])
    assert_rows(result["masked"], [XS[0][2], 9, XS[2][2], 9])
    assert_rows(result.rows("strided"), [[0, 2], [], [0, 2, 4], [0]])
    assert_rows(result.rows("numbers"), [[0, 1, 2], [], [3, 4, 5, 6, 7], [8]])
    assert_rows(result.rows("line"), [np.linspace(1, 3, len(x), endpoint=False) for x in XS])
    assert result["last"].tolist() == [2, 0, 4, 0]
    assert result["fraction"] == pytest.approx(9 / 20)
    assert result["convolved"].tolist() == [1, 0, 2, 0]
    assert result["transposed"].tolist() == [7, 1, 11, 3]


@suite.export
def reducing(x=floats(batch, time, feat), slots=ints(batch, time)):
    where = {"indices": slots, "indices_dim": time, "out_dim": rf.Dim(3, name="slots")}
    return {
        "maxout": rf.reduce_out(x, mode="max", num_pieces=3),
        "mean": rf.scatter_mean(rf.gather(x, indices=0, axis=feat), **where),
        "count": rf.scatter_count(**where),
        "limited": rf.limit_repeats(slots * 3, in_spatial_dim=time, max_len_factor=2.5),
    }


def test_reducing_groups(backend):
    rows = random_rows([3, 0, 2], 6)
    result = suite.on(backend).reducing(x=rows, slots=[[2, 0, 2], [], [1, 0]])
    assert_rows(result.rows("maxout"), [row.reshape(-1, 2, 3).max(2) for row in rows])
    first, _, last = (row[:, 0] for row in rows)
    assert_rows(result["mean"], [[first[1], 0, (first[0] + first[2]) / 2], [0, 0, 0], [last[1], last[0], 0]])
    assert result["count"].tolist() == [[1, 0, 2], [0, 0, 0], [1, 1, 0]]
    assert_rows(result.rows("limited"), [[3, 0, 3], [], [3, 0]])


@pytest.mark.fast
def test_the_lengths_of_convolutions():
    assert rf.calc_conv_out_length(11, filter_size=3, stride=2, padding="valid", dilation_rate=2) == 4
    assert rf.calc_conv_out_length(time, filter_size=3, stride=2, padding="same") == time.ceildiv_right(2)
    assert rf.make_conv_out_spatial_dims([time, feat], filter_size=3, padding="valid") == [time - 2, feat - 2]
    assert rf.make_transposed_conv_out_spatial_dims([time], filter_size=2, padding="same") == [2 * time]
    assert rf.calc_transposed_conv_out_length(4, filter_size=3, stride=2, padding="valid", output_padding=1) == 10
