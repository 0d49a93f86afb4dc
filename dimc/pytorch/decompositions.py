"""Writes some ops, which PyTorch leaves whole and which have no rule, in terms of those that have one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    middles = (each.narrow(dim, (x.shape[dim] - 1) // 2, 1) for each in x.sort(dim=dim, stable=True))
    return tuple(each if keepdim else each.squeeze(dim) for each in middles)


def _distances(left: Tensor, right: Tensor, order: float = 2, *_: Any) -> Any:
    return torch.linalg.vector_norm(left.unsqueeze(-2) - right.unsqueeze(-3), order, dim=-1)


def _bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halves = torch.nn.functional.linear(right, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result = (halves * left.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _bucketize(x: Tensor, borders: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    is_above = x.unsqueeze(-1) >= borders if right else x.unsqueeze(-1) > borders
    return is_above.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _sinh(x: Tensor) -> Tensor:
    return (x.expm1() - (-x).expm1()) / 2


def _asinh(x: Tensor) -> Tensor:
    size = x.abs()
    return x.sign() * (size + size / ((1 + size**-2).sqrt() + 1 / size)).log1p()


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.median.dim: _median,
    aten.cdist.default: _distances,
    aten.bilinear.default: _bilinear,
    aten.bucketize.Tensor: _bucketize,
    aten.polar.default: lambda size, angle: torch.complex(size * angle.cos(), size * angle.sin()),
    aten.hypot.default: lambda x, y: torch.complex(*torch.broadcast_tensors(x, y)).abs(),
    aten.trunc.default: lambda x: x.sign() * x.abs().floor(),
    aten.exp2.default: lambda x: 2**x,
    aten.log2.default: lambda x: x.log() / math.log(2),
    aten.log10.default: lambda x: x.log() / math.log(10),
    aten.tan.default: lambda x: x.sin() / x.cos(),
    aten.atan.default: lambda x: x.atan2(x.new_ones(())),
    aten.asin.default: lambda x: x.atan2(((1 - x) * (1 + x)).sqrt()),
    aten.acos.default: lambda x: ((1 - x) * (1 + x)).sqrt().atan2(x),
    aten.sinh.default: _sinh,
    aten.cosh.default: lambda x: (x.exp() + (-x).exp()) / 2,
    aten.asinh.default: _asinh,
    aten.acosh.default: lambda x: (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p(),
    aten.atanh.default: lambda x: (x.log1p() - (-x).log1p()) / 2,
    aten.__lshift__.Scalar: lambda x, bits: x * 2**bits,
    aten.__rshift__.Scalar: lambda x, bits: x // 2**bits,
    # PyTorch has these, and does not apply them by default.
    **torch._decomp.get_decompositions([aten.grid_sampler_2d, aten.affine_grid_generator]),
}
