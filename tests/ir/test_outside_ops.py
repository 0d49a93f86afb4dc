"""Ops that are defined outside the package, by the recipe of docs/architecture.md. No pass has heard of them."""

from dataclasses import dataclass

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.frontend.core.tensor import apply
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.gradients.rules import rule as vjp_rule
from dimc.ir.graph import Op, Reduced
from dimc.ir.program import Program
from dimc.ir.types import TensorType
from dimc.passes.shard import Layout, parse_mesh, shard
from dimc.targets.iree.rules.common import rule as lowering_rule
from dimc.targets.iree.rules.common import unless_empty
from dimc.targets.xla.lowering import rule as xla_rule
from tests.support.layouts import run_sharded
from tests.support.programs import after, op_counts, traced
from tests.support.suite import Suite, assert_rows, batch, floats, load, poisoned, random_rows, time


@dataclass(frozen=True)
class Softsign(ops.Elementwise):
    """`x / (shift + abs(x))`."""

    shift: int

    def result_dtype(self, operands):
        return operands[0].dtype

    def apply(self, arrays):
        return arrays[0] / (self.shift + np.abs(arrays[0]))


@xla_rule
@lowering_rule
def _lower_softsign(low, op: Softsign, value):
    (x,) = low.operands(value)
    return low.code.map("divide", x, low.code.map("add", low.code.map("abs", x), op.shift))


@vjp_rule
def _softsign_vjp(backward, op: Softsign, value, g):
    denominator = backward.term(value.operands[0]).unary("abs") + op.shift
    backward.accumulate(value.operands[0], g.chain(op.shift / (denominator * denominator)))


@dataclass(frozen=True)
class SumSquares(Op):
    dim: DimExpr
    says_how_it_combines: bool = True

    def infer(self, operands):
        (x,) = operands
        return TensorType(x.without([self.dim]), x.dtype)

    def roles(self, operands):
        return [{self.dim: Reduced(0, combine="sum") if self.says_how_it_combines else Reduced(0)}]

    def evaluate(self, operands, result, run):
        (x,) = operands
        return np.square(x.array).sum(x.dims.index(self.dim))


@lowering_rule
def _lower_sum_squares(low, op: SumSquares, value):
    (x,) = low.operands(value)
    total = low.code.reduce("add", low.code.map("multiply", x, x), [op.dim], 0)
    return unless_empty(low.code, total, [op.dim], 0)


@xla_rule
def _lower_sum_squares_for_xla(low, op: SumSquares, value):
    (x,) = low.operands(value)
    return low.code.reduce("add", low.code.map("multiply", x, x), [op.dim], 0)


@vjp_rule
def _sum_squares_vjp(backward, op: SumSquares, value, g):
    backward.accumulate(value.operands[0], g.chain(backward.term(value.operands[0]) * 2))


@dataclass(frozen=True)
class Countdown(Op):
    """It names a dim and gives it no role. It has no lowering rule either."""

    dim: DimExpr

    def infer(self, operands):
        return TensorType((self.dim,), "float32")

    def evaluate(self, operands, result, run):
        return np.arange(run.extent(self.dim))[::-1]


feat = rf.Dim(5, name="feat")
hidden = rf.Dim(7, name="hidden")
model = rf.Linear(feat, hidden)
suite = Suite(model)
LENGTHS = [4, 0, 1, 7]
ROWS = random_rows(LENGTHS, feat.size)


@suite.export
def forward(x=floats(batch, time, feat)):
    y = apply(Softsign(2), rf.tanh(model(x)))
    over_time = apply(SumSquares(time), y)
    return {
        "over_time": over_time,
        "over_hidden": apply(SumSquares(hidden), y),
        "gathered": apply(SumSquares(time, False), y) + apply(SumSquares(hidden, False), over_time),
        "dx": rf.gradient(over_time, x),
    }


def by_hand(row):
    weight = suite.weights["weight"].astype(float)
    activation = np.tanh(row @ weight + suite.weights["bias"])
    y = activation / (2 + abs(activation))
    over_time = (y**2).sum(0)
    return {
        "over_time": over_time,
        "over_hidden": (y**2).sum(1),
        "gathered": over_time + (over_time**2).sum(),
        "dx": (2 * y * 2 / (2 + abs(activation)) ** 2 * (1 - activation**2)) @ weight.T,
    }


def assert_right(function):
    result = function(x=poisoned(ROWS), time=LENGTHS)
    for name in result:
        assert_rows(result.rows(name), [by_hand(row)[name] for row in ROWS])


def test_they_run_on_ragged_rows_and_have_gradients(backend):
    assert_right(suite.on(backend).forward)


def test_they_are_masked_and_packed_and_their_neighbours_are_fused():
    values = after(traced(forward), ["fuse", "pack", "mask"]).values()
    (softsign,) = (value for value in values if isinstance(value.op, Softsign))
    assert isinstance(softsign.operands[0].op, ops.FusedLinear | ops.Unary)
    assert op_counts(forward, ["fuse"])["fused_linear"] == 2
    assert [dim.name for dim in softsign.dims] == ["time_tokens", "hidden"]
    sources = [value.operands[0].op for value in values if isinstance(value.op, SumSquares) and value.op.dim.over]
    assert [type(op) for op in sources] == [ops.Mask, ops.Mask]


def test_their_text_is_read_back():
    text = traced(forward).text()
    assert "shift = 2" in text
    assert Program(Program.parse(text).functions).text() == text


def test_they_run_compiled_on_a_mesh():
    assert_right(load(dimc.compile(forward, weights=suite.weights, mesh="a:2,b:2", layout="time:a,hidden:b")).forward)


@pytest.mark.parametrize("layout", ["batch:all", "time:all", "hidden:all", "feat:all"])
def test_they_run_on_uneven_shards(layout):
    arguments = [poisoned(ROWS), np.array(LENGTHS, np.int32)]
    ranks, _ = run_sharded(traced(forward), Layout.parse(parse_mesh("all:3"), layout), suite.weights, arguments)
    for over_time, _, gathered, *_ in ranks:
        assert_rows(over_time, [by_hand(row)["over_time"] for row in ROWS])
        assert_rows(gathered, [by_hand(row)["gathered"] for row in ROWS])


@pytest.mark.parametrize(("says_how", "collective"), [(True, "sum"), (False, "all-gather")])
def test_a_reduction_runs_on_shards_only_if_it_says_how_they_combine(says_how, collective):
    export = dimc.export({"x": floats(feat)})(lambda x: apply(SumSquares(feat, says_how), rf.exp(x)))
    sharded = shard(traced(export), Layout.parse(parse_mesh("all:2"), "feat:all")).program
    assert [value.op.kind for value in sharded.values() if isinstance(value.op, ops.Collective)] == [collective]


countdown = dimc.export({})(lambda: apply(Countdown(feat)) + 1)


def test_a_dim_that_is_named_without_a_role_stays_whole():
    ranks, _ = run_sharded(traced(countdown), Layout.parse(parse_mesh("all:2"), "feat:all"), {}, [])
    assert [results[0].tolist() for results in ranks] == [[5, 4, 3, 2, 1]] * 2


def test_a_missing_lowering_rule_is_named():
    with pytest.raises(dimc.DimcError, match=r"dim\.countdown has no lowering rule"):
        dimc.compile(countdown)
