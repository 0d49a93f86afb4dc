"""Updates a model as a config's options say."""

from collections.abc import Mapping
from typing import Any

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.format.dtypes import HALVES
from dimc.frontend.core.creation import widened
from dimc.frontend.core.parameter import state_variable
from dimc.frontend.exports.declaration import Spec
from dimc.frontend.functional.differentiation import optional_gradients
from dimc.frontend.nn.descriptions import resolve
from dimc.returnn.config import ReturnnConfig

_SCHEDULES = ("dynamic_learning_rate", "learning_rates", "min_learning_rate_warmup")
_ACCUMULATION = "accum_grad_multiple_step"
_INVALID_STEPS = "num_allowed_consec_invalid_gradient_steps"
_OPTIONS = {"sgd": ("momentum", "nesterov"), "adam": ("betas", "eps"), "adamw": ("betas", "eps")}
_ONLY_FOR_SPEED = ("foreach", "fused", "capturable")
_ADAMW_DECAY = 0.01  # PyTorch's default, from which RETURNN exempts nothing.


class Updater:
    """Updates the parameters as a config says.

    `schedules` are the inputs of `minimize`, for the options that the config varies from step to step.
    """

    def __init__(self, config: ReturnnConfig, model: rf.Module) -> None:
        self.schedules = _schedules(config)
        self._steps_per_update = 0 if _ACCUMULATION in self.schedules else config.int(_ACCUMULATION, None) or 1
        self._most_invalid_steps: int | None = config.int(_INVALID_STEPS, None)
        self._has_grad_scaler = _has_grad_scaler(config)
        self._largest_element = config.float("gradient_clip", 0)
        self._largest_norm = config.float("gradient_clip_global_norm", 0)
        kind, options = _described(config.typed_value("optimizer"))
        decay = options.pop("weight_decay", None)
        exempt = _exempt(model, options.pop("weight_decay_modules_blacklist", None) or ()) if decay else set()
        if unknown := options.keys() - {*_OPTIONS[kind], *_ONLY_FOR_SPEED}:
            raise DimcError(f"dimc does not support the optimizer's option {min(unknown)!r}")
        options = {name: options[name] for name in _OPTIONS[kind] if name in options}
        make = rf.optim.SGD if kind == "sgd" else rf.optim.AdamW
        self._optimizer = make(model, config.float("learning_rate", 1.0), **options)
        self.parameters = self._optimizer.parameters
        decay = (_ADAMW_DECAY if kind == "adamw" else 0) if decay is None else decay
        self._decays = [0 if each in exempt else decay for each in self.parameters]
        self._is_decay_coupled = kind == "adam"
        first = self.parameters[0]
        if self._most_invalid_steps is not None:
            self._invalid_steps = state_variable(first, "invalid_steps", [], "int32")
        if self._steps_per_update != 1:
            self._summed_steps = state_variable(first, "accumulated_steps", [], "int32")
            self._sums = [
                state_variable(
                    each, "accumulated_gradient", each.dims, "float32" if each.dtype in HALVES else each.dtype
                )
                for each in self.parameters
            ]

    def minimize(
        self, loss: rf.Tensor, learning_rate: rf.Tensor | None = None, accum_grad_multiple_step: rf.Tensor | None = None
    ) -> None:
        """Add up the gradient of `loss`, and update the model if enough steps have been added up."""
        found = optional_gradients(loss, self.parameters)
        # PyTorch leaves alone a parameter that no gradient reaches.
        decays = [0 if grad is None else decay for grad, decay in zip(found, self._decays, strict=True)]
        grads = [
            rf.zeros_like(each) if grad is None else grad for grad, each in zip(found, self.parameters, strict=True)
        ]
        if self._steps_per_update == 1:
            self._update(grads, decays, learning_rate)
            return
        for total, grad in zip(self._sums, grads, strict=True):
            total.assign_add(widened(grad))
        self._summed_steps.assign_add(1)

        def update() -> None:
            self._update([*map(rf.copy, self._sums)], decays, learning_rate)
            for each in (*self._sums, self._summed_steps):
                each.assign(0)

        wanted = self._steps_per_update if accum_grad_multiple_step is None else accum_grad_multiple_step
        rf.cond(self._summed_steps >= wanted, update, lambda: None)

    def _update(self, grads: list[rf.Tensor], decays: list[float], learning_rate: rf.Tensor | None) -> None:
        """Clip the gradients, and take a step unless they are invalid."""
        scaled = grads
        if self._largest_element:
            scaled = [rf.clip_by_value(each, -self._largest_element, self._largest_element) for each in grads]
        if self._largest_norm or self._most_invalid_steps is not None:
            clipped, norm = rf.optim.clip_by_global_norm(scaled, self._largest_norm)
            scaled = clipped if self._largest_norm else scaled
        is_valid: rf.Tensor | bool = True
        if self._most_invalid_steps is not None:
            is_valid = rf.is_finite(norm)
            self._invalid_steps.assign(rf.where(is_valid, 0, self._invalid_steps + 1))
            message = f"more steps in succession have had an invalid gradient than {_INVALID_STEPS} allows"
            rf.assert_(self._invalid_steps <= self._most_invalid_steps, message)
        if self._has_grad_scaler:
            for grad in grads:
                is_valid = rf.reduce_all(rf.is_finite(grad), axis=grad.dims) & is_valid
        rf.cond(is_valid, lambda: self._step(scaled, decays, learning_rate), lambda: None)

    def _step(self, grads: list[rf.Tensor], decays: list[float], learning_rate: rf.Tensor | None) -> None:
        decayed = []
        for parameter, grad, decay in zip(self.parameters, grads, decays, strict=True):
            parameter.weight_decay = 0 if self._is_decay_coupled else decay
            decayed.append(grad + decay * parameter if decay and self._is_decay_coupled else grad)
        self._optimizer.step(decayed, learning_rate=learning_rate)


