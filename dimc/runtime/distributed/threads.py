"""All ranks of a mesh in this process, each on a thread of its own."""

import contextvars
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from dimc.errors import DeviceError, DimcError
from dimc.format.dtypes import Array
from dimc.format.mesh import Mesh
from dimc.support.cancellation import Turns
from dimc.support.collectives import Rank
from dimc.support.host import own_cores

T = TypeVar("T")
# By sender and receiver. A None says that the sender has failed.
_Boxes = dict[tuple[int, int], queue.SimpleQueue[Array | None]]
_MOST_RANKS = 256


class _Abandoned(DimcError):
    """Raised in a rank when another has failed, and has the error that names the cause."""


class _QueueTransport:
    def __init__(self, number: int, boxes: _Boxes, timeout: float) -> None:
        self.number = number
        self.boxes = boxes
        self.timeout = timeout

    def swap(self, peers: Sequence[int], outgoing: Sequence[Array], shapes: Sequence[Sequence[int]]) -> list[Array]:
        for peer, array in zip(peers, outgoing, strict=True):
            self.boxes[self.number, peer].put(array)
        return [*map(self._receive, peers)]

    def _receive(self, peer: int) -> Array:
        try:
            array = self.boxes[peer, self.number].get(timeout=self.timeout)
        except queue.Empty:
            raise DeviceError(f"rank {peer} has stalled: rank {self.number} waited {self.timeout:g} s for it") from None
        if array is None:
            raise _Abandoned(f"rank {peer} has failed")
        return array


class ThreadJob:
    """Runs all ranks of a mesh, each on its own thread."""

    def __init__(self, mesh: Mesh, timeout: float) -> None:
        if mesh.ranks > _MOST_RANKS:
            raise DimcError(f"a mesh of {mesh.ranks} ranks is too large for one process; run it under mpiexec")
        numbers = range(mesh.ranks)
        self._boxes: _Boxes = {(sender, receiver): queue.SimpleQueue() for sender in numbers for receiver in numbers}
        self.ranks = [Rank(mesh, number, _QueueTransport(number, self._boxes, timeout)) for number in numbers]
        self.cores_on_host: Sequence[frozenset[int]] = [own_cores()] * mesh.ranks
        self.first_on_host = 0
        self._threads = [ThreadPoolExecutor(1, f"dimc-rank-{number}") for number in numbers]
        self._lock = Turns()
        self._timeout = timeout
        self._stall: str | None = None

    def run(self, work: Callable[[Rank], T], summary: Callable[[], str] = str) -> list[T]:
        """Run the work, and return each rank's result. If one fails, the others stop at their next collective."""

        def guarded(rank: Rank) -> T:
            try:
                return work(rank)
            except BaseException:
                for peer in range(len(self.ranks)):
                    self._boxes[rank.number, peer].put(None)
                raise

        with self._lock:
            if self._stall:
                raise DeviceError(f"{self._stall}; load the model again")
            pairs = zip(self._threads, self.ranks, strict=True)
            # The caller's cancellations reach each rank.
            futures = [thread.submit(contextvars.copy_context().run, guarded, rank) for thread, rank in pairs]
            self._stall = "an earlier call was interrupted"
            done, _ = wait(futures, return_when=FIRST_EXCEPTION)
            if any(future.exception() for future in done):
                done, running = wait(futures, self._timeout)
                errors = [error for future in futures if future in done and (error := future.exception())]
                cause = min(errors, key=lambda error: isinstance(error, _Abandoned))
                self._stall = str(cause) if running else None
                self._boxes.update({} if running else {key: queue.SimpleQueue() for key in self._boxes})
                raise cause
            self._stall = None
            return [future.result() for future in futures]
