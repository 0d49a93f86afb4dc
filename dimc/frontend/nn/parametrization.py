"""Parameters that are computed each time that a layer reads them, as with weight dropout and weight noise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from dimc.errors import DimcError
from dimc.frontend.core.overrides import overrides_of, set_override
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.run_context import get_run_ctx
from dimc.frontend.core.tensor import Operand, Tensor
from dimc.frontend.core.trace import current_trace
from dimc.frontend.nn.module import Module
from dimc.frontend.rng.distributions import dropout, random_normal

ModuleT = TypeVar("ModuleT", bound=Module)


@dataclass(frozen=True)
class _Parametrized:
    """A descriptor that hides a module's attribute, which keeps its name in the weights.

    Reading it gives `transform(attribute)`, or without a `transform` calls the attribute.
    """

    name: str
    transform: Callable[[Parameter], Tensor] | None

    def __get__(self, module: Module | None, cls: type) -> Any:
        if module is None:
            return self
        stored = vars(module)[self.name]
        return stored() if self.transform is None else self.transform(stored)

    def __set__(self, module: Module, value: Operand) -> None:
        stored = vars(module)[self.name]
        if not hasattr(stored, "assign"):
            raise DimcError(f"the parametrization of {self.name} has no method assign")
        stored.assign(value)


def register_parametrization(
    module: ModuleT, param_name: str, parametrization: Any, *, keep_existing_param: bool = True
) -> ModuleT:
    """Put a function between a parameter and its users.

    From now on the attribute reads as `parametrization(parameter)`, and the parameter keeps its name.

    Without `keep_existing_param` it reads as `parametrization()`, a module whose parameters take the old one's place.
    That module's `assign`, if it has one, is first given the old parameter.
    """
    parameter = vars(module).get(param_name)
    if is_parametrized(module, param_name):
        raise DimcError(f"{param_name} of {module} already has a parametrization")
    if not isinstance(parameter, Parameter):
        raise DimcError(f"{module} has no parameter {param_name}")
    if keep_existing_param and isinstance(parametrization, Module) and parametrization.has_parameters:
        raise DimcError("a parametrization with parameters of its own needs keep_existing_param=False")
    if not keep_existing_param:
        if hasattr(parametrization, "assign"):
            parametrization.assign(parameter)
        setattr(module, param_name, parametrization)
    set_override(module, param_name, _Parametrized(param_name, parametrization if keep_existing_param else None))
    return module


def remove_parametrization(module: ModuleT, param_name: str) -> ModuleT:
    """Make the attribute a plain parameter again: the one that was kept, or else one that begins as its value."""
    if not is_parametrized(module, param_name):
        raise DimcError(f"{param_name} of {module} has no parametrization")
    stored = vars(module)[param_name]
    if not isinstance(stored, Parameter):
        if current_trace().is_active or (isinstance(stored, Module) and stored.has_parameters):
            raise DimcError(f"{param_name} is computed from weights that are not loaded yet, so it cannot become one")
        stored = Parameter(stored())
    set_override(module, param_name, None)
    setattr(module, param_name, stored)
    return module


def is_parametrized(module: Module, param_name: str | None = None) -> bool:
    """Whether that attribute has a parametrization, or without a name, whether any has."""
    names = [name for name, member in overrides_of(module).items() if isinstance(member, _Parametrized)]
    return bool(names) if param_name is None else param_name in names


@dataclass(eq=False)
class WeightDropout:
    """A parametrization that applies `dropout` to each entry of a parameter in training."""

    drop_prob: Operand

    def __call__(self, param: Parameter) -> Tensor:
        is_on = get_run_ctx().is_train_flag_enabled(func=WeightDropout.__call__)
        return dropout(param, self.drop_prob, on_forward=True) if is_on else param


@dataclass(eq=False)
class WeightNoise:
    """A parametrization that adds normal noise with the deviation `std` to a parameter in training."""

    std: Operand

    def __call__(self, param: Parameter) -> Tensor:
        is_on = get_run_ctx().is_train_flag_enabled(func=WeightNoise.__call__)
        return param + random_normal(param.dims, stddev=self.std, like=param) if is_on else param


def weight_dropout(module: ModuleT, param_name: str, *, drop_prob: Operand) -> ModuleT:
    """Register a `WeightDropout`."""
    return register_parametrization(module, param_name, WeightDropout(drop_prob))


def weight_noise(module: ModuleT, param_name: str, *, std: Operand) -> ModuleT:
    """Register a `WeightNoise`."""
    return register_parametrization(module, param_name, WeightNoise(std))
