"""Calls a Triton kernel from the host.

A launch passes a flat list of pointers and then of int32s. So each form of a call gets a generated entry function,
which takes those and hands the kernel its operands, sizes and regions. One form's PTX goes into IREE's module as an
executable, and all of them go into the launch plan.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import triton.language as tl

from dimc.format.dtypes import FLOAT8
from dimc.format.launch_plan import KernelVariant, TensorMap
from dimc.targets.common.emit.code import Size, Ssa, listed
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import Monomial
from dimc.targets.gpu.launching import dispatch
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.triton.compiler import HOPPER, KernelParameter, KernelSource, Ptx, ptx_for_iree
from dimc.targets.gpu.triton.regions import RegionFunction, literal
from dimc.targets.gpu.triton.tiles import ProgramTile
from dimc.targets.iree.lowering.functions import Lowering

_ELEMENTS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int8": "i8", "int32": "i32", "bool": "i32"}
_IMPORTS = """import triton
import triton.language as tl
from triton.language.extra import libdevice
from dimc.targets.gpu.triton.kernels.functions import coarse_exp2, coarse_gelu, maximum, minimum
from dimc.targets.gpu.triton.kernels.operands import StridedPointer
"""


@dataclass(frozen=True)
class Described:
    """A matrix that a kernel takes as a TMA tensor descriptor. If `rows` is None, the launch's workload gives them."""

    operand: Strided
    stride: int
    rows: int | None
    columns: int
    block: tuple[int, int]


@dataclass(frozen=True)
class Form:
    """One way to launch a kernel. Without a `tile`, the workload is the number of programs."""

    kernel: Any
    capability: int
    warps: int
    stages: int
    arguments: Mapping[str, Any]
    tile: ProgramTile | None = None


def launch(
    low: Lowering, workload: Sequence[Size], outputs: Sequence[Strided], forms: Sequence[Form]
) -> list[SsaTensor]:
    """Return the tensors of the `outputs`. Stock IREE launches the last of the forms that are not Hopper's."""
    shared = _Parameters(low, outputs)
    calls = [_EntryFunction(shared, form) for form in forms]
    sources = [call.source() for call in calls]
    executables = low.module.executables
    if (key := repr(sources)) not in executables:
        name = f"triton_{forms[0].kernel.__name__}_{len(executables)}"
        portable = [source for source in sources if source.capability != HOPPER][-1]
        text = _executable(name, ptx_for_iree(portable, name), portable.variant, shared, len(outputs))
        executables[key] = name, text
        low.module.variants[name] = sources
    name = executables[key][0]
    host = low.code
    sizes = [size.to_int32() for size in shared.sizes]
    workload = [*workload, 1, 1][:3]
    tensors = [*shared.tensors.values()]
    return dispatch(
        host, f"@{name}::@ptx::@{name}", [*map(host.index, workload)], tensors, sizes, tensors[: len(outputs)]
    )


class _Parameters:
    """What all forms of a launch take. The outputs come first."""

    def __init__(self, low: Lowering, outputs: Sequence[Strided]) -> None:
        self.host = low.code
        self.tensors: dict[Ssa, SsaTensor] = {}
        self.sizes: list[Ssa] = []
        self._aligned: set[Ssa] = set()
        for output in outputs:
            self.buffer(output)

    def buffer(self, operand: Strided) -> int:
        self.tensors.setdefault(operand.tensor.ssa, operand.tensor)
        if operand.is_aligned:
            self._aligned.add(operand.tensor.ssa)
        return [*self.tensors].index(operand.tensor.ssa)

    def size(self, size: Ssa) -> int:
        if size not in self.sizes:
            self.sizes.append(size)
        return self.sizes.index(size)

    def declared(self, elements: Mapping[str, str]) -> list[KernelParameter]:
        pointers = [
            KernelParameter(f"p{number}", f"*{elements[tensor.dtype]}", tensor.ssa in self._aligned)
            for number, tensor in enumerate(self.tensors.values())
        ]
        return [*pointers, *(KernelParameter(f"n{number}", "i32") for number in range(len(self.sizes)))]


