"""What a run was asked for, and where it keeps its files."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.checkpoints import CHECKPOINTS, Checkpoint


@dataclass(frozen=True)
class Settings:
    folder: Path
    target: str
    arch: str | None
    is_small: bool
    peer: str
    rounds: int


@dataclass(frozen=True)
class Job:
    """One model in one precision."""

    name: str
    precision: str
    settings: Settings

    def __str__(self) -> str:
        return f"{self.name} in {self.precision}"

    @property
    def checkpoint(self) -> Checkpoint:
        return CHECKPOINTS[self.name].shrunk() if self.settings.is_small else CHECKPOINTS[self.name]

    @property
    def source(self) -> Path:
        return self.settings.folder / (f"{self.name}-small" if self.settings.is_small else self.name)

    @property
    def artifact(self) -> Path:
        parts = [self.source.name, self.precision, self.settings.target, self.settings.arch]
        return self.settings.folder / f"{'-'.join(filter(None, parts))}.vmfb"
