"""Access to a model's program in the dialect."""

from collections import Counter

from dimc.driver.signatures import trace_program
from dimc.driver.source import open_source
from dimc.passes import run_passes


def traced(exports):
    with open_source(exports) as source:
        return trace_program(source)[0]


def op_counts(export, passes):
    return Counter(value.op.mnemonic for value in run_passes(traced(export), passes).values())
