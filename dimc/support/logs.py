"""Logs the compiler's stages, at level INFO under the logger `dimc`."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def logged(log: logging.Logger, stage: str) -> Iterator[None]:
    log.debug("%s begins", stage)
    start = time.perf_counter()
    yield
    log.info("%s took %.2f s", stage, time.perf_counter() - start)