def _schedules(config: ReturnnConfig) -> dict[str, Spec]:
    """Return the inputs for the options that the config varies from step to step."""
    is_controlled = config.value("learning_rate_control", "constant") != "constant"
    is_raised = (config.float("min_learning_rate", None) or 0) > config.float("learning_rate", 1.0)
    schedules = {}
    if is_controlled or is_raised or any(config.typed_value(key) not in (None, [], {}) for key in _SCHEDULES):
        schedules["learning_rate"] = Spec([], "float32")
    if callable(config.typed_value(_ACCUMULATION)):
        schedules[_ACCUMULATION] = Spec([], "int32")
    return schedules


def _has_grad_scaler(config: ReturnnConfig) -> bool:
    """Return whether a config has a gradient scaler.

    Mixed precision has one by default. Beyond rounding, it only skips the steps whose gradient is not finite.
    """
    amp = config.typed_value("torch_amp")
    options = config.typed_value("grad_scaler", None if amp is None else {})
    options = amp.get("grad_scaler", options) if isinstance(amp, Mapping) else options
    return options is not None and bool(options.get("enabled", True))


def _described(optimizer: Any) -> tuple[str, dict[str, Any]]:
    """Return the kind of a config's optimiser, and its options."""
    if not isinstance(optimizer, Mapping) or "class" not in optimizer:
        raise DimcError('a config with a train_step needs an optimizer, such as {"class": "adamw"}')
    options = {"eps" if name == "epsilon" else name: value for name, value in optimizer.items()}
    given = options.pop("class")
    kind = str(getattr(given, "__name__", given)).rpartition(".")[2].lower()
    if kind not in _OPTIONS:
        raise DimcError(f"dimc has the optimizers {', '.join(_OPTIONS)}, not {given!r}")
    return kind, options


def _exempt(model: rf.Module, blacklist: Any) -> set[rf.Parameter]:
    """Return the parameters without weight decay: biases, and those of the listed kinds of modules.

    PyTorch's kinds of modules do not occur here, and are left out.
    """
    listed = (each for each in blacklist if not (isinstance(each, str) and each.startswith("torch.")))
    kinds = tuple(resolve(each) if isinstance(each, str) else each for each in listed)
    return {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if name.endswith("bias") or isinstance(module, kinds)
    }
