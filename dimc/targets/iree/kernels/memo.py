"""Writes the code of a kernel once for all the layers that have the same one."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from functools import wraps
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from dimc.ir.graph import Block
from dimc.targets.common.emit.code import Code, Ssa
from dimc.targets.iree.kernels.frame import KernelCode


class _KernelPart(Protocol):
    @property
    def kernel(self) -> KernelCode: ...


P = ParamSpec("P")
PartT = TypeVar("PartT", bound=_KernelPart)


def memoized(write: Callable[Concatenate[PartT, P], None]) -> Callable[Concatenate[PartT, P], None]:
    """Decorate a method that writes kernel code, so that equal calls repeat the lines of the first.

    The method is a dataclass's. It may only add lines to its `kernel`, and read only its fields and its arguments.
    """

    @wraps(write)
    def write_or_repeat(part: PartT, /, *arguments: P.args, **keywords: P.kwargs) -> None:
        kernel = part.kernel
        fragments = kernel.low.module.fragments
        key = (write, kernel.name_count, _fingerprint([part, arguments, keywords]))
        if key in fragments:
            lines, kernel.name_count = fragments[key]
            kernel.lines += lines
            return
        start = len(kernel.lines)
        sizes = kernel.host_sizes
        write(part, *arguments, **keywords)
        assert kernel.host_sizes == sizes, "a repeat would not get the sizes that this took from the host"
        fragments[key] = (kernel.lines[start:], kernel.name_count)

    return write_or_repeat


def _fingerprint(thing: object) -> Hashable:
    """Return a key that is equal for things that give the same text."""
    match thing:
        case Code():
            return None
        case Ssa():
            return thing.name, thing.type
        case Block():
            return _structure(thing)
        case float():
            return thing.hex()
        case Mapping():
            return _fingerprint([*thing.items()])
        case list() | tuple():
            return tuple(map(_fingerprint, thing))
    if dataclasses.is_dataclass(thing):
        fields = [getattr(thing, field.name) for field in dataclasses.fields(thing)]
        return _fingerprint([id(type(thing)), fields])
    return thing


def _structure(block: Block) -> Hashable:
    number = block.position.__getitem__
    steps = [(each.op, [*map(number, each.operands)], each.type) for each in (*block.arguments, *block.values)]
    return _fingerprint([steps, [*map(number, block.results)]])
