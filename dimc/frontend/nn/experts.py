"""Layers that have a matrix for each expert, and compute only those that a token has chosen."""

from collections.abc import Callable

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.activations import swish
from dimc.frontend.functional.contraction import input_alias, segmented_matmul
from dimc.frontend.functional.indexing import gather
from dimc.frontend.functional.reductions import reduce_sum, softmax
from dimc.frontend.functional.shape import alias_of, set_sparse_dim
from dimc.frontend.functional.sorting import top_k
from dimc.frontend.init import Glorot
from dimc.frontend.nn.linear import Linear
from dimc.frontend.nn.module import Module


class _GlorotByExpert(Glorot):
    def sample(self, shape: tuple[int, ...], generator: np.random.Generator) -> Array:
        return np.reshape([Glorot().sample(shape[1:], generator) for _ in range(shape[0])], shape)


class SegmentedLinear(Module):
    """A `Linear` for each of the `experts`, with `weight` as [experts, in, out] and `bias` as [experts, out]."""

    def __init__(self, in_dim: Dim, out_dim: Dim, *, experts: Dim, with_bias: bool = True) -> None:
        self.in_dim = as_dim(in_dim, "in_dim")
        self.out_dim = as_dim(out_dim, "out_dim")
        self.experts = as_dim(experts, "experts")
        dims = [experts, input_alias(in_dim) if in_dim == out_dim else in_dim, out_dim]
        self.weight = Parameter(dims, initial=_GlorotByExpert())
        self.bias = Parameter([experts, out_dim], initial=0.0) if with_bias else None

    def __call__(self, source: Tensor, indices: Tensor) -> Tensor:
        """Apply to each row the layer of the expert that `indices` names for it."""
        as_tensor(source).type.require([self.in_dim], f"SegmentedLinear({self.in_dim}, {self.out_dim})")
        out = segmented_matmul(source, self.weight, indices=indices, reduce=self.in_dim, axis=self.experts)
        out.feature_dim = self.out_dim
        return out if self.bias is None else out + gather(self.bias, indices=indices, axis=self.experts)


class MixtureOfExperts(Module):
    """A gated feed-forward block for each of the `experts`, of which a linear `router` chooses `active` for each token.

    Their results are weighted by the router's softmax: over the chosen ones, or without `normalize` over all.
    """

    def __init__(
        self,
        out_dim: Dim,
        *,
        ff_dim: Dim,
        experts: Dim,
        active: int,
        activation: Callable[[Tensor], Tensor] = swish,
        normalize: bool = True,
    ) -> None:
        if not isinstance(active, int) or not 1 <= active <= (as_dim(experts, "experts").dimension or 0):
            raise DimcError(f"active is an integer from 1 to the static size of {experts}, not {active!r}")
        self.out_dim = out_dim
        self.experts = experts
        self.active = Dim(active, name="active")
        self.activation = activation
        self.normalize = normalize
        # A layout that shards the experts leaves their alias whole, so each rank routes by itself.
        self.router = Linear(out_dim, alias_of(experts), with_bias=False)
        self.gate = SegmentedLinear(out_dim, ff_dim, experts=experts, with_bias=False)
        self.up = SegmentedLinear(out_dim, ff_dim, experts=experts, with_bias=False)
        self.down = SegmentedLinear(ff_dim, out_dim, experts=experts, with_bias=False)

    def route(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the indices of each token's experts, along the dim `active`."""
        scores = self.router(source)
        axis = self.router.out_dim
        weights, indices, _ = top_k(
            scores if self.normalize else softmax(scores, axis=axis), axis=axis, k_dim=self.active
        )
        return softmax(weights, axis=self.active) if self.normalize else weights, set_sparse_dim(indices, self.experts)

    def __call__(self, source: Tensor) -> Tensor:
        weights, indices = self.route(source)
        hidden = self.activation(self.gate(source, indices)) * self.up(source, indices)
        return reduce_sum(self.down(hidden, indices) * weights, axis=self.active)
