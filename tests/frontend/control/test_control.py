"""Branches and loops, against the same thing in plain Python on unpadded rows."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.suite import Suite, assert_rows, batch, floats, ints, other, poisoned, random_rows, time

pytestmark = pytest.mark.thorough_on_gpus

feat = rf.Dim(3, name="feat")
model = rf.Module()
model.total = rf.Parameter([])
suite = Suite(model)
LENGTHS = [[4, 0, 1, 40], [0], []]


@suite.export
def branches(x=floats(batch, time, feat), n=ints()):
    def longer():
        rf.assert_(n < 100, "n is too large")
        return rf.pad(x, axes=[time], padding=[(0, 2)], value=7)[0], {"sum": rf.reduce_sum(x, axis=time)}

    frames, sums = rf.cond(n > 0, longer, lambda: (-x, {"sum": 0.0}))
    # The mask and the lengths that the branch needed first are needed again here.
    return {"frames": frames, "sum": sums["sum"], "after": rf.reduce_sum(x, axis=time)}


@pytest.mark.parametrize("lengths", LENGTHS[:2])
def test_a_branch_may_change_lengths(backend, lengths):
    rows = random_rows(lengths, 3)
    function = suite.on(backend).branches
    taken, skipped = (function(x=poisoned(rows), time=lengths, n=n) for n in (1, 0))
    assert_rows(taken.rows("frames"), [np.pad(row, [(0, 2), (0, 0)], constant_values=7) for row in rows])
    assert_rows(skipped.rows("frames"), [-row for row in rows])
    assert not skipped["sum"].any()
    for sums in (taken["sum"], taken["after"], skipped["after"]):
        assert_rows(sums, [row.sum(0) for row in rows])
    with pytest.raises(dimc.DimcError, match="n is too large"):
        function(x=rows, n=100)


@suite.export
def collatz(n=ints()):
    def step(now):
        rf.assert_(now.steps < 120, "too many steps")
        model.total.assign_add(1)
        return rf.State(steps=now.steps + 1, n=rf.cond(now.n % 2 == 0, lambda: now.n // 2, lambda: 3 * now.n + 1))

    before = rf.copy(model.total)
    steps = rf.while_loop(lambda now: now.n != 1, step, rf.State(n=n, steps=0)).steps
    return {"steps": steps, "counted": model.total - before}


def test_a_loop_with_a_branch_a_check_and_a_parameter(backend):
    for n, steps in [(1, 0), (6, 8), (27, 111)]:
        result = suite.on(backend).collatz(n=n)
        assert (result["steps"], round(float(result["counted"]))) == (steps, steps)
    with pytest.raises(dimc.DimcError, match="too many steps"):
        suite.on(backend).collatz(n=871)


@suite.export
def nested_scans(x=floats(batch, time, feat), z=floats(batch, other, feat)):
    start = rf.zeros([batch, feat])

    def outer(frame, h):
        _, inner, _ = rf.scan(spatial_dim=other, xs=z, initial=frame, body=lambda z, g: (None, rf.tanh(g + z)))
        return {"h": h, "inner": inner}, 0.5 * h + inner

    ys, last, _ = rf.scan(spatial_dim=time, xs=x, initial=start, ys={"h": start, "inner": start}, body=outer)
    return ys | {"last": last}


@pytest.mark.parametrize("lengths", LENGTHS)
def test_a_finished_row_stays_frozen(backend, lengths):
    x = random_rows(lengths, 3)
    z = random_rows([2, 3, 0, 1][: len(lengths)], 3, seed=1)
    result = suite.on(backend).nested_scans(x=x, z=z)
    expected = {"h": [], "inner": [], "last": []}
    for inner, steps in zip(x, z, strict=True):
        for step in steps:
            inner = np.tanh(inner + step)
        h = [np.zeros(3)]
        for frame in inner:
            h.append(0.5 * h[-1] + frame)
        for name, value in {"h": np.array(h)[:-1], "inner": inner, "last": h[-1]}.items():
            expected[name].append(value)
    for name, rows in expected.items():
        assert_rows(result.rows(name), rows)


@suite.export
def doubling(n=ints(batch)):
    ys, last, _ = rf.scan(
        cond_dims=[batch], cond=lambda _, n: n < 20, initial=n, ys=n, body=lambda _, n: (n, 2 * n), max_seq_len=4
    )
    return {"ys": ys, "last": last}


def test_each_row_stops_on_its_own(backend):
    result = suite.on(backend).doubling(n=[3, 20, 0, 10])
    assert [row.tolist() for row in result.rows("ys")] == [[3, 6, 12], [], [0, 0, 0, 0], [10]]
    assert result["last"].tolist() == [24, 20, 0, 20]


@suite.export
def arrays(s=floats(batch, time), n=ints()):
    def step(now):
        number, pairs, frames, dim = now
        # Two tensors that grow from one must not share its buffer.
        (longer, longer_dim), (spare, _) = (
            rf.cum_concat_step(rf.cast(each, "float32"), prev_accum=frames, axis=dim) for each in (number, -number)
        )
        return number + 1, pairs.push_back(rf.reduce_sum(longer - spare, axis=longer_dim)), longer, longer_dim

    start = 0, rf.TensorArray(rf.zeros([batch])), s, time
    _, pairs, frames, _ = rf.while_loop(lambda now: now[0] < n, step, start)
    stacked = pairs.stack(axis=rf.Dim(name="steps"))
    return {"pairs": stacked, "frames": frames, "s": s, "second": rf.TensorArray.unstack(s, axis=time)[1]}


@suite.export
def cache(s=floats(batch, time), n=ints()):
    def step(now):
        return now[0] + 1, *rf.cum_concat_step(rf.cast(now[0], "float32"), prev_accum=now[1], axis=now[2])

    return {"frames": rf.while_loop(lambda now: now[0] < n, step, (0, s, time))[1], "s": s}


@pytest.mark.parametrize("steps", [0, 1, 100])
def test_tensors_grow(backend, steps):
    rows = random_rows([3, 0, 2])
    results = [suite.on(backend)[name](s=poisoned(rows), time=[3, 0, 2], n=steps) for name in ("arrays", "cache")]
    for result in results:
        assert_rows(result.rows("frames"), [np.concatenate([row, range(steps)]) for row in rows])
        assert_rows(result.rows("s"), rows)
    assert_rows(results[0]["pairs"], [[2 * step] * 3 for step in range(steps)])
    assert_rows(results[0]["second"], [rows[0][1], 0, rows[2][1]])


def test_a_program_does_not_grow_with_its_steps():
    def counting(steps):
        export = dimc.export({})(lambda: rf.while_loop(lambda n: n < steps, lambda n: n + 1, 0))
        return dimc.compile(export).text("stablehlo").count("\n")

    assert counting(3) == counting(3_000_000)


def python_while(x):
    while rf.reduce_sum(x, axis=x.dims) < 10:
        x = x * 2


def looping(body):
    return lambda x: rf.while_loop(lambda _: batch.get_size_tensor() < 0, body, x)


def leaking(x):
    inside = []
    rf.cond(batch.get_size_tensor() > 0, lambda: inside.append(x * 2), lambda: None)
    return inside[0] + 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (python_while, r"write rf.while_loop.*rf.search.ctc_prefix_beam_search"),
        (lambda x: x if rf.reduce_any(x > 0, axis=x.dims) else -x, r"For `if`, write rf.where.*rf.cond"),
        (lambda x: list(x), r"write rf.scan"),
        (looping(lambda x: rf.reduce_sum(x, axis=feat)), r"before a step.*after it.*rf.expand_dims"),
        (looping(lambda x: rf.concat((x, feat), (x, feat))[0]), "a static dim cannot change.*rf.replace_dim"),
        (looping(lambda x: x > 0), r"float32.*before a step, but bool.*rf.cast"),
        (looping(lambda x: (x, x)), "must have the same structure"),
        (lambda x: rf.cond(x > 0, lambda: x, lambda: x), "a bool scalar.*rf.where"),
        (lambda x: rf.while_loop(lambda x: x > 0, lambda x: x, x), r"a bool scalar.*rf.scan\(cond"),
        (leaking, "made inside a loop or a branch; return it"),
    ],
)
@pytest.mark.parametrize("how", ["compile", "interpret"])
def test_mistakes_say_what_to_write(how, mistake, message):
    export = dimc.export({"x": floats(batch, feat)})(lambda x: mistake(x))
    with pytest.raises(dimc.DimcError, match=message) as caught:
        dimc.compile(export) if how == "compile" else dimc.interpret(export)(x=np.ones((2, 3)))
    file, line = caught.value.where.rsplit(":", 1)
    assert file == __file__
    assert int(line) in {line for _, _, line in mistake.__code__.co_lines()}


@suite.export
def following_links(links=ints(feat), at=ints(batch, sparse_dim=feat), n=ints()):
    def step(now):
        frames = rf.Dim(rf.reduce_max(now.at + 1, axis=batch), max=feat.size)
        total = now.total + rf.reduce_sum(rf.range_over_dim(frames), axis=frames)
        return rf.State(steps=now.steps + 1, total=total, at=rf.gather(links, indices=now.at, axis=feat))

    return rf.while_loop(lambda now: now.steps < n, step, rf.State(steps=0, total=0, at=at + 0)).total


def test_a_step_may_take_its_size_from_what_the_step_before_gathered(backend):
    # The sizes are 2, 3 and 3, whose ranges sum to 1, 3 and 3.
    assert suite.on(backend).following_links(links=[1, 2, 0], at=[0, 1], n=3)["output"] == 7
