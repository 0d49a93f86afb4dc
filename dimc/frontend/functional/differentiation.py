"""Gradients."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from dimc.errors import DimcError
from dimc.format.dtypes import COMPLEX, FLOATS
from dimc.frontend.core.creation import convert_to_tensor, full, zeros_like
from dimc.frontend.core.dims import Dim, as_dims
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.tensor import Operand, Tensor, as_tensor
from dimc.frontend.core.trace import current_trace
from dimc.ir import ops
from dimc.ir.gradients import RULES, BackwardPass, Term


def _differentiable(source: Tensor, what: str) -> Tensor:
    if as_tensor(source).dtype not in (*FLOATS, *COMPLEX):
        raise DimcError(f"{what} takes floats, not {source.type}")
    return source


def _marked(source: Tensor, op: ops.Marker, *operands: Operand) -> Tensor:
    trace = current_trace()
    dtype = COMPLEX.get(source.dtype, source.dtype)
    values = [convert_to_tensor(each, dtype=dtype).value_in(trace) for each in operands]
    return Tensor.holding(trace.emit(op, source.value_in(trace), *values), trace, source.type).labelled_like(source)


def set_requires_gradient(source: Tensor) -> None:
    """From here on, tell the uses of `source` from those of any other tensor that was computed in the same way."""
    trace = current_trace()
    if not isinstance(_differentiable(source, "set_requires_gradient"), Parameter) and source not in trace.watched:
        trace.watched[source] = _marked(source, ops.ScaleGradient(trace.new_number())).value_in(trace)


def stop_gradient(source: Tensor) -> Tensor:
    """`source`, through which no gradient passes."""
    is_float = as_tensor(source).dtype in (*FLOATS, *COMPLEX)
    return _marked(source, ops.Detach(current_trace().new_number())) if is_float else source


def stop_gradient_scope() -> AbstractContextManager[None]:
    """Stop all gradients through what is computed in this `with` block."""
    return current_trace().detaching()


def scaled_gradient(source: Tensor, scale: Operand) -> Tensor:
    """`source`, whose gradient is multiplied by `scale`."""
    return scaled_gradient_ext(source, scale=scale)


def scaled_gradient_ext(
    source: Tensor,
    *,
    scale: Operand = 1.0,
    shift: Operand | None = None,
    scale_shift_by_sum_over_axis: Dim | None = None,
) -> Tensor:
    """`source`, whose gradient `g` becomes `g * scale + shift`; with an axis, `g * scale + shift * sum(abs(g))`."""
    summed = () if shift is None else as_dims(scale_shift_by_sum_over_axis or (), "scale_shift_by_sum_over_axis")
    op = ops.ScaleGradient(current_trace().new_number(), summed)
    return _marked(_differentiable(source, "scaled_gradient"), op, scale, 0 if shift is None else shift)


def gradient(y: Tensor, x: Tensor) -> Tensor:
    """The gradient of the sum of `y` with respect to `x`."""
    return gradients([as_tensor(y)], [as_tensor(x)])[0]


def gradients(
    ys: Tensor | Sequence[Tensor], xs: Tensor | Sequence[Tensor], grad_ys: Sequence[Operand] | None = None
) -> list[Tensor]:
    """Return, for each of `xs`, the gradient of the sum of all `ys`, each weighted by its counterpart among `grad_ys`.

    It is zero where nothing depends on an `x`.
    """
    inputs = [xs] if isinstance(xs, Tensor) else [*xs]
    found = optional_gradients(ys, inputs, grad_ys)
    return [zeros_like(x) if grad is None else grad for x, grad in zip(inputs, found, strict=True)]


def optional_gradients(
    ys: Tensor | Sequence[Tensor], inputs: Sequence[Tensor], grad_ys: Sequence[Operand] | None = None
) -> list[Tensor | None]:
    """`gradients`, with None for an input on which nothing depends."""
    trace = current_trace()
    outputs = [ys] if isinstance(ys, Tensor) else [*ys]
    weights = [1] * len(outputs) if grad_ys is None else [grad_ys] if isinstance(grad_ys, Tensor) else grad_ys
    if len(weights) != len(outputs):
        raise DimcError(f"grad_ys has one entry for each of ys, and these have {len(weights)} and {len(outputs)}")
    seeds = []
    for y, weight in zip(outputs, weights, strict=True):
        if as_tensor(y).dtype not in FLOATS:
            raise DimcError(f"a gradient is taken of real floats, not of {y.type}")
        y.type.require(convert_to_tensor(weight).dims, "its entry of grad_ys")
        seeds.append(
            (y.value_in(trace), Term(trace, full(dims=y.dims, fill_value=weight, dtype=y.dtype).value_in(trace)))
        )
    values = [_differentiable(x, "a gradient's x").value_in(trace) for x in inputs]
    if any(isinstance(value.op, ops.Constant) for value in values):
        raise DimcError("a constant has a gradient only after rf.set_requires_gradient; call that before using it")
    with trace.keeping_locations():
        found = BackwardPass(trace, RULES, set(values)).run(seeds)
    return [
        Tensor.holding(found[value].value, trace, x.type).labelled_like(x) if value in found else None
        for x, value in zip(inputs, values, strict=True)
    ]
