"""Copies a tensor within a GPU, between any strides and from a narrower or wider type. The context must be current."""

import ctypes
import functools
import math
from typing import Any

from cuda.bindings import driver as cu

from dimc.format.dtypes import numpy_dtype
from dimc.runtime.cuda.driver import CudaContext, checked
from dimc.runtime.devices.dlpack import StridedTensor

_THREADS = 256
_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "int64")
# From `%word` to `%word`, for each pair of types that is not only loaded and stored.
_CONVERSIONS = {
    ("int64", "int32"): "cvt.s64.s32 %other, %word; setp.ne.s64 %p, %other, %word; @%p st.global.u32 [%flag], 1;",
    ("int32", "bool"): "setp.ne.s64 %p, %word, 0; selp.s64 %word, 1, 0, %p;",
    ("bfloat16", "float32"): "shl.b64 %word, %word, 16;",
    ("float16", "float32"): "cvt.u16.u64 %h, %word; cvt.f32.f16 %f, %h; mov.b32 %r, %f; cvt.u64.u32 %word, %r;",
}


def can_convert(source: str, target: str) -> bool:
    """Whether an input of one type becomes the other on the GPU. Narrowing a float needs the host's checks."""
    if source in _INTEGERS:
        return target in ("int32", "int64")
    return source == target or (source, target) in _CONVERSIONS


def may_overflow(source: str, target: str) -> bool:
    return (source, target) == ("int64", "int32")


def _ptx(source: str, target: str, rank: int) -> str:
    """Write the PTX of a strided copy, with a thread for each element.

    It takes the axes from the innermost on, each as a size and two strides in bytes.
    """
    names = ["from", "to", "flag", "count", *(f"{part}{axis}" for axis in range(rank) for part in "nab")]
    read, written = (8 * numpy_dtype(each).itemsize for each in (source, target))
    lines = [
        ".version 7.0\n.target sm_75\n.address_size 64",
        f".visible .entry copy_tensor({', '.join(f'.param .u64 {name}' for name in names)}) {{",
        f".reg .b64 %number, %other, %word, %at, {', '.join(f'%{name}' for name in names)};",
        ".reg .pred %p; .reg .b16 %h; .reg .b32 %r, %s; .reg .f32 %f;",
        *(f"ld.param.u64 %{name}, [{name}];" for name in names),
        f"mov.u32 %r, %ctaid.x; mov.u32 %s, %tid.x; mul.wide.u32 %number, %r, {_THREADS};",
        "cvt.u64.u32 %other, %s; add.s64 %number, %number, %other; setp.ge.s64 %p, %number, %count; @%p ret;",
    ]
    for axis in range(rank):
        lines += [
            f"div.u64 %other, %number, %n{axis};" if axis < rank - 1 else "mov.u64 %other, 0;",
            f"mul.lo.s64 %at, %other, %n{axis}; sub.s64 %at, %number, %at; mov.u64 %number, %other;",
            f"mad.lo.s64 %from, %at, %a{axis}, %from; mad.lo.s64 %to, %at, %b{axis}, %to;",
        ]
    lines.append(f"ld.global.{'s' if source.startswith('int') else 'u'}{read} %word, [%from];")
    lines += [_CONVERSIONS.get((source, target), ""), f"st.global.u{written} [%to], %word;", "ret;", "}"]
    return "\n".join(lines)


@functools.cache
def _kernel(context: CudaContext, source: str, target: str, rank: int) -> Any:
    module = checked(cu.cuModuleLoadData(_ptx(source, target, rank).encode() + b"\0"))
    return checked(cu.cuModuleGetFunction(module, b"copy_tensor"))


def _axes(source: StridedTensor, target: StridedTensor) -> list[tuple[int, int, int]]:
    """Return each axis of a copy with its size and both strides, innermost first.

    Axes that follow one another in both tensors are merged.
    """
    axes: list[tuple[int, int, int]] = []
    for size, *strides in zip(source.shape[::-1], source.strides[::-1], target.strides[::-1], strict=True):
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
            axes[-1] = (axes[-1][0] * size, axes[-1][1], axes[-1][2])
        elif size != 1:
            axes.append((size, strides[0], strides[1]))
    return axes or [(1, 1, 1)]


def copy_tensor(context: CudaContext, stream: Any, source: StridedTensor, target: StridedTensor, flag: int = 0) -> None:
    """Copy a tensor to the start of each axis of the target, which may be larger.

    If a number `may_overflow` and does, the word at the address `flag` is set.
    """
    if not (count := math.prod(source.shape)):
        return
    axes = _axes(source, target)
    read, written = (numpy_dtype(each.dtype).itemsize for each in (source, target))
    if source.dtype == target.dtype and axes == [(count, 1, 1)]:
        checked(cu.cuMemcpyDtoDAsync(target.address, source.address, count * read, stream))
        return
    numbers = [source.address, target.address, flag, count]
    numbers += [each for size, first, second in axes for each in (size, first * read, second * written)]
    values = [*map(ctypes.c_int64, numbers)]
    table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    kernel = _kernel(context, source.dtype, target.dtype, len(axes))
    grid = -(-count // _THREADS)
    checked(cu.cuLaunchKernel(kernel, grid, 1, 1, _THREADS, 1, 1, 0, stream, ctypes.addressof(table), 0))
