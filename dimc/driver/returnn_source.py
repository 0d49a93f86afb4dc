"""A RETURNN config with its checkpoints, as what is to be compiled."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dimc.driver.checkpoints import as_array, read_contents, read_training_checkpoint
from dimc.driver.matching import NO_WEIGHTS, match_weights
from dimc.errors import DimcError
from dimc.frontend.core.parameter import Parameter, initial_value
from dimc.frontend.exports.declaration import Export
from dimc.frontend.nn.module import Module, parameter_paths
from dimc.frontend.rng.state import default_seed
from dimc.returnn.hooks import after_hooks
from dimc.returnn.preloading import LoadedWeights, Tensors, preloads_of
from dimc.returnn.progress import Progress, StartingPoint, starting_point
from dimc.returnn.steps import ConfigRun

# PyTorch's names for an optimiser's state, and dimc's.
_STATE_VARIABLES = {"exp_avg": "mean", "exp_avg_sq": "square", "momentum_buffer": "velocity"}


@dataclass(frozen=True)
class _TrainedWeights:
    """The weights that a config starts from. Unless `is_resumed`, training begins with the first epoch."""

    tensors: Tensors | None = None
    progress: Progress = field(default_factory=Progress)
    is_resumed: bool = False
    optimizer_path: Path | None = None


@dataclass(frozen=True)
class ConfigFile:
    """A RETURNN config as a source of exports. The `weights` take the place of the checkpoint that the config names."""

    path: Path
    weights: Path | Tensors | None

    def run(self) -> tuple[Sequence[Export], Tensors | None]:
        """The exports, and their weights if there are any."""
        run = ConfigRun(self.path)
        checkpoint = self._checkpoint(run)
        model = run.get_model(checkpoint.progress)
        loaded = _preloaded(run, model, checkpoint)
        hooks = run.config.list("load_model_post_hooks")
        is_random = checkpoint.tensors is None and not loaded.values
        weights = None if is_random and not hooks else _completed(loaded, is_random)
        with run.running():
            if weights is not None and hooks:
                state = {name: each for name, each in weights.items() if ":" in name}
                weights = state | after_hooks(hooks, model, match_weights(weights, _paths(model)))
            exports = run.exports(model, checkpoint.progress)
        is_trained = any(each.train for each in exports)
        if weights and is_trained and checkpoint.optimizer_path:
            weights |= _optimizer_state(checkpoint.optimizer_path, model)
        has_initial_values = is_random or (run.is_training and checkpoint.tensors is None and loaded.absent())
        if weights and has_initial_values and not is_trained:
            warnings.warn(NO_WEIGHTS, stacklevel=1)
        return exports, weights

    def _checkpoint(self, run: ConfigRun) -> _TrainedWeights:
        if isinstance(self.weights, Mapping):
            return _TrainedWeights(self.weights, is_resumed=True)
        start = StartingPoint(self.weights) if self.weights else starting_point(run.config, is_training=run.is_training)
        if start is None:
            return _TrainedWeights()
        tensors, beside = read_training_checkpoint(start.path)
        epochs = int(beside.get("epoch") or 0) if start.epoch is None else start.epoch
        is_resumed = start.epoch != 0
        optimizer_path = start.optimizer_path if is_resumed and start.optimizer_path.is_file() else None
        return _TrainedWeights(tensors, Progress(epochs, int(beside.get("step") or 0)), is_resumed, optimizer_path)


def _preloaded(run: ConfigRun, model: Module, checkpoint: _TrainedWeights) -> LoadedWeights:
    is_complete = checkpoint.tensors is not None or not run.is_training
    loaded = LoadedWeights(model, checkpoint.tensors or {}, is_complete=is_complete)
    preloads = preloads_of(run.config, is_training=run.is_training, is_first_epoch=not checkpoint.is_resumed)
    for key, preload in preloads.items():
        contents = {} if preload.filename is None else read_contents(Path(preload.filename))
        with run.running():
            loaded.preload(key, preload, contents)
    return loaded


def _completed(loaded: LoadedWeights, is_random: bool) -> dict[str, Any]:
    """Add the initial values of the parameters that may keep them.

    If nothing is missing, drop the weights that the model does not have.
    """
    absent = loaded.absent()
    free = {each: name for each, name in absent.items() if is_random or not loaded.is_required(each)}
    weights = loaded.values | {name: initial_value(each, name, default_seed()) for each, name in free.items()}
    if len(free) == len(absent) and (unexpected := loaded.unexpected()):
        message = f"the model has no use for {len(unexpected)} of the checkpoint's tensors, such as {unexpected[0]}"
        warnings.warn(message, stacklevel=1)
        for name in unexpected:
            del weights[name]
    return weights


def _paths(model: Module) -> dict[Parameter, list[str]]:
    paths: dict[Parameter, list[str]] = {}
    for name, parameter in parameter_paths(model):
        paths.setdefault(parameter, []).append(name)
    return paths


def _optimizer_state(path: Path, model: Module) -> dict[str, Any]:
    """The moments and the velocities that RETURNN has saved, under the names of their state variables."""
    try:
        saved = read_contents(path)
        states = {saved["param_names"][number]: each for number, each in saved["optimizer"]["state"].items()}
    except (DimcError, LookupError, TypeError) as error:
        warnings.warn(f"the optimizer starts anew, since its state in {path} cannot be read: {error}", stacklevel=1)
        return {}
    steps = max((int(each["step"]) for each in states.values() if "step" in each), default=0)
    state_variables: dict[str, Any] = {}
    for names in _paths(model).values():
        own: Mapping[str, Any] = next((states[name] for name in names if name in states), {})
        state_variables |= {
            f"{names[0]}:{state_variable}": as_array(own[key])
            for key, state_variable in _STATE_VARIABLES.items()
            if own.get(key) is not None
        }
        state_variables[f"{names[0]}:steps"] = (
            steps  # Whichever parameter comes first in the optimiser keeps the count.
        )
    return state_variables
