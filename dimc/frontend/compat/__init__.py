"""What exists only so that code written for RETURNN runs: numbered axes, kinds of dims, devices and backends."""

from dimc.frontend.compat import dims, parameters, tensors

__all__ = ["dims", "parameters", "tensors"]  # Importing these extends the classes of the core.
