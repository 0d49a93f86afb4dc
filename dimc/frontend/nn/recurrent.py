"""The LSTM and the GRU."""

from collections.abc import Callable, Sequence
from typing import TypeVar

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

StateT = TypeVar("StateT", bound=State)


class _Recurrent(Module):
    def __init__(self, in_dim: Dim, out_dim: Dim, gate_count: int, with_bias: bool) -> None:
        self.in_dim = as_dim(in_dim, "in_dim")
        self.out_dim = as_dim(out_dim, "out_dim")
        gates = Dim(gate_count * out_dim.size, name="gates")
        self.ff_weight = Parameter([gates, in_dim], initial=Glorot())
        self.rec_weight = Parameter([gates, out_dim], initial=Glorot())
        self.bias = Parameter([gates], initial=0.0) if with_bias else None

    def _zeros(self, batch_dims: Sequence[Dim]) -> Tensor:
        return zeros([*batch_dims, self.out_dim], feature_dim=self.out_dim)

    def _by_gate(self, gates: Tensor) -> tuple[Tensor, ...]:
        axis = self.rec_weight.dims[0]
        return split(gates, axis=axis, out_dims=[self.out_dim] * (axis.size // self.out_dim.size))

    def _run(
        self, step: Callable[[Tensor, State], tuple[Tensor, StateT]], source: Tensor, state: StateT, spatial_dim: Dim
    ) -> tuple[Tensor, StateT]:
        projected = matmul(as_tensor(source), self.ff_weight, reduce=self.in_dim)
        projected = projected if self.bias is None else projected + self.bias
        if spatial_dim == single_step_dim:
            return step(projected, state)
        rows = source.remaining_dims([spatial_dim, self.in_dim])
        start = type(state)(
            {name: expand_dims(each, [dim for dim in rows if dim not in each.dims]) for name, each in state.items()}
        )
        out, last, _ = scan(spatial_dim=spatial_dim, xs=projected, initial=start, ys=start.h, body=step)
        out = in_place_of(source, out, {self.in_dim: [self.out_dim]})
        out.feature_dim = self.out_dim
        return out, last


class LstmState(State):
    """The output `h` and the cell `c`."""


class LSTM(_Recurrent):
    """`ff_weight` is [4 * out_dim, in_dim] and `rec_weight` [4 * out_dim, out_dim], with PyTorch's order of gates."""

    def __init__(self, in_dim: Dim, out_dim: Dim, *, with_bias: bool = True) -> None:
        super().__init__(in_dim, out_dim, 4, with_bias)

    def default_initial_state(self, *, batch_dims: Sequence[Dim]) -> LstmState:
        """Zeros."""
        return LstmState(h=self._zeros(batch_dims), c=self._zeros(batch_dims))

    def _step(self, projected: Tensor, state: State) -> tuple[Tensor, LstmState]:
        admit, keep, candidate, emit = self._by_gate(projected + matmul(state.h, self.rec_weight, reduce=self.out_dim))
        c = sigmoid(keep) * state.c + sigmoid(admit) * tanh(candidate)
        h = sigmoid(emit) * tanh(c)
        h.feature_dim = self.out_dim
        c.feature_dim = self.out_dim
        return h, LstmState(h=h, c=c)

    def __call__(self, source: Tensor, *, state: State, spatial_dim: Dim) -> tuple[Tensor, LstmState]:
        return self._run(self._step, source, LstmState(h=state["h"], c=state["c"]), spatial_dim)


class GRU(_Recurrent):
    """As PyTorch's, whose `bias_ih` is `bias` here, and whose `bias_hh` is `rec_bias`. The state is the output `h`."""

    def __init__(self, in_dim: Dim, out_dim: Dim, *, with_bias: bool = True) -> None:
        super().__init__(in_dim, out_dim, 3, with_bias)
        self.rec_bias = Parameter(self.rec_weight.dims[:1], initial=0.0) if with_bias else None

    def default_initial_state(self, *, batch_dims: Sequence[Dim]) -> State:
        """Zeros."""
        return State(h=self._zeros(batch_dims))

    def _step(self, projected: Tensor, state: State) -> tuple[Tensor, State]:
        recurrent = matmul(state.h, self.rec_weight, reduce=self.out_dim)
        recurrent = recurrent if self.rec_bias is None else recurrent + self.rec_bias
        reset, keep, _ = map(sigmoid, self._by_gate(projected + recurrent))
        candidate = tanh(self._by_gate(projected)[2] + reset * self._by_gate(recurrent)[2])
        h = candidate + keep * (state.h - candidate)
        h.feature_dim = self.out_dim
        return h, State(h=h)

    def __call__(self, source: Tensor, *, state: State, spatial_dim: Dim) -> tuple[Tensor, State]:
        return self._run(self._step, source, State(h=state["h"]), spatial_dim)
