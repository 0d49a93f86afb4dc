"""The basic layers."""

from dimc.errors import DimcError
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.contraction import input_alias, matmul
from dimc.frontend.functional.indexing import gather
from dimc.frontend.functional.shape import replace_dim
from dimc.frontend.init import Glorot
from dimc.frontend.nn.module import Module
from dimc.ir.types import lookalike


def _matrix(in_dim: Dim, out_dim: Dim) -> Parameter:
    """Create a layer's weight.

    No tensor holds a dim twice, so a square matrix gets a private alias as its input dim.
    """
    is_square = as_dim(in_dim, "in_dim") == as_dim(out_dim, "out_dim")
    return Parameter([input_alias(in_dim) if is_square else in_dim, out_dim], initial=Glorot())


class Linear(Module):
    """`source @ weight + bias`, with `weight` as [in_dim, out_dim]."""

    def __init__(self, in_dim: Dim, out_dim: Dim, *, with_bias: bool = True) -> None:
        self.in_dim = in_dim
        self.out_dim = out_dim
        self.with_bias = with_bias
        self.weight = _matrix(in_dim, out_dim)
        self.bias = Parameter([out_dim], initial=0.0) if with_bias else None

    def __call__(self, source: Tensor) -> Tensor:
        as_tensor(source).type.require([self.in_dim], f"Linear({self.in_dim}, {self.out_dim})")
        source.type.require_free(self.out_dim, once_gone=[self.in_dim])  # matmul would take it for a batch dim.
        contracted = self.in_dim if self.in_dim != self.out_dim else self.weight.remaining_dims(self.out_dim)[0]
        source, _ = replace_dim(source, in_dim=self.in_dim, out_dim=contracted)
        out = matmul(source, self.weight, reduce=contracted)
        out.feature_dim = self.out_dim
        return out if self.bias is None else out + self.bias


class Embedding(Module):
    """Looks up rows of `weight`, [in_dim, out_dim], by indices that are sparse over `in_dim`."""

    def __init__(self, in_dim: Dim, out_dim: Dim) -> None:
        self.in_dim = in_dim
        self.out_dim = out_dim
        self.weight = _matrix(in_dim, out_dim)

    def __call__(self, source: Tensor) -> Tensor:
        sparse_dim = as_tensor(source).sparse_dim
        if sparse_dim != self.in_dim:
            raise DimcError(
                f"Embedding needs indices that are sparse over {self.in_dim}, and the sparse dim of {source.type} is "
                f"{sparse_dim}; set it with Spec(..., sparse_dim=) or set_sparse_dim"
                f"{lookalike([self.in_dim], [sparse_dim] if sparse_dim else [])}"
            )
        source.type.require_free(self.out_dim)  # gather would take it for a batch dim.
        out = gather(self.weight, indices=source, axis=self.weight.remaining_dims(self.out_dim)[0])
        out.feature_dim = self.out_dim
        return out
