"""Cuts chains of ops that would need too many operands.

IREE fuses without counting operands, and a dispatch with too many of them compiles but does not load.
"""

from collections.abc import Iterator
from typing import Any

from iree.compiler import ir

from dimc.ir import mlir

_FUSING_DIALECTS = ("stablehlo.", "chlo.", "linalg.", "iree_linalg_ext.", "tensor.")
_CONSTANTS = ("stablehlo.constant", "arith.constant")


def limit_fusion(text: str, budget: int) -> str:
    """The module, with its chains of tensor ops cut wherever they would need more than `budget` tensors and sizes.

    An op whose own operands exceed the budget is left to run alone.
    """
    module = mlir.parse(text)
    for function in module.body.operations:
        if function.operation.name == "func.func":
            _limit_block(function.regions[0].blocks[0], budget)
    return mlir.text(module, locations=True)


def _limit_block(block: Any, budget: int) -> None:
    """Cut the chains of one block wherever their fusion would need more operands than the budget."""
    # For each tensor that may yet be fused into its users, what that would add to their dispatch.
    needs: dict[Any, set[Any]] = {}

    def needs_of(values: list[Any]) -> set[Any]:
        return {each for value in values for each in needs.get(value, {value})}

    for op in [each.operation for each in block.operations]:
        if op.name in _CONSTANTS:
            needs[op.result] = set()
        elif op.name.startswith("scf."):
            for inner in _blocks(op):
                _limit_block(inner, budget)
        elif op.name.startswith(_FUSING_DIALECTS) and all(map(_is_tensor, op.results)):
            inputs = [each for each in _inputs(op) if needs.get(each) and _is_worth_a_cut(each)]
            for costliest in sorted(dict.fromkeys(inputs), key=lambda each: -len(needs[each])):
                if len(needs_of([*_inputs(op)])) > budget:
                    _cut(costliest)
            for result in op.results:
                # A tensor with other users becomes a further result of the dispatch.
                shared = {result} if len([*result.uses]) > 1 else set()
                needs[result] = needs_of([*_inputs(op)]) | shared


def _blocks(op: Any) -> list[Any]:
    return [block for region in op.regions for block in region.blocks]


def _inputs(op: Any) -> Iterator[Any]:
    """Yield an op's operands, and the values around it that its regions read."""
    yield from op.operands
    for block in _blocks(op):
        own = set(block.arguments)
        for inner in block.operations:
            yield from (each for each in _inputs(inner) if each not in own)
            own.update(inner.results)


def _is_tensor(value: Any) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def _is_worth_a_cut(tensor: Any) -> bool:
    """Return whether fusion may be cut at this tensor.

    Shapes stay on the host, an empty tensor costs nothing, and one of bits cannot be stored on every target.
    """
    return str(tensor.type.element_type) not in ("index", "i1") and tensor.owner.operation.name != "tensor.empty"


def _cut(tensor: Any) -> None:
    """Keep a tensor from being fused into any of its users, as `TensorCode.unfused` does."""
    producer = tensor.owner.operation
    uses = [(use.owner, use.operand_number) for use in tensor.uses]
    with producer.context, producer.location, ir.InsertionPoint.after(producer):
        sizes = [_size(tensor, axis) for axis in range(tensor.type.rank) if tensor.type.is_dynamic_dim(axis)]
        clone = ir.Operation.create("flow.tensor.clone", [tensor.type], [tensor, *sizes])
    for user, position in uses:
        user.operands[position] = clone.result


def _size(tensor: Any, axis: int) -> Any:
    index = ir.IndexType.get()
    position = ir.Operation.create("arith.constant", [index], attributes={"value": ir.IntegerAttr.get(index, axis)})
    return ir.Operation.create("tensor.dim", [index], [tensor, position.result]).result
