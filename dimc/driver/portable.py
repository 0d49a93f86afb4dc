"""The stages that a build for the xla target has in place of fusing, packing and IREE."""

from dataclasses import dataclass

from dimc.format.manifest import Manifest
from dimc.format.portable import PortableInfo
from dimc.ir.graph import Block
from dimc.passes.fuse.quantized import ExpandQuantization
from dimc.passes.lengths import lengths
from dimc.passes.mask import mask
from dimc.passes.maxima import maxima


def plain_and_dense(function: Block) -> Block:
    """The function without ragged dims, and without any op that needs a kernel."""
    if ExpandQuantization.may_change(function):
        function = ExpandQuantization(function, {}, []).run()
    return lengths(mask(maxima(function)))


@dataclass(frozen=True)
class PortableModule:
    """A versioned StableHLO artifact. Its methods import JAX themselves, so that no other target loads it."""

    bytecode: bytes
    info: PortableInfo

    @classmethod
    def of(cls, text: str, manifest: Manifest) -> "PortableModule":
        from dimc.support import xla

        return cls(xla.serialized(text), PortableInfo(xla.STABLEHLO_VERSION, manifest.to_json()))

    @staticmethod
    def readable(text: str) -> str:
        from dimc.support import xla

        return xla.canonical_text(text)
