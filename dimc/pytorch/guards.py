"""Reads the conditions on sizes under which PyTorch traced a program. It stores them as Python expressions."""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import sympy
from torch.utils._sympy import functions

from dimc.errors import DimcError
from dimc.pytorch.sizes import Size

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.Div: functions.FloatTrueDiv,
    ast.FloorDiv: functions.FloorDiv,
    ast.Mod: functions.PythonMod,
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
    ast.And: sympy.And,
    ast.Or: sympy.Or,
}
_CALLS = {
    "max": functions.Max,
    "min": functions.Min,
    "math.trunc": functions.TruncToInt,
    "math.floor": functions.FloorToInt,
    "math.ceil": functions.CeilToInt,
    "torch.sym_float": functions.ToFloat,
}


def parsed_guard(text: str, shapes: Mapping[str, Sequence[Size]]) -> Size | None:
    """Parse a guard into a condition on sizes.

    Return None if it only says that some size is not 1, which PyTorch assumes of every dynamic size.
    """

    def parsed(node: ast.expr) -> Size:
        match node:
            case ast.Constant(int() | float() as number):
                return sympy.sympify(number)
            case ast.UnaryOp(ast.USub(), operand):
                return -parsed(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](parsed(left), parsed(right))
            case ast.Compare(_, [ast.NotEq()], [ast.Constant(1)]) | ast.Compare(ast.Constant(1), [ast.NotEq()]):
                return sympy.true
            case ast.Compare(_, [ast.GtE()], [ast.Constant(2)]) | ast.Compare(ast.Constant(2), [ast.LtE()], [_]):
                return sympy.true
            case ast.Compare(left, relations, others):
                sides = [*map(parsed, [left, *others])]
                return sympy.And(*(_OPERATORS[type(op)](*sides[at : at + 2]) for at, op in enumerate(relations)))
            case ast.BoolOp(joint, terms):
                return reduce(_OPERATORS[type(joint)], map(parsed, terms))
            case ast.Call(function, arguments) if ast.unparse(function) in _CALLS:
                return _CALLS[ast.unparse(function)](*map(parsed, arguments))
            case ast.Subscript(ast.Call(ast.Attribute(source, "size")), ast.Constant(int(axis))):
                keys = [str(each.value).lower() for each in ast.walk(source) if isinstance(each, ast.Constant)]
                if (name := "_".join(reversed(keys))) in shapes:
                    return shapes[name][axis]
        raise DimcError(f"the program was exported for {text}, which dimc cannot check")

    condition = parsed(ast.parse(text, mode="eval").body)
    return None if condition == sympy.true else condition
