"""Access to a model's program in the dialect."""

from collections import Counter

from dimc.driver.signatures import trace_program
from dimc.driver.source import open_source
from dimc.passes import run_passes
from dimc.targets import find_target


def traced(exports, precision="float32"):
    with open_source(exports) as source:
        return trace_program(source, precision)[0]


def after(program, passes, target="cpu"):
    return run_passes(program, passes, find_target(target, None).kernels)


def op_counts(export, passes, target="cpu"):
    return Counter(value.op.mnemonic for value in after(traced(export), passes, target).values())
