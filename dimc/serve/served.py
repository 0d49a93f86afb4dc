"""The artifacts that a server holds, their functions, and the names by which clients ask for them."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio

from dimc.errors import DeviceError
from dimc.format.manifest import Signature, main_function
from dimc.pipeline.processor import Processor
from dimc.runtime.batching.batcher import Batcher
from dimc.runtime.calls.result import Result
from dimc.runtime.generation.scheduler import Scheduler

_MOST_THREADS = 32


@dataclass
class Tally:
    count: int = 0
    nanoseconds: int = 0


@dataclass(eq=False)
class ServedFunction:
    """A function behind the server.

    It is called like its batcher, and counts its calls. A step function has a scheduler too.
    """

    batcher: Batcher
    scheduler: Scheduler | None = None
    successes: Tally = field(default_factory=Tally)
    failures: Tally = field(default_factory=Tally)
    last_request: float = 0
    device_fault: str | None = None
    # Each function has its own, so that requests which wait for it take no thread from another model.
    threads: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(_MOST_THREADS))

    @property
    def signature(self) -> Signature:
        return self.batcher._signature

    @property
    def calls(self) -> int:
        return self.batcher.calls + (self.scheduler.steps if self.scheduler else 0)

    @property
    def waiting(self) -> int:
        return self.batcher.waiting + (self.scheduler.waiting if self.scheduler else 0)

    @property
    def busy_seconds(self) -> float:
        """How long the present call has run."""
        return max(self.batcher._busy_seconds, self.scheduler._busy_seconds if self.scheduler else 0)

    def __call__(self, /, **inputs: Any) -> Result:
        with self.counting():
            return self.batcher(**inputs)

    async def call_async(self, /, **inputs: Any) -> Result:
        with self.counting():
            return await self.batcher.call_async(**inputs)

    @contextmanager
    def counting(self) -> Iterator[None]:
        self.last_request = time.time()
        start = time.perf_counter_ns()
        tally = self.failures
        try:
            yield
            tally = self.successes
            self.device_fault = None
        except DeviceError as error:
            self.device_fault = str(error)
            raise
        finally:
            tally.count += 1
            tally.nanoseconds += time.perf_counter_ns() - start


@dataclass(frozen=True)
class ServedArtifact:
    """An artifact behind the server. `processor` is there if it was compiled from a checkpoint."""

    name: str
    created: int
    functions: Mapping[str, ServedFunction]
    processor: Processor | None
    batch_tokens: int

    def why_not_ready(self, request_seconds: float) -> str | None:
        """Say why the artifact is not ready, if it is not.

        Its functions take turns on one device. A call without a loop cannot be stopped at its deadline.
        """
        for name, function in self.functions.items():
            if function.device_fault:
                return function.device_fault
            if function.busy_seconds > request_seconds + 1:
                return f"a call of {name} has outlasted its deadline"
        return None


class Catalog:
    """The server's functions by their names.

    A function goes by ARTIFACT.FUNCTION, by FUNCTION if no other artifact has one of that name, and by ARTIFACT if it
    is that artifact's main function.
    """

    def __init__(self, artifacts: Sequence[ServedArtifact]) -> None:
        self.artifacts = {each.name: each for each in artifacts}
        counts = Counter(name for each in artifacts for name in each.functions)
        self.listed: dict[str, ServedFunction] = {}
        self.owners: dict[ServedFunction, ServedArtifact] = {}
        aliases = {}
        for artifact in artifacts:
            for name, function in artifact.functions.items():
                full_name = f"{artifact.name}.{name}"
                self.listed[name if counts[name] == 1 else full_name] = function
                self.owners[function] = artifact
                aliases[full_name] = function
                if name == main_function([each.signature for each in artifact.functions.values()]):
                    aliases[artifact.name] = function
        self.by_any_name = aliases | self.listed
        # Each function's name in the metrics. Clients know all functions of a checkpoint as one model.
        self.labels = {
            function: owner.name if (owner := self.owners[function]).processor else name
            for name, function in self.listed.items()
        }
