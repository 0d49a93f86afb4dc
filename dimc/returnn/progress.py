"""Which checkpoint a config goes on from, and how far training had got there."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from dimc.errors import DimcError
from dimc.returnn.config import ReturnnConfig

_DEFAULT_EPOCHS = 5


@dataclass(frozen=True)
class Progress:
    """The finished epochs and steps."""

    epochs: int = 0
    step: int = 0


@dataclass(frozen=True)
class StartingPoint:
    """The checkpoint from which a config starts.

    Without an `epoch`, the file tells it. Epoch 0 stands for weights from which training starts anew.
    """

    path: Path
    epoch: int | None = None

    @property
    def optimizer_path(self) -> Path:
        return Path(f"{str(self.path).removesuffix('.pt')}.opt.pt")


def starting_point(config: ReturnnConfig, *, is_training: bool) -> StartingPoint | None:
    """Choose the checkpoint to start from: the one that the config names, or else the last that it saved as `model`.

    Training prefers the last saved one, so that it resumes.
    """
    saved = _saved(config, is_training)
    named = _named(config, saved)
    latest = saved[max(saved)] if saved else None
    if not is_training:
        return named or latest
    start = config.value("start_epoch", "auto")
    if named and start != "auto":
        return named
    if start not in ("auto", "1") and saved:
        return _of_epoch(config, saved, "start_epoch", int(start) - 1)
    if latest:
        return latest if start == "auto" else None
    if start in ("auto", "1") and config.typed_value("import_model_train_epoch1"):
        return StartingPoint(_file(config, "import_model_train_epoch1"), 0)
    return named


def _named(config: ReturnnConfig, saved: dict[int, StartingPoint]) -> StartingPoint | None:
    key = "epoch" if config.value("task", "train") == "eval" and config.has("epoch") else "load_epoch"
    epoch = max(config.int(key, None) or 0, 0)
    if config.typed_value("load"):
        path = _file(config, "load")
        number = re.fullmatch(r".*\.(\d+)(\.pt)?", path.resolve().name)
        return StartingPoint(path, epoch or (int(number[1]) if number else None))
    return _of_epoch(config, saved, key, epoch) if epoch else None


def _of_epoch(config: ReturnnConfig, saved: dict[int, StartingPoint], key: str, epoch: int) -> StartingPoint:
    if epoch not in saved:
        raise DimcError(f"the config's {key} needs epoch {epoch} of its model={config.typed_value('model')!r}")
    return saved[epoch]


def _file(config: ReturnnConfig, key: str) -> Path:
    given = config.typed_value(key)
    if not isinstance(given, str | os.PathLike):
        raise DimcError(f"the config's {key} is the path of a checkpoint, not a {type(given).__name__}")
    if not (path := _existing(os.fspath(given))):
        raise DimcError(f"the config's {key} names {os.fspath(given)}, which does not exist; --weights names another")
    return path


def _existing(name: str) -> Path | None:
    return next((Path(each) for each in (f"{name}.pt", name) if os.access(each, os.F_OK)), None)


def _saved(config: ReturnnConfig, is_training: bool) -> dict[int, StartingPoint]:
    """Find the checkpoints that a config has saved as `model`, by their epochs.

    Training resumes only where the optimiser's state was saved too.
    """
    if not isinstance(prefix := config.typed_value("model"), str | os.PathLike):
        return {}
    last = max(config.int("num_epochs", None) or _DEFAULT_EPOCHS, config.int("load_epoch", None) or 0)
    paths = {epoch: _existing(f"{os.fspath(prefix)}.{epoch:03}") for epoch in range(1, last + 1)}
    found = {epoch: StartingPoint(path, epoch) for epoch, path in paths.items() if path}
    return {epoch: each for epoch, each in found.items() if not is_training or each.optimizer_path.exists()}
