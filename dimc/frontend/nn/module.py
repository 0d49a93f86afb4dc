"""Modules and their containers."""

from __future__ import annotations

import inspect
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, Self

from dimc.errors import DimcError
from dimc.format.dtypes import FLOATS
from dimc.frontend.control.nested import flatten
from dimc.frontend.core.dims import Dim
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.hooks import Hook, RemovableHandle, setup_post_hook_on_method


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

    @property
    def has_parameters(self) -> bool:
        return any(True for _ in self.parameters())

    def named_modules(
        self, *, recurse: bool = True, include_self: bool = True, prefix: str = ""
    ) -> Iterator[tuple[str, Module]]:
        """Each module below this one once, under its shortest attribute path after `prefix`."""
        if include_self:
            yield prefix, self
        seen = {id(self)}
        start = f"{prefix.removesuffix('.')}." if prefix else ""
        for path, member in _paths(self, recurse):
            if isinstance(member, Module) and id(member) not in seen:
                seen.add(id(member))
                yield start + path, member

    def modules(self, *, recurse: bool = True, include_self: bool = True) -> Iterator[Module]:
        """Return this module and each below it once."""
        return (module for _, module in self.named_modules(recurse=recurse, include_self=include_self))

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules right below this one, with their names."""
        return self.named_modules(recurse=False, include_self=False)

    def children(self) -> Iterator[Module]:
        """The modules right below this one."""
        return self.modules(recurse=False, include_self=False)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on each module once, and on those below before those above."""
        for module in reversed(list(self.modules())):
            fn(module)
        return self

    def get_deep(self, target: str) -> Any:
        """The member at an attribute path such as "layers.0.ff"."""
        member: Any = self
        for key in target.split(".") if target else ():
            members = {} if isinstance(member, Module) else {str(name): each for name, each in _members(member)}
            member = members[key] if key in members else getattr(member, key)
        return member

    def set_deep(self, target: str, value: Any) -> None:
        """Set the attribute at such a path."""
        path, _, name = target.rpartition(".")
        setattr(self.get_deep(path), name, value)

    def get_default_name(self) -> str:
        """The class's name in snake case."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(self).__name__).lstrip("_").lower()

    def default_initial_state(self, *, batch_dims: Sequence[Dim]) -> State | None:
        """The initial states of the modules right below this one by their names, or None if none has a state."""
        states = {name: child.default_initial_state(batch_dims=batch_dims) for name, child in self.named_children()}
        return State({name: state for name, state in states.items() if state}) or None

    def to(self, *, device: str | None = None, dtype: str | None = None) -> None:
        """Give each parameter of floats another dtype, before any export uses it."""
        for parameter in self.parameters():
            parameter.to(dtype=dtype if parameter.dtype in FLOATS else None)

    def register_forward_hook(self, hook: Hook, *, prepend: bool = False) -> RemovableHandle:
        """Add a hook. After each call, `hook(module, args, kwargs, result)` gives a new result, or None to keep it."""
        return setup_post_hook_on_method(self, "__call__", hook, prepend=prepend)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class Functional(Module):
    """A module around a plain function. `attribs` become its attributes, such as parameters that the function uses."""

    def __init__(self, func: Callable[..., Any], *, attribs: Mapping[str, Any] | None = None) -> None:
        self.func = func
        vars(self).update(attribs or {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)


def parameter_paths(model: object, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
    """Every attribute path from `model` to a parameter, shortest first. A tied parameter has several."""
    return ((path, member) for path, member in _paths(model, recurse) if isinstance(member, Parameter))


def modules_in(model: object) -> Iterator[Module]:
    """Each module that is `model` or that it holds, however deeply."""
    return (member for _, member in _paths([model], True) if isinstance(member, Module))


def _paths(model: object, recurse: bool) -> Iterator[tuple[str, object]]:
    queue: deque[tuple[str, object, tuple[int, ...]]] = deque([("", model, ())])
    while queue:
        prefix, holder, ancestors = queue.popleft()
        ancestors = (*ancestors, id(holder))
        for key, member in _members(holder):
            yield f"{prefix}{key}", member
            if id(member) not in ancestors and (recurse or not isinstance(member, Module)):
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
        self._check(module)
        self._keys.append(key)
        setattr(self, key, module)

    def _check(self, member: Any) -> None:
        if not isinstance(member, Module) and not callable(member):
            raise DimcError(f"{type(self).__name__} holds modules and functions, not {type(member).__name__}")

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


class ParameterList(ModuleList):
    """Parameters, named by their position, or by their keys if given as one dict."""

    def __init__(self, *parameters: Any) -> None:
        is_list = len(parameters) == 1 and isinstance(parameters[0], ParameterList)
        is_single = len(parameters) == 1 and isinstance(parameters[0], Parameter)
        super().__init__(*[dict(parameters[0].items())] if is_list else [parameters] if is_single else parameters)

    def _check(self, member: Any) -> None:
        if not isinstance(member, Parameter):
            raise DimcError(f"ParameterList holds parameters, not {type(member).__name__}")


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


def sequential(source: Any, *modules: Any) -> Any:
    """`source` after each of the modules and functions in turn."""
    return Sequential(*modules)(source)


def _keywords_of(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    if isinstance(function, Sequential):
        return {key: value for member in function for key, value in _keywords_of(member, offered).items()}
    parameters = inspect.signature(function.func if isinstance(function, Functional) else function).parameters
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

    def flatten_tensors(self) -> list[Tensor]:
        """Each tensor in this state once."""
        return self.cls_flatten_tensors(self)

    @classmethod
    def cls_flatten_tensors(cls, obj: Any) -> list[Tensor]:
        """Each tensor in any nested state once."""
        return [*{id(leaf): leaf for leaf in flatten(obj).values() if isinstance(leaf, Tensor)}.values()]
