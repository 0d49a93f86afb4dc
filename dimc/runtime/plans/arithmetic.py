"""The integer instructions of the host's code. A register holds a number's bits, as an unsigned number."""

import operator
from collections.abc import Callable


def signed(number: int, bits: int) -> int:
    return number - (number >> bits - 1 << bits)


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _rounded_up(a: int, b: int) -> int:
    return -(-a // b)


_ORDERS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_UNSIGNED: dict[str, Callable[[int, int], int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "shrui": operator.rshift,
    "divui": operator.floordiv,
    "ceildivui": _rounded_up,
    "remui": operator.mod,
    "maxui": max,
    "minui": min,
    "align": lambda a, b: a + -a % b,
    "eq": operator.eq,
    "ne": operator.ne,
    **{f"u{name}": order for name, order in _ORDERS.items()},
}
_SIGNED: dict[str, Callable[[int, int], int]] = {
    "shrsi": operator.rshift,
    "divsi": _truncated,
    "ceildivsi": _rounded_up,
    "floordivsi": operator.floordiv,
    "remsi": lambda a, b: a - b * _truncated(a, b),
    "maxsi": max,
    "minsi": min,
    **{f"s{name}": order for name, order in _ORDERS.items()},
}


def computed(name: str, a: int, b: int, bits: int) -> int:
    """Compute an integer op, which wraps around."""
    exact = _UNSIGNED[name](a, b) if name in _UNSIGNED else _SIGNED[name](signed(a, bits), signed(b, bits))
    return exact % (1 << bits)
