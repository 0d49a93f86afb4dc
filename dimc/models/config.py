"""The JSON files of a checkpoint. An option that dimc cannot honour is an error."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import dimc.frontend as rf
from dimc.errors import DimcError

T = TypeVar("T")


class NoFamilyError(DimcError):
    """A checkpoint is of an architecture that dimc has no family for."""


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DimcError(f"cannot read {path} as JSON: {error}") from None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise DimcError(f"cannot read {path} as UTF-8 text: {error}") from None


@dataclass(frozen=True)
class Config:
    """The options in one JSON file of a checkpoint, with errors that name the file and the key."""

    folder: Path
    name: str
    options: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        """Read a JSON file of a checkpoint. A file that is not there has no options."""
        options = read_json(folder / name) if (folder / name).exists() else {}
        if not isinstance(options, dict):
            raise DimcError(f"{folder / name} holds a {type(options).__name__}, not a JSON object")
        return cls(folder, name, options)

    @classmethod
    def of(cls, **options: Any) -> Self:
        """Make options that come from no file, and so have no other files beside them."""
        return cls(Path(os.devnull), "the configuration", options)

    def beside(self, name: str) -> Self:
        return self.read(self.folder, name)

    def within(self, option: str) -> Self:
        return type(self)(self.folder, f"{self.name}'s {option}", self.get(option, {}))

    def get(self, option: str, default: T) -> T:
        """Return an option, which must have the default's type. Null counts as left out."""
        value = self.options.get(option)
        if value is None:
            return default
        if not isinstance(value, (int, float) if isinstance(default, float) else type(default)):
            raise self.error(option, f"expected a value of the type {type(default).__name__}")
        return cast(T, value)

    def count(self, option: str, default: int | None = None) -> int:
        if self.options.get(option) is None and default is None:
            raise DimcError(f"{self.name} lacks {option}")
        if (count := self.get(option, default or 0)) < 1:
            raise self.error(option, "expected a positive number")
        return count

    def dim(self, option: str, name: str, default: int | None = None) -> rf.Dim:
        return rf.Dim(self.count(option, default), name=name)

    def tokens(self, option: str) -> list[int]:
        """Read an option that holds no token, one, or a list of them."""
        value = self.options.get(option)
        tokens: list[Any] = value if isinstance(value, list) else [value]
        if value is not None and not all(isinstance(token, int) for token in tokens):
            raise self.error(option, "expected token ids")
        return [] if value is None else tokens

    def choice(self, option: str, supported: Collection[T], default: T | None = None) -> T:
        value = self.options.get(option)
        for each in supported:
            if each == (default if value is None else value):
                return each
        raise self.error(option, f"dimc supports {', '.join(sorted(map(json.dumps, supported)))}")

    def require(self, option: str, only: object) -> None:
        self.choice(option, [only], only)

    def refuse(self, option: str, reason: str = "dimc supports only checkpoints without it") -> None:
        if self.options.get(option):
            raise self.error(option, reason)

    def architecture(self, supported: Collection[str]) -> str:
        """The class that the checkpoint was saved from, by default the first."""
        (name, *_) = self.get("architectures", []) or supported
        if name not in supported:
            reason = f"of this family, dimc supports {', '.join(supported)}"
            raise NoFamilyError(self.error("architectures", reason).message)
        return str(name)

    def error(self, option: str, reason: str) -> DimcError:
        return DimcError(f"{self.name} has {option}={json.dumps(self.options.get(option))[:200]}; {reason}")
