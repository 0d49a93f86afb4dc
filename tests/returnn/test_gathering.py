"""What a config reads beyond a row's end, as the backtrace of a beam search does."""

import textwrap

import pytest

import dimc
from dimc.errors import DimcError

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


@pytest.mark.fast
def test_a_backtrace_reads_the_frames_beyond_a_rows_end(tmp_path):
    check_backtraces(dimc.interpret(written(tmp_path, BACKTRACES), from_="returnn"))


def test_a_compiled_backtrace(tmp_path):
    dimc.compile(written(tmp_path, BACKTRACES), from_="returnn").save(tmp_path / "model.vmfb")
    check_backtraces(dimc.load(tmp_path / "model.vmfb"))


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
        ("rf.gather(backwards(x).stack(axis=short), indices=last + 1, axis=short)", "outside the frames of short"),
        ("rf.gather(x, indices=5, axis=time)", "outside the frames of time"),
        ("rf.gather(x, indices=last * 0 - 4, axis=time)", "outside the frames of time"),
    ],
)
def test_an_index_that_has_no_value_fails_at_its_line(tmp_path, expression, message):
    model = dimc.interpret(written(tmp_path, f"{expression}.mark_as_default_output()"), from_="returnn")
    with pytest.raises(DimcError, match=f"config.py:{FIRST_LINE}: .*{message}"):
        model.forward_step(data=ROWS)
