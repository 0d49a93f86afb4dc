"""Encoders."""

from dimc.frontend.encoder import conformer, transformer

__all__ = ["conformer", "transformer"]
