"""What the passes and the targets may assume of an op. An op that lacks a trait is only treated with more care."""

from enum import Flag, auto


class Trait(Flag):
    """A fact about an op as a whole."""

    NONE = 0

    # How the result relates to the operands.
    VIEW = auto()
    """The result is the first operand's buffer, read through other strides."""
    KEEPS_AXES = auto()
    """The result is the first operand, with no axis split up or merged."""
    KEEPS_ELEMENTS = auto()
    """Every element of the first operand is in the result, unchanged."""
    RESHAPE = auto()
    """The op trades the dims that it names for one another, and leaves all other dims alone."""
    DATA_MOVEMENT = auto()
    """Each element of the result is a copy of an element of an operand."""

    # What the op costs.
    COMPUTE_BOUND = auto()
    """Its cost repays packing its rows."""
    REMATERIALIZABLE = auto()
    """On a mesh, computing it again is always cheaper than sending it."""
    NEVER_REMATERIALIZED = auto()
    """On a mesh, it is computed once, even if it gives only integers."""
    NO_ALLOCATION = auto()
    """The result lies in memory that exists already."""

    # What a transformation may do with it.
    PARALLEL_IN_NAMED_DIMS = auto()
    """It runs on shards of a dim that its attributes name, and to which it gives no role."""
    SPECULATABLE = auto()
    """It stays within its buffers even if a check before it would fail, so it may run ahead of that check."""
    FUSIBLE = auto()
    """The kernels of every target can compute it in a fused op's region."""
    FRESH_BUFFER = auto()
    """Its kernel writes the result into a buffer of its own."""
