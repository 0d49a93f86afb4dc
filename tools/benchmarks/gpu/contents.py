"""What a bundle holds, and where."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dimc.errors import DimcError

INDEX = "contents.json"
MODELS = ("encoder", "decoder")
PARTS = ("programs", *MODELS)
PRECISIONS = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Built:
    """An artifact without its weights. `buffers` are the shapes in which it wants them."""

    model: str
    precision: str
    file: str
    buffers: Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Contents:
    """Of one target's folder. `programs` is an archive of recorded test programs."""

    is_small: bool
    programs: str | None
    models: Sequence[Built]

    def write(self, folder: Path) -> None:
        (folder / INDEX).write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / INDEX).exists():
            raise DimcError(f"{folder.parent} holds no build for {folder.name}; make one with bench_gpu.py build")
        fields = json.loads((folder / INDEX).read_text())
        return cls(fields["is_small"], fields["programs"], [Built(**each) for each in fields["models"]])
