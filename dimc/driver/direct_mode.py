"""The key of a traced build, by which the cache finds it without the passes and the lowering, as ccache's direct mode
does without the preprocessor."""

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
    """Return the key of a traced program in the compile cache, or None if it has an op from outside dimc, whose
    lowering rule no key covers.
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
