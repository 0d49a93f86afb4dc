"""How a function of the xla target is called. Its attributes say all that a caller needs, so they are a stored format.

Its arguments and results begin as on every target. Each of them, and of those that follow, has a name.
"""

from dataclasses import dataclass

NAME_KEY = "dimc.name"
CHECKS_KEY = "dimc.checks"  # A function's messages. A status of n stands for the nth, and 0 for success.
STOPPABLE_KEY = "dimc.stoppable"  # Marks the model's own loops, whose steps all ranks take together.

SHAPES = "dimc:shapes"  # The shapes of the earlier arguments or results, end to end. Their buffers may be larger.
STATUS = "dimc:status"
STEP_CAPACITY = "dimc:room"  # A vector, whose length is the number of steps for which loops keep room.
# These begin the names of a parameter's value, and of a tensor to print.
PARAMETER = "parameter:"
PRINTED = "print:"

OUT_OF_STEPS = "a loop needs more room"
FIRST_STEP_CAPACITY = 64


@dataclass(frozen=True)
class PortableInfo:
    """What the trailer says of a module that is a portable StableHLO artifact."""

    version: str
    manifest: str
