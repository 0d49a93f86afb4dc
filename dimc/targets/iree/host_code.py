"""Translates the host's code of a module for a GPU, as IREE has scheduled it, into the instructions of a launch plan.

`process.py` runs this file, so it imports nothing of dimc. It reads the `stream` dialect. Everything there goes to one
queue, so timepoints are dropped, and the commands of a concurrent group follow one another.
"""

import itertools
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from iree.compiler import ir

_CALLED = re.compile(r".*\.bucket|dimc\$(read|write)_state")
_ARITHMETIC = re.compile(r"arith\.((add|sub|mul|and|or|xor|shl)i|(div|ceildiv|floordiv|rem|max|min|shr)[su]i)")
_CASTS = {"index_cast": True, "extsi": True, "index_castui": False, "extui": False, "trunci": False, "bitcast": False}
_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
# Each result is the operand at its position.
_FORWARDING = ("util.optimization_barrier", "util.assume.int", "stream.timepoint.await")
# Their results are 0. That of `util.buffer.load` is the stop flag, which the runtime replaces by its own check.
_IGNORED = re.compile(
    r"stream\.(timepoint\.\w+|resource\.(dealloca|retain|release|try_map)|cmd\.(flush|invalidate|discard)|yield)"
    r"|util\.(null|buffer\.(alloc|store|load))|hal\.(buffer_view\.assert|element_type|encoding_type)"
)
_DTYPES = {"i8": "int8", "i32": "int32", "i64": "int64", "f16": "float16", "bf16": "bfloat16"}
_DTYPES |= {"f32": "float32", "f64": "float64"}


def _ops(op: Any) -> Iterator[Any]:
    return (each.operation for region in op.regions for block in region.blocks for each in block.operations)


def _segments(op: Any) -> list[list[Any]]:
    operands = iter(op.operands)
    return [[*itertools.islice(operands, count)] for count in op.attributes["operandSegmentSizes"]]


def _bits(value: Any) -> int:
    width = re.fullmatch(r"(?:i|b?f)(\d+)", str(value.type))
    return int(width[1]) if width else 64


def _is_staging(resource: Any) -> bool:
    return "staging" in str(resource.type)


def _name(op: Any, key: str = "sym_name") -> str:
    return str(op.attributes[key].value)


