"""Translates a PyTorch program that was exported for one example into a function of ragged batches.

The example's first axis has the size 1, so the program never sees the batch. Each tensor carries it as a further dim,
which no rule names. A dynamic size is a ragged dim, and as a number it is the row's own length.
"""

from dimc.support.extras import require_extra

require_extra("torch", "torch")

from dimc.pytorch.recurrence import dynamic_recurrence  # noqa: E402

__all__ = ["dynamic_recurrence"]
