"""Random initial values for parameters."""

import math
from dataclasses import dataclass

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array

__all__ = ["Glorot", "He", "HeNormal", "HeUniform", "Normal", "ParamInit", "VarianceScaling"]

# The standard deviation that is left of a unit normal when it is cut at -2 and 2.
_TRUNCATED_DEVIATION = 0.8796256610342398


class ParamInit:
    """A distribution that a parameter's initial value is drawn from. The value has the parameter's dtype."""

    def sample(self, shape: tuple[int, ...], generator: np.random.Generator) -> Array:
        """Draw initial values of this shape."""
        raise NotImplementedError


@dataclass(frozen=True)
class Normal(ParamInit):
    """A normal distribution, by default cut at two standard deviations."""

    stddev: float
    truncated: bool = True
    dtype: str | None = None

    def sample(self, shape: tuple[int, ...], generator: np.random.Generator) -> Array:
        values = generator.standard_normal(shape)
        while self.truncated and (outside := np.abs(values) > 2).any():
            values[outside] = generator.standard_normal(outside.sum())
        return values * self.stddev


@dataclass(frozen=True)
class VarianceScaling(ParamInit):
    """A variance of `scale` over the fan: by default from a truncated normal distribution, over the fan in."""

    scale: float = 1.0
    mode: str = "fan_in"
    distribution: str = "truncated_normal"
    dtype: str | None = None

    def __post_init__(self) -> None:
        if self.mode not in ("fan_in", "fan_out", "fan_avg"):
            raise DimcError(f"mode is fan_in, fan_out or fan_avg, not {self.mode!r}")
        if self.distribution not in ("uniform", "normal", "truncated_normal", "untruncated_normal"):
            raise DimcError(f"distribution is uniform, normal or untruncated_normal, not {self.distribution!r}")

    def sample(self, shape: tuple[int, ...], generator: np.random.Generator) -> Array:
        if len(shape) > 2:  # A filter: [out, in, window...].
            fan_out, fan_in = (size * math.prod(shape[2:]) for size in shape[:2])
        else:
            fan_in, fan_out = (shape[0], shape[-1]) if shape else (1, 1)
        fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[self.mode]
        deviation = math.sqrt(self.scale / max(fan, 1))
        if self.distribution == "uniform":
            return generator.uniform(-1, 1, shape) * math.sqrt(3) * deviation
        if self.distribution == "untruncated_normal":
            return Normal(deviation, truncated=False).sample(shape, generator)
        return Normal(deviation / _TRUNCATED_DEVIATION).sample(shape, generator)


@dataclass(frozen=True)
class Glorot(VarianceScaling):
    """A uniform distribution, with a variance of 1 over the mean of the fans in and out."""

    mode: str = "fan_avg"
    distribution: str = "uniform"


@dataclass(frozen=True)
class He(Glorot):
    """A variance of 2 over the fan in, from a truncated normal distribution."""

    scale: float = 2.0
    mode: str = "fan_in"
    distribution: str = "normal"


@dataclass(frozen=True)
class HeNormal(He):
    """Another name for `He`."""


@dataclass(frozen=True)
class HeUniform(He):
    """`He` with a uniform distribution."""

    distribution: str = "uniform"
