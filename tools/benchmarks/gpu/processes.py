"""Keeps a failure from ending the run, since time on a GPU may be scarce."""

import multiprocessing
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from dimc import DimcError

T = TypeVar("T")


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    """Its memory is free afterwards, and a fault on the GPU spoils no later call."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def noting(failures: list[str], what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, DimcError):
            traceback.print_exc()
        print(f"FAILED {what}: {error}", flush=True)
        failures.append(what)
