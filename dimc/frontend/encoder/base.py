"""The ways in which an encoder is called, as base classes."""

from dimc.frontend.core.dims import Dim
from dimc.frontend.nn.module import Module

__all__ = ["IEncoder", "ISeqDownsamplingEncoder", "ISeqFramewiseEncoder"]


class IEncoder(Module):
    """The interface of an encoder. Called as `(source)`, it gives a tensor with `out_dim`."""

    out_dim: Dim


class ISeqFramewiseEncoder(Module):
    """The interface of an encoder. Called as `(source, *, spatial_dim)`, it gives `out_dim` features for each frame."""

    out_dim: Dim


class ISeqDownsamplingEncoder(Module):
    """The interface of an encoder.

    Called as `(source, *, in_spatial_dim)`, it gives a frame for every `downsample_factor`, and their dim.
    """

    out_dim: Dim
    downsample_factor: float
