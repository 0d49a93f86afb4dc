"""Lowers functions over capacities, each with its entry point for buckets and those that stock IREE calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dimc.format.buckets import Convention
from dimc.format.manifest import Signature
from dimc.ir.graph import Block, Value
from dimc.ir.uses import exclusive_work
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import HANDLE, I32
from dimc.targets.gpu.buckets import entries
from dimc.targets.iree.lowering.entries import empty_handle
from dimc.targets.iree.lowering.functions import Lowering, ModuleBuilder


@dataclass
class BucketModuleBuilder(ModuleBuilder):
    conventions: Mapping[str, Convention] = field(default_factory=dict)

    has_capacities = True

    def lowering(self, body: Block, convention: Convention) -> "BucketLowering":
        return BucketLowering(self, body, convention)

    def functions(
        self, signature: Signature, body: Block, reflection: Mapping[str, str], takes_rows: bool
    ) -> list[str]:
        convention = self.conventions[signature.name]
        lowered = self.lowering(body, convention).shared_body(entries.body_name(signature))
        return [*entries.of(self.new_code(), signature, body, convention, reflection, takes_rows), lowered]


class BucketLowering(Lowering):
    """Lowers a function for a bucket. It leaves out the work for a result that the caller does not want."""

    def __init__(self, module: ModuleBuilder, body: Block, convention: Convention) -> None:
        super().__init__(module, body)
        self._skipped = self.code.fresh(I32)
        self._tails = exclusive_work(body, convention.optional)

    def shared_body(self, name: str) -> str:
        return self.private_function(name, [self._skipped])

    def results(self) -> list[Ssa]:
        body = self.body
        later = {value for tail in self._tails.values() for value in tail}
        self.block(Block((), tuple(value for value in body.values if value not in later), ()))
        handles = self.handles({at: value for at, value in enumerate(body.results) if at not in self._tails})
        for position, tail in self._tails.items():
            handles[position] = self._unless_skipped(position, tail)
        return [handles[position] for position in sorted(handles)]

    def _unless_skipped(self, position: int, tail: Sequence[Value]) -> Ssa:
        result = self.body.results[position]

        def nothing() -> Ssa:
            shape = [self.code.index(0) if dim.is_dynamic() else dim.size for dim in result.dims]
            return empty_handle(self.code, shape, result.dtype)

        def computed() -> Ssa:
            self.block(Block((), tuple(tail), ()))
            return self.handles({position: result})[position]

        is_skipped = (self._skipped & self._skipped.like(1 << position)).compare("ne", 0)
        return self.code.either(is_skipped, HANDLE, nothing, computed)
