"""How dims and types are spelled in MLIR. Opaque types compare as text, so only this module writes that text."""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dimc.errors import DimcError
from dimc.ir.dims import DimExpr, Root, constant_dim
from dimc.ir.types import MLIR_ELEMENTS, TUPLE, TensorType

_OPERATORS: dict[type[ast.operator], Callable[[DimExpr, DimExpr], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}
_TUPLE = "!dim.tuple"
DTYPE_OF_ELEMENT = {element: dtype for dtype, element in MLIR_ELEMENTS.items()}


class DimPrinter:
    """Gives each root a symbol of its own when it first appears."""

    def __init__(self) -> None:
        self.symbols: dict[Root, str] = {}
        self._taken: set[str] = set()

    def dim(self, dim: DimExpr) -> str:
        # "//" would begin a comment.
        return dim.render(lambda root: f"@{self._symbol(root)}").replace("//", "/")

    def type(self, type: TensorType) -> str:
        if type == TUPLE:
            return _TUPLE
        return f"!dim.tensor<[{', '.join(map(self.dim, type.dims))}], {MLIR_ELEMENTS[type.dtype]}>"

    def _symbol(self, root: Root) -> str:
        if root not in self.symbols:
            for outer in root.over:
                self.dim(outer)
            stem = re.sub(r"\W|^(?=\d)", "_", root.name, flags=re.ASCII)
            symbol = stem
            count = 0
            while symbol in self._taken:
                count += 1
                symbol = f"{stem}_{count}"
            self._taken.add(symbol)
            self.symbols[root] = symbol
        return self.symbols[root]


class DimParser:
    """The inverse of `DimPrinter`, over the dims declared so far."""

    def __init__(self) -> None:
        self._dims: dict[str, DimExpr] = {}

    def declare(self, symbol: str, dim: DimExpr) -> None:
        if f"@{symbol}" in self._dims:
            raise DimcError(f"dim @{symbol} is declared twice")
        self._dims[f"@{symbol}"] = dim

    def dim(self, text: str) -> DimExpr:
        text = text.strip()
        if text not in self._dims:
            try:
                self._dims[text] = self._run(ast.parse(text.replace("@", "_")).body)
            except SyntaxError:
                raise DimcError(f"{text!r} is not a dim") from None
        return self._dims[text]

    def type(self, text: str) -> TensorType:
        if text == _TUPLE:
            return TUPLE
        match = re.fullmatch(r"!dim\.tensor<\s*\[(.*)\]\s*,\s*(\w+)\s*>", text, re.DOTALL)
        if not match or match[2] not in DTYPE_OF_ELEMENT:
            raise DimcError(f"{text} is not a type like !dim.tensor<[@batch, @feat], f32>")
        dims = tuple(self.dim(dim) for dim in match[1].split(",") if dim.strip())
        return TensorType(dims, DTYPE_OF_ELEMENT[match[2]])

    def _run(self, statements: Sequence[ast.stmt]) -> DimExpr:
        assigned: dict[str, DimExpr] = {}
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name(id=name)], node):
                    assigned[name] = self._evaluate(node, assigned)
                case ast.Expr(node) if statement is statements[-1]:
                    return self._evaluate(node, assigned)
                case _:
                    break
        raise SyntaxError

    def _evaluate(self, node: ast.expr, assigned: Mapping[str, DimExpr]) -> DimExpr:
        match node:
            case ast.Name(id=name) if name in assigned:
                return assigned[name]
            case ast.Name(id=name):
                if (symbol := f"@{name[1:]}") not in self._dims:
                    raise DimcError(f"dim {symbol} is not declared")
                return self._dims[symbol]
            case ast.Constant(value=int(size)):
                return constant_dim(size)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                result: DimExpr = _OPERATORS[type(op)](self._evaluate(left, assigned), self._evaluate(right, assigned))
                return result
        raise SyntaxError
