"""What dimc's runtime needs to launch a GPU artifact's kernels by itself. This is a stored format.

It is a zip archive in the trailer, of `plan.json` and the kernels' PTX and cubins, or for Vulkan the module that
records them. `docs/artifacts.md` lists the instructions of the host's code.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from dimc.format.assets import unzipped, zipped
from dimc.format.buckets import Convention

_PLAN = "plan.json"
RECORDER = "recorder.vmfb"
HOPPER_DRIVER = 12070  # The first that reads PTX 8.6, which tensor descriptors need.


@dataclass(frozen=True)
class TensorMap:
    """A matrix in one of a launch's buffers, as TMA addresses it. Its rows are those of the workload if None."""

    buffer: int
    dtype: str
    offset: int  # In elements, as is the stride of a row.
    stride: int
    rows: int | None
    columns: int
    box: Sequence[int]
    swizzle: int  # As the driver numbers it.


@dataclass(frozen=True)
class KernelVariant:
    """One form of a kernel. It takes its tensor maps, the launch's buffers and constants, and `spare` null pointers.

    `images` are the files that hold `entry`, of which the first that the driver accepts is used. Without a `tile`, the
    launch gives the grid. With one, there is a block for each tile of the launch's workload, which is [entries, rows,
    columns]; but a persistent kernel has at most one for each multiprocessor.

    Of the variants whose range of `rows` has the workload's, the one whose waves of blocks cost least is used.
    """

    entry: str
    images: Sequence[str]
    threads: Sequence[int]
    shared_bytes: int
    spare: int = 0
    is_dependent: bool = False  # Whether it waits for the kernel before it by itself.
    tile: Sequence[int] | None = None
    is_persistent: bool = False
    rows: Sequence[int] = (0, 2**62)
    wave_cost: float = 1
    tensor_maps: Sequence[TensorMap] = ()


@dataclass(frozen=True)
class KernelVariants:
    """The variants of one kernel. `hopper` serves sm_90, unless it is empty or the driver is too old."""

    portable: Sequence[KernelVariant]
    hopper: Sequence[KernelVariant] = ()


# The name, the registers that it writes, those that it reads, and any attributes.
Instruction = Sequence[Any]


@dataclass(frozen=True)
class HostBlock:
    arguments: Sequence[int]
    instructions: Sequence[Instruction]


@dataclass(frozen=True)
class LaunchPlan:
    """What dimc's runtime needs to run an artifact on a GPU.

    `functions` are the host's code, each a list of blocks. `initializers` name those that run at loading.
    """

    functions: Mapping[str, Sequence[HostBlock]]
    initializers: Sequence[str]
    kernels: Mapping[str, KernelVariants]
    conventions: Mapping[str, Convention]
    images: Mapping[str, bytes]

    def to_bytes(self) -> bytes:
        fields = {name: value for name, value in vars(self).items() if name != "images"}
        text = json.dumps(fields, default=_fields, separators=(",", ":"))
        return zipped({_PLAN: text.encode(), **self.images})

    @classmethod
    def from_bytes(cls, contents: bytes) -> Self:
        images = unzipped(contents)
        fields = json.loads(images.pop(_PLAN))
        kernels = {name: _variants(each) for name, each in fields["kernels"].items()}
        conventions = {name: Convention(**each) for name, each in fields["conventions"].items()}
        return cls.of_host_code(fields, kernels, conventions, images)

    @classmethod
    def of_host_code(
        cls,
        code: Mapping[str, Any],
        kernels: Mapping[str, KernelVariants],
        conventions: Mapping[str, Convention],
        images: Mapping[str, bytes],
    ) -> Self:
        """Build a plan from the host's code. `code` has the functions and the initializers, as JSON gives them."""
        functions = {name: [HostBlock(**each) for each in blocks] for name, blocks in code["functions"].items()}
        return cls(functions, code["initializers"], kernels, conventions, images)


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _variants(fields: Mapping[str, Any]) -> KernelVariants:
    def variant(own: dict[str, Any]) -> KernelVariant:
        own["tensor_maps"] = [TensorMap(**each) for each in own["tensor_maps"]]
        return KernelVariant(**own)

    return KernelVariants(**{key: [*map(variant, each)] for key, each in fields.items()})
