"""Makes a module read its weights from a constant of its own, whose bytes the compiler never sees.

The module is compiled with a small stand-in for that constant, which is written last. Its length is then corrected, and
the module is cut off where it begins. Whoever appends the weights has an ordinary module that embeds them.

`process.py` runs this file, so it imports nothing of dimc.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from iree.compiler import ir

# IREE puts a smaller constant inside the FlatBuffer, where it could not grow.
_STAND_IN_BYTES = 4096
_STAND_IN = f"dense<87> : vector<{_STAND_IN_BYTES}xi8>"
# The numbers of fields in IREE's schema of a module, and in that of one of its constants.
_RODATA_SEGMENTS = 9
_EMBEDDED_DATA = 2
_EXTERNAL_OFFSET = 3
_EXTERNAL_LENGTH = 4

# A device that can use the host's memory takes a weight in place. Any other gets a copy.
_LOADER = """
!weight = !stream.resource<constant>
util.func private @dimc$load_weight(%start: index, %size: index) -> !weight
    attributes {{inlining_policy = #util.inline.never}} {{
  %weights = util.buffer.constant <alignment = 64> : !util.buffer = {stand_in}
  %is_mapped, %mapped = stream.resource.try_map on({device}) %weights[%start] : !util.buffer -> i1, !weight{{%size}}
  cf.cond_br %is_mapped, ^done(%mapped : !weight), ^copy
^copy:
  %total = arith.constant {total} : index
  %zero = arith.constant 0 : index
  %first = arith.constant 0 : i64
  %empty = stream.resource.alloc uninitialized on({device}) : !weight{{%size}}
  %file = stream.file.constant on({device}) %weights[%start for %size] : !util.buffer{{%total}} -> !stream.file
  %now = stream.timepoint.immediate => !stream.timepoint
  %read = stream.file.read on({device}) await(%now) => %file[%first], %empty[%zero], %size
    : !stream.file -> !weight{{%size}} => !stream.timepoint
  %copied = stream.timepoint.await %read => %empty : !weight{{%size}}
  cf.br ^done(%copied : !weight)
^done(%weight: !weight):
  util.return %weight : !weight
}}"""


def load_from_stand_in(module: Any, starts: Mapping[str, int], total: int) -> None:
    """Replace the loads of parameters, in the `stream` dialect. Each key starts at its place among `total` bytes."""
    members = module.regions[0].blocks[0]
    loads = [
        op.operation
        for initializer in members
        if initializer.operation.name == "util.initializer"
        for block in initializer.regions[0].blocks
        for op in block
        if op.operation.name.startswith("stream.cmd.parameter.")
    ]
    if loads:
        text = _LOADER.format(stand_in=_STAND_IN, device=loads[0].attributes["affinity"], total=total)
        addition = ir.Module.parse(text)
        addition.body.operations[0].move_after(members.operations[len(members.operations) - 1])
    for load in loads:
        _replace(load, starts)


def _replace(load: Any, starts: Mapping[str, int]) -> None:
    """Replace one load of parameters by a call of the loader for each of them."""
    assert load.name == "stream.cmd.parameter.load", load.name
    *weights, timepoint = load.results
    scopes, count, *_ = load.attributes["operandSegmentSizes"]
    keys, offsets, sizes = ([*load.operands][scopes + count * group :][:count] for group in range(3))
    index = ir.IndexType.get()
    callee = {"callee": ir.FlatSymbolRefAttr.get("dimc$load_weight")}
    with ir.InsertionPoint(load), load.location:
        for weight, key, offset, size in zip(weights, keys, offsets, sizes, strict=True):
            place = starts[_constant(key)] + _constant(offset)
            start = ir.Operation.create("arith.constant", [index], [], {"value": ir.IntegerAttr.get(index, place)})
            weight.replace_all_uses_with(
                ir.Operation.create("util.call", [weight.type], [start.result, size], callee).result
            )
        timepoint.replace_all_uses_with(ir.Operation.create("stream.timepoint.immediate", [timepoint.type]).result)
    load.erase()


def _constant(value: Any) -> Any:
    return value.owner.attributes["value"].value


def rodata(members: Any) -> list[Any]:
    """The constants among the members of a VM module."""
    return [each for each in members if each.operation.name == "vm.rodata"]


def _is_stand_in(constant: Any) -> bool:
    return bool(constant.attributes["value"] == ir.Attribute.parse(_STAND_IN))


def put_stand_in_last(members: Any) -> None:
    constants = rodata(members)
    for constant in filter(_is_stand_in, constants[:-1]):
        constant.move_after(constants[-1])


def without_stand_in(module: bytes, constants: Sequence[Any], total: int) -> bytes:
    """The written module up to its stand-in, in whose place it now expects `total` bytes."""
    if not any(map(_is_stand_in, constants)):  # No function reads a weight.
        return module
    reader = _FlatBuffer(module, len(constants))
    length = reader.field(reader.segment(len(constants) - 1), _EXTERNAL_LENGTH)
    start = reader.start(len(constants) - 1)
    assert length and reader.number("Q", length) == _STAND_IN_BYTES == len(module) - start
    return module[:length] + struct.pack("<Q", total) + module[length + 8 : start]


def constant_starts(module: bytes, constants: Sequence[Any]) -> dict[Any, int]:
    """Where in the written module the value of each of its constants begins."""
    reader = _FlatBuffer(module, len(constants))
    return {each.attributes["value"]: reader.start(ordinal) for ordinal, each in enumerate(constants)}


class _FlatBuffer:
    """Finds the constants of a written module, which has `count` of them."""

    def __init__(self, module: bytes, count: int) -> None:
        self._module = module
        segments = self.field(self._followed(4), _RODATA_SEGMENTS)
        assert segments and self.number("I", self._followed(segments)) == count
        self._segments = self._followed(segments) + 4

    def number(self, layout: str, at: int) -> int:
        return int(struct.unpack_from(f"<{layout}", self._module, at)[0])

    def _followed(self, at: int) -> int:
        return at + self.number("I", at)

    def field(self, table: int, index: int) -> int | None:
        vtable = table - self.number("i", table)
        offset = self.number("H", vtable + 4 + 2 * index) if 4 + 2 * index < self.number("H", vtable) else 0
        return table + offset if offset else None

    def segment(self, ordinal: int) -> int:
        return self._followed(self._segments + 4 * ordinal)

    def start(self, ordinal: int) -> int:
        """Return where the constant begins.

        A constant lies inside the FlatBuffer, or after that from a multiple of 64 bytes on.
        """
        if embedded := self.field(self.segment(ordinal), _EMBEDDED_DATA):
            return self._followed(embedded) + 4
        end = 4 + self.number("I", 0)
        external = self.field(self.segment(ordinal), _EXTERNAL_OFFSET)
        return end + -end % 64 + (self.number("Q", external) if external else 0)
