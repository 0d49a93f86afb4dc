"""What a config reads beyond a row's end, as the backtrace of a beam search does."""

import textwrap

import pytest

import dimc
import dimc.frontend as rf
from dimc.errors import DimcError
from tests.support.suite import load

pytestmark = pytest.mark.thorough_if_compiled

HEAD = """\
import returnn.frontend as rf
from returnn.frontend.tensor_array import TensorArray
from returnn.tensor import Dim, Tensor, batch_dim

time, beam = Dim(None, name="time"), Dim(2, name="beam")
extern_data = {"data": {"dims": [batch_dim, time], "dtype": "int32"}}

def get_model(**_):
    return rf.Module()

def backwards(x, *dims):
    frames = TensorArray.unstack(x, axis=time)
    start = time.get_dim_value_tensor() - 1, TensorArray(Tensor("label", dims=[batch_dim, *dims], dtype="int32"))
    return rf.while_loop(lambda s: s[0] >= 0, lambda s: (s[0] - 1, s[1].push_back(frames[s[0]])), start)[1]

def forward_step(*, extern_data, **_):
    x = extern_data["data"]
    last = time.get_dim_value_tensor() - 1
    short = Dim(time.get_size_tensor() - 1, name="short")
    flip = lambda y, dim: rf.gather(y, indices=last - rf.range_over_dim(dim), axis=dim)
"""
FIRST_LINE = HEAD.count("\n") + 1
ROWS = [[1, 2, 3, 4, 5], [7, 8, 9]]
BACKTRACES = """
    flip(backwards(x).stack(axis=time), time).mark_as_output("whole")
    flip(backwards(x).stack(axis=short), short).mark_as_output("cut")
    flip(backwards(x).stack(axis=short) * 10 + backwards(x + 1).stack(axis=short), short).mark_as_output("computed")
    beams = backwards(x + 100 * rf.range_over_dim(beam), beam).stack(axis=short)
    best = rf.reduce_min(time.get_size_tensor() * 0 + 1 + rf.range_over_dim(beam), axis=beam)
    flip(rf.gather(beams, indices=best, axis=beam), short).mark_as_output("best")
    stacked = backwards(x).stack(axis=short)
    rf.reverse_sequence(stacked, axis=short, handle_dynamic_dims=False).mark_as_output("reversed")
    rf.gather(stacked, indices=-1, axis=short).mark_as_output("first")
"""


def written(folder, body):
    (folder / "config.py").write_text(HEAD + textwrap.indent(textwrap.dedent(body).lstrip(), "    "))
    return folder / "config.py"


def check_backtraces(model):
    for rows in (ROWS, ROWS[1:]):
        out = model.forward_step(data=rows)
        cut = [row[:-1] for row in rows]
        expected = {
            "whole": rows,
            "cut": cut,
            "computed": [[11 * label + 1 for label in row] for row in cut],
            "best": [[100 + label for label in row] for row in cut],
            "reversed": cut,
        }
        assert {name: [row.tolist() for row in out.rows(name)] for name in expected} == expected
        assert out["first"].tolist() == [row[0] for row in rows]


def built(path, backend):
    if backend == "numpy":
        return dimc.interpret(path, from_="returnn")
    return load(dimc.compile(path, from_="returnn", target=backend))


@pytest.mark.covered_on("cpu", "vulkan")
def test_a_backtrace_reads_the_frames_beyond_a_rows_end(tmp_path, backend):
    check_backtraces(built(written(tmp_path, BACKTRACES), backend))


# A hypothesis ends with the label 0. The best one copies the row, and the other leaves out the row's last label.
SEARCH = """
    vocab = Dim(10, name="vocab")
    label, length = rf.range_over_dim(vocab), time.get_size_tensor()

    def step(state):
        t, scores, ended, lengths, labels, origins = state
        costs = rf.where(label == 0, rf.where(t >= length, 0.0, rf.where(t == length - 1, 1.0, 50.0)), 50.0)
        costs = rf.where((label == rf.gather(x, indices=t, axis=time, clip_to_valid=True)) & (t < length), 0.0, costs)
        costs = rf.where(ended, rf.where(label == 0, 0.0, 1e9), costs)
        scores, (origin, chosen), _ = rf.top_k(scores - costs, axis=[beam, vocab], k_dim=beam)
        lengths = rf.gather(lengths, indices=origin) + rf.cast(chosen != 0, "int32")
        return t + 1, scores, chosen == 0, lengths, labels.push_back(chosen), origins.push_back(origin)

    def back(state):
        t, at, found = state
        return t - 1, rf.gather(origins[t], indices=at), found.push_back(rf.gather(labels[t], indices=at))

    zeros = rf.zeros([batch_dim, beam], dtype="int32")
    array = lambda dim: TensorArray(Tensor("frame", dims=[batch_dim, beam], sparse_dim=dim))
    start = last * 0, rf.cast(zeros - 1000 * rf.range_over_dim(beam), "float32"), zeros > 0, zeros
    goes_on = lambda state: ~rf.reduce_all(state[2], axis=[batch_dim, beam])
    steps, _, _, lengths, labels, origins = rf.while_loop(goes_on, step, (*start, array(vocab), array(beam)))
    at = rf.set_sparse_dim(zeros + rf.range_over_dim(beam), beam)
    _, _, found = rf.while_loop(lambda state: state[0] >= 0, back, (steps - 1, at, array(vocab)))
    out = Dim(lengths, name="out")
    hyps = rf.gather(found.stack(axis=out), indices=steps - 1 - rf.range_over_dim(out), axis=out)
    hyps.mark_as_default_output(shape=[batch_dim, beam, out])
"""


