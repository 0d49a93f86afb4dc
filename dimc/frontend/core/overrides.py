"""Gives one object a method or a property of its own. Python looks those up on the class, so it gets a subclass."""

from typing import Any


def overrides_of(holder: object) -> dict[str, Any]:
    return dict(vars(type(holder)).get("_overrides", {}))


def original_class(holder: object) -> type:
    return type(holder).__bases__[0] if overrides_of(holder) else type(holder)


def set_override(holder: object, name: str, member: Any) -> None:
    """Replace a member of one object, or with None restore it.

    Copies of the object share its class, so a class never changes once it is made.
    """
    members = overrides_of(holder) | {name: member}
    members = {key: each for key, each in members.items() if each is not None}
    base = original_class(holder)
    holder.__class__ = type(base.__name__, (base,), {**members, "_overrides": members}) if members else base
