"""The cast of floats to integers, written once for the builders of IREE and of XLA."""

from typing import Protocol, TypeVar

from dimc.ir.types import Scalar, highest, lowest


class _HasDtype(Protocol):
    @property
    def dtype(self) -> str: ...


_Tensor = TypeVar("_Tensor", bound=_HasDtype)


class _ElementwiseBuilder(Protocol[_Tensor]):
    def map(self, name: str, operand: _Tensor, /) -> _Tensor: ...

    def compare(self, kind: str, left: _Tensor, right: Scalar, /) -> _Tensor: ...

    def select(self, condition: _Tensor, if_true: _Tensor | Scalar, if_false: _Tensor | Scalar, /) -> _Tensor: ...

    def convert(self, tensor: _Tensor, dtype: str, /) -> _Tensor: ...


def saturating_convert(code: _ElementwiseBuilder[_Tensor], source: _Tensor, dtype: str) -> _Tensor:
    """Truncate floats to integers. What does not fit saturates, and NaN becomes 0.

    StableHLO and LLVM leave both cases undefined, and the result may become an index.
    """
    source = source if source.dtype == "float64" else code.convert(source, "float32")
    limit = -float(lowest(dtype))
    fits = code.compare("lt", code.map("abs", source), limit)
    converted = code.convert(code.select(fits, source, 0), dtype)
    converted = code.select(code.compare("ge", source, limit), highest(dtype), converted)
    return code.select(code.compare("le", source, -limit), lowest(dtype), converted)
