"""Other spellings of functions and keywords."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import dimc.frontend as rf

if TYPE_CHECKING:
    from dimc.frontend.core.tensor import Tensor

P = ParamSpec("P")
T = TypeVar("T")


def also_named(**aliases: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Lets a function take each of these keywords for the one that it names."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def renaming(*args: Any, **kwargs: Any) -> T:
            return function(*args, **{aliases.get(key, key): value for key, value in kwargs.items()})

        return renaming

    return decorate


def fill(**options: Any) -> Tensor:
    """`full`."""
    return rf.full(**options)


def opt_logical_and(a: Tensor | bool, b: Tensor | bool) -> Tensor | bool:
    """`a & b`, which is a Python bool if one operand settles it."""
    if a is False or b is False:
        return False
    return b if a is True else a if b is True else a & b


def opt_logical_or(a: Tensor | bool, b: Tensor | bool) -> Tensor | bool:
    """`a | b`, which is a Python bool if one operand settles it."""
    if a is True or b is True:
        return True
    return b if a is False else a if b is False else a | b
