"""Programs that are easily misread. Every expected value is worked out by hand."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.suite import Suite, assert_rows, batch, floats, ints, time

pytestmark = pytest.mark.thorough_if_compiled

feat = rf.Dim(2, name="feat")
vocab = rf.Dim(5, name="vocab")
points = rf.Dim(name="points")
channel = rf.Dim(name="channel")
frames = rf.Dim(name="frames", over=[batch, channel])
square = rf.Linear(feat, feat, with_bias=False)
suite = Suite(square)
suite.weights["weight"] = np.float32([[1, 2], [3, 4]])
narrow = Suite()
with_halves = pytest.mark.parametrize("backend", ["numpy", "cpu", "cuda"], indirect=True)  # Portable Vulkan has none.
MESSAGE = "too quiet; while recording, raise the gain\nsee the manual"


def interpreted(function, **specs):
    return dimc.interpret(dimc.export(specs)(function))


@suite.export
def square_products(x=floats(feat)):
    transposed, _ = rf.replace_dim(square.weight, in_dim=feat, out_dim=(columns := rf.Dim(2)))
    return {
        "right": rf.matmul(x, square.weight, reduce=square.in_dim) + x,
        "left": rf.matmul(square.weight * 2, x, reduce=square.in_dim),
        "transposed": rf.matmul(rf.replace_dim(x, in_dim=feat, out_dim=columns)[0], transposed, reduce=columns),
    }


def test_a_square_weight_is_reduced_over_its_input(backend):
    result = suite.on(backend).square_products(x=[1, 10])
    assert {name: array.tolist() for name, array in result.items()} == {
        "right": [32, 52],
        "left": [62, 84],
        "transposed": [21, 43],
    }


@narrow.export
def halves(x=dimc.Spec([batch, time], "float16")):
    start = rf.zeros([batch], dtype="float16")
    _, total, _ = rf.scan(spatial_dim=time, xs=x, initial=start, body=lambda frame, so_far: (None, so_far + frame))
    return {"total": total, "shrunk": x / 100000, "grown": x * 1e-8 * 1e5, "is_less": x < 1e5}


@with_halves
def test_float16_fills_and_numbers_beyond_its_range(backend):
    result = narrow.on(backend).halves(x=[[20000, 12000], [np.inf]])
    assert result["total"].tolist() == [32000, np.inf]
    assert result["shrunk"].dtype == np.float16
    assert_rows(result.rows("shrunk"), [[0.2, 0.12], [np.inf]], 1e-3)
    assert_rows(result.rows("grown"), [[20, 12], [np.inf]], 2e-3)
    assert_rows(result.rows("is_less"), [[True, True], [False]], 0)


@narrow.export
def table_slope(table=dimc.Spec([vocab, feat], "bfloat16"), ids=ints(points, sparse_dim=vocab)):
    embedded = rf.cast(rf.gather(table, indices=ids), "float32")
    return rf.cast(rf.gradient(embedded, table), "float32").copy_transpose([vocab, feat])


@with_halves
def test_a_narrow_tables_gradient_is_summed_in_float32(backend):
    slope = narrow.on(backend).table_slope(table=np.ones((5, 2)), ids=[0] * 1024 + [2] * 5)["output"]
    assert slope.tolist() == [[1024] * 2, [0] * 2, [5] * 2, [0] * 2, [0] * 2]


@suite.export
def curvatures(x=floats(points)):
    functions = {"log_sigmoid": rf.log_sigmoid, "log_add_exp": lambda x: -rf.log_add_exp(x, 0.0)}
    return {name: rf.gradient(rf.gradient(function(x), x), x) for name, function in functions.items()}


def test_smooth_functions_have_their_curvature_at_zero(backend):
    x = np.array([-1.0, 0.0, 2.0])
    for curvature in suite.on(backend).curvatures(x=x).values():
        np.testing.assert_allclose(curvature, -1 / (2 + 2 * np.cosh(x)), atol=1e-5)


@suite.export
def doublings(x=floats(batch, time)):
    def body(frame, total):
        rf.assert_(frame > 0, MESSAGE)
        _, (_, steps), _ = rf.scan(
            cond_dims=[batch],
            cond=lambda _, now: now[0] < 1,
            body=lambda _, now: (None, (2 * now[0], now[1] + 1)),
            initial=(frame, 0),
        )
        return None, total + steps

    return rf.scan(spatial_dim=time, xs=x, initial=0, body=body)[1]


def test_finished_rows_neither_fail_an_assert_nor_keep_an_inner_scan_going(backend):
    x = [[0.3, 0.1], [0.2, 0], [0, 0]]
    assert suite.on(backend).doublings(x=x, time=[2, 1, 0])["output"].tolist() == [6, 3, 0]


def test_an_assert_keeps_its_whole_message(backend):
    with pytest.raises(dimc.DimcError) as refusal:
        suite.on(backend).doublings(x=[[0.3, -1], [0.2]])
    assert str(refusal.value).endswith(MESSAGE)


@suite.export
def doublings_of_all(x=floats(batch, time)):
    def body(frame, total):
        rf.assert_(rf.reduce_min(frame, axis=batch) > 0, "a frame is not positive")

        def step(now):
            return rf.where(now[0] < 1, 2 * now[0], now[0]), now[1] + rf.cast(now[0] < 1, "int32")

        return None, rf.while_loop(lambda now: rf.reduce_any(now[0] < 1, axis=batch), step, (frame, total))[1]

    return rf.scan(spatial_dim=time, xs=x, initial=0, body=body)[1]


def test_finished_rows_do_not_count_in_a_condition_on_all_rows(backend):
    with dimc.Cancellation(timeout=200):  # Padding of 0 would keep the loop going.
        result = suite.on(backend).doublings_of_all(x=[[0.3, 0.1], [0.2, 0], [0, 0]], time=[2, 1, 0])
    assert result["output"].tolist() == [6, 3, 0]


@suite.export
def filled(x=floats(batch, time, feat)):
    blank = rf.sparse_to_dense(1, axis=feat, label_value=7.0, other_value=-1.0)
    frames = rf.where(time.get_mask(), x, blank, allow_broadcast_all_sources=True)
    best, _, _ = rf.top_k(2 * frames, axis=feat, k=1)
    array = rf.TensorArray.unstack(rf.reduce_sum(best, axis=best.remaining_dims([batch, time])), axis=time)
    _, total = rf.while_loop(
        lambda now: now[0] < time.get_dim_value_tensor(),
        lambda now: (now[0] + 1, now[1] + array[now[0]]),
        (0, rf.zeros([batch])),
    )
    is_frame = rf.cast(rf.compare_bc(rf.range_over_dim(time), "<", time.get_size_tensor()), "float32")
    return {
        "total": total,
        "beyond": rf.gather(frames, indices=9, axis=time),
        "clipped": rf.gather(frames, indices=9, axis=time, clip_to_valid=True),
        "multiplied": rf.gather(x * is_frame, indices=1, axis=time),
        "never filled": rf.gather(x + is_frame, indices=1, axis=time),
        "unmasked": rf.reduce_sum(frames, axis=time, use_mask=False),
    }


def test_padding_that_the_program_has_filled_is_read_as_filled(backend):
    result = suite.on(backend).filled(x=[[[1, 2], [4, 3]], [[5, 6]]])
    assert {name: array.tolist() for name, array in result.items()} == {
        "total": [12, 26],
        "beyond": [[-1, 7], [-1, 7]],
        "clipped": [[4, 3], [5, 6]],
        "multiplied": [[4, 3], [0, 0]],
        "never filled": [[5, 4], [6, 7]],
        "unmasked": [[5, 5], [4, 13]],
    }


def reversed_densely(x):
    return rf.reverse_sequence(x, axis=time, handle_dynamic_dims=False)


@suite.export
def reversed_twice(x=floats(batch, time)):
    return {
        "twice": reversed_densely(reversed_densely(x)),
        "sum": rf.reduce_sum(reversed_densely(x), axis=time, use_mask=False),
    }


def test_a_reversal_keeps_the_frames_that_it_moves_into_the_padding(backend):
    result = suite.on(backend).reversed_twice(x=[[1, 2, 3], [4]])
    assert_rows(result.rows("twice"), [[1, 2, 3], [4]], 0)
    assert result["sum"].tolist() == [6, 4]


def test_a_reversal_that_would_lose_frames_is_refused():
    function = interpreted(lambda x: reversed_densely(x) + 1, x=floats(batch, time))
    assert function(x=[[1, 2], [3, 4]])["output"].tolist() == [[3, 2], [5, 4]]
    with pytest.raises(dimc.DimcError, match="has moved frames into the padding of time"):
        function(x=[[1, 2], [3]])


@suite.export
def selected_rows(x=floats(batch, time), keep=dimc.Spec([batch], "bool")):
    picked, rows = rf.masked_select(x, mask=keep, dims=[batch])
    _, frames = picked.dims
    back = {"mask": keep, "dims": [batch], "in_dim": rows}
    return {
        "means": rf.masked_scatter(rf.reduce_mean(picked, axis=frames), **back),
        "negated": rf.masked_scatter(-picked, x, **back) + x,
        "longer": rf.masked_scatter(rf.pad(picked, axes=[frames], padding=[(1, 0)], value=9)[0], x, **back),
    }


def test_selected_rows_keep_their_lengths(backend):
    result = suite.on(backend).selected_rows(x=[[1, 3], [5, 6, 7, 8], [10]], keep=[True, False, True])
    assert result["means"].tolist() == [2, 0, 10]
    assert_rows(result.rows("negated"), [[0, 0], [10, 12, 14, 16], [0]], 0)
    assert_rows(result.rows("longer"), [[9, 1, 3], [5, 6, 7, 8], [9, 10]], 0)


@suite.export
def nine_pieces(x=floats(batch, time)):
    pieces = [rf.slice(x + 10 * number, axis=time, start=number % 3) for number in range(9)]
    return rf.concat(*pieces)[0]


def test_a_ragged_concatenation_of_many_pieces(backend):
    rows = [np.arange(4.0), np.ones(1)]
    expected = [np.concatenate([row[number % 3 :] + 10 * number for number in range(9)]) for row in rows]
    assert_rows(suite.on(backend).nine_pieces(x=rows).rows("output"), expected, 0)


@suite.export
def waves(angle=floats(points)):
    return {"sin": rf.sin(angle), "cos": rf.cos(angle)}


def test_sines_of_angles_of_any_size(backend):
    angle = np.float32(np.geomspace(1e-3, 3e38, 2000) * np.resize([1, -1], 2000))
    result = suite.on(backend).waves(angle=angle)
    np.testing.assert_allclose(result["sin"], np.sin(angle.astype(float)), atol=2e-6, rtol=0)
    np.testing.assert_allclose(result["cos"], np.cos(angle.astype(float)), atol=2e-6, rtol=0)
    assert np.isnan(suite.on(backend).waves(angle=[np.inf, -np.inf, np.nan])["sin"]).all()


@suite.export
def halved_often(x=floats(batch, time)):
    dim = time
    for _ in range(14):
        dim = (dim + (dim - dim // 2 * 2)) // 2
    return rf.slice(x, axis=time, size=dim)[0]


def test_deeply_nested_dims(backend):
    result = suite.on(backend).halved_often(x=[np.arange(2**14 + 1.0), np.ones(3)])
    assert_rows(result.rows("output"), [[0, 1], [1]], 0)


@pytest.mark.parametrize(
    "count",
    [
        lambda x: rf.num_elements_of_shape([rf.Dim(x), rf.Dim(x)]),
        lambda x: (rf.Dim(x) * rf.Dim(x)).get_size_tensor(),
        lambda x: (rf.Dim(x) * 50_000).get_size_tensor(),
        lambda x: rf.Dim(rf.cast(x, "int64") * rf.cast(x, "int64")).get_size_tensor(),
    ],
)
def test_a_count_is_right_or_refused(count):
    function = interpreted(lambda x: count(x) // x, x=ints())
    assert function(x=40_000)["output"] in (40_000, 50_000)
    with pytest.raises(dimc.DimcError, match=r"exceeds 2\*\*31 - 1"):
        function(x=70_000)


@pytest.mark.parametrize(
    "grown",
    [
        lambda x: rf.repeat(x, in_spatial_dim=time, repeats=x)[0],
        lambda x: rf.pad(x, axes=[time], padding=[(rf.reduce_max(x, axis=time),) * 2])[0],
    ],
)
def test_a_length_that_would_wrap_is_refused(grown):
    with pytest.raises(dimc.DimcError, match=r"exceeds 2\*\*31 - 1"):
        interpreted(grown, x=ints(batch, time))(x=[[2**30] * 4 + [5]])


@pytest.mark.parametrize("derived", [lambda dim: dim * 4, lambda dim: dim + dim + dim, lambda dim: dim + 2**30])
def test_a_very_long_dim_does_not_wrap(derived):
    function = interpreted(lambda x: derived(rf.Dim(x)).get_size_tensor(), x=ints())
    assert function(x=2**28)["output"] == derived(2**28)
    with pytest.raises(dimc.DimcError, match=r"exceeds 2\*\*31 - 1"):
        function(x=2**30)


def test_the_last_length_that_fits_is_taken():
    function = interpreted(lambda x: (rf.Dim(x) + 3).get_size_tensor(), x=ints())
    assert function(x=2**31 - 4)["output"] == 2**31 - 1
    with pytest.raises(dimc.DimcError, match=r"exceeds 2\*\*31 - 1"):
        function(x=2**31 - 3)


@suite.export
def mixed_down(x=floats(batch, channel, frames)):
    return rf.reduce_mean(x, axis=channel)


def test_a_mean_over_one_of_two_outer_dims(backend):
    result = suite.on(backend).mixed_down(x=[[[1, 2], [3, 9]], [[4, 9], [8, 5]]], frames=[[2, 1], [1, 2]])
    assert result["output"].tolist() == [[2, 2], [6, 5]]


@suite.export
def counted(first=ints(batch, sparse_dim=vocab)):
    def step(token, state):
        return rf.one_hot(rf.set_sparse_dim((token + 1) % 5, vocab)), state

    search = {"first": first, "state": None, "end": [1, 3], "max_steps": 9, "keep_end": True}
    return rf.search.greedy(step, **search)[0]


def test_a_search_ends_at_any_of_its_end_tokens(backend):
    assert_rows(suite.on(backend).counted(first=[1, 3, 0]).rows("output"), [[2, 3], [4, 0, 1], [1]], 0)


def test_a_scan_keeps_its_frames_feature_dim():
    def with_running_sum(x):
        zeros = rf.zeros([batch, feat])
        sums, _, _ = rf.scan(spatial_dim=time, xs=x, initial=zeros, ys=zeros, body=lambda a, b: (a + b, a + b))
        return rf.concat_features(x, sums)

    result = interpreted(with_running_sum, x=floats(batch, time, feat))(x=[[[1, 2], [3, 4]], [[5, 6]]])
    assert_rows(result.rows("output"), [[[1, 2, 1, 2], [3, 4, 4, 6]], [[5, 6, 5, 6]]])


def test_exclusive_or_takes_bool_alone():
    assert interpreted(lambda x: (x > 0) ^ True, x=ints(points))(x=[0, 2])["output"].tolist() == [True, False]
    with pytest.raises(dimc.DimcError, match=r"\^ takes bool"):
        interpreted(lambda x: x ^ 1, x=ints(points))(x=[2])


def test_appending_to_a_slice_keeps_its_members():
    first, second, third, fourth = (rf.Linear(feat, feat) for _ in range(4))
    assert list(rf.ModuleList(first, second, third)[1:].append(fourth)) == [second, third, fourth]


def test_a_parameters_own_weight_decay_may_be_zero():
    model = {name: rf.Parameter([], initial=1.0) for name in ("set", "unset")}
    model["given"] = rf.Parameter([], initial=1.0, weight_decay=0)
    model["set"].weight_decay = 0.0
    optimizer = rf.optim.AdamW([*model.values()], 0.1, weight_decay=0.5)

    @dimc.export({}, model=model, train=True)
    def step():
        optimizer.minimize(0 * sum(model.values()))
        return model

    assert dict(dimc.interpret(step)()) == pytest.approx({"set": 1, "unset": 0.95, "given": 1})
    assert model["unset"].weight_decay == 0
