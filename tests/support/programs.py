"""Access to a model's program in the dialect."""

from collections import Counter

from dimc.driver.signatures import trace_program
from dimc.driver.source import open_source
from dimc.ir.graph import OPS
from dimc.ir.program import Program
from dimc.passes import PIPELINE, PassContext, run_passes
from dimc.passes.capacities.buckets import with_buckets
from dimc.passes.capacities.portable import with_portable_capacities
from dimc.targets import find_target


def own(kinds=None):
    """The op classes that dimc defines, without those of test_outside_ops.py."""
    return {kind for kind in (OPS.values() if kinds is None else kinds) if kind.__module__.startswith("dimc.")}


def traced(exports, precision="float32"):
    with open_source(exports) as source:
        return trace_program(source, precision)[0]


def after(program, passes, target="cpu", arch=None):
    return run_passes(program, passes, PassContext(find_target(target, arch).kernels))


def over_buckets(export):
    """The program after all of CUDA's passes, and its calling convention."""
    with open_source(export) as source:
        program, (signature,) = trace_program(source, "float32")
    function, convention = with_buckets(*after(program, PIPELINE, "cuda").functions.values(), signature)
    return Program({signature.name: function}), convention


def over_portable_capacities(export):
    with open_source(export) as source:
        program, (signature,) = trace_program(source, "float32")
    function, _ = with_portable_capacities(*after(program, ["mask", "lengths"]).functions.values(), signature, None)
    return Program({signature.name: function})


def op_counts(export, passes, target="cpu"):
    return Counter(value.op.mnemonic for value in after(traced(export), passes, target).values())
