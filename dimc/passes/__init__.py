"""The passes. Each takes a valid program and gives a new valid program."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from dimc.errors import DimcError, suggest
from dimc.format.mesh import DimShardings
from dimc.ir import ops
from dimc.ir.graph import Block
from dimc.ir.kernels import KernelTable
from dimc.ir.program import Program
from dimc.passes.fuse import fuse
from dimc.passes.fuse.quantized import ExpandQuantization
from dimc.passes.lengths import lengths
from dimc.passes.loops import count_loops, hoist_projections
from dimc.passes.mask import mask
from dimc.passes.maxima import maxima
from dimc.passes.pack import pack
from dimc.passes.quantize import quantize
from dimc.passes.shard import Layout, shard
from dimc.support.lazy_weights import Weight
from dimc.support.logs import logged

_log = logging.getLogger(__name__)


@dataclass
class PassContext:
    """What the passes read beside the program, and what they say about its parameters."""

    kernels: KernelTable
    layout: Layout | None = None
    quantization: str | None = None
    # The dtype of a quantized weight: float32 for a target that has no int8.
    quantized_dtype: str = "int8"
    # `quantize` replaces those that it quantizes. Without them, it only rewrites the program.
    weights: Mapping[str, Weight] = field(default_factory=dict)
    # `shard` says here how to take a rank's part of each parameter.
    parameter_shardings: Mapping[str, DimShardings] = field(default_factory=dict)


def _quantize(program: Program, context: PassContext) -> Program:
    linear = context.kernels.get(ops.FusedLinear)
    options = context.quantization or "int8", context.quantized_dtype, linear.input_types if linear else None
    program, context.weights = quantize(program, context.weights, *options)
    return program


def _shard(program: Program, context: PassContext) -> Program:
    if not context.layout:
        raise DimcError("the pass shard needs a mesh and a layout")
    sharded = shard(program, context.layout)
    context.parameter_shardings = sharded.dim_shardings
    return sharded.program


def _expand(function: Block) -> Block:
    """Quantize the inputs of contractions with plain ops, for a target without kernels."""
    return ExpandQuantization.apply(function, {}, [])


# In the order in which they run. A lowering needs `mask` and `lengths`, and fused attention needs `pack`.
PASSES: dict[str, Callable[[Program, PassContext], Program]] = {
    "quantize": _quantize,
    "shard": _shard,
    "hoist": lambda program, _: program.map(hoist_projections),
    "fuse": lambda program, context: program.map(
        partial(fuse, kernels=context.kernels, quantization=context.quantization)
    ),
    "expand": lambda program, _: program.map(_expand),
    "pack": lambda program, _: program.map(pack),
    "maxima": lambda program, _: program.map(maxima),
    "mask": lambda program, _: program.map(mask),
    "lengths": lambda program, _: program.map(lengths),
    "count": lambda program, _: program.map(count_loops),
}
PIPELINE = ("hoist", "fuse", "pack", "mask", "lengths")  # For IREE.
XLA_PIPELINE = ("expand", "maxima", "mask", "lengths")


def run_passes(program: Program, names: Iterable[str], context: PassContext) -> Program:
    for name in names:
        if name not in PASSES:
            raise DimcError(f"there is no pass {name!r}{suggest(name, PASSES)}; the passes are {', '.join(PASSES)}")
        with logged(_log, f"pass {name}"):
            program = PASSES[name](program, context)
    return program
