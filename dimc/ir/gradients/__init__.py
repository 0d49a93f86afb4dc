"""Reverse-mode differentiation. It adds ops to the block that is being built, before any padding is masked.

A cotangent has the dims of its value, and like any tensor it may hold anything in its padding. Every sum over a ragged
dim is masked later, as all sums are, so padding never reaches a gradient.
"""

from dimc.ir.gradients import control
from dimc.ir.gradients.backward import BackwardPass
from dimc.ir.gradients.rules import RULES
from dimc.ir.gradients.terms import Term

__all__ = ["RULES", "BackwardPass", "Term", "control"]
