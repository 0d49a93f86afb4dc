"""Writes the module through which dimc's runtime records Vulkan's command buffers. IREE's bindings cannot dispatch.

It has the executables of the artifact's module and none of its weights. `docs/artifacts.md` lists its functions.

`process.py` runs this file, so it imports nothing of dimc.
"""

from collections.abc import Iterator
from typing import Any

# The flags of the process would leave large constants out.
_IN_FULL = {"use_local_scope": True, "print_generic_op_form": True, "large_elements_limit": 2**62}
_COMMANDS = "%commands : !hal.command_buffer"
_COMMON = """
util.func public @begin() -> !hal.command_buffer {{
  %device = util.global.load @{device} : !hal.device
  %queue = arith.constant -1 : i64
  %commands = hal.command_buffer.create device(%device : !hal.device) mode(None) categories("Transfer|Dispatch")
    affinity(%queue) : !hal.command_buffer
  util.return %commands : !hal.command_buffer
}}
util.func public @barrier(%commands: !hal.command_buffer) {{
  hal.command_buffer.execution_barrier<%commands : !hal.command_buffer> source("Dispatch|Transfer|CommandRetire")
    target("CommandIssue|Dispatch|Transfer") flags("None")
  util.return
}}"""


def _members(op: Any, name: str) -> Iterator[Any]:
    return (each.operation for each in op.regions[0].blocks[0].operations if each.operation.name == name)


def _name(op: Any) -> str:
    return str(op.attributes["sym_name"].value)


def _dispatch(device: str, path: list[str], constants: int, bindings: int) -> str:
    """Emit a function that records one dispatch.

    It takes the grid, the constants, and a buffer, an offset and a length for each binding.
    """
    indices = ["x", "y", "z", *(f"{part}{number}" for number in range(bindings) for part in ("offset", "length"))]
    words = [f"word{number}" for number in range(constants)]
    parameters = ["%commands: !hal.command_buffer", *(f"%{each}.given: i64" for each in (*indices[:3], *words))]
    parameters += [f"%buffer{n}: !hal.buffer, %offset{n}.given: i64, %length{n}.given: i64" for n in range(bindings)]
    bound = ", ".join(f"(%buffer{n} : !hal.buffer)[%offset{n}, %length{n}]" for n in range(bindings))
    pushed = f"constants([{', '.join(f'%{each}' for each in words)}])" if words else ""
    symbols = [f'@"{each}"' for each in path]
    target = "target(%executable : !hal.executable)"
    lines = [
        f'util.func public @"record.{path[-1]}"({", ".join(parameters)}) {{',
        *(f"%{each} = arith.index_cast %{each}.given : i64 to index" for each in indices),
        *(f"%{each} = arith.trunci %{each}.given : i64 to i32" for each in words),
        f"%device = util.global.load @{device} : !hal.device",
        f"%executable = hal.executable.lookup device(%device : !hal.device) executable({symbols[0]}) : !hal.executable",
        f"%function = hal.executable.lookup.function {target} function({'::'.join(symbols)}) : i64",
        f"hal.command_buffer.dispatch<{_COMMANDS}> {target}[%function] workgroups([%x, %y, %z]) {pushed}",
        f'  bindings([{bound}]) flags("None")',
        "util.return\n}",
    ]
    return "\n".join(lines)


def recorder_text(module: Any, kernels: dict[str, tuple[int, int]]) -> str:
    """Write the recorder of a module whose executables have been translated.

    `kernels` has the numbers of constants and of bindings.
    """
    device = next(each for each in _members(module, "util.global") if str(each.attributes["type"]) == "!hal.device")
    parts = [device.get_asm(use_local_scope=True), _COMMON.format(device=_name(device))]
    for executable in _members(module, "hal.executable"):
        (variant,) = _members(executable, "hal.executable.variant")
        if exports := [each for each in _members(variant, "hal.executable.export") if _name(each) in kernels]:
            parts.append(executable.get_asm(**_IN_FULL))
        for export in exports:
            parts.append(
                _dispatch(_name(device), [*map(_name, (executable, variant, export))], *kernels[_name(export)])
            )
    return "module @recorder {\n" + "\n".join(parts) + "\n}"
