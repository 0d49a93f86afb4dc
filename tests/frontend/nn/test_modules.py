"""Walking and changing modules: containers, hooks, parametrizations and copies."""

import copy

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.suite import floats

pytestmark = [pytest.mark.fast, pytest.mark.filterwarnings("ignore:.*initial")]

feat = rf.Dim(2, name="feat")


class ScaleBy(rf.Module):
    def __init__(self, factor):
        self.factor = rf.Parameter([], initial=factor)

    def __call__(self, x):
        return x * self.factor


def run(module):
    export = dimc.export({"x": floats(feat)}, model=module)(lambda x: module(x))
    return dimc.interpret(export)(x=[1, 2])["output"].tolist()


def test_walking_a_module():
    root = rf.Module()
    root.first = rf.Sequential(ScaleBy(2.0), rf.relu)
    root.others = {"lstm": rf.LSTM(feat, feat), "tied": root.first}
    root.extra = rf.ParameterList([rf.Parameter([feat])]).append(rf.Parameter([], "int32"))
    assert [name for name, _ in root.named_modules()] == ["", "first", "extra", "first.0", "others.lstm"]
    assert [name for name, _ in root.named_children()] == ["first", "extra", "others.lstm"]
    assert [name for name, _ in rf.ParameterList(root.extra).named_parameters()] == ["0", "1"]
    assert root.get_deep("others.tied.0") is root.first[0]
    assert root.has_parameters and not rf.Module().has_parameters
    names = []
    root.apply(lambda module: names.append(module.get_default_name()))
    assert names == ["lstm", "scale_by", "parameter_list", "sequential", "module"]
    state = root.default_initial_state(batch_dims=[])
    assert list(state) == ["others.lstm"] and len(state.flatten_tensors()) == 2
    root.set_deep("first.0", ScaleBy(3.0))
    assert run(root.first) == [3, 6]
    root.to(dtype="float16")
    assert [each.dtype for each in root.extra] == ["float16", "int32"]
    with pytest.raises(dimc.DimcError, match="holds parameters, not ScaleBy"):
        rf.ParameterList(ScaleBy(1.0))


def test_functions_as_modules():
    inner = ScaleBy(2.0)
    module = rf.Functional(lambda x: rf.sequential(x, inner, rf.square), attribs={"inner": inner})
    assert run(module) == [4, 16]


def test_hooks_belong_to_one_module():
    module = ScaleBy(2.0)
    adding = module.register_forward_hook(lambda _, args, kwargs, result: result + args[0])
    squaring = module.register_forward_hook(lambda *call: rf.square(call[-1]), prepend=True)
    watching = module.register_forward_hook(lambda *call: None)
    clone = copy.deepcopy(module)
    assert [run(module), run(ScaleBy(2.0))] == [[5, 18], [2, 4]]
    squaring.remove()
    assert [run(module), run(clone)] == [[3, 6], [5, 18]]
    adding.remove()
    watching.remove()
    assert type(module) is ScaleBy
    with pytest.raises(dimc.DimcError, match="has no method __call__"):
        rf.Module().register_forward_hook(print)


def test_a_parametrization_keeps_the_parameters_name():
    module = rf.register_parametrization(ScaleBy(3.0), "factor", rf.square)
    clone = copy.deepcopy(module)
    assert [name for name, _ in module.named_parameters()] == ["factor"]
    assert rf.is_parametrized(module) and not rf.is_parametrized(module, "other")
    with pytest.raises(dimc.DimcError, match="already has a parametrization"):
        rf.weight_noise(module, "factor", std=1.0)
    assert [run(module), run(rf.remove_parametrization(module, "factor")), run(clone)] == [[9, 18], [3, 6], [9, 18]]
    assert not rf.is_parametrized(module)


def test_a_parametrization_with_its_own_parameters():
    class Exponential(rf.Module):
        def assign(self, parameter):
            self.log = rf.Parameter(parameter.dims, initial=np.log(parameter.initial))

        def __call__(self):
            return rf.exp(self.log)

    module = rf.register_parametrization(ScaleBy(3.0), "factor", Exponential(), keep_existing_param=False)
    assert [name for name, _ in module.named_parameters()] == ["factor.log"]
    assert run(module) == pytest.approx([3, 6])
    with pytest.raises(dimc.DimcError, match="not loaded yet"):
        rf.remove_parametrization(module, "factor")


def test_copies_can_share_their_parameters():
    module = ScaleBy(1.0)
    with rf.set_parameter_copy_behavior_ctx("share"):
        assert copy.deepcopy(module).factor is module.factor
    assert copy.deepcopy(module).factor is not module.factor


@pytest.mark.parametrize(
    ("init", "variance", "bound"),
    [(rf.init.VarianceScaling(), 1, 2.28), (rf.init.HeNormal(), 2, 2.28), (rf.init.HeUniform(), 2, 3**0.5)],
)
def test_initial_values_scale_with_the_fan_in(init, variance, bound):
    values = init.sample((100, 400), np.random.default_rng(0))
    assert values.var() == pytest.approx(variance / 100, rel=0.03)
    assert np.abs(values).max() == pytest.approx(bound * (variance / 100) ** 0.5, rel=0.01)


def test_copies_have_their_own_optimizer_state():
    first = ScaleBy(1.0)
    layers = rf.ModuleList(first, copy.deepcopy(first))
    optimizer = rf.optim.SGD(layers, 1.0, momentum=0.5)

    @dimc.export({}, model=layers)
    def step():
        optimizer.step([rf.convert_to_tensor(1.0), rf.convert_to_tensor(10.0)])
        return rf.stack([each.factor for each in layers])[0]

    call = dimc.interpret(step)
    assert [call()["output"].tolist() for _ in range(2)] == [[0, -9], [-1.5, -24]]
