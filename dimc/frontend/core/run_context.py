"""What model code can ask about the function that it runs in, and the outputs and losses that it marks there."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import dimc.frontend as rf
from dimc.errors import DimcError, suggest
from dimc.frontend.core.creation import as_float, cast, convert_to_tensor
from dimc.frontend.core.dims import Dim, as_dims
from dimc.frontend.core.tensor import Operand, Tensor, as_tensor
from dimc.frontend.core.trace import current_trace
from dimc.ir.dims import show

Function = Callable[..., Any]


@dataclass(eq=False)
class Loss:
    """A marked loss. Its sums leave out the padding."""

    loss: Tensor
    name: str
    scale: Operand = 1.0
    as_error: bool = False
    use_normalized_loss: bool = False
    use_flatten_frames: bool = True
    custom_inv_norm_factor: Tensor | None = None

    def get_summed_loss(self) -> Tensor:
        """The sum of all elements."""
        return _total(self.loss)

    def get_inv_norm_factor(self) -> int | Tensor:
        """The number of elements, or the sum of `custom_inv_norm_factor`."""
        if self.custom_inv_norm_factor is None:
            return rf.num_elements_of_shape(self.loss.dims)
        return _total(convert_to_tensor(self.custom_inv_norm_factor))

    def get_mean_loss(self) -> Tensor:
        """The summed loss divided by `get_inv_norm_factor()`, or 0 if that is 0."""
        count = convert_to_tensor(self.get_inv_norm_factor())
        divisor = cast(rf.where(count == 0, 1, count), self.loss.dtype)
        return rf.where(count == 0, 0, self.get_summed_loss() / divisor)

    def get_scaled_reduced_loss(self) -> Tensor:
        """Return this loss's part of the total: `scale` times the sum, or with `use_normalized_loss` times the mean."""
        return (self.get_mean_loss() if self.use_normalized_loss else self.get_summed_loss()) * self.scale


def _total(tensor: Tensor) -> Tensor:
    while tensor.dims:  # Reducing a ragged dim may bring in the dims that its lengths range over.
        tensor = rf.reduce_sum(tensor, axis=tensor.dims)
    return tensor


class RunCtx:
    """The context of one exported function.

    `stage` is "train_step" or "forward_step", and "init" outside an export. `step` and `epoch` are numbers or scalar
    tensors, which the export may assign. `expected_outputs` is None, or has a template for each output.
    """

    def __init__(
        self,
        *,
        stage: str,
        train_flag: bool = False,
        step: int | Tensor = 0,
        epoch: int | Tensor = 1,
        expected_outputs: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.stage = stage
        self.step = step
        self.epoch = epoch
        self.expected_outputs = expected_outputs
        self.outputs: dict[str, Tensor] = {}
        self.losses: dict[str, Loss] = {}
        self._train_flags: dict[Function | None, bool] = {None: train_flag}

    @property
    def train_flag(self) -> bool:
        return self._train_flags[None]

    def is_train_flag_enabled(self, *, func: Function | None) -> bool:
        """The flag that is set for one function, such as `rf.dropout`, or else `train_flag`."""
        return self._train_flags.get(func, self.train_flag)

    @contextmanager
    def train_flag_ctx(self, train_flag: bool, *, func: Function | Sequence[Function] | None = None) -> Iterator[None]:
        """Set the flag for the length of a `with` block: that of the given functions, or else `train_flag`."""
        if isinstance(train_flag, Tensor):
            raise DimcError("a train flag is a Python bool; to choose when the function runs, set it inside rf.cond")
        before = self._train_flags
        self._train_flags = before | dict.fromkeys(func if isinstance(func, Sequence) else [func], bool(train_flag))
        try:
            yield
        finally:
            self._train_flags = before

    def get_step_tensor(self) -> Tensor:
        """`step` as a tensor."""
        return convert_to_tensor(self.step)

    def get_epoch_tensor(self) -> Tensor:
        """`epoch` as a tensor."""
        return convert_to_tensor(self.epoch)

    def mark_as_loss(
        self,
        loss: Tensor,
        name: str,
        *,
        dims: Sequence[Dim] | None = None,
        scale: Operand = 1.0,
        as_error: bool = False,
        use_normalized_loss: bool = False,
        use_flatten_frames: bool = True,
        custom_inv_norm_factor: Tensor | None = None,
    ) -> None:
        """Add to `losses`. One that is marked `as_error`, or has a scale of 0, is no part of `total_loss`."""
        if name in self.losses:
            raise DimcError(f"the loss {name!r} is marked twice")
        values = as_float(convert_to_tensor(loss, dims=dims))
        self.losses[name] = Loss(
            values, name, scale, as_error, use_normalized_loss, use_flatten_frames, custom_inv_norm_factor
        )

    def total_loss(self) -> Tensor:
        """The scalar that training minimises."""
        if not self.losses:
            raise DimcError("no loss has been marked; call mark_as_loss on a tensor")
        total = convert_to_tensor(0.0, dtype="float32")
        for loss in self.losses.values():
            if not loss.as_error and (isinstance(loss.scale, Tensor) or loss.scale != 0):
                total += loss.get_scaled_reduced_loss()
        return total

    def mark_as_output(self, tensor: Tensor, name: str, *, dims: Sequence[Dim] | None = None) -> None:
        """Add to `outputs`, in the order of `dims` or of its template. By default: batch, dynamic dims, static ones."""
        if name in self.outputs:
            raise DimcError(f"the output {name!r} is marked twice")
        order = _default_order(as_tensor(tensor))
        if dims is not None:
            order = _order_of(as_dims(dims, "an output's dims"), order, name)
        if self.expected_outputs is not None:
            if name not in self.expected_outputs:
                raise DimcError(f"the output {name!r} is not expected{suggest(name, self.expected_outputs)}")
            order = _order_of(self.expected_outputs[name].dims, order, name)
        self.outputs[name] = tensor.copy_transpose(order)

    def mark_as_default_output(self, tensor: Tensor, *, shape: Sequence[Dim] | None = None) -> None:
        """`mark_as_output` under the name "output"."""
        self.mark_as_output(tensor, "output", dims=shape)

    def check_outputs_complete(self) -> None:
        """Refuse a step that has left out an expected output."""
        if missing := [name for name in self.expected_outputs or () if name not in self.outputs]:
            raise DimcError(f"these outputs are expected, but have not been marked: {', '.join(missing)}")


def _default_order(tensor: Tensor) -> Sequence[Dim]:
    return sorted(tensor.dims, key=lambda dim: (not dim.is_batch_dim(), dim.is_static(), len(dim.over)))


def _order_of(template: Sequence[Dim], dims: Sequence[Dim], name: str) -> Sequence[Dim]:
    """Order an output's dims like its template's.

    A template is made before the model's own dims. Each of its others stands for the next of the same size.
    """
    spare = [dim for dim in dims if dim not in template]
    order = []
    for wanted in template:
        alike = [wanted] if wanted in dims else [dim for dim in spare if dim.dimension == wanted.dimension]
        order += alike[:1]
        spare = [dim for dim in spare if dim not in order]
    if spare or len(order) != len(template):
        raise DimcError(f"the output {name!r} has the dims {show(dims)}, but {show(template)} are expected")
    return order


def get_run_ctx() -> RunCtx:
    """The context of the export that is being traced. Its `train_flag` begins as that export's `train=`."""
    return current_trace().run_ctx or RunCtx(stage="init")


def get_run_ctx_step() -> Tensor:
    """The context's `step` as a tensor."""
    return get_run_ctx().get_step_tensor()