class _EntryFunction:
    """Spells one form's arguments, and adds what they need to the parameters."""

    def __init__(self, shared: _Parameters, form: Form) -> None:
        self._shared = shared
        self._form = form
        self._functions: list[str] = []
        self._maps: list[TensorMap] = []
        self._arguments = listed(f"{name}={self._spelled(each)}" for name, each in form.arguments.items())

    def source(self) -> KernelSource:
        """Return the source of the function that takes flat arguments and calls the kernel."""
        form = self._form
        kernel = form.kernel.__name__
        tile = form.tile
        variant = KernelVariant(f"{kernel}_{tile or 'entry'}", (), (), 0, tile=(1, 1, 1), tensor_maps=self._maps)
        variant = replace(variant, is_dependent=form.capability == HOPPER)
        if tile:
            variant = replace(variant, tile=(1, tile.rows, tile.columns), is_persistent=tile.is_persistent)
            variant = replace(variant, rows=tile.serves, wave_cost=tile.wave_cost)
        elements = _ELEMENTS | {FLOAT8: "fp8e4nv" if form.capability == HOPPER else "u8"}
        descriptors = [
            KernelParameter(f"d{number}", f"tensordesc<{elements[each.dtype]}[{each.box[0]},{each.box[1]}]>")
            for number, each in enumerate(self._maps)
        ]
        parameters = (*descriptors, *self._shared.declared(elements))
        head = f"@triton.jit\ndef {variant.entry}({listed(each.name for each in parameters)}):"
        imports = f"from {form.kernel.fn.__module__} import {kernel}"
        text = "\n".join([_IMPORTS, imports, *self._functions, head, f"    {kernel}({self._arguments})\n"])
        return KernelSource(text, parameters, form.capability, form.warps, form.stages, variant)

    def _spelled(self, argument: Any) -> str:
        """Write an argument as a Triton expression."""
        match argument:
            case Strided(axes=axes, frames=frames, fields=fields):
                pointer = " + ".join([f"p{self._shared.buffer(argument)}", *map(self._spelled, argument.offsets)])
                filled = tuple(0 if each is None else each for each in frames or ())  # Triton 3.6 has no None here.
                return f"StridedPointer({listed([pointer, *map(self._spelled, (axes, filled, fields or ()))])})"
            case Described(operand, stride, rows, columns, block):
                offset = sum(each for each in operand.offsets if isinstance(each, int))
                number = self._shared.buffer(operand)
                self._maps.append(TensorMap(number, operand.tensor.dtype, offset, stride, rows, columns, block, 0))
                return f"d{len(self._maps) - 1}"
            case Monomial(factor, dims):
                extents = [f"{self._spelled(self._shared.host.extent(dim))}.to(tl.int64)" for dim in dims]
                return " * ".join([*extents, str(factor)])
            case Ssa():
                return f"n{self._shared.size(argument)}"
            case RegionFunction():
                name = f"region{len(self._functions)}"
                self._functions.append(argument.source(name))
                return name
            case tl.dtype():
                return f"tl.{'float8e4nv' if argument.is_fp8() else argument.codegen_name()}"
            case tuple() | list():
                return f"({''.join(f'{self._spelled(each)}, ' for each in argument)})"
            case float():
                return literal(argument)
        return repr(argument)


def _executable(name: str, ptx: Ptx, variant: KernelVariant, parameters: _Parameters, outputs: int) -> str:
    """Wrap a kernel's PTX as an executable of IREE's."""
    bindings = ["#hal.pipeline.binding<storage_buffer>"] * outputs
    bindings += ["#hal.pipeline.binding<storage_buffer, ReadOnly>"] * (len(parameters.tensors) - outputs)
    image = ptx.text.encode()
    data = f'dense<"0x{image.hex()}"> : vector<{len(image)}xi8>'
    _, rows, columns = variant.tile or ()
    tiles = f"affine_map<()[e, r, c] -> (e * (r ceildiv {rows}) * (c ceildiv {columns}))>"
    return f"""hal.executable private @{name} {{
  hal.executable.variant public @ptx target(<"cuda", "cuda-nvptx-fb">)
      objects([#hal.executable.object<{{path = "{name}.ptx", data = {data}}}>]) {{
    hal.executable.export public @{name} ordinal(0)
        layout(#hal.pipeline.layout<constants = {len(parameters.sizes)}, bindings = [{listed(bindings)}]>)
        count(%device: !hal.device, %entries: index, %rows: index, %columns: index) -> (index, index, index) {{
      %tiles = affine.apply {tiles}()[%entries, %rows, %columns]
      %any = affine.min affine_map<()[n] -> (n, 1)>()[%tiles]
      hal.return %tiles, %any, %any : index, index, index
    }} <workgroup_size = [{ptx.threads} : index, 1 : index, 1 : index], workgroup_local_memory = {ptx.shared_bytes}>
  }}
}}"""