@pytest.mark.covered_on("cuda", "xla")
def test_a_beam_search_gives_each_hypothesis_its_own_labels(tmp_path, backend):
    model = built(written(tmp_path, SEARCH), backend)
    assert model.forward_step(data=ROWS[1:])["output"].tolist() == [[[7, 8, 9], [7, 8, 0]]]
    expected = [[[1, 2, 3, 4, 5], [1, 2, 3, 4, 0]], [[7, 8, 9, 0, 0], [7, 8, 0, 0, 0]]]
    assert model.forward_step(data=ROWS)["output"].tolist() == expected


@pytest.mark.fast
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("rf.gather(x, indices=last, axis=time)", [5, 0]),
        ("rf.gather(2 * x + 1, indices=3, axis=time)", [9, 1]),
        ("rf.gather(x, indices=last, axis=time, clip_to_valid=True)", [5, 9]),
        ("rf.gather(x, indices=last * 0 - 2, axis=time)", [4, 8]),
        ("rf.gather(rf.cumsum(x, spatial_dim=time), indices=time.get_size_tensor() - 1, axis=time)", [15, 24]),
    ],
)
def test_an_input_is_padded_with_zeros(tmp_path, expression, expected):
    model = dimc.interpret(written(tmp_path, f"{expression}.mark_as_default_output()"), from_="returnn")
    assert model.forward_step(data=ROWS)["output"].tolist() == expected


@pytest.mark.fast
def test_a_loop_may_pass_the_end_of_a_short_row(tmp_path):
    body = """
        sums = rf.cumsum(x, spatial_dim=time)
        frame = lambda t: rf.where(t < time.get_size_tensor(), rf.gather(sums, indices=t, axis=time), 0)
        start = last * 0, rf.zeros([batch_dim], dtype="int32")
        rf.while_loop(lambda s: s[0] <= last, lambda s: (s[0] + 1, s[1] + frame(s[0])), start)[1].mark_as_output("sum")
    """
    model = dimc.interpret(written(tmp_path, body), from_="returnn")
    assert model.forward_step(data=ROWS)["sum"].tolist() == [1 + 3 + 6 + 10 + 15, 7 + 15 + 24]


@pytest.mark.fast
@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("rf.gather(rf.cumsum(x, spatial_dim=time), indices=last, axis=time)", "reads the padding of time"),
        ("rf.gather(backwards(x).stack(axis=short), indices=last + 1, axis=short)", "outside the timesteps of short"),
        (
            "rf.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] + rf.gather(s[1], indices=last, axis=time)), "
            "(last * 0, backwards(x).stack(axis=time)))[1]",
            "reads the padding of time",
        ),
        ("rf.gather(x, indices=5, axis=time)", "outside the timesteps of time"),
        ("rf.gather(x, indices=last * 0 - 4, axis=time)", "outside the timesteps of time"),
    ],
)
def test_an_index_that_has_no_value_fails_at_its_line(tmp_path, expression, message):
    model = dimc.interpret(written(tmp_path, f"{expression}.mark_as_default_output()"), from_="returnn")
    with pytest.raises(DimcError, match=f"config.py:{FIRST_LINE}: .*{message}"):
        model.forward_step(data=ROWS)


@pytest.mark.fast
def test_a_ported_backtrace_and_its_gradient():
    time = rf.Dim(name="time", over=rf.batch_dim)

    @dimc.export({"x": dimc.Spec([rf.batch_dim, time], "float32")})
    def flipped(x):
        array = rf.TensorArray(rf.zeros([rf.batch_dim]))
        for at in (2, 1, 0):
            array = array.push_back(rf.gather(x, indices=at, axis=time))
        y = rf.gather(rf.square(array.stack(axis=time)), indices=2 - rf.range_over_dim(time), axis=time)
        return {"y": y.copy_transpose(x.dims), "dx": rf.gradient(y, x)}

    out = dimc.interpret(flipped)(x=[[1, 2, 3], [4, 5]])
    assert (out["y"].tolist(), out["dx"].tolist()) == ([[1, 4, 9], [16, 25, 0]], [[2, 4, 6], [8, 10, 0]])
