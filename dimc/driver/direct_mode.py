"""The cache key of a traced program. A hit skips the passes and the lowering, as in ccache's direct mode."""

import hashlib
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import dimc
from dimc.format.manifest import Signature
from dimc.ir.program import Program
from dimc.support.lazy_weights import Weight, is_zero
from dimc.targets.iree.compiler import compiler_facts, without_folders
from dimc.targets.target import Target


def direct_key(
    program: Program, signatures: Sequence[Signature], weights: Mapping[str, Weight], target: Target, mode: object
) -> str | None:
    """Return the key of a traced program in the compile cache.

    It is None if the program has an op from outside dimc, since no key covers that op's lowering rule.
    """
    if any(not type(value.op).__module__.startswith("dimc.") for value in program.values()):
        return None
    sources = [path.read_bytes() for path in sorted(Path(dimc.__file__).parent.rglob("*.py"))]
    tools = [*compiler_facts(target.flags), target.generator, version("numpy"), version("ml_dtypes")]
    written = program.written_parameters()
    # Of its values, a module knows only whether a mutable parameter starts at zero.
    types = [(name, each.dtype.name, each.shape, name in written and is_zero(each)) for name, each in weights.items()]
    facts = [sources, tools, target, mode, without_folders(program.text()), signatures, types]
    return hashlib.sha256(repr(facts).encode()).hexdigest()
