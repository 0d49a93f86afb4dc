"""The dialect's verifier. MLIR checks nothing about an unregistered dialect, not even the order of definitions."""

from dimc.errors import DimcError
from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.graph import Block, Value


def verify(block: Block) -> None:
    """Check that operands and dims are defined before their use, that types are right, and that stores come last."""
    replay = Builder()
    defined = set(block.arguments)
    for argument in block.arguments:
        replay.argument(argument.type)
    has_stored = False
    for value in block.values:
        try:
            if not defined.issuperset(value.operands):
                raise DimcError("an operand is used before its definition")
            if has_stored and isinstance(value.op, ops.Check):
                raise DimcError("a check follows a store, so a refused call would change parameters")
            _verify_type(value, replay)
        except DimcError as error:
            where = error.where or (str(value.location) if value.location else None)
            raise DimcError(f"invalid dim.{value.op.mnemonic}: {error.message}", where=where) from None
        for attribute in value.op.attributes().values():
            if isinstance(attribute, Block):
                verify(attribute)
        has_stored |= isinstance(value.op, ops.Store)
        defined.add(value)
    if not defined.issuperset(block.results):
        raise DimcError("a block returns a value that it does not define")


def _verify_type(value: Value, replay: Builder) -> None:
    try:
        inferred = replay.emit(value.op, *value.operands).type
    except ValueError:  # Each op unpacks its operands.
        raise DimcError(f"it does not take {len(value.operands)} operands") from None
    if inferred != value.type:
        raise DimcError(f"its result is {inferred}, not {value.type}")
