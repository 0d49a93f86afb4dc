"""A dispatch takes only so many buffers and sizes, and IREE does not count them when it fuses."""

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from dimc.targets.iree import compiler as iree
from tests.support.suite import batch, floats, ints, load, random_weights

pytestmark = pytest.mark.thorough

feat = rf.Dim(4)
GENERATOR = np.random.default_rng(0)


@pytest.fixture(params=["cpu", "vulkan", "cuda"])
def target(request):
    if request.param != "cpu":
        request.getfixturevalue(request.param)
    return request.param


def export(specs, function, **options):
    def forward(**inputs):
        return function([*inputs.values()])

    return dimc.export({f"x{number}": spec for number, spec in enumerate(specs)}, **options)(forward)


def run(exported, target, inputs, **options):
    model = load(dimc.compile(exported, target=target, **options))
    return model.forward(**{f"x{number}": each for number, each in enumerate(inputs)})


def test_a_concat_of_many_ragged_pieces(target):
    lengths = [rf.Dim(name=f"length{number}", over=batch) for number in range(9)]
    pieces = [[[number] * (number % 3), [number + 50]] for number in range(9)]
    joined = export([ints(batch, each) for each in lengths], lambda xs: rf.concat(*zip(xs, lengths, strict=True))[0])
    expected = [[number for piece in pieces for number in piece[row]] for row in range(2)]
    assert [row.tolist() for row in run(joined, target, pieces).rows("output")] == expected


def test_many_inputs_and_results(target):
    def sums(xs):
        running = [xs[0]]
        for _ in xs[1:]:
            running.append(running[-1] * -1 + 1)
        return {"sum": sum(xs), "beside": rf.concat(*((x, feat) for x in xs))[0]} | {
            f"step{number}": each for number, each in enumerate(running)
        }

    inputs = GENERATOR.integers(-99, 99, (40, 3, 4))
    result = run(export([ints(batch, feat)] * 40, sums), target, inputs)
    np.testing.assert_array_equal(result["sum"], inputs.sum(0))
    np.testing.assert_array_equal(result["beside"], np.concatenate(inputs, 1))
    np.testing.assert_array_equal([result["step38"], result["step39"]], [inputs[0], 1 - inputs[0]])


def test_many_sizes_are_fetched_together(target):
    specs = [ints(batch, rf.Dim(name=f"length{number}", over=batch)) for number in range(20)]
    total = export(specs, lambda xs: sum(rf.reduce_sum(x, axis=x.dims[1]) for x in xs))
    inputs = [[[1] * number, [number]] for number in range(20)]
    assert run(total, target, inputs)["output"].tolist() == [190, 190]


def test_a_sum_of_many_layers(target):
    layers = rf.ModuleList([rf.Linear(feat, feat) for _ in range(33)])

    def total(xs):
        for layer in layers:
            xs.append(layer(xs[-1]))
        return sum(xs)

    exported = export([floats(batch, feat)], total, model=layers)
    weights = random_weights(layers)
    x = GENERATOR.normal(size=(3, 4))
    expected = dimc.interpret(exported, weights=weights)(x0=x)["output"]
    np.testing.assert_allclose(run(exported, target, [x], weights=weights)["output"], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["cpu", "vulkan", "cuda"])
def test_without_cuts_it_is_refused(monkeypatch, name):
    monkeypatch.setattr(iree, "_BUDGETS", ())
    with pytest.raises(dimc.DimcError, match=r"test_many_operands.py:\d+: the kernel \S+ needs \d+ constants and 41"):
        dimc.compile(export([ints(feat)] * 40, sum), target=name)


def test_one_op_with_too_many_sizes_is_refused():
    dims = [rf.Dim() for _ in range(34)]
    mirrored = export([ints(*dims), ints(*dims[::-1])], sum)
    with pytest.raises(dimc.DimcError, match=r"needs \d+ constants and \d buffers, and the target takes 32 and 16"):
        dimc.compile(mirrored, target="vulkan")
