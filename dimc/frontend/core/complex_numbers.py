"""Complex tensors. Each is a real tensor with a hidden dim of two parts, so the dialect needs no complex type."""

from collections.abc import Sequence

from dimc.errors import DimcError
from dimc.format.dtypes import COMPLEX
from dimc.frontend.core.arithmetic import broadcasting, maximum, promoted, where
from dimc.frontend.core.creation import as_float, widened, zeros_like
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.tensor import PARTS, Tensor, apply, as_tensor
from dimc.frontend.core.trace import current_trace
from dimc.ir import ops
from dimc.ir.graph import Op
from dimc.ir.traits import Trait
from dimc.ir.types import Literal, TensorType

# These treat both parts alike.
_LINEAR = ("add", "sub", "neg", "sum", "cumulate")


def _parts(x: Tensor) -> Tensor:
    trace = current_trace()
    return Tensor.holding(x.value_in(trace), trace, TensorType((*x.dims, PARTS), COMPLEX[x.dtype]))


def _of_parts(parts: Tensor) -> Tensor:
    trace = current_trace()
    dtype = "complex128" if parts.dtype == "float64" else "complex64"
    return Tensor.holding(parts.value_in(trace), trace, TensorType(parts.type.without([PARTS]), dtype))


def _part(x: Tensor, number: int) -> Tensor:
    index = apply(ops.Constant(Literal.of(number, "int32")))
    return apply(ops.Gather((PARTS,), masked=False), _parts(x), index).labelled_like(x)


def real(x: Tensor) -> Tensor:
    """The real part. A real tensor stays as it is."""
    return _part(x, 0) if as_tensor(x).dtype in COMPLEX else x


def imag(x: Tensor) -> Tensor:
    """The imaginary part. That of a real tensor is 0."""
    return _part(x, 1) if as_tensor(x).dtype in COMPLEX else zeros_like(x)


def make_complex(real: Tensor, imag: Tensor) -> Tensor:
    """The complex tensor `real + imag * 1j`."""
    real, imag = (widened(as_float(part)) for part in promoted(real, imag))
    parts = apply(ops.Select(), apply(ops.Iota(PARTS)) == 0, real, imag)
    return _of_parts(parts).labelled_like(real)


def real_as_complex(x: Tensor, *, pair_dim: Dim) -> Tensor:
    """Complex numbers from a dim of size 2 that holds the real and the imaginary part."""
    return _of_parts(apply(ops.Rename(pair_dim, PARTS), widened(as_float(x)))).labelled_like(x)


def complex_as_real(x: Tensor, *, out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """The inverse of `real_as_complex`."""
    if as_tensor(x).dtype not in COMPLEX:
        raise DimcError(f"complex_as_real takes a complex tensor, not {x.type}")
    out_dim = out_dim or Dim(2, name="parts")
    return apply(ops.Rename(PARTS, out_dim), _parts(x)).labelled_like(x), out_dim


@broadcasting()
def apply_to_parts(op: Op, operands: Sequence[Tensor]) -> Tensor:
    """Apply an op to the real and imaginary parts of complex operands, on behalf of `apply`."""
    lifted = [_parts(each) if each.dtype in COMPLEX else each for each in operands]
    match op:
        case ops.Broadcast(dims):
            return _of_parts(apply(ops.Broadcast((*dims, PARTS)), *lifted))
        case ops.Mask():  # The library masks a complex tensor with 0 only.
            return _of_parts(apply(op, lifted[0], real(operands[1])))
        case ops.Print():
            return apply(op, *lifted)
        case ops.Unary("abs"):
            a = abs(real(operands[0]))
            b = abs(imag(operands[0]))
            scale = maximum(a, b)  # The squares alone would overflow early.
            is_ordinary = (scale > 0) & (scale < float("inf"))
            return where(is_ordinary, scale * apply(ops.Unary("sqrt"), (a / scale) ** 2 + (b / scale) ** 2), scale)
        case ops.Binary("mul") | ops.Dot():
            (a, b), (c, d) = ((real(each), imag(each)) for each in operands)
            return make_complex(apply(op, a, c) - apply(op, b, d), apply(op, a, d) + apply(op, b, c))
        case ops.Binary("div"):
            size = abs(operands[1])
            product = operands[0] * make_complex(real(operands[1]) / size, -imag(operands[1]) / size)
            return _of_parts(_parts(product) / size)
        case ops.Compare("eq" | "ne" as kind):
            return apply(ops.Reduce("min" if kind == "eq" else "max", (PARTS,)), apply(op, *lifted))
    name = getattr(op, "kind", op.mnemonic)
    if op.has(Trait.DATA_MOVEMENT) or name in _LINEAR:
        return _of_parts(apply(op, *lifted))
    raise DimcError(f"{name} does not take a complex tensor; take rf.abs, rf.real or rf.imag of it first")
