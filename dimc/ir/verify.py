"""The dialect's verifier. MLIR checks nothing about an unregistered dialect, not even the order of definitions."""

from collections.abc import Sequence

from dimc.errors import DimcError
from dimc.ir import ops
from dimc.ir.builder import Builder, Scope
from dimc.ir.graph import Block, Value
from dimc.ir.ops.control import shape_of


def verify(block: Block) -> None:
    """Check that operands and dims are defined before their use, that types are right, and that stores come last."""
    _verify(block, Builder(), set(), ())


def _verify(block: Block, replay: Builder, outside: set[Value], state: Sequence[Value]) -> None:
    """Check one block. `state` is what a loop's body first gets."""
    defined = {*outside, *block.arguments}
    for argument in block.arguments:
        replay.argument(argument.type)
    has_stored = False
    for value in block.values:
        try:
            if not defined.issuperset(value.operands):
                raise DimcError("an operand is used before its definition")
            if has_stored and value.op.is_effect and not isinstance(value.op, ops.Store | ops.Print | ops.TrueSize):
                raise DimcError("a check follows a store, so a refused call would change parameters")
            _verify_type(value, replay)
            _verify_element(value, block, state)
        except DimcError as error:
            where = error.where or (str(value.location) if value.location else None)
            raise DimcError(f"invalid dim.{value.op.mnemonic}: {error.message}", where=where) from None
        for region in value.op.regions:
            with replay.inside(Scope()):
                _verify(region, replay, defined, value.operands)
        if not value.op.regions:
            for attribute in value.op.attributes().values():
                if isinstance(attribute, Block):
                    verify(attribute)
        has_stored |= isinstance(value.op, ops.Store)
        defined.add(value)
    if not defined.issuperset(block.results):
        raise DimcError("a block returns a value that it does not define")


def _verify_element(value: Value, block: Block, state: Sequence[Value]) -> None:
    if isinstance(value.op, ops.Get) and (value.operands[0] in block.arguments or value.operands[0].op.regions):
        regions = value.operands[0].op.regions
        elements = (regions[0].results if regions else state)[value.op.index :][:1]
        if value.op.index < 0 or [shape_of(each.type) for each in elements] != [shape_of(value.type)]:
            raise DimcError(f"element {value.op.index} of the tuple is not like {value.type}")


def _verify_type(value: Value, replay: Builder) -> None:
    try:
        inferred = replay.emit(value.op, *value.operands).type
    except ValueError as error:
        if "values to unpack" not in str(error):  # Each op unpacks its operands.
            raise DimcError(f"its type rule failed: {error}") from error
        raise DimcError(f"it does not take {len(value.operands)} operands") from None
    if inferred != value.type:
        raise DimcError(f"its result is {inferred}, not {value.type}")
