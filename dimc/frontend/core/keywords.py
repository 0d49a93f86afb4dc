"""Other names for a function's keywords."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def also_named(**aliases: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Let a function take each of these keywords for the one that it names."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def renaming(*args: Any, **kwargs: Any) -> T:
            return function(*args, **{aliases.get(key, key): value for key, value in kwargs.items()})

        return renaming

    return decorate
