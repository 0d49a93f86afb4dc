"""Makes exports of a config's `forward_step` and `train_step`."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dimc.frontend as rf
from dimc.errors import DimcError, blame_user_code
from dimc.frontend.core.parameter import state_variable
from dimc.frontend.core.trace import Trace, current_trace
from dimc.frontend.exports.boundary import trace_function
from dimc.frontend.exports.declaration import Export, Spec, parameter_names
from dimc.ir.graph import Location
from dimc.returnn.absence import deferring_calls
from dimc.returnn.config import behavior_version
from dimc.returnn.environment import ConfigEnvironment
from dimc.returnn.gathering import pad_with_zeros
from dimc.returnn.keys import require_supported
from dimc.returnn.progress import Progress
from dimc.returnn.templates import TensorDict, specs_of, template_of
from dimc.returnn.updater import Updater

_TASKS_WITHOUT_TRAINING = ("forward", "search", "eval")
_STOPPING = "stop_on_nonfinite_train_score"


class ConfigRun:
    """A config that has been run. It `is_training` if it is to give a `train_step`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._environment = ConfigEnvironment(str(path.resolve().parent))
        self.config = self._environment.config
        try:
            text = path.read_bytes()
        except OSError as error:
            raise DimcError(f"cannot read the config {path}: {error.strerror}") from None
        self.config.update({"config": self.config, "__file__": str(path.resolve()), "__name__": "__returnn_config__"})
        with self.running(), deferring_calls():
            exec(compile(text, str(path), "exec"), self.config.typed_dict)
            if callback := self.config.typed_value("startup_callback"):
                callback(config=self.config)
            behavior_version(self.config)
            require_supported(self.config, is_training=False)
        # Entered anew, since only now are the config's options known.
        with self.running():
            self._inputs = self._templates("extern_data")
        self._has_forward = self.config.typed_value("forward_step") is not None
        is_wanted = not self._has_forward or self.config.value("task", "train") not in _TASKS_WITHOUT_TRAINING
        self.is_training = is_wanted and self.config.typed_value("train_step") is not None
        self._float_dtype: str | None = self.config.value("default_float_dtype", None)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The block in which the config's functions can be called."""
        with self._environment.entered(), blame_user_code(str(self._path)):
            yield

    def get_model(self, progress: Progress) -> rf.Module:
        """The config's model, as it is before any weights are loaded."""
        if (seed := self.config.int("random_seed", None)) is not None:
            rf.set_random_seed(seed)
        with self.running():
            model = self._required("get_model")(epoch=progress.epochs or 1, step=progress.step)
        if not isinstance(model, rf.Module):
            raise DimcError(f"get_model gives a {type(model).__name__}, and dimc compiles only an rf.Module")
        if self._float_dtype and not rf.is_float_dtype(self._float_dtype):
            raise DimcError(f"the config's default_float_dtype is {self._float_dtype!r}, which is no dtype of floats")
        for parameter in model.parameters():
            if rf.is_float_dtype(parameter.dtype):
                parameter.to(dtype=self._float_dtype)
        return model

    def _required(self, key: str) -> Any:
        if (value := self.config.typed_value(key)) is None:
            raise DimcError(f"the config has no {key}; dimc compiles those that are written with RETURNN's frontend")
        return value

    def _templates(self, key: str) -> dict[str, rf.Tensor]:
        if not isinstance(given := self._required(key), Mapping):
            raise DimcError(f"{key} is a dict of templates by name, not a {type(given).__name__}")
        return {name: template_of(name, options) for name, options in given.items()}

    def exports(self, model: rf.Module, progress: Progress) -> list[Export]:
        if self._has_forward:
            forward = self._forward(model, progress)
            return [forward, *(self._optional_training(model, progress) if self.is_training else ())]
        if not self.is_training:
            raise DimcError("the config has neither a forward_step nor a train_step")
        return [self._training(model, progress)]

    def _optional_training(self, model: rf.Module, progress: Progress) -> list[Export]:
        """Return the export of the train step, or none with a warning if it cannot be traced.

        A config that was used for training is deployed as it is, whatever its training needs.
        """
        try:
            export = self._training(model, progress)
            trace_function(export, Trace(parameter_names([export])))
        except DimcError as error:
            warnings.warn(f"train_step is left out: {error}", stacklevel=1)
            return []
        return [export]

    def _export(
        self, name: str, model: rf.Module, specs: Mapping[str, Spec], body: Callable[[dict[str, rf.Tensor]], Any]
    ) -> Export:
        """Make an export of one of the config's steps, whose inputs behave as RETURNN's do."""

        def function(**inputs: rf.Tensor) -> Any:
            # In RETURNN a raw_tensor is never None, so a test of it would silently take the wrong branch.
            current_trace().raw_tensor_may_be_none = False
            for key in (each for each in inputs if each in self._inputs):
                if self._float_dtype and rf.is_float_dtype(inputs[key].dtype):
                    inputs[key] = rf.cast(inputs[key], self._float_dtype)
                pad_with_zeros(inputs[key])
            dtype = self._float_dtype or rf.get_default_float_dtype()
            with self._environment.entered(), rf.set_default_float_dtype_ctx(dtype):
                return body(inputs)

        function.__name__ = name
        export = Export(function, specs, model, train=name == "train_step")
        code = getattr(self.config.typed_value(name), "__code__", None)
        export.location = Location(code.co_filename, code.co_firstlineno) if code else None
        return export

    def _forward(self, model: rf.Module, progress: Progress) -> Export:
        """Export `forward_step`."""
        expected = self._templates("model_outputs") if self.config.typed_value("model_outputs") is not None else None

        def forward(inputs: dict[str, rf.Tensor]) -> Mapping[str, rf.Tensor]:
            context = rf.get_run_ctx()
            context.epoch = progress.epochs or 1
            context.step = progress.step
            context.expected_outputs = expected and TensorDict(expected)
            self._required("forward_step")(model=model, extern_data=TensorDict(inputs))
            context.check_outputs_complete()
            if not context.outputs:
                raise DimcError("forward_step marks no output; call mark_as_output on what the artifact is to return")
            return {name: context.outputs[name] for name in expected or context.outputs}

        options = self._required("extern_data")
        available = [(name, each) for name, each in self._inputs.items() if _is_for_inference(options[name])]
        return self._export("forward_step", model, specs_of(available), forward)

    def _training(self, model: rf.Module, progress: Progress) -> Export:
        """Export `train_step`, together with the update of the parameters."""
        require_supported(self.config, is_training=True)
        updater = Updater(self.config, model)
        steps = state_variable(updater.parameters[0], "global_train_step", [], "int32")
        steps.initial = progress.step
        must_be_finite = self.config.bool(_STOPPING, True)

        def train(inputs: dict[str, rf.Tensor]) -> Mapping[str, rf.Tensor]:
            scheduled = {name: inputs.pop(name) for name in updater.schedules}
            context = rf.get_run_ctx()
            context.epoch = progress.epochs + 1
            context.step = rf.copy(steps)
            self._required("train_step")(model=model, extern_data=TensorDict(inputs))
            if not any(not each.as_error for each in context.losses.values()):
                raise DimcError("train_step marks no loss; call mark_as_loss on what is to be minimised")
            means = {name: each.get_mean_loss() for name, each in context.losses.items()}
            for name in means if must_be_finite else ():
                rf.assert_(rf.is_finite(means[name]), f"the loss {name} is not finite; see {_STOPPING}")
            total = context.total_loss()
            updater.minimize(total, **scheduled)
            steps.assign_add(1)
            return means | {"total_loss": total}

        return self._export("train_step", model, specs_of(self._inputs.items()) | updater.schedules, train)


def _is_for_inference(options: Any) -> bool:
    return bool(options.get("available_for_inference", True)) if isinstance(options, Mapping) else True
