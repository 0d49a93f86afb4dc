"""The interface of a back end, which writes the kernels of the fused ops: `tiled` in MLIR, or `triton`."""

from collections.abc import Callable
from typing import Protocol

from dimc.ir import ops
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.storage import PanelRules
from dimc.targets.gpu.float8 import QuantizeRows
from dimc.targets.gpu.problems.attention import DecodeAttentionProblem, FlashAttentionProblem
from dimc.targets.gpu.problems.attention_sum import AttentionSumProblem
from dimc.targets.gpu.problems.matmul import MatmulProblem
from dimc.targets.gpu.problems.paged_attention import PagedAttentionProblem
from dimc.targets.gpu.problems.row_reduction import RowReductionProblem
from dimc.targets.iree.lowering.functions import Lowering


class Backend(Protocol):
    """Writes and dispatches the kernel of each kind of problem, and returns the result."""

    @property
    def panels(self) -> PanelRules: ...

    @property
    def stores_halves(self) -> bool:
        """Whether its kernels store a 16-bit copy of a result that a layer rounds, beside the one in float32."""

    @property
    def quantize_rows(self) -> QuantizeRows | None:
        """The kernel that quantizes rows to float8, or None if the back end's layers take no float8."""

    @property
    def twin_sums(self) -> Callable[[Lowering, AttentionSumProblem, AttentionSumProblem], list[SsaTensor]] | None:
        """Launches an attention sum together with its twin. None, if each takes a launch of its own."""

    def argmax_run(self, op: ops.FusedLinear, columns: int) -> int:
        """Return how many neighbouring columns form a run, of which the matmul kernel keeps the best."""

    def takes_twins(self, columns: int, depth: int) -> bool:
        """Whether its kernel for a layer of this size computes a `twin` too."""

    def matmul(self, low: Lowering, problem: MatmulProblem) -> SsaTensor: ...

    def flash_attention(self, low: Lowering, problem: FlashAttentionProblem) -> SsaTensor: ...

    def attention_sum(self, low: Lowering, problem: AttentionSumProblem) -> SsaTensor: ...

    def decode_attention(self, low: Lowering, problem: DecodeAttentionProblem) -> SsaTensor: ...

    def paged_attention(self, low: Lowering, problem: PagedAttentionProblem) -> SsaTensor: ...

    def row_reduction(self, low: Lowering, problem: RowReductionProblem) -> SsaTensor: ...
