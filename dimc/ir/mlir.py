"""Writes blocks into an MLIR module and reads them back.

The bindings cannot register a dialect from Python, so `dim` is unregistered and `verify` checks it. Erasing an op
that has uses crashes them, and so does inferring result types: modules are only ever built, with explicit types.
"""

import dataclasses
import functools
import re
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects._ods_common import _cext

from dimc.errors import DimcError, suggest
from dimc.ir import ops  # noqa: F401 (defining the ops registers them)
from dimc.ir.dims import DimExpr, Origin, with_origin
from dimc.ir.graph import OPS, Argument, Block, Location, Op, Value
from dimc.ir.syntax import DTYPE_OF_ELEMENT, DimParser, DimPrinter
from dimc.ir.types import NOTHING, Literal, TensorType

_cext.globals.append_dialect_search_prefix("dimc.ir._dialects")

MlirModule = Any

_DECLARED = {"symbol", "name", "size", "over", "max", "origin"}


def _new_context() -> Any:
    context = ir.Context()
    context.allow_unregistered_dialects = True
    context.enable_multithreading(False)
    return context


def parse(text: str) -> MlirModule:
    try:
        return ir.Module.parse(text, _new_context())
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        line = re.search(r":(\d+):\d+", str(first.location))
        raise DimcError(f"invalid MLIR{f' in line {line[1]}' if line else ''}: {first.message}") from None


def text(module: MlirModule, *, locations: bool) -> str:
    return str(module.operation.get_asm(enable_debug_info=locations, use_local_scope=True)).rstrip() + "\n"


def write(functions: Mapping[str, Block]) -> MlirModule:
    with _new_context(), ir.Location.unknown():
        module = ir.Module.create()
        writer = _ModuleWriter()
        with ir.InsertionPoint(module.body):
            for name, body in functions.items():
                function = ir.Operation.create("dim.func", attributes={"name": ir.StringAttr.get(name)}, regions=1)
                writer.region(function.regions[0], body)
        with ir.InsertionPoint.at_block_begin(module.body):
            writer.declare_dims()
        return module


def read(module: MlirModule) -> dict[str, Block]:
    reader = _ModuleReader()
    functions = {}
    for op in module.body.operations:
        attributes = reader.attributes(op)
        match op.operation.name, attributes:
            case "dim.declare", {"symbol": str(symbol)} if set(attributes) <= _DECLARED:
                reader.syntax.declare(symbol, _declared_dim(attributes))
            case "dim.func", {"name": str(name)} if len(op.regions) == 1 and name not in functions:
                functions[name] = reader.region(op.regions[0])
            case other, _:
                raise DimcError(f"expected a dim.declare with a symbol or a dim.func with a new name, not this {other}")
    return functions


def _declared_dim(attributes: Mapping[str, Any]) -> DimExpr:
    name = attributes.get("name", attributes["symbol"])
    dim = DimExpr(attributes.get("size"), name=name, over=attributes.get("over", ()), max=attributes.get("max"))
    match attributes.get("origin"):
        case None:
            return dim
        case (str(kind), str(original)):
            return with_origin(dim, Origin(kind, original))
    raise DimcError(f"the origin of dim {name} is its kind and the name of the original")


class _ModuleWriter:
    """Turns blocks into MLIR operations."""

    def __init__(self) -> None:
        self.syntax = DimPrinter()
        self._written: dict[Value, Any] = {}
        self.type = functools.cache(lambda type: ir.Type.parse(self.syntax.type(type)))
        self._dim = functools.cache(lambda dim: ir.Attribute.parse(f"#dim.of<{self.syntax.dim(dim)}>"))
        self._location = functools.cache(lambda at: ir.Location.file(*at, 0) if at else ir.Location.unknown())

    def declare_dims(self) -> None:
        for root, symbol in self.syntax.symbols.items():
            name = root.name if root.name != symbol else None
            fields: dict[str, object] = {
                "symbol": symbol,
                "name": name,
                "size": root.size,
                "over": root.over or None,
                "max": root.max,
            }
            fields["origin"] = dataclasses.astuple(root.origin) if root.origin else None
            attributes = {key: self.attribute(value) for key, value in fields.items() if value is not None}
            ir.Operation.create("dim.declare", attributes=attributes)

    def region(self, region: Any, block: Block) -> None:
        types = [self.type(argument.type) for argument in block.arguments]
        target = region.blocks.append(*types, arg_locs=[self._location(each.location) for each in block.arguments])
        written = self._written
        written.update(zip(block.arguments, target.arguments, strict=True))
        with ir.InsertionPoint(target):
            for value in block.values:
                written[value] = self.op(value, [written[operand] for operand in value.operands])
            ir.Operation.create("dim.return", operands=[written[result] for result in block.results])

    def op(self, value: Value, operands: Sequence[Any]) -> Any:
        fields = value.op.attributes()
        blocks = [field for field in fields.values() if isinstance(field, Block)]
        op = ir.Operation.create(
            f"dim.{value.op.mnemonic}",
            results=[] if value.type == NOTHING else [self.type(value.type)],
            operands=operands,
            attributes={name: self.attribute(field) for name, field in fields.items() if not isinstance(field, Block)},
            regions=len(blocks),
            loc=self._location(value.location),
        )
        for region, block in zip(op.regions, blocks, strict=True):
            self.region(region, block)
        return None if value.type == NOTHING else op.result

    def attribute(self, value: object) -> Any:
        """Convert a field of an op to an MLIR attribute."""
        match value:
            case bool():
                return ir.BoolAttr.get(value)
            case int():
                return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
            case float():
                return ir.FloatAttr.get(ir.F64Type.get(), value)
            case str():
                return ir.StringAttr.get(value)
            case tuple():
                return ir.ArrayAttr.get([self.attribute(item) for item in value])
            case DimExpr():
                return self._dim(value)
            case Literal(dtype="bfloat16"):  # The buffer protocol has no bfloat16, so its bits travel unsigned.
                return ir.DenseElementsAttr.get(value.array.view(np.uint16).copy(), signless=False)
            case Literal():
                return ir.DenseElementsAttr.get(value.array.copy())
        raise TypeError(f"no MLIR attribute holds {value!r}")


