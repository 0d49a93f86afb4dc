"""Runs `load_model_post_hooks` on the weights, once, while the model is built."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

import dimc.frontend as rf
from dimc.format.dtypes import Array, numpy_dtype
from dimc.frontend.core.parameter import initial_value
from dimc.frontend.core.trace import Trace
from dimc.frontend.nn.module import parameter_paths
from dimc.frontend.rng.state import STATE_NAMES, default_seed, initial_state
from dimc.ir.evaluate import Evaluator
from dimc.support.lazy_weights import Weight


class _Names(dict[rf.Parameter, str]):
    """The names of a model's parameters while hooks run.

    A hook may compute with a parameter that it has just made, so each gets its name and value when first used.
    """

    def __init__(self, values: dict[str, Array]) -> None:
        super().__init__(STATE_NAMES)
        self._values = values

    def __contains__(self, parameter: object) -> bool:
        return True

    def __missing__(self, parameter: rf.Parameter) -> str:
        name = f"new:{len(self)}"
        self[parameter] = name
        self._values[name] = initial_value(parameter, name, default_seed())
        return name


def after_hooks(
    hooks: Iterable[Callable[..., object]], model: rf.Module, weights: Mapping[str, Weight]
) -> dict[str, Array]:
    """Run the hooks, and return the model's weights after them. They may add, remove, tie and freeze parameters."""
    values = initial_state(default_seed())
    names = _Names(values)
    for name, parameter in parameter_paths(model):
        if name in weights:
            names[parameter] = name
            values[name] = np.array(weights[name], numpy_dtype(parameter.dtype))
    with Trace(names, Evaluator(values)).activate():
        for hook in hooks:
            before = {parameter: parameter.initial for _, parameter in parameter_paths(model)}
            hook(model=model)
            for parameter, initial in before.items():
                if parameter.initial is not initial:  # In RETURNN, setting it sets the value at once.
                    array = initial_value(parameter, names[parameter], default_seed())
                    parameter.assign(rf.convert_to_tensor(array, dims=parameter.dims, dtype=parameter.dtype))
        return {name: np.array(parameter.raw_tensor) for name, parameter in parameter_paths(model)}
