"""Modules and their containers."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from typing import Any, Self

from dimc.errors import DimcError
from dimc.frontend.core.parameter import Parameter


class Module:
    """Holds parameters and other modules as attributes, also inside lists, tuples and dicts."""

    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, under its shortest attribute path."""
        seen = set()
        for name, parameter in parameter_paths(self, recurse=recurse):
            if parameter not in seen:
                seen.add(parameter)
                yield name, parameter

    def parameters(self, *, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


def parameter_paths(model: object, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
    """Every attribute path from `model` to a parameter, shortest first. A tied parameter has several."""
    queue: deque[tuple[str, object, tuple[int, ...]]] = deque([("", model, ())])
    while queue:
        prefix, holder, ancestors = queue.popleft()
        ancestors = (*ancestors, id(holder))
        for key, member in _members(holder):
            if isinstance(member, Parameter):
                yield f"{prefix}{key}", member
            elif id(member) not in ancestors and (recurse or not isinstance(member, Module)):
                queue.append((f"{prefix}{key}.", member, ancestors))


def _members(holder: object) -> Iterable[tuple[object, object]]:
    if isinstance(holder, Module):
        return vars(holder).items()
    if isinstance(holder, Mapping):
        return holder.items()
    return enumerate(holder) if isinstance(holder, list | tuple) else ()


class ModuleList(Module):
    """Modules and plain functions, named by their position, or by their keys if given as one dict."""

    def __init__(self, *modules: Any) -> None:
        self._keys: list[str] = []
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for key, module in modules[0].items():
                self._add(str(key), module)
        elif len(modules) == 1 and isinstance(modules[0], Iterable):
            self.extend(modules[0])
        else:
            self.extend(modules)

    def _add(self, key: str, module: Any) -> None:
        if not isinstance(module, Module) and not callable(module):
            raise DimcError(f"{type(self).__name__} holds modules and functions, not {type(module).__name__}")
        self._keys.append(key)
        setattr(self, key, module)

    def append(self, module: Any) -> Self:
        """Add a member under the next free number."""
        # A slice keeps its members' names, so the next position's may be taken.
        self._add(next(key for key in map(str, count(len(self))) if key not in self._keys), module)
        return self

    def extend(self, modules: Iterable[Any]) -> Self:
        """`append` each of them."""
        for module in modules:
            self.append(module)
        return self

    def items(self) -> list[tuple[str, Any]]:
        """Each member with its name."""
        return [(key, getattr(self, key)) for key in self._keys]

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        return (module for _, module in self.items())

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(dict(self.items()[index]))
        return getattr(self, index if isinstance(index, str) else self._keys[index])

    def __setitem__(self, index: int | str, module: Any) -> None:
        key = index if isinstance(index, str) else self._keys[index]
        if key in self._keys:
            setattr(self, key, module)
        else:
            self._add(key, module)


class Sequential(ModuleList):
    """Calls its members in turn. Each gets those of the keyword arguments that it takes."""

    def __call__(self, inp: Any, *, collected_outputs: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        taken = [_keywords_of(module, kwargs) for module in self]
        if taken and (unused := set(kwargs).difference(*taken)):
            raise DimcError(f"no member of this Sequential takes {', '.join(sorted(unused))}=")
        for (name, module), keywords in zip(self.items(), taken, strict=True):
            inp = module(inp, **keywords)
            if collected_outputs is not None:
                collected_outputs[name] = inp
        return inp


def _keywords_of(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    if isinstance(function, Sequential):
        return {key: value for member in function for key, value in _keywords_of(member, offered).items()}
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in offered.items() if takes_any or key in parameters}


class State(dict[str, Any]):
    """A dict whose entries are also attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value
