"""The LSTM."""

from collections.abc import Sequence

from dimc.frontend.control.scan import scan
from dimc.frontend.core.creation import zeros
from dimc.frontend.core.dims import Dim, as_dim, single_step_dim
from dimc.frontend.core.index_arithmetic import in_place_of
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.activations import sigmoid, tanh
from dimc.frontend.functional.contraction import matmul
from dimc.frontend.functional.joining import split
from dimc.frontend.functional.shape import expand_dims
from dimc.frontend.init import Glorot
from dimc.frontend.nn.module import Module, State


class LstmState(State):
    """The output `h` and the cell `c`."""


class LSTM(Module):
    """`ff_weight` is [4 * out_dim, in_dim] and `rec_weight` [4 * out_dim, out_dim], with PyTorch's order of gates."""

    def __init__(self, in_dim: Dim, out_dim: Dim, *, with_bias: bool = True) -> None:
        self.in_dim = as_dim(in_dim, "in_dim")
        self.out_dim = as_dim(out_dim, "out_dim")
        gates = Dim(4 * out_dim.size, name="gates")
        self.ff_weight = Parameter([gates, in_dim], initial=Glorot())
        self.rec_weight = Parameter([gates, out_dim], initial=Glorot())
        self.bias = Parameter([gates], initial=0.0) if with_bias else None

    def default_initial_state(self, *, batch_dims: Sequence[Dim]) -> LstmState:
        """Zeros."""
        return LstmState({name: zeros([*batch_dims, self.out_dim], feature_dim=self.out_dim) for name in "hc"})

    def _step(self, projected: Tensor, state: State) -> tuple[Tensor, LstmState]:
        gates = projected + matmul(state.h, self.rec_weight, reduce=self.out_dim)
        admit, keep, candidate, emit = split(gates, axis=self.rec_weight.dims[0], out_dims=[self.out_dim] * 4)
        c = sigmoid(keep) * state.c + sigmoid(admit) * tanh(candidate)
        h = sigmoid(emit) * tanh(c)
        h.feature_dim = self.out_dim
        c.feature_dim = self.out_dim
        return h, LstmState(h=h, c=c)

    def __call__(self, source: Tensor, *, state: State, spatial_dim: Dim) -> tuple[Tensor, LstmState]:
        projected = matmul(as_tensor(source), self.ff_weight, reduce=self.in_dim)
        projected = projected if self.bias is None else projected + self.bias
        if spatial_dim == single_step_dim:
            return self._step(projected, state)
        rows = source.remaining_dims([spatial_dim, self.in_dim])
        start = LstmState(
            {name: expand_dims(state[name], [d for d in rows if d not in state[name].dims]) for name in "hc"}
        )
        out, last, _ = scan(spatial_dim=spatial_dim, xs=projected, initial=start, ys=start.h, body=self._step)
        out = in_place_of(source, out, {self.in_dim: [self.out_dim]})
        out.feature_dim = self.out_dim
        return out, last
