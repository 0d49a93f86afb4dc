"""Self attention that encodes how far a key is from its query."""

from dimc.frontend.core.arithmetic import broadcasting
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.index_arithmetic import moved, positions, read
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.ragged import covering_dim
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.contraction import contract
from dimc.frontend.functional.shape import replace_dim, split_dims
from dimc.frontend.init import Glorot
from dimc.frontend.nn.attention import SelfAttention, SelfAttentionBase, weigh
from dimc.frontend.nn.causal_attention import CausalSelfAttention
from dimc.frontend.nn.linear import Linear
from dimc.frontend.nn.position_encodings import LearnedRelativePositionalEncoding, RotaryEncoding, distance_encoding
from dimc.frontend.rng.distributions import dropout


class _Rotary(SelfAttentionBase):
    def _positioned(self, x: Tensor, position: Tensor) -> Tensor:
        return RotaryEncoding(self.key_dim_per_head, layout="interleaved")(x, position)


class RotaryPosSelfAttention(_Rotary, SelfAttention):
    """`SelfAttention` with rotary encodings of neighbouring features."""


class RotaryPosCausalSelfAttention(_Rotary, CausalSelfAttention):
    """`CausalSelfAttention` with rotary encodings. Its state holds the keys after their rotation."""


class _RelativeScores(SelfAttentionBase):
    """What both layers with Transformer-XL's scores share."""

    def __init__(
        self,
        in_dim: Dim,
        proj_dim: Dim | None,
        *,
        key_dim_total: Dim,
        value_dim_total: Dim,
        num_heads: int | Dim,
        with_bias: bool = True,
        with_linear_pos: bool = True,
        with_pos_bias: bool = True,
        learnable_pos_emb: bool = False,
        learnable_pos_emb_clipping: int = 16,
        separate_pos_emb_per_head: bool = True,
        pos_emb_dropout: float = 0.0,
        att_dropout: float = 0.1,
    ) -> None:
        super().__init__(
            in_dim,
            proj_dim,
            key_dim_total=key_dim_total,
            value_dim_total=value_dim_total,
            num_heads=num_heads,
            with_bias=with_bias,
            att_dropout=att_dropout,
        )
        self.separate_pos_emb_per_head = separate_pos_emb_per_head
        self.pos_emb_dropout = pos_emb_dropout
        key_like = key_dim_total if separate_pos_emb_per_head else self.key_dim_per_head
        self.pos_emb_feat_dim = in_dim if with_linear_pos else key_like
        self.linear_pos = Linear(in_dim, key_like, with_bias=False) if with_linear_pos else None
        self.learned_pos_emb = (
            LearnedRelativePositionalEncoding(self.pos_emb_feat_dim, clipping=learnable_pos_emb_clipping)
            if learnable_pos_emb
            else None
        )
        self.pos_bias_u, self.pos_bias_v = (
            Parameter([self.num_heads, self.key_dim_per_head], initial=Glorot()) if with_pos_bias else None
            for _ in range(2)
        )

    def _distance_keys(self, distance: Tensor) -> Tensor:
        learned = self.learned_pos_emb
        keys = learned.of_distance(distance) if learned else distance_encoding(distance, self.pos_emb_feat_dim)
        keys = dropout(keys, self.pos_emb_dropout)
        keys = self.linear_pos(keys) if self.linear_pos else keys
        if self.separate_pos_emb_per_head:
            return split_dims(keys, axis=self.key_dim_total, dims=[self.num_heads, self.key_dim_per_head])
        return keys

    def _parts(self, q: Tensor, k: Tensor, distance: Tensor) -> list[Tensor]:
        """The scores of each key's content, and those of each distance."""
        pairs = (self.pos_bias_u, k), (self.pos_bias_v, self._distance_keys(distance))
        return [contract(q if bias is None else q + bias, other, self.key_dim_per_head) for bias, other in pairs]


class RelPosSelfAttention(_RelativeScores):
    """Transformer-XL's attention: a score is `(q + pos_bias_u) . k + (q + pos_bias_v) . linear_pos(distance)`."""

    @staticmethod
    @broadcasting()
    def _rel_shift(x: Tensor, axis: Dim, pos_emb_spatial_dim: Dim, hist_dim: Dim) -> Tensor:
        """Turn scores by the distances of `relative_positional_encoding` into scores by key. Subclasses use this."""
        if pos_emb_spatial_dim == hist_dim:
            return x
        index = positions(hist_dim) - positions(axis) + (axis - 1).get_size_tensor()
        return moved(x, pos_emb_spatial_dim, index, hist_dim)

    def __call__(self, source: Tensor, *, axis: Dim) -> Tensor:
        as_tensor(source).type.require([as_dim(axis, "axis")], "RelPosSelfAttention")
        (q, k, v) = self.forward_qkv(source)
        features = self.key_dim_per_head
        k, keys = replace_dim(k, in_dim=axis)
        v, _ = replace_dim(v, in_dim=axis, out_dim=keys)
        # All rows share the distances of the longest.
        distances = 2 * covering_dim(axis) - 1
        reach = covering_dim(axis).get_size_tensor() - 1
        by_content, by_distance = self._parts(q, k, positions(distances) - reach)
        with broadcasting():
            scores = by_content + read(by_distance, {distances: positions(keys) - positions(axis) + reach})
        return self._output(q, weigh(scores * features.size**-0.5, v, keys, self.att_dropout, None))


class RelPosCausalSelfAttention(_RelativeScores, CausalSelfAttention):
    """`CausalSelfAttention` with the parameters and the scores of `RelPosSelfAttention`."""

    @broadcasting()
    def _scores(self, q: Tensor, k: Tensor, keys: Dim, query_position: Tensor) -> Tensor:
        # No key lies after its query, so there are only as many distances as the longest row has keys.
        distances = covering_dim(keys)
        reach = distances.get_size_tensor() - 1
        by_content, by_distance = self._parts(q, k, positions(distances) - reach)
        return by_content + read(by_distance, {distances: positions(keys) - query_position + reach})
