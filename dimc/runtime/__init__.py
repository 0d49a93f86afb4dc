"""Loads and calls artifacts. It needs NumPy and IREE's runtime, and never the compiler."""
