"""Functions that run after a method of one object, and may change its result."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dimc.errors import DimcError
from dimc.frontend.core.overrides import original_class, overrides_of, set_override

__all__ = ["RemovableHandle", "setup_post_hook_on_method"]

Hook = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], Any]


@dataclass(frozen=True, eq=False)
class RemovableHandle:
    """Stands for one hook on one method."""

    holder: object
    method: str
    hook: Hook

    def remove(self) -> None:
        """Take the hook off again."""
        _install(self.holder, self.method, [each for each in _handles(self.holder, self.method) if each is not self])


def setup_post_hook_on_method(obj: object, attr: str, hook: Hook, *, prepend: bool = False) -> RemovableHandle:
    """Add a hook.

    After each call of the method, `hook(obj, args, kwargs, result)` gives a new result, or None to keep it.
    """
    if not any(callable(vars(cls).get(attr)) for cls in type(obj).__mro__):
        raise DimcError(f"{type(obj).__name__} has no method {attr}")
    handle = RemovableHandle(obj, attr, hook)
    earlier = _handles(obj, attr)
    _install(obj, attr, [handle, *earlier] if prepend else [*earlier, handle])
    return handle


def _handles(holder: object, name: str) -> Sequence[RemovableHandle]:
    return getattr(overrides_of(holder).get(name), "handles", ())


def _install(holder: object, name: str, handles: Sequence[RemovableHandle]) -> None:
    method = getattr(original_class(holder), name)

    @functools.wraps(method)
    def hooked(self: object, /, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        for handle in handles:
            changed = handle.hook(self, args, kwargs, result)
            result = result if changed is None else changed
        return result

    vars(hooked)["handles"] = handles
    set_override(holder, name, hooked if handles else None)
