"""The frame of a kernel that is written in MLIR: the sizes that it takes from the host, and its executable."""

from collections.abc import Sequence

from dimc.targets.common.emit.code import Code, Size, Ssa, listed
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import INDEX
from dimc.targets.common.views import Extent, Monomial
from dimc.targets.iree.lowering.functions import Lowering


class KernelCode(Code):
    """The code of one workgroup."""

    def __init__(self, low: Lowering, name: str) -> None:
        super().__init__()
        self.low = low
        self.name = name
        self._sizes: dict[Ssa, Ssa] = {}

    @property
    def host_sizes(self) -> Sequence[Ssa]:
        return [*self._sizes]

    def size(self, on_host: Size) -> Ssa:
        """A size that the host knows."""
        if isinstance(on_host, int):
            return self.constant(on_host)
        return self._sizes.setdefault(on_host, self.fresh(INDEX))

    def stride(self, on_host: Size | Extent) -> Size:
        """Like `size`, but a number stays one."""
        if isinstance(on_host, Monomial):
            return product([on_host.factor, *(self.size(self.low.code.extent(dim)) for dim in on_host.dims)])
        return on_host if isinstance(on_host, int) else self.size(on_host)

    def offset(self, terms: Sequence[Extent]) -> Size:
        return sum(map(self.stride, terms))

    def _define(self, arguments: Sequence[Ssa], attributes: str, lines: Sequence[str]) -> str:
        """Add the kernel to the module, unless an earlier layer made the same one. Returns its name."""
        signature = f"({listed(f'{each}: {each.type}' for each in arguments)})"
        body = "\n".join([f"{signature} attributes {{{attributes}}} {{", *lines, "return", "}"])
        executables = self.low.module.executables
        if body not in executables:
            name = f"dimc.{self.name}.{len(executables)}"
            frame = Code()
            frame.location = self.low.code.location
            with frame.region(f"stream.executable private @{name}"):
                counts = "workgroups(%x: index, %y: index, %z: index) -> (index, index, index)"
                with frame.region(f"stream.executable.export public @{name} {counts}"):
                    frame.line("stream.return %x, %y, %z : index, index, index")
                with frame.region("builtin.module"):
                    frame.line(f"func.func @{name}{body}")
            executables[body] = name, "\n".join(frame.lines)
        return executables[body][0]
