"""Updates a model as a config's options say. An option that would change an update and is not supported is refused."""

from collections.abc import Mapping
from typing import Any

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.frontend.nn.descriptions import resolve
from dimc.returnn.config import ReturnnConfig

# Each with the values that change nothing.
_UNSUPPORTED = {
    "accum_grad_multiple_step": (None, 0, 1),
    "gradient_noise": (None, 0),
    "torch_optimizer_step": (None,),
}
_SCHEDULES = ("dynamic_learning_rate", "learning_rates", "min_learning_rate_warmup")
_OPTIONS = {"sgd": ("momentum", "nesterov"), "adam": ("betas", "eps"), "adamw": ("betas", "eps")}
_ONLY_FOR_SPEED = ("foreach", "fused", "capturable")
_ADAMW_DECAY = 0.01  # PyTorch's default, from which RETURNN exempts nothing.


class Updater:
    def __init__(self, config: ReturnnConfig, model: rf.Module) -> None:
        for key, neutral in _UNSUPPORTED.items():
            if config.typed_value(key) not in neutral:
                raise DimcError(f"dimc cannot train with the config's {key}")
        is_controlled = config.value("learning_rate_control", "constant") != "constant"
        self.is_scheduled = is_controlled or any(config.typed_value(key) not in (None, [], {}) for key in _SCHEDULES)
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
        decays = [0 if each in exempt else decay for each in self.parameters]
        # Adam adds the decay to the gradient.
        self._coupled_decays = decays if kind == "adam" else [0] * len(decays)
        for parameter, own in zip(self.parameters, decays, strict=True):
            parameter.weight_decay = 0 if kind == "adam" else own

    def minimize(self, loss: rf.Tensor, learning_rate: rf.Tensor | None) -> None:
        grads = rf.gradients(loss, self.parameters)
        if self._largest_element:
            grads = [rf.clip_by_value(each, -self._largest_element, self._largest_element) for each in grads]
        if self._largest_norm:
            grads, _ = rf.optim.clip_by_global_norm(grads, self._largest_norm)
        triples = zip(grads, self.parameters, self._coupled_decays, strict=True)
        grads = [grad + decay * parameter if decay else grad for grad, parameter, decay in triples]
        self._optimizer.step(grads, learning_rate=learning_rate)


def _described(optimizer: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(optimizer, Mapping) or "class" not in optimizer:
        raise DimcError('a config with a train_step needs an optimizer, such as {"class": "adamw"}')
    options = {"eps" if name == "epsilon" else name: value for name, value in optimizer.items()}
    given = options.pop("class")
    kind = str(getattr(given, "__name__", given)).rpartition(".")[2].lower()
    if kind not in _OPTIONS:
        raise DimcError(f"dimc has the optimizers {', '.join(_OPTIONS)}, not {given!r}")
    return kind, options


def _exempt(model: rf.Module, blacklist: Any) -> set[rf.Parameter]:
    """Biases, and the parameters of the listed kinds of modules. PyTorch's kinds do not occur here."""
    listed = (each for each in blacklist if not (isinstance(each, str) and each.startswith("torch.")))
    kinds = tuple(resolve(each) if isinstance(each, str) else each for each in listed)
    return {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if name.endswith("bias") or isinstance(module, kinds)
    }
