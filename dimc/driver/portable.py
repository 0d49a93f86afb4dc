"""What an artifact of the xla target holds in place of IREE's module."""

from dataclasses import dataclass

from dimc.format.manifest import Manifest
from dimc.format.portable import PortableInfo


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