class HostCodeReader:
    """Reads the functions that dimc's runtime calls. Their stored constants are located once the module is written."""

    def __init__(self, module: Any, has_lengths: bool) -> None:
        """Read a module's functions. With `has_lengths`, a launch says how many bytes of each buffer are bound."""
        self._has_lengths = has_lengths
        members = [*_ops(module.operation)]
        self._exports = {
            _name(export): export
            for executable in members
            if executable.name == "hal.executable"
            for variant in _ops(executable)
            for export in _ops(variant)
            if export.name == "hal.executable.export"
        }
        self._defined = {
            _name(each): each for each in members if each.name == "util.func" and len(each.regions[0].blocks)
        }
        self.functions: dict[str, Any] = {}
        self.kernels: dict[str, Any] = {}
        self.operand_counts: dict[str, tuple[int, int]] = {}  # The constants and the buffers of each kernel.
        self._stored: list[tuple[Any, list[Any]]] = []
        self._registers: dict[Any, int] = {}
        self._numbers = itertools.count()
        self._code: list[list[Any]] = []
        self._wanted = [name for name in self._defined if _CALLED.fullmatch(name)]
        initializers = [each for each in members if each.name == "util.initializer"]
        self.initializers = [f"dimc$initialize.{number}" for number in range(len(initializers))]
        self.functions |= zip(self.initializers, map(self._function, initializers), strict=True)
        for name in self._wanted:
            self.functions[name] = self._function(self._defined[name])

    def plan(self, starts: Mapping[Any, int]) -> dict[str, Any]:
        """Return the launch plan. `starts` says where in the written module the value of each constant begins."""
        for value, instruction in self._stored:
            instruction.append(starts[value])
        return {"functions": self.functions, "initializers": self.initializers, "kernels": self.kernels}

    def _function(self, op: Any) -> list[dict[str, Any]]:
        self._registers = {}
        self._numbers = itertools.count()
        blocks = [*op.regions[0].blocks]
        translated = []
        for block in blocks:
            self._code = []
            arguments = self._of(block.arguments)
            for each in block.operations:
                self._translate(each.operation, blocks)
            translated.append({"arguments": arguments, "instructions": self._code})
        return translated

    def _of(self, values: Iterable[Any]) -> list[int]:
        return [self._registers.setdefault(value, next(self._numbers)) for value in values]

    def _emit(self, name: str, results: Iterable[Any], operands: Iterable[Any], *attributes: object) -> list[Any]:
        self._code.append([name, self._of(results), self._of(operands), *attributes])
        return self._code[-1]

    def _zeros(self, results: Iterable[Any]) -> None:
        for result in results:
            self._emit("constant", [result], [], 0)

    def _shape(self, type: Any, dynamic: Iterator[Any]) -> list[Any]:
        """The sizes of a tensor's axes. A static one gets a register too."""
        sizes = []
        for axis, size in enumerate(type.shape):
            sizes.append(next(dynamic) if type.is_dynamic_dim(axis) else object())
            if not type.is_dynamic_dim(axis):
                self._emit("constant", sizes[-1:], [], size)
        return sizes

    def _translate(self, op: Any, blocks: Sequence[Any]) -> None:
        name = op.name
        if name in _FORWARDING:
            self._emit("move", op.results, [*op.operands][: len(op.results)])
        elif _IGNORED.fullmatch(name):
            self._zeros(op.results)
        elif name.startswith("arith."):
            self._arithmetic(op)
        elif name.startswith("stream.cmd."):
            self._command(op)
        elif name.startswith("stream."):
            self._resource(op)
        else:
            self._host(op, blocks)

    def _arithmetic(self, op: Any) -> None:
        kind = op.name.removeprefix("arith.")
        if kind == "constant":
            self._emit("constant", op.results, [], _bit_pattern(op.attributes["value"], op.result))
        elif kind == "select":
            self._emit("select", op.results, op.operands)
        elif kind == "cmpi":
            self._emit(_PREDICATES[op.attributes["predicate"].value], op.results, op.operands, _bits(op.operands[0]))
        elif kind in _CASTS:
            self._emit("cast", op.results, op.operands, _bits(op.operands[0]), _bits(op.result), _CASTS[kind])
        elif _ARITHMETIC.fullmatch(op.name):
            self._emit(kind, op.results, op.operands, _bits(op.result))
        else:
            raise _unknown(op)

    def _host(self, op: Any, blocks: Sequence[Any]) -> None:
        """Translate an op of control flow, or one on the host's values."""
        match op.name:
            case "cf.br":
                self._emit("jump", [], op.operands, blocks.index(op.successors[0]))
            case "cf.cond_br":
                self._emit("branch", [], op.operands, *map(blocks.index, op.successors))
            case "util.return":
                self._emit("return", [], op.operands)
            case "util.call" if (callee := _name(op, "callee")) in self._defined:
                self._wanted += [] if callee in self._wanted else [callee]
                self._emit("call", op.results, op.operands, callee)
            case "util.call":
                self._emit("import", op.results, op.operands, _name(op, "callee").rpartition(".")[2])
            case "util.global.load":
                self._emit("load_global", op.results, [], _name(op, "global"))
            case "util.global.store":
                self._emit("store_global", [], op.operands, _name(op, "global"))
            case "util.status.check_ok":
                self._emit("check", [], op.operands, _name(op, "message"))
            case "util.align":
                self._emit("align", op.results, op.operands, 64)
            case "util.buffer.constant" if isinstance(op.attributes["value"], ir.StringAttr):
                self._emit("constant", op.results, [], _name(op, "value"))
            case "util.buffer.constant":
                self._stored.append((op.attributes["value"], self._emit("constant", op.results, [])))
            case "hal.buffer.subspan":
                self._emit("advance", op.results, [*op.operands][:2])
            case "hal.buffer_view.dim":
                self._emit("size", op.results, op.operands, op.attributes["index"].value)
            case _:
                raise _unknown(op)

    def _resource(self, op: Any) -> None:
        """Translate an op that allocates, reads or views device memory."""
        operands = [*op.operands]
        match op.name.removeprefix("stream."):
            case "resource.alloc" | "resource.alloca":
                self._emit("allocate", op.results[:1], operands[:1], _is_staging(op.results[0]))
                self._zeros(op.results[1:])
            case "resource.subview":
                self._emit("advance", op.results, [operands[0], operands[2]])
            case "resource.load":
                self._emit("read", op.results, [operands[0], operands[2]], _bits(op.result))
            case "tensor.import" | "tensor.export" if "!hal.buffer" in (str(operands[0].type), str(op.result.type)):
                self._emit("move", op.results, operands[:1])
            case "tensor.import":
                self._emit("buffer", op.results, operands[:1])
            case "tensor.export":
                type = op.attributes["source_encoding"].value
                sizes = self._shape(type, iter(operands[1:]))
                self._emit("tensor", op.results, [operands[0], *sizes], _DTYPES[str(type.element_type)])
            case "tensor.trace":
                (resource,), _, dynamic = _segments(op)
                type = op.attributes["resource_encodings"][0].value
                tensor = object()
                self._emit(
                    "tensor", [tensor], [resource, *self._shape(type, iter(dynamic))], _DTYPES[str(type.element_type)]
                )
                self._emit("print", [], [tensor], _name(op, "key"))
            case "file.constant":
                self._emit("addi", op.results, [operands[0], operands[2]], 64)
            case "file.read":
                self._emit("embedded", [], [operands[index] for index in (0, 1, 2, 4, 5)])
                self._zeros(op.results)
            case _:
                raise _unknown(op)

    def _command(self, op: Any) -> None:
        """Translate an op that the device executes."""
        operands = [*op.operands]
        match op.name.removeprefix("stream.cmd."):
            case "execute" | "concurrent" | "serial":
                arguments = op.regions[0].blocks[0].arguments
                self._registers |= zip(arguments, self._of(operands[: len(arguments)]), strict=True)
                for each in _ops(op):
                    self._translate(each, [])
                self._zeros(op.results)
            case "fill" if not _is_staging(operands[0]):
                self._emit("fill", [], [operands[0], *operands[2:]], _bits(operands[4]))
            case "copy" if not _is_staging(operands[0]):
                self._emit("copy", [], [operands[index] for index in (0, 2, 3, 5, 6)])
            case "dispatch":
                self._dispatch(op)
            case "parameter.load":
                _, keys, offsets, sizes, _ = _segments(op)
                zero = object()
                self._zeros([zero, op.results[len(keys)]])
                for result, key, offset, size in zip(op.results, keys, offsets, sizes, strict=False):
                    self._emit("allocate", [result], [size], False)
                    self._emit("parameter", [], [key, offset, result, zero, size])
            case "parameter.gather":
                _, keys, offsets, (target,), _, starts, sizes, _ = _segments(op)
                for key, offset, start, size in zip(keys, offsets, starts, sizes, strict=True):
                    self._emit("parameter", [], [key, offset, target, start, size])
                self._zeros(op.results)
            case _:
                raise _unknown(op)

    def _dispatch(self, op: Any) -> None:
        """Translate a dispatch into a launch, and note its kernel."""
        workload, constants, resources, _, offsets, lengths = _segments(op)
        name = ir.SymbolRefAttr(op.attributes["entry_points"][0]).value[-1]
        export = self._exports[name]
        attributes = export.attributes
        shared = attributes["workgroup_local_memory"].value if "workgroup_local_memory" in attributes else 0
        self.kernels[name] = {"threads": [each.value for each in attributes["workgroup_size"]], "shared_bytes": shared}
        self.operand_counts[name] = len(constants), len(resources)
        # The code that works out the grid, with registers of its own for this launch.
        (count,) = export.regions[0].blocks
        *steps, last = (each.operation for each in count.operations)
        self._registers |= zip([*count.arguments][1:], self._of(workload), strict=False)
        for step in steps:
            self._registers |= {result: next(self._numbers) for result in step.results}
            self._arithmetic(step)
        buffers = [each for pair in zip(resources, offsets, strict=True) for each in pair]
        operands = [*last.operands, *workload, *constants, *buffers, *(lengths if self._has_lengths else ())]
        counts = [len(workload), len(constants), *([len(lengths)] if self._has_lengths else ())]
        self._emit("launch", [], operands, name, *counts)


def _unknown(op: Any) -> NotImplementedError:
    return NotImplementedError(f"a launch plan has no instruction for {op.name}")


def _bit_pattern(attribute: Any, result: Any) -> int:
    """The host only passes floats on, so it holds their bits."""
    if not isinstance(attribute, ir.FloatAttr):
        return int(attribute.value) % (1 << _bits(result))
    layout = {"f16": "<e", "bf16": "<f", "f32": "<f", "f64": "<d"}[str(result.type)]
    return int.from_bytes(struct.pack(layout, attribute.value)[-_bits(result) // 8 :], "little")
