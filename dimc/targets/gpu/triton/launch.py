"""Calls a Triton kernel from the host.

IREE passes a flat list of pointers and then of int32s. So each call gets a generated entry function, which takes
those and hands the kernel its operands, sizes and regions. Its PTX goes into the module as an executable.
"""

from collections.abc import Mapping
from typing import Any

import triton.language as tl

from dimc.targets.common.emit.code import Size, Ssa, listed
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import Monomial
from dimc.targets.gpu.launching import dispatch
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.triton.compiler import ENTRY, KernelParameter, KernelSource, Ptx, compile_source
from dimc.targets.gpu.triton.regions import RegionFunction, literal
from dimc.targets.iree.lowering.functions import Lowering

_ELEMENTS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int8": "i8", "int32": "i32", "bool": "i32"}
_IMPORTS = """import triton
import triton.language as tl
from triton.language.extra import libdevice
from dimc.targets.gpu.triton.kernels.operands import StridedPointer
from dimc.targets.gpu.triton.kernels.row_reduction import maximum, minimum
"""


def launch(
    low: Lowering, capability: int, kernel: Any, programs: Size, *, warps: int, stages: int, **arguments: Any
) -> SsaTensor:
    """Run so many programs of a kernel, and return its argument `out`."""
    host = low.code
    entry = _EntryFunction(low)
    source = KernelSource(entry.text(kernel, arguments), entry.parameters(), warps, stages)
    executables = low.module.executables
    if (key := repr(source)) not in executables:
        name = f"triton_{kernel.__name__}_{len(executables)}"
        ptx = compile_source(source, name, capability)
        executables[key] = name, _executable(name, ptx, len(entry.tensors), len(entry.sizes))
    name = executables[key][0]
    count = host.index(programs)
    sizes = [size.to_int32() for size in entry.sizes]
    tensors = [*entry.tensors.values()]
    return dispatch(host, f"@{name}::@ptx::@{name}", [count, count.min(1)], tensors, sizes, arguments["out"].tensor)


class _EntryFunction:
    """Collects the entry function's parameters while it spells the kernel's arguments. The output comes first."""

    def __init__(self, low: Lowering) -> None:
        self._host = low.code
        self.tensors: dict[Ssa, SsaTensor] = {}
        self.sizes: list[Ssa] = []
        self._aligned: set[Ssa] = set()
        self._functions: list[str] = []

    def parameters(self) -> tuple[KernelParameter, ...]:
        pointers = [
            KernelParameter(f"p{number}", f"*{_ELEMENTS[tensor.dtype]}", tensor.ssa in self._aligned)
            for number, tensor in enumerate(self.tensors.values())
        ]
        return (*pointers, *(KernelParameter(f"n{number}", "i32") for number in range(len(self.sizes))))

    def text(self, kernel: Any, arguments: Mapping[str, Any]) -> str:
        self._pointer(arguments["out"])
        call = f"{kernel.__name__}({listed(f'{name}={self._spelled(each)}' for name, each in arguments.items())})"
        entry = f"@triton.jit\ndef {ENTRY}({listed(each.name for each in self.parameters())}):\n    {call}\n"
        return "\n".join([_IMPORTS, f"from {kernel.fn.__module__} import {kernel.__name__}", *self._functions, entry])

    def _pointer(self, operand: Strided) -> str:
        self.tensors.setdefault(operand.tensor.ssa, operand.tensor)
        if operand.is_aligned:
            self._aligned.add(operand.tensor.ssa)
        start = f"p{[*self.tensors].index(operand.tensor.ssa)}"
        return " + ".join([start, *map(self._spelled, operand.offsets)])

    def _spelled(self, argument: Any) -> str:
        match argument:
            case Strided(axes=axes, frames=frames, fields=fields):
                layout = map(self._spelled, (axes, frames or (), fields or ()))
                return f"StridedPointer({listed([self._pointer(argument), *layout])})"
            case Monomial(factor, dims):
                widths = [f"{self._spelled(self._host.width(dim))}.to(tl.int64)" for dim in dims]
                return " * ".join([*widths, str(factor)])
            case Ssa():
                if argument not in self.sizes:
                    self.sizes.append(argument)
                return f"n{self.sizes.index(argument)}"
            case RegionFunction():
                name = f"region{len(self._functions)}"
                self._functions.append(argument.source(name))
                return name
            case tl.dtype():
                return f"tl.{argument.codegen_name()}"
            case tuple() | list():
                return f"({''.join(f'{self._spelled(each)}, ' for each in argument)})"
            case float():
                return literal(argument)
        return repr(argument)


def _executable(name: str, ptx: Ptx, tensors: int, sizes: int) -> str:
    bindings = ["#hal.pipeline.binding<storage_buffer>"]
    bindings += ["#hal.pipeline.binding<storage_buffer, ReadOnly>"] * (tensors - 1)
    image = ptx.text.encode()
    data = f'dense<"0x{image.hex()}"> : vector<{len(image)}xi8>'
    return f"""hal.executable private @{name} {{
  hal.executable.variant public @ptx target(<"cuda", "cuda-nvptx-fb">)
      objects([#hal.executable.object<{{path = "{name}.ptx", data = {data}}}>]) {{
    hal.executable.export public @{name} ordinal(0)
        layout(#hal.pipeline.layout<constants = {sizes}, bindings = [{listed(bindings)}]>)
        count(%device: !hal.device, %x: index, %any: index) -> (index, index, index) {{
      hal.return %x, %any, %any : index, index, index
    }} <workgroup_size = [{ptx.threads} : index, 1 : index, 1 : index], workgroup_local_memory = {ptx.shared_bytes}>
  }}
}}"""
