"""Access to a model's program in the dialect."""

from collections import Counter

from dimc.driver.compiler import Build
from dimc.passes import run_passes
from dimc.targets import find_target
from tests.support.suite import random_weights


def traced(export, weights=None):
    weights = weights or (random_weights(export.model) if export.model else None)
    return Build.trace(export, find_target("cpu", None), weights, report=lambda _: None).program


def op_counts(export, passes):
    return Counter(value.op.mnemonic for value in run_passes(traced(export), passes).values())
