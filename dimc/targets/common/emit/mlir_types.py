"""The types of the MLIR values that lowerings and kernels write."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from dimc.format.dtypes import FLOAT8, FLOATS, stored_dtype
from dimc.ir.types import MLIR_ELEMENTS


@dataclass(frozen=True)
class ScalarType:
    """A number, or one of IREE's handles."""

    name: str
    is_float: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return int(self.name.lstrip("bfi"))

    @property
    def element(self) -> ScalarType:
        return self

    @property
    def is_vector(self) -> bool:
        return False

    def with_element(self, element: ScalarType) -> ScalarType:
        return element


@dataclass(frozen=True)
class ShapedType:
    """The type of a tensor, a buffer or a vector.

    A size of None is dynamic. `attributes` are a memref's layout and address space.
    """

    kind: Literal["vector", "tensor", "memref"]
    shape: tuple[int | None, ...]
    element: ScalarType
    attributes: tuple[str, ...] = ()

    def __str__(self) -> str:
        sizes = ["?" if size is None else str(size) for size in self.shape]
        elements = "x".join([*sizes, self.element.name])
        return f"{self.kind}<{', '.join([elements, *self.attributes])}>"

    @property
    def is_vector(self) -> bool:
        return self.kind == "vector"

    def with_element(self, element: ScalarType) -> ShapedType:
        return replace(self, element=element)


Type = ScalarType | ShapedType

INDEX = ScalarType("index")
I1 = ScalarType("i1")
I8 = ScalarType("i8")
I16 = ScalarType("i16")
I32 = ScalarType("i32")
I64 = ScalarType("i64")
F16 = ScalarType("f16", is_float=True)
F32 = ScalarType("f32", is_float=True)
F64 = ScalarType("f64", is_float=True)
HANDLE = ScalarType("!hal.buffer_view")
MEMORY = ScalarType("!hal.buffer")
BUFFER = ScalarType("!util.buffer")
BINDING = ScalarType("!stream.binding")


def element_type(dtype: str) -> ScalarType:
    """The type of a buffer's elements. IREE sees only the bytes of a float8."""
    stored = "int8" if dtype == FLOAT8 else stored_dtype(dtype)
    return ScalarType(MLIR_ELEMENTS[stored], is_float=stored in FLOATS)


def vector(lanes: int, element: ScalarType = F32) -> ShapedType:
    return ShapedType("vector", (lanes,), element)


def memref(size: int | None, element: ScalarType, *attributes: str) -> ShapedType:
    return ShapedType("memref", (size,), element, attributes)


def tensor_type(shape: Iterable[object], element: ScalarType) -> ShapedType:
    """Make a tensor type. Any size that is no number is dynamic."""
    return ShapedType("tensor", tuple(size if isinstance(size, int) else None for size in shape), element)
