"""Optimisers. Make one beside the model, and call `minimize` in an export.

An optimiser's state is stored with the parameter that it belongs to, as `name:state_variable`. It needs no place in the
model.
"""

import math
from collections.abc import Iterable, Sequence

from dimc.errors import DimcError
from dimc.format.dtypes import FLOATS, HALVES
from dimc.frontend.core.arithmetic import minimum
from dimc.frontend.core.creation import cast, convert_to_tensor, widened
from dimc.frontend.core.parameter import Parameter, state_variable
from dimc.frontend.core.tensor import Operand, Tensor, as_tensor
from dimc.frontend.functional.activations import expm1, sqrt, square
from dimc.frontend.functional.differentiation import gradients
from dimc.frontend.functional.reductions import reduce_sum
from dimc.frontend.nn.module import Module, parameter_paths

__all__ = ["SGD", "AdamW", "clip_by_global_norm"]

Parameters = Module | Iterable[Parameter]


def clip_by_global_norm(grads: Sequence[Tensor], max_norm: Operand) -> tuple[list[Tensor], Tensor]:
    """Scale the gradients so that their joint Euclidean norm is at most `max_norm`. Return them, and the old norm."""
    norm = sqrt(sum((reduce_sum(square(widened(each)), axis=each.dims) for each in grads), convert_to_tensor(0.0)))
    factor = minimum(max_norm / (norm + 1e-6), 1)
    return [cast(each * factor, each.dtype) for each in grads], norm


class _Optimizer:
    """What the optimisers share. A subclass says how one parameter is updated."""

    def __init__(self, parameters: Parameters, learning_rate: float, weight_decay: float) -> None:
        """Prepare to train these parameters.

        It leaves out integers, and parameters that are auxiliary or not trainable.
        """
        holder = parameters if isinstance(parameters, Module | dict) else list(parameters)
        self.parameters = [
            each
            for each in dict.fromkeys(parameter for _, parameter in parameter_paths(holder))
            if each.dtype in FLOATS and (not each.auxiliary if each.trainable is None else each.trainable)
        ]
        if not self.parameters:
            raise DimcError(f"{type(self).__name__} got no trainable parameters")
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay

    def _state_variables(self, name: str) -> dict[Parameter, Parameter]:
        return {
            each: state_variable(each, name, each.dims, "float32" if each.dtype in HALVES else each.dtype)
            for each in self.parameters
        }

    def minimize(
        self, loss: Tensor, *, learning_rate: float | Tensor | None = None, max_norm: Operand | None = None
    ) -> None:
        """Take one step down the gradient of `loss`. With `max_norm`, the gradient is first clipped to that norm."""
        grads = gradients(as_tensor(loss), self.parameters)
        self.step(grads if max_norm is None else clip_by_global_norm(grads, max_norm)[0], learning_rate=learning_rate)

    def step(self, grads: Sequence[Tensor], *, learning_rate: float | Tensor | None = None) -> None:
        """Take one step, given a gradient for each of `parameters`."""
        if len(grads) != len(self.parameters):
            raise DimcError(f"a step takes a gradient for each of {len(self.parameters)} parameters, not {len(grads)}")
        rate = self.learning_rate if learning_rate is None else learning_rate
        self._begin()
        for parameter, grad in zip(self.parameters, grads, strict=True):
            decay = self.weight_decay if parameter._weight_decay is None else parameter._weight_decay
            self._update(parameter, widened(grad), rate, decay)

    def _begin(self) -> None:
        pass

    def _update(self, parameter: Parameter, grad: Tensor, rate: float | Tensor, decay: float) -> None:
        raise NotImplementedError


class SGD(_Optimizer):
    """Stochastic gradient descent, with `velocity = momentum * velocity + grad` as in PyTorch.

    Weight decay is added to the gradient.
    """

    def __init__(
        self,
        parameters: Parameters,
        learning_rate: float = 1e-3,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(parameters, learning_rate, weight_decay)
        self.momentum = momentum
        self.nesterov = nesterov
        self._velocities = self._state_variables("velocity") if momentum else {}

    def _update(self, parameter: Parameter, grad: Tensor, rate: float | Tensor, decay: float) -> None:
        grad = grad + decay * widened(parameter) if decay else grad
        if (velocity := self._velocities.get(parameter)) is not None:
            velocity.assign(self.momentum * velocity + grad)
            grad = grad + self.momentum * velocity if self.nesterov else velocity
        parameter.assign(parameter - rate * grad)


class AdamW(_Optimizer):
    """Adam with decoupled weight decay, with PyTorch's formulas and defaults."""

    def __init__(
        self,
        parameters: Parameters,
        learning_rate: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(parameters, learning_rate, weight_decay)
        if not all(0 <= beta < 1 for beta in betas):
            raise DimcError(f"betas lie in [0, 1), unlike {betas}")
        self.betas = betas
        self.eps = eps
        self._means = self._state_variables("mean")
        self._squares = self._state_variables("square")
        self.steps = state_variable(self.parameters[0], "steps", [], "int32")

    def _begin(self) -> None:
        self.steps.assign_add(1)

    def _update(self, parameter: Parameter, grad: Tensor, rate: float | Tensor, decay: float) -> None:
        mean = self._means[parameter]
        squares = self._squares[parameter]
        beta1, beta2 = self.betas
        mean.assign(beta1 * mean + (1 - beta1) * grad)
        squares.assign(beta2 * squares + (1 - beta2) * square(grad))
        # The bias corrections 1 - beta ** steps, without losing digits near 1.
        corrections = [-expm1(cast(self.steps, grad.dtype) * math.log(beta)) if beta else 1 for beta in self.betas]
        change = mean * (rate / corrections[0]) / (sqrt(squares * (1 / corrections[1])) + self.eps)
        parameter.assign(widened(parameter) * (1 - rate * decay) - change)
