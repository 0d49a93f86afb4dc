"""The shard pass, run by the NumPy backend on a thread for each rank."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dimc
import dimc.frontend as rf
from dimc.driver.layouts import LayoutRequest
from dimc.driver.signatures import signature_of
from dimc.ir.evaluate import Evaluator
from dimc.passes.shard import shard
from dimc.runtime.checking.samples import samples
from tests.support.layouts import random_layout, run_sharded
from tests.support.programs import traced
from tests.support.random_programs import WEIGHTS, RandomProgram, batches
from tests.support.suite import batch, floats, ints, random_weights, time

feat = rf.Dim(6, name="feat")
hidden = rf.Dim(10, name="hidden")
vocab = rf.Dim(50, name="vocab")
heads = rf.Dim(3, name="heads")
head = rf.Dim(2, name="head")
three = rf.Dim(3, name="three")
high = rf.Dim(12, name="high")
wide = rf.Dim(12, name="wide")
units = rf.Dim(6, name="units")
RANDOM_STATE = {f"random:{name}": np.int32(7) for name in ("seed_low", "seed_high", "draws")}


def assert_same(program, layout, weights, arguments, passes=()):
    expected = Evaluator(dict(weights)).function(*program.functions.values(), arguments)
    results, ranks = run_sharded(program, layout, weights, arguments, passes)
    for own in results:
        for got, wanted in zip(own, expected, strict=True):
            np.testing.assert_allclose(
                got, wanted, rtol=2e-4, atol=2e-4, strict=True, err_msg=f"{layout.mesh} {layout}"
            )
    return ranks


@given(st.integers(0, 2**32), st.booleans(), st.booleans(), batches)
@settings(max_examples=30)
def test_random_layouts_keep_the_meaning(seed, gradients, optimised, sizes):
    example = RandomProgram(seed, gradients=gradients)
    program = traced(example.export)
    passes = ["fuse", "pack", "mask", "lengths"] * optimised
    assert_same(program, random_layout(program, seed), WEIGHTS, list(example.inputs(*sizes).values()), passes)


def planned(function, specs, layout, mesh="all:3", model=None, **sizes):
    """Check the function on several shapes, and return the collectives that do not just gather its results."""
    export = dimc.export(specs, model=model)(function)
    request = LayoutRequest.parse(mesh, layout, sizes, None)
    program = traced(export)
    weights = (random_weights(model) if model else {}) | RANDOM_STATE
    for _, inputs in zip(range(6), samples(signature_of(export, {}), {}, 0), strict=False):
        assert_same(program, request.layout, weights, list(inputs.values()))
    (cost,) = request.plan(program, request.layout).functions.values()
    return [each for each in cost.transfers if each.kind != "all-gather" or each.needed_by]


def kinds(transfers):
    return Counter(each.kind for each in transfers)


LOGITS = {"x": floats(batch, vocab), "ids": ints(batch, sparse_dim=vocab)}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: rf.softmax(x, axis=vocab),
        lambda x, ids: rf.reduce_argmax(rf.round(x), axis=vocab),
        lambda x, ids: dict(zip("vi", rf.top_k(rf.round(x), axis=vocab, k=2), strict=False)),
        lambda x, ids: rf.cumsum(x * 2, spatial_dim=vocab),
        lambda x, ids: rf.gather(x * 2, indices=ids),
        lambda x, ids: rf.cross_entropy(estimated=x, target=ids, axis=vocab, estimated_type="logits"),
    ],
)
def test_a_split_vocabulary_is_never_gathered(function):
    transfers = planned(function, LOGITS, "vocab:all", batch=1)
    assert transfers
    assert max(each.values for each in transfers) <= 4


def test_top_k_of_short_rows_and_over_two_dims():
    def best(x, y):
        values, (rows, columns), _ = rf.top_k(rf.round(y), axis=[three, vocab], k=4)
        return dict(zip("abcde", [*rf.top_k(rf.round(x), axis=time, k=5)[:2], values, rows, columns], strict=True))

    for mesh in ("all:2", "all:3"):
        planned(best, {"x": floats(batch, time), "y": floats(batch, three, vocab)}, "time:all,vocab:all", mesh)


def test_a_window_exchanges_halos_in_each_split_dim():
    conv = rf.Conv2d(three, feat, 3, padding="same")
    specs = {"x": floats(high, wide, three)}
    (halo,) = planned(
        lambda x: conv(rf.tanh(x), in_spatial_dims=[high, wide])[0], specs, "high:rows,wide:cols", "rows:3,cols:3", conv
    )
    assert (halo.kind, halo.axes, halo.values) == ("halo", (0, 1), (6 * 6 - 4 * 4) * 3)


def test_a_halo_has_a_gradient_and_a_shift_is_a_permutation():
    def pooled(x):
        y = rf.max_pool1d(rf.tanh(x), pool_size=3, strides=2, padding="same", in_spatial_dim=time)[0]
        return rf.gradient(rf.reduce_sum(y * y, axis=y.dims), x)

    specs = {"x": floats(batch, time, feat)}
    assert kinds(planned(pooled, specs, "time:all")) == {"halo": 1, "reduce-scatter sum": 1}
    (shift,) = planned(lambda x: rf.shift_right(x * 2, axis=time, pad_value=0), specs, "time:all", batch=1)
    assert (shift.kind, shift.values) == ("permute", 6)


def test_a_rename_or_a_reshape_that_moves_the_split_is_an_all_to_all():
    other = rf.Dim(12, name="other")

    def renamed(x):
        return rf.replace_dim(rf.replace_dim(x * 2, in_dim=high, out_dim=other)[0], in_dim=feat, out_dim=units)[0] + 1

    for function in (renamed, lambda x: rf.reshape(x * 2, [high, feat], [other, units]) + 1):
        assert kinds(planned(function, {"x": floats(high, feat)}, "high:all,units:all")) == {"all-to-all": 1}


def test_partial_sums_are_added_before_they_are_reduced():
    def summed(x, y):
        return (
            rf.reduce_sum(x * 2, axis=hidden) + 1.0 + rf.matmul(x, y, reduce=hidden) + rf.reduce_sum(y * y, axis=hidden)
        )

    specs = dict.fromkeys("xy", floats(batch, hidden))
    assert kinds(planned(summed, specs, "hidden:all")) == {"all-reduce sum": 1}


def test_an_op_with_no_better_rule_gathers_and_is_named():
    transfers = planned(lambda x, ids: rf.sort(x * 2, axis=vocab)[1], LOGITS, "vocab:all")
    assert [(each.kind, each.needed_by) for each in transfers] == [("all-gather", "sort")]


def test_random_numbers_do_not_depend_on_the_layout():
    def noisy(x):
        return rf.dropout(x, 0.5, on_forward=True) + rf.random_normal(x.dims)

    assert not planned(noisy, {"x": floats(batch, time, hidden)}, "time:rows,hidden:cols", "rows:2,cols:3")


class Block(rf.Module):
    def __init__(self):
        self.qkv = rf.Linear(feat, three * feat)
        self.mix = rf.Linear(feat, feat)
        self.gated = rf.Linear(feat, 2 * hidden)
        self.shrink = rf.Linear(hidden, feat)

    def __call__(self, x):
        q, k, v = rf.unstack(rf.split_dims(self.qkv(x), axis=three * feat, dims=[three, heads, head]), axis=three)
        attended = rf.dot_attention(q, k, v, key_dim=head, axis=time)
        x = x + self.mix(rf.merge_dims(attended, dims=[heads, head], out_dim=feat)[0])
        gate, value = rf.split(self.gated(x), axis=2 * hidden, out_dims=[hidden, hidden])
        return x + self.shrink(rf.sigmoid(gate) * value)


@pytest.mark.parametrize("mesh", ["all:2", "all:3"])
def test_a_split_reaches_back_into_the_weights(mesh):
    block = Block()
    specs = {"x": floats(batch, time, feat)}
    layout = "heads:all,hidden:all"
    assert kinds(planned(lambda x: block(x), specs, layout, mesh, block)) == {"all-reduce sum": 2}
    program = traced(dimc.export(specs, model=block)(lambda x: block(x)))
    cuts = shard(program, LayoutRequest.parse(mesh, layout, {}, None).layout).dim_shardings
    assert {name: [bool(cut) for cut in own] for name, own in cuts.items() if name.endswith("weight")} == {
        "qkv.weight": [False, True],
        "mix.weight": [True, False],
        "gated.weight": [False, True],
        "shrink.weight": [True, False],
    }


def test_one_rank_prints(capsys):
    export = dimc.export({"x": floats(high)})(lambda x: rf.print(x * 2, "twice") or x)
    run_sharded(traced(export), LayoutRequest.parse("a:2,b:2", "high:a", {}, None).layout, {}, [np.ones(12, "float32")])
    assert capsys.readouterr().err == f"=== twice ===\n{np.full(12, 2.0)}\n"


@dimc.export({"x": floats(batch, feat)})
def expanded(x):
    return rf.combine_bc(x, "mul", rf.ones([hidden]))


@pytest.mark.parametrize(
    ("mesh", "layout", "message"),
    [
        (
            "a:2;b:2",
            "batch:a; hidden:a",
            r"test_shard.py:\d+: the layout splits two dims, batch and hidden, over the one",
        ),
        ("a:2,b:2", "hidden:a,hidden:b", r"test_shard.py:\d+: the layout splits hidden over two mesh axes, a and b"),
        ("rows:2", "hidden:row", r"test_shard.py:\d+: the mesh rows:2 has no axis 'row' \(did you mean 'rows'"),
        ("rows:2", "nothing:cols", "has no axis 'cols'"),
        ("rows", "batch:rows", "a mesh is written like"),
        ("rows:0", "batch:rows", "an integer from 1 on"),
        ("rows:2,rows:2", "batch:rows", "two axes named rows"),
        ("rows:2", "batch", "a layout is written like"),
    ],
)
def test_bad_layouts(mesh, layout, message):
    with pytest.raises(dimc.DimcError, match=message):
        dimc.compile(expanded, mesh=mesh, layout=layout)


def test_a_rule_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="the rule hiden:all matches no dim; the nearest names are hidden"):
        LayoutRequest.parse("all:2", "hiden:all", {}, None).resolve(traced(expanded))
