"""Shows the progress of long work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

_QUIET_SECONDS = 2
_LEAST_BYTES = 2**28


def progress(total: float, unit: str, what: str | None = None) -> Any:
    """A bar that appears only on a terminal, and only once the work has taken a while."""
    from tqdm import tqdm  # Only here, since importing it takes longer than loading a small model.

    return tqdm(desc=what, total=total, unit=unit, delay=_QUIET_SECONDS, disable=None, leave=False, unit_scale=True)


@contextmanager
def counting_bytes(what: str, total: int) -> Iterator[Callable[[int], object]]:
    """Give a function that counts bytes as done. Few bytes get no bar, nor does a runtime installed without tqdm."""
    if total < _LEAST_BYTES or not find_spec("tqdm"):
        yield lambda _: None
        return
    with progress(total, "B", what) as bar:
        yield bar.update
