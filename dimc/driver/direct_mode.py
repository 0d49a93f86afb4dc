"""The key of a traced build, by which the cache finds it without the passes and the lowering, as ccache's direct mode
does without the preprocessor."""

import hashlib
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np

import dimc
from dimc.format.dtypes import Array
from dimc.format.manifest import Signature
from dimc.ir.program import Program
from dimc.targets.iree.compiler import compiler_facts, without_folders
from dimc.targets.target import Target


def direct_key(
    program: Program, signatures: Sequence[Signature], weights: Mapping[str, Array], target: Target, mode: object
) -> str | None:
    """None if the program has an op from outside dimc, whose lowering rule no key covers."""
    if any(not type(value.op).__module__.startswith("dimc.") for value in program.values()):
        return None
    digest = hashlib.sha256()
    sources = [path.read_bytes() for path in sorted(Path(dimc.__file__).parent.rglob("*.py"))]
    tools = [*compiler_facts(target.flags), target.generator, version("numpy"), version("ml_dtypes")]
    layouts = [(name, array.dtype.name, array.shape, np.isfortran(array)) for name, array in weights.items()]
    digest.update(repr([sources, tools, target, mode, without_folders(program.text()), signatures, layouts]).encode())
    for array in weights.values():
        digest.update(array.ravel("A").view(np.uint8).data)
    return digest.hexdigest()
