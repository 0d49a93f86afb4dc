"""A program with its weights and arguments, and what its kernels may take."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import dimc
import dimc.frontend as rf

Weights = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Scale:
    """`is_small` takes few short rows, for a trial. `layers` and `steps` stand in for a model's and a loop's own."""

    is_small: bool = False
    layers: int | None = None
    steps: int | None = None

    def pick(self, full: int, small: int) -> int:
        return small if self.is_small else full


@dataclass(frozen=True)
class Case:
    """A call of `export`, whose caller reads the output named `result`.

    A search whose scores decide when it ends is meant to take so many `steps`.
    """

    export: Any
    arguments: Mapping[str, Any]
    result: str
    weights: Weights = field(default_factory=dict)
    steps: int = 0

    def compile(self, path: Path, **options: str | None) -> Path:
        """A file that exists is used again."""
        if not path.exists():
            dimc.compile(self.export, weights=self.weights, **options).save(path)
        return path

    def call(self, model: dimc.Model) -> np.ndarray:
        return getattr(model, self.export.name)(**self.arguments)[self.result]


@dataclass(frozen=True)
class Workload:
    title: str
    case: Callable[[Scale], Case]
    limit_ms: float
    precision: str = "float32"


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def random_weights(model: rf.Module) -> dict[str, np.ndarray]:
    """Scaled so that each layer matters to the result."""
    generator = np.random.default_rng(0)
    weights = {}
    for name, parameter in model.named_parameters():
        shape = [dim.size for dim in parameter.dims]
        inputs = math.prod(shape[1:]) if name.endswith("filter") else shape[0]
        mean = 1 if name.endswith(("scale", "gamma", "variance")) else 0
        weights[name] = mean + inputs**-0.5 * generator.standard_normal(shape, np.float32)
    return weights
