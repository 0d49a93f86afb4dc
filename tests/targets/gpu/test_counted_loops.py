"""Loops whose number of steps is known beforehand: their results on a GPU, and their launches and waits."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.ir import ops
from dimc.targets.gpu.loops.host_steps import LONGEST_ROUND
from tests.support.programs import after, traced
from tests.support.suite import Suite, assert_rows, batch, floats, ints, load, other, random_rows, time
from tools import cudasim

feat = rf.Dim(5, name="feat")
before = rf.Dim(5, name="before")
hidden = rf.Dim(16, name="hidden")


class Layers(rf.Module):
    def __init__(self):
        super().__init__()
        self.lstm = rf.LSTM(feat, hidden)
        self.project = rf.Linear(feat, hidden)
        self.recur = rf.Linear(hidden, hidden)
        self.moves = rf.Parameter([before, feat])


layers = Layers()
suite = Suite(layers)
pytestmark = pytest.mark.thorough
on_gpus = pytest.mark.parametrize("backend", ["vulkan", "cuda"], indirect=True)


@suite.export
def smooth(x=floats(batch, time, feat)):
    def body(frame, level):
        return 0.5 * level + frame, 0.5 * level + frame

    return rf.scan(spatial_dim=time, xs=x, initial=rf.zeros([batch, feat]), ys=rf.zeros([batch, feat]), body=body)[0]


@suite.export
def filtered(x=floats(batch, time, feat)):
    """A step of a hidden Markov model reduces along a part of a row, and then along all of it."""

    def body(frame, scores):
        paths = rf.combine_bc(rf.replace_dim(scores, in_dim=feat, out_dim=before)[0], "add", layers.moves)
        scores = rf.reduce_logsumexp(paths, axis=before) + frame
        best = rf.reduce_max(scores, axis=feat)
        return best, scores - best

    bests, last, _ = rf.scan(spatial_dim=time, xs=x, initial=rf.zeros([batch, feat]), ys=rf.zeros([batch]), body=body)
    return {"bests": bests, "last": last}


@suite.export
def ctc(x=floats(batch, time, feat), labels=ints(batch, other)):
    x.feature_dim = feat
    loss = rf.ctc_loss(logits=x, targets=labels, input_spatial_dim=time, targets_spatial_dim=other, blank_index=0)
    return {"loss": loss, "gradient": rf.gradient(loss, x)}


@suite.export
def lstm(x=floats(batch, time, feat)):
    return layers.lstm(x, state=layers.lstm.default_initial_state(batch_dims=[batch]), spatial_dim=time)[0]


@suite.export
def elman(x=floats(batch, time, feat)):
    def body(frame, h):
        rf.assert_(rf.reduce_max(frame, axis=feat) < 100, "a frame is too loud")
        return None, rf.tanh(layers.project(rf.relu(frame)) + layers.recur(h))

    return rf.scan(spatial_dim=time, xs=x, initial=rf.zeros([batch, hidden]), body=body)[1]


@suite.export
def triangle(n=ints()):
    return rf.while_loop(lambda state: state[0] < n, lambda state: (state[0] + 1, state[1] + state[0]), (0, 0))[1]


@on_gpus
@pytest.mark.parametrize("lengths", [[0], [3, 0, 18] * 10, [70_000]])
def test_a_map_of_each_element(backend, lengths):
    rows = random_rows(lengths, 5)
    expected = [row.astype(float) for row in rows]
    for row in expected:
        for frame in range(1, len(row)):
            row[frame] += 0.5 * row[frame - 1]
    assert_rows(suite.on(backend).smooth(x=rows).rows("output"), expected)


@on_gpus
def test_reductions_within_a_row(backend):
    rows = random_rows([7, 0, 20], 5)
    result = suite.on(backend).filtered(x=rows)
    for row, bests, last in zip(rows, result.rows("bests"), result["last"], strict=True):
        scores = np.zeros(5)
        for frame, best in zip(row, bests, strict=True):
            scores = np.log(np.exp(scores[:, None] + suite.weights["moves"]).sum(0)) + frame
            assert best == pytest.approx(scores.max(), abs=1e-5)
            scores -= scores.max()
        np.testing.assert_allclose(last, scores, atol=1e-5)
    np.testing.assert_array_equal(suite.on(backend).filtered(x=rows[:1])["last"][0], result["last"][0])


def ctc_arguments(frames, counts):
    generator = np.random.default_rng(0)
    return {"x": random_rows(frames, 5), "labels": [generator.integers(1, 5, count, "int32") for count in counts]}


@on_gpus
def test_shifts_within_a_row_and_their_gradient(backend):
    arguments = ctc_arguments([9, 0, 3, 100], [3, 0, 5, 70])
    result = suite.on(backend).ctc(**arguments)
    expected = suite.on("numpy").ctc(**arguments)
    np.testing.assert_allclose(result["loss"], expected["loss"], rtol=1e-5)
    assert_rows(result.rows("gradient"), expected.rows("gradient"), 1e-3)
    alone = suite.on(backend).ctc(**{name: rows[:1] for name, rows in arguments.items()})
    np.testing.assert_array_equal(alone.rows("gradient")[0], result.rows("gradient")[0])


def elman_in_numpy(row):
    weights = suite.weights
    h = np.zeros(16)
    for projected in row.clip(0) @ weights["project.weight"] + weights["project.bias"]:
        h = np.tanh(projected + h @ weights["recur.weight"] + weights["recur.bias"])
    return h


@on_gpus
@pytest.mark.parametrize("lengths", [[0], [5, 0, 19]])
def test_steps_with_a_layer(backend, lengths):
    rows = random_rows(lengths, 5)
    assert_rows(suite.on(backend).elman(x=rows)["output"], [*map(elman_in_numpy, rows)], 1e-4)


def test_more_steps_than_one_graph_has(cuda):
    rows = random_rows([2, LONGEST_ROUND + 3], 5)
    assert_rows(suite.on("cuda").elman(x=rows)["output"], [*map(elman_in_numpy, rows)], 1e-4)


@on_gpus
def test_a_check_that_fails_in_an_early_step_is_reported(backend):
    rows = random_rows([9], 5)
    rows[0][2] = 200
    with pytest.raises(DimcError, match="too loud"):
        suite.on(backend).elman(x=rows)


@on_gpus
def test_a_count_from_data_can_be_stopped(backend):
    model = suite.on(backend)
    with pytest.raises(dimc.CancelledError), dimc.Cancellation(timeout=0.1):
        model.triangle(n=2**31 - 1)
    assert [model.triangle(n=n)["output"] for n in (-1, 0, 1, 100)] == [0, 0, 0, 4950]


def test_a_stack_of_a_type_that_no_kernel_of_a_step_holds(cuda):
    @dimc.export({"x": dimc.Spec([batch, time], "int64")})
    def sums(x):
        zero = rf.zeros([batch], dtype="int64")
        return rf.scan(spatial_dim=time, xs=x, initial=zero, ys=zero, body=lambda frame, total: (total, total + frame))[
            0
        ]

    result = load(dimc.compile(sums, target="cuda")).sums(x=[[2**40, 1, 1], [5]])
    assert_rows(result.rows("output"), [[0, 2**40, 2**40 + 1], [0]], 0)


def logged(name, **arguments):
    function = getattr(suite.on("cuda"), name)
    dict(function(**arguments))
    with cudasim.recording() as log:
        dict(function(**arguments))
    return log


def test_a_step_of_an_lstm_is_two_launches_and_no_wait(simulator):
    short, long = (logged("lstm", x=random_rows([frames, 3], 5)) for frames in (16, 48))
    assert len(long.launches) - len(short.launches) == 2 * 32
    assert long.waits == short.waits == 1


def test_the_launches_of_ctc_do_not_grow_with_the_frames(simulator):
    short, long = (logged("ctc", **ctc_arguments([frames], [4])) for frames in (10, 1000))
    assert len(long.launches) == len(short.launches)
    assert sum("row_scan" in launch["kernel"] for launch in long.launches) == 2
    assert long.waits == 1


def test_a_projection_of_the_frames_leaves_the_loop():
    (body,) = after(traced(elman), ["hoist"]).functions.values()
    assert [body.home[each] is body for each in body.walk() if isinstance(each.op, ops.Dot)] == [True, False]
