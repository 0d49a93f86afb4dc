"""The E-Branchformer's layer, from Kim et al., "E-Branchformer: Branchformer with enhanced merging"."""

from typing import Any

from dimc.frontend.compat.defaults import dropout_broadcast_default
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.encoder.conformer import make_ff
from dimc.frontend.functional.activations import gelu, identity
from dimc.frontend.functional.joining import concat, split
from dimc.frontend.nn.convolution import Conv1d
from dimc.frontend.nn.descriptions import build
from dimc.frontend.nn.feed_forward import InnerDim, sized
from dimc.frontend.nn.linear import Linear
from dimc.frontend.nn.module import Module
from dimc.frontend.nn.normalization import LayerNorm
from dimc.frontend.nn.relative_attention import RelPosSelfAttention
from dimc.frontend.nn.transformer_base import DEFAULT_WIDTH, ResidualLayer, make_norm
from dimc.frontend.rng.distributions import dropout

__all__ = ["BranchMerge", "EBranchformerLayer", "FeedForwardConvGated"]


class FeedForwardConvGated(Module):
    """A feed-forward block whose gate is normed and convolved over time. `ff_dim` defaults to three times `out_dim`."""

    def __init__(
        self,
        out_dim: Dim,
        *,
        ff_dim: InnerDim = ...,
        kernel_size: int = 31,
        dropout: float = 0.1,
        activation: Any = gelu,
        gate_activation: Any = identity,
        with_bias: bool = True,
        norm: Any = LayerNorm,
    ) -> None:
        inner = 3 * out_dim if ff_dim is ... or ff_dim is None else sized(ff_dim, "ff")
        self.out_dim = out_dim
        self.ff_dim = inner
        self.dropout = dropout
        self.dropout_broadcast = dropout_broadcast_default()
        self.activation = build(activation, gelu)
        self.gate_activation = build(gate_activation, identity)
        self.linear_ff = Linear(out_dim, 2 * inner, with_bias=with_bias)
        self.norm = make_norm(norm, inner)
        self.conv = Conv1d(inner, inner, kernel_size, padding="same", groups=inner.size, with_bias=with_bias)
        self.linear_out = Linear(inner, out_dim, with_bias=with_bias)

    def __call__(self, x: Tensor, *, spatial_dim: Dim) -> Tensor:
        hidden = self.activation(self.linear_ff(x))
        gate, values = split(hidden, axis=self.linear_ff.out_dim, out_dims=[self.ff_dim, self.ff_dim])
        gate, _ = self.conv(self.norm(gate), in_spatial_dim=spatial_dim)
        gated = self.gate_activation(gate) * values
        return self.linear_out(dropout(gated, self.dropout, axis=self.dropout_broadcast and self.ff_dim))


class BranchMerge(Module):
    """Joins the features of two branches, adds their depthwise convolution, and projects the sum."""

    def __init__(self, *, in_dim1: Dim, in_dim2: Dim, out_dim: Dim, merge_conv_kernel: int = 3) -> None:
        both = in_dim1 + in_dim2
        self.in_dim1 = in_dim1
        self.in_dim2 = in_dim2
        self.concat_in_dim = both
        self.out_dim = out_dim
        self.depthwise_conv_fusion = Conv1d(both, both, merge_conv_kernel, padding="same", groups=both.size)
        self.merge_proj = Linear(both, out_dim)

    def __call__(self, x1: Tensor, x2: Tensor, *, spatial_dim: Dim) -> Tensor:
        joined, _ = concat((x1, self.in_dim1), (x2, self.in_dim2), out_dim=self.concat_in_dim)
        fused, _ = self.depthwise_conv_fusion(joined, in_spatial_dim=spatial_dim)
        return self.merge_proj(joined + fused)


Merge = BranchMerge  # RETURNN's name for it, which in dimc is that of an op.


class EBranchformerLayer(ResidualLayer):
    """Half a feed-forward block, self attention and `cgmlp` side by side, their `merge`, another half, and a norm.

    It is an `encoder_layer` for the Conformer's encoders.
    """

    def __init__(
        self,
        out_dim: Dim = DEFAULT_WIDTH,
        *,
        ff: Any = ...,
        ff_dim: InnerDim = ...,
        ff_activation: Any = ...,
        dropout: float = 0.1,
        num_heads: int = 4,
        self_att: Any = ...,
        att_dropout: float = 0.1,
        cgmlp: Any = ...,
        cgmlp_ff_dim: InnerDim = ...,
        cgmlp_conv_kernel: int = 31,
        merge_conv_kernel: int = 3,
        norm: Any = LayerNorm,
    ) -> None:
        super().__init__(out_dim, dropout, norm, "ffn1", "self_att", "cgmlp", "ffn2", "final")
        self.ffn1, self.ffn2 = (
            make_ff(out_dim=out_dim, ff=ff, ff_dim=ff_dim, ff_activation=ff_activation, dropout=dropout)
            for _ in range(2)
        )
        self.self_att = self._attention(
            self_att, RelPosSelfAttention, None, in_dim=out_dim, num_heads=num_heads, att_dropout=att_dropout
        )
        self.cgmlp = build(
            cgmlp, FeedForwardConvGated, out_dim, ff_dim=cgmlp_ff_dim, kernel_size=cgmlp_conv_kernel, dropout=dropout
        )
        self.merge = BranchMerge(in_dim1=out_dim, in_dim2=out_dim, out_dim=out_dim, merge_conv_kernel=merge_conv_kernel)

    def __call__(self, inp: Tensor, *, spatial_dim: Dim) -> Tensor:
        x = inp + 0.5 * self._dropped(self.ffn1(self._normed("ffn1", inp)))
        far = self._dropped(self.self_att(self._normed("self_att", x), axis=spatial_dim))
        near = self._dropped(self.cgmlp(self._normed("cgmlp", x), spatial_dim=spatial_dim))
        x += self._dropped(self.merge(far, near, spatial_dim=spatial_dim))
        x += 0.5 * self._dropped(self.ffn2(self._normed("ffn2", x)))
        return self._normed("final", x)
