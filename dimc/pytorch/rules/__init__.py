"""One rule for each ATen op that is translated whole. PyTorch decomposes the others."""

from dimc.pytorch.rules import elementwise, indexing, layers, reductions, resampling, scatters, shapes, spectra, windows
from dimc.pytorch.rules.registry import rule_of

__all__ = [
    "elementwise",
    "indexing",
    "layers",
    "reductions",
    "resampling",
    "rule_of",
    "scatters",
    "shapes",
    "spectra",
    "windows",
]
