"""The LSTM, with and without zoneout, and the GRU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from dimc.errors import DimcError
from dimc.frontend.compat.defaults import dropout_broadcast_default
from dimc.frontend.control.scan import scan
from dimc.frontend.core.creation import zeros
from dimc.frontend.core.dims import Dim, as_dim, single_step_dim
from dimc.frontend.core.index_arithmetic import in_place_of
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.run_context import get_run_ctx
from dimc.frontend.core.tensor import Tensor, as_tensor
from dimc.frontend.functional.activations import sigmoid, tanh
from dimc.frontend.functional.contraction import matmul
from dimc.frontend.functional.joining import split
from dimc.frontend.functional.shape import expand_dims
from dimc.frontend.init import Glorot
from dimc.frontend.nn.module import Module, State
from dimc.frontend.rng.distributions import dropout

StateT = TypeVar("StateT", bound=State)


class _Recurrent(Module):
    """What the recurrent layers share: their parameters, and the loop over time."""

    def __init__(self, in_dim: Dim, out_dim: Dim, gate_count: int, with_bias: bool) -> None:
        self.in_dim = as_dim(in_dim, "in_dim")
        self.out_dim = as_dim(out_dim, "out_dim")
        gates = Dim(gate_count * out_dim.size, name="gates")
        self._gates = gates
        self.ff_weight = Parameter([gates, in_dim], initial=Glorot())
        self.rec_weight = Parameter([gates, out_dim], initial=Glorot())
        self.bias = Parameter([gates], initial=0.0) if with_bias else None

    def _zeros(self, batch_dims: Sequence[Dim]) -> Tensor:
        return zeros([*batch_dims, self.out_dim], feature_dim=self.out_dim)

    def _by_gate(self, gates: Tensor) -> tuple[Tensor, ...]:
        return split(gates, axis=self._gates, out_dims=[self.out_dim] * (self._gates.size // self.out_dim.size))

    def _run(
        self,
        cell: Callable[[Tensor, Tensor, State], tuple[Tensor, StateT]],
        source: Tensor,
        state: StateT,
        spatial_dim: Dim,
    ) -> tuple[Tensor, StateT]:
        step = partial(cell, self.rec_weight)  # Read once, so that weight dropout is the same in all steps.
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
    """A long short-term memory layer.

    `ff_weight` is [4 * out_dim, in_dim] and `rec_weight` [4 * out_dim, out_dim], with PyTorch's order of gates.
    """

    def __init__(self, in_dim: Dim, out_dim: Dim, *, with_bias: bool = True) -> None:
        super().__init__(in_dim, out_dim, 4, with_bias)

    def default_initial_state(self, *, batch_dims: Sequence[Dim]) -> LstmState:
        """Return a state of zeros."""
        return LstmState(h=self._zeros(batch_dims), c=self._zeros(batch_dims))

    def _in_order(self, gates: Sequence[Tensor]) -> Sequence[Tensor]:
        return gates

    def _step(self, weight: Tensor, projected: Tensor, state: State) -> tuple[Tensor, LstmState]:
        gates = self._by_gate(projected + matmul(state.h, weight, reduce=self.out_dim))
        input_gate, forget_gate, candidate, output_gate = self._in_order(gates)
        c = sigmoid(forget_gate) * state.c + sigmoid(input_gate) * tanh(candidate)
        h = sigmoid(output_gate) * tanh(c)
        h.feature_dim = self.out_dim
        c.feature_dim = self.out_dim
        return h, LstmState(h=h, c=c)

    def __call__(self, source: Tensor, *, state: State, spatial_dim: Dim) -> tuple[Tensor, LstmState]:
        return self._run(self._step, source, LstmState(h=state["h"], c=state["c"]), spatial_dim)


class ZoneoutLSTM(LSTM):
    """An LSTM with zoneout: in training, each unit keeps its old value with some probability.

    Outside training, each unit keeps that share of its old value.

    `parts_order` is that of the gates in the weights: input, forget, candidate (also "j" or "g") and output.
    Without `use_zoneout_output`, zoneout applies only to the state, and not the output.
    """

    def __init__(
        self,
        in_dim: Dim,
        out_dim: Dim,
        *,
        with_bias: bool = True,
        zoneout_factor_cell: float = 0.0,
        zoneout_factor_output: float = 0.0,
        use_zoneout_output: bool = True,
        forget_bias: float = 0.0,
        parts_order: str = "ifco",
    ) -> None:
        super().__init__(in_dim, out_dim, with_bias=with_bias)
        self.zoneout_factor_cell = zoneout_factor_cell
        self.zoneout_factor_output = zoneout_factor_output
        self.use_zoneout_output = use_zoneout_output
        self.forget_bias = forget_bias
        self.parts_order = parts_order.replace("c", "j").replace("g", "j")
        self.dropout_broadcast = dropout_broadcast_default()
        if sorted(self.parts_order) != sorted("ifjo"):
            raise DimcError(f'parts_order is some order of "ifco", not {parts_order!r}')

    def _in_order(self, gates: Sequence[Tensor]) -> Sequence[Tensor]:
        input_gate, forget_gate, candidate, output_gate = (gates[self.parts_order.index(letter)] for letter in "ifjo")
        return input_gate, forget_gate + self.forget_bias, candidate, output_gate

    def _step(self, weight: Tensor, projected: Tensor, state: State) -> tuple[Tensor, LstmState]:
        _, new = super()._step(weight, projected, state)
        c = self._zoneout(state.c, new.c, self.zoneout_factor_cell)
        h = self._zoneout(state.h, new.h, self.zoneout_factor_output)
        return h if self.use_zoneout_output else new.h, LstmState(h=h, c=c)

    def _zoneout(self, old: Tensor, new: Tensor, factor: float) -> Tensor:
        if factor == 0:
            return new
        change = new - old
        if get_run_ctx().is_train_flag_enabled(func=ZoneoutLSTM.__call__):
            change = dropout(change, factor, axis=self.dropout_broadcast and self.out_dim)
        return change * (1 - factor) + old

    def __call__(self, source: Tensor, *, state: State, spatial_dim: Dim) -> tuple[Tensor, LstmState]:
        # A method of its own, so that its train flag can be set apart from the LSTM's.
        return super().__call__(source, state=state, spatial_dim=spatial_dim)


class GRU(_Recurrent):
    """A gated recurrent unit like PyTorch's, whose `bias_ih` is `bias` here, and whose `bias_hh` is `rec_bias`.

    The state is the output `h`.
    """

    def __init__(self, in_dim: Dim, out_dim: Dim, *, with_bias: bool = True) -> None:
        super().__init__(in_dim, out_dim, 3, with_bias)
        self.rec_bias = Parameter(self.rec_weight.dims[:1], initial=0.0) if with_bias else None

    def default_initial_state(self, *, batch_dims: Sequence[Dim]) -> State:
        """Return a state of zeros."""
        return State(h=self._zeros(batch_dims))

    def _step(self, weight: Tensor, projected: Tensor, state: State) -> tuple[Tensor, State]:
        recurrent = matmul(state.h, weight, reduce=self.out_dim)
        recurrent = recurrent if self.rec_bias is None else recurrent + self.rec_bias
        reset, update, _ = map(sigmoid, self._by_gate(projected + recurrent))
        candidate = tanh(self._by_gate(projected)[2] + reset * self._by_gate(recurrent)[2])
        h = candidate + update * (state.h - candidate)
        h.feature_dim = self.out_dim
        return h, State(h=h)

    def __call__(self, source: Tensor, *, state: State, spatial_dim: Dim) -> tuple[Tensor, State]:
        return self._run(self._step, source, State(h=state["h"]), spatial_dim)
