"""The feed-forward blocks of Transformers, with the parameters `linear_ff` and `linear_out`."""

from types import EllipsisType
from typing import Any

from dimc.frontend.compat.defaults import dropout_broadcast_default
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.functional.activations import identity, relu, swish
from dimc.frontend.functional.joining import gating
from dimc.frontend.nn.descriptions import build
from dimc.frontend.nn.linear import Linear
from dimc.frontend.nn.module import Module
from dimc.frontend.rng.distributions import dropout

InnerDim = Dim | int | EllipsisType | None


def sized(dim: Dim | int, name: str) -> Dim:
    return dim if isinstance(dim, Dim) else Dim(dim, name=name)


class FeedForward(Module):
    """Two linear layers with an activation between them. `ff_dim` defaults to four times `out_dim`."""

    def __init__(
        self,
        out_dim: Dim,
        *,
        ff_dim: InnerDim = ...,
        dropout: float = 0.1,
        activation: Any = relu,
        with_bias: bool = True,
    ) -> None:
        inner = 4 * out_dim if ff_dim is ... or ff_dim is None else sized(ff_dim, "ff")
        self.out_dim = out_dim
        self.dropout = dropout
        self.dropout_broadcast = dropout_broadcast_default()
        self.activation = build(activation, relu)
        self.linear_ff = Linear(out_dim, inner, with_bias=with_bias)
        self.linear_out = Linear(inner, out_dim, with_bias=with_bias)

    def __call__(self, inp: Tensor) -> Tensor:
        hidden = self.activation(self.linear_ff(inp))
        return self.linear_out(dropout(hidden, self.dropout, axis=self.dropout_broadcast and self.linear_out.in_dim))


class FeedForwardGated(Module):
    """A feed-forward block with a gated activation.

    `ff_dim` defaults to 8/3 of `out_dim`, rounded up to a multiple of 256.
    """

    def __init__(
        self,
        out_dim: Dim,
        *,
        ff_dim: InnerDim = ...,
        dropout: float = 0.1,
        activation: Any = swish,
        gate_activation: Any = identity,
        with_bias: bool = False,
    ) -> None:
        inner = sized(-(out_dim.size * 8 // 3 // -256) * 256 if ff_dim is ... or ff_dim is None else ff_dim, "ff")
        self.out_dim = out_dim
        self.dropout = dropout
        self.dropout_broadcast = dropout_broadcast_default()
        self.activation = build(activation, swish)
        self.gate_activation = build(gate_activation, identity)
        self.linear_ff = Linear(out_dim, 2 * inner, with_bias=with_bias)
        self.linear_out = Linear(inner, out_dim, with_bias=with_bias)

    def __call__(self, inp: Tensor) -> Tensor:
        gated, inner = gating(
            self.linear_ff(inp),
            act_func=self.activation,
            gate_func=self.gate_activation,
            out_dim=self.linear_out.in_dim,
        )
        return self.linear_out(dropout(gated, self.dropout, axis=self.dropout_broadcast and inner))