class _ModuleReader:
    """Turns MLIR operations back into blocks."""

    def __init__(self) -> None:
        self.syntax = DimParser()
        self._types: dict[Any, TensorType] = {}
        self._values: dict[Any, Value] = {}
        # MLIR keeps one of each attribute, and most come again in every layer.
        self.attribute = functools.cache(self._attribute)

    def type(self, type: Any) -> TensorType:
        if type not in self._types:
            self._types[type] = self.syntax.type(str(type))
        return self._types[type]

    def region(self, region: Any) -> Block:
        """Read an MLIR region as a block."""
        body = list(region.blocks[0].operations) if len(region.blocks) == 1 else []
        if not body or body[-1].operation.name != "dim.return":
            raise DimcError("a region is one block that ends in dim.return")
        arguments = region.blocks[0].arguments
        known = self._values
        known |= {each: Value(Argument(), (), self.type(each.type), _location(each.location)) for each in arguments}

        def operands(op: Any) -> tuple[Value, ...]:
            try:
                return tuple(known[operand] for operand in op.operands)
            except KeyError:
                raise DimcError(
                    f"an operand of {op.operation.name} is used before its definition, or outside its region"
                ) from None

        values = []
        for op in body[:-1]:
            type = self.type(op.results[0].type) if op.results else NOTHING
            values.append(Value(self.op(op), operands(op), type, _location(op.location)))
            known.update(zip(op.results, values[-1:], strict=False))
        return Block(tuple(known[argument] for argument in arguments), tuple(values), operands(body[-1]))

    def op(self, op: Any) -> Op:
        dialect, _, name = op.operation.name.partition(".")
        if dialect != "dim" or name not in OPS:
            raise DimcError(f"there is no op {op.operation.name} in the dim dialect{suggest(name, OPS)}")
        fields = dataclasses.fields(OPS[name])
        expected = _field_types(name)
        regions = [field.name for field in fields if expected[field.name] is Block]
        given = self.attributes(op) | dict(zip(regions, map(self.region, op.regions), strict=False))
        required = {field.name for field in fields if field.default is dataclasses.MISSING}
        if required - set(given) or any(expected.get(key) is not type(value) for key, value in given.items()):
            takes = ", ".join(f"{key}: {kind.__name__}" for key, kind in expected.items())
            raise DimcError(f"dim.{name} takes ({takes})")
        return OPS[name](**given)

    def attributes(self, op: Any) -> dict[str, Any]:
        return {name: self.attribute(op.attributes[name]) for name in op.attributes}

    def _attribute(self, attribute: Any) -> object:
        if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr):
            return attribute.value
        if isinstance(attribute, ir.ArrayAttr):
            return tuple(map(self.attribute, attribute))
        if isinstance(attribute, ir.DenseElementsAttr):
            dtype = (DTYPE_OF_ELEMENT | {"ui16": "bfloat16"}).get(str(attribute.type.element_type))
            if dtype:
                return Literal(dtype, tuple(attribute.type.shape), np.array(attribute).tobytes())
        elif (spelled := str(attribute)).startswith("#dim.of<"):
            return self.syntax.dim(spelled.removeprefix("#dim.of<").removesuffix(">"))
        raise DimcError(f"{attribute} is not an attribute of the dim dialect")


@functools.cache
def _field_types(mnemonic: str) -> dict[str, type]:
    """The class of each attribute as it is read back. The frontend's dims come back as plain ones."""
    kind = OPS[mnemonic]
    hints = typing.get_type_hints(kind)
    types = {
        field.name: typing.get_origin(hints[field.name]) or hints[field.name] for field in dataclasses.fields(kind)
    }
    return {name: DimExpr if issubclass(each, DimExpr) else each for name, each in types.items()}


def _location(location: Any) -> Location | None:
    return Location(location.filename, location.start_line) if isinstance(location, ir.FileLineColLoc) else None
