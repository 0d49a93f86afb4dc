"""Makes exports of a config's `forward_step` and `train_step`."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dimc.frontend as rf
from dimc.errors import DimcError, blame_user_code
from dimc.frontend.core.parameter import slot
from dimc.frontend.core.trace import Trace, current_trace
from dimc.frontend.exports.boundary import trace_function
from dimc.frontend.exports.declaration import Export, Spec, parameter_names
from dimc.ir.graph import Location
from dimc.returnn.absence import deferring_calls
from dimc.returnn.config import behavior_version
from dimc.returnn.environment import ConfigEnvironment
from dimc.returnn.gathering import pad_with_zeros
from dimc.returnn.templates import TensorDict, specs_of, template_of
from dimc.returnn.updater import Updater

_TASKS_WITHOUT_TRAINING = ("forward", "search", "eval")
_RATE = "learning_rate"


@dataclass(frozen=True)
class Progress:
    """How far training had got when a checkpoint was saved."""

    epoch: int = 1
    step: int = 0


class ConfigModel:
    """A config that has been run, with its model."""

    def __init__(self, path: Path, progress: Progress) -> None:
        self._environment = ConfigEnvironment(str(path.resolve().parent))
        self._progress = progress
        self.config = self._environment.config
        try:
            text = path.read_bytes()
        except OSError as error:
            raise DimcError(f"cannot read the config {path}: {error.strerror}") from None
        self.config.update({"config": self.config, "__file__": str(path.resolve()), "__name__": "__returnn_config__"})
        with self._environment.entered(), deferring_calls(), blame_user_code(str(path)):
            exec(compile(text, str(path), "exec"), self.config.typed_dict)
            behavior_version(self.config)
        # Entered anew, since only now are the config's options known.
        with self._environment.entered(), blame_user_code(str(path)):
            self._inputs = self._templates("extern_data")
            self.model = self._required("get_model")(epoch=progress.epoch, step=progress.step)
            if not isinstance(self.model, rf.Module):
                raise DimcError(f"get_model gives a {type(self.model).__name__}, and dimc compiles only an rf.Module")
            self.exports = self._exports()

    def _required(self, key: str) -> Any:
        if (value := self.config.typed_value(key)) is None:
            raise DimcError(f"the config has no {key}; dimc compiles those that are written with RETURNN's frontend")
        return value

    def _templates(self, key: str) -> dict[str, rf.Tensor]:
        if not isinstance(given := self._required(key), Mapping):
            raise DimcError(f"{key} is a dict of templates by name, not a {type(given).__name__}")
        return {name: template_of(name, options) for name, options in given.items()}

    def _exports(self) -> list[Export]:
        has_training = self.config.typed_value("train_step") is not None
        if self.config.typed_value("forward_step") is None:
            if not has_training:
                raise DimcError("the config has neither a forward_step nor a train_step")
            return [self._training()]
        is_for_training = has_training and self.config.value("task", "train") not in _TASKS_WITHOUT_TRAINING
        return [self._forward(), *(self._optional_training() if is_for_training else ())]

    def _optional_training(self) -> list[Export]:
        """A config that was used for training is deployed as it is, whatever its training needs."""
        try:
            export = self._training()
            trace_function(export, Trace(parameter_names([export])))
        except DimcError as error:
            warnings.warn(f"train_step is left out: {error}", stacklevel=1)
            return []
        return [export]

    def _export(self, name: str, specs: Mapping[str, Spec], body: Callable[[dict[str, rf.Tensor]], Any]) -> Export:
        def function(**inputs: rf.Tensor) -> Any:
            # In RETURNN a raw_tensor is never None, so a test of it would silently take the wrong branch.
            current_trace().raw_reads.are_refused = True
            for each in inputs.values():
                pad_with_zeros(each)
            with self._environment.entered():
                rf.get_run_ctx().epoch = self._progress.epoch
                return body(inputs)

        function.__name__ = name
        export = Export(function, specs, self.model, train=name == "train_step")
        code = getattr(self.config.typed_value(name), "__code__", None)
        export.location = Location(code.co_filename, code.co_firstlineno) if code else None
        return export

    def _forward(self) -> Export:
        expected = self._templates("model_outputs") if self.config.typed_value("model_outputs") is not None else None

        def forward(inputs: dict[str, rf.Tensor]) -> Mapping[str, rf.Tensor]:
            context = rf.get_run_ctx()
            context.step = self._progress.step
            context.expected_outputs = expected and TensorDict(expected)
            self._required("forward_step")(model=self.model, extern_data=TensorDict(inputs))
            context.check_outputs_complete()
            if not context.outputs:
                raise DimcError("forward_step marks no output; call mark_as_output on what the artifact is to return")
            return {name: context.outputs[name] for name in expected or context.outputs}

        options = self._required("extern_data")
        available = [(name, each) for name, each in self._inputs.items() if _is_for_inference(options[name])]
        return self._export("forward_step", specs_of(available), forward)

    def _training(self) -> Export:
        updater = Updater(self.config, self.model)
        steps = slot(updater.parameters[0], "global_train_step", [], "int32")
        steps.initial = self._progress.step
        specs = specs_of(self._inputs.items())
        if updater.is_scheduled:
            specs[_RATE] = Spec([], "float32")

        def train(inputs: dict[str, rf.Tensor]) -> Mapping[str, rf.Tensor]:
            rate = inputs.pop(_RATE) if updater.is_scheduled else None
            context = rf.get_run_ctx()
            context.step = rf.copy(steps)
            self._required("train_step")(model=self.model, extern_data=TensorDict(inputs))
            if not any(not each.as_error for each in context.losses.values()):
                raise DimcError("train_step marks no loss; call mark_as_loss on what is to be minimised")
            total = context.total_loss()
            updater.minimize(total, rate)
            steps.assign_add(1)
            return {name: each.get_mean_loss() for name, each in context.losses.items()} | {"total_loss": total}

        return self._export("train_step", specs, train)


def _is_for_inference(options: Any) -> bool:
    return bool(options.get("available_for_inference", True)) if isinstance(options, Mapping) else True
