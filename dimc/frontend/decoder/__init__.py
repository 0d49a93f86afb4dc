"""Decoders."""

from dimc.frontend.decoder import transformer

__all__ = ["transformer"]
