"""What is to be compiled: exports, given directly, found in a model file, or made for a checkpoint."""

import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

from dimc.driver.checkpoints import read_checkpoint
from dimc.driver.helper_modules import importing_from
from dimc.driver.pretrained import OpenCheckpoint, assets_of
from dimc.driver.returnn_source import ConfigFile
from dimc.errors import DimcError, blame_user_code
from dimc.frontend.exports.declaration import Export
from dimc.frontend.rng.state import default_seed, scoped_seed
from dimc.models import hub

if TYPE_CHECKING:
    from torch.export import ExportedProgram

Exports = Union[Export, Sequence[Export], str, os.PathLike[str], ConfigFile, "ExportedProgram"]
_CONFIG_HINT = "a RETURNN config needs --from=returnn"


@dataclass(frozen=True)
class Source:
    """The exports to compile, with what else their model file, checkpoint or config provides."""

    exports: Sequence[Export]
    load_weights: Callable[[Any], Any] | None = None
    seed: int = field(default_factory=default_seed)
    assets: Mapping[str, bytes] = field(default_factory=dict)
    is_checkpoint: bool = False
    # What a config has made of the weights that it was given.
    own_weights: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        names = [export.name for export in self.exports]
        for name in names:
            if names.count(name) > 1:
                raise DimcError(f"two exports are named {name!r}; each function of an artifact needs its own name")


def written_for(framework: str | None, exports: Exports, weights: object) -> Exports:
    """Return the exports of a path that was written for another framework, as the option `from` names it."""
    if framework is None:
        return exports
    if framework != "returnn":
        raise DimcError(f'the only framework to compile from is "returnn", not {framework!r}')
    if not isinstance(exports, str | os.PathLike):
        raise DimcError(f"from RETURNN, dimc compiles the path of a config, not a {type(exports).__name__}")
    if isinstance(weights, str | os.PathLike):
        return ConfigFile(Path(exports), Path(weights))
    if not isinstance(weights, Mapping | None):
        raise DimcError(f"weights are a file or a mapping from parameter names to arrays, not {type(weights).__name__}")
    return ConfigFile(Path(exports), weights)


@contextmanager
def open_source(exports: Exports) -> Iterator[Source]:
    """Open what is to be compiled. Inside the block, a model file can import the modules beside it, as a script can."""
    if isinstance(exports, ConfigFile):
        with scoped_seed():
            steps, weights = exports.run()
            yield Source(steps, own_weights=weights)
        return
    if is_of_pytorch(exports):
        yield _of_pytorch(exports)
        return
    if not isinstance(exports, str | os.PathLike):
        listed: list[Any] = list(exports) if isinstance(exports, Sequence) else [exports]
        if not listed or not all(isinstance(each, Export) for each in listed):
            raise DimcError("expected a function marked with @dimc.export, a list of such functions, or a model file")
        yield _of_exports(listed)
        return
    if hub.is_checkpoint(exports):
        yield _of_checkpoint(os.fspath(exports))
        return
    path = Path(exports)
    with importing_from(str(path.resolve().parent)), scoped_seed():
        yield _run_model_file(path)


def is_of_pytorch(exports: object) -> bool:
    """Return whether `exports` is a program of `torch.export`, or its file. This imports no PyTorch."""
    if isinstance(exports, str | os.PathLike):
        return Path(exports).suffix.lower() == ".pt2"
    return type(exports).__name__ == "ExportedProgram"


def _of_pytorch(given: Any) -> Source:
    from dimc.pytorch.program import ImportedProgram, read_program

    program = ImportedProgram(read_program(Path(given)) if isinstance(given, str | os.PathLike) else given)

    def load_weights(path: str | None) -> Mapping[str, Any]:
        """Load the weights that the program needs. A state dict also holds what the program does not use."""
        stored = read_checkpoint(Path(path)) if path else program.weights
        return {name: stored[name] for name in program.weights if name in stored}

    return Source([program.exported()], load_weights)


def _of_checkpoint(name: str) -> Source:
    opened = OpenCheckpoint(name)
    return Source(opened.pretrained.exports, opened.weights, assets=opened.assets, is_checkpoint=True)


def _of_exports(exports: Sequence[Export], load_weights: Callable[[Any], Any] | None = None) -> Source:
    return Source(exports, load_weights, assets=assets_of(exports))


def _run_model_file(path: Path) -> Source:
    """Run a model file as a module, and collect its exports."""
    try:
        text = path.read_bytes()
    except OSError as error:
        raise DimcError(f"cannot read the model file {path}: {error.strerror}") from None
    if b"\0" in text:
        raise DimcError(f"{path} is not a Python file in UTF-8; dimc compiles such a file, or a checkpoint's folder")
    module = types.ModuleType(f"_dimc_model_{path.stem}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module  # Dataclasses and pickling look their module up by name.
    with blame_user_code(str(path)):
        try:
            exec(compile(text, str(path), "exec"), vars(module))
        except ModuleNotFoundError as error:
            error.msg += f"; {_CONFIG_HINT}" if error.name == "returnn" else ""
            raise
    exports = list(dict.fromkeys(value for value in vars(module).values() if isinstance(value, Export)))
    if not exports:
        hint = f"; {_CONFIG_HINT}" if "extern_data" in vars(module) else ""
        raise DimcError(f"{path} exports nothing; mark a function at its top level with @dimc.export{hint}")
    return _of_exports(exports, vars(module).get("load_weights"))
