"""One rank of a mesh in each process of an MPI job.

Every wait for a swap has a deadline; a rank that has ended waits for the others without one. A rank that fails or ends
sends every other one a notice with the reason and the number of swaps that the two have made. If those numbers all
agree, every rank refused the same call, and the job goes on. Otherwise it is broken, and is aborted when the first
process ends.
"""

import atexit
import importlib
import os
import subprocess
import sys
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.format.mesh import Mesh
from dimc.support.collectives import Rank
from dimc.support.forks import OwningProcess
from dimc.support.host import own_cores

T = TypeVar("T")
_DATA, _NOTICE = range(2)
_SUMMARY_BYTES = 256
_LONGEST_MESSAGE = 2**30
# Spinning answers soonest, but would starve a rank on the same core.
_SPIN_SECONDS = 0.02
_NAP_SECONDS = 0.0002
_WATCHDOG = """
import os, select, signal, sys
if not select.select([sys.stdin], [], [], float(sys.argv[1]))[0]:
    print(f"error: not all ranks called dimc.load within {sys.argv[1]} s", file=sys.stderr, flush=True)
    os.kill(int(sys.argv[2]), signal.SIGKILL)
"""


def _variable(*names: str) -> int | None:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), None)


def launched_rank() -> int | None:
    """Return this process's rank, if `mpiexec` or one of its kin started it."""
    return _variable("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")


def is_launched() -> bool:
    return launched_rank() is not None


@contextmanager
def _watched(timeout: float) -> Iterator[None]:
    """End the process if this block outlasts the timeout.

    MPI starts up by waiting for every process, and no thread of this one can run meanwhile.
    """
    command = [sys.executable, "-ISc", _WATCHDOG, f"{timeout:g}", str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        yield


class _Notice(NamedTuple):
    swaps: int
    reason: str
    is_last: bool


class _World:
    """This process's transport to the other ranks. All of its models share it, and take turns."""

    def __init__(self, timeout: float) -> None:
        with _watched(timeout):
            try:
                self.mpi: Any = importlib.import_module("mpi4py.MPI")
            except (ImportError, RuntimeError) as error:
                raise DimcError(f"running under mpiexec needs mpi4py: pip install 'dimc[mpi]' ({error})") from None
            self.comm = self.mpi.COMM_WORLD.Dup()
            self.cores_on_host = self.comm.Split_type(self.mpi.COMM_TYPE_SHARED).allgather(own_cores())
        self.number = self.comm.rank
        self.size = self.comm.size
        self.timeout = timeout
        self.others = [peer for peer in range(self.size) if peer != self.number]
        self.lock = threading.Lock()
        self.process = OwningProcess()
        self.broken: str | None = None
        self._swaps: Counter[int] = Counter()
        self._notices: dict[int, list[_Notice]] = {peer: [] for peer in self.others}
        self._unfinished: list[Any] = []  # MPI may still use their memory.
        atexit.register(self._leave)

    def swap(self, peers: Sequence[int], outgoing: Sequence[Array], shapes: Sequence[Sequence[int]]) -> list[Array]:
        """Send each peer an array, and receive one of the given shape from each."""
        incoming = [np.empty(shape, array.dtype) for array, shape in zip(outgoing, shapes, strict=True)]
        requests = {
            peer: [
                *(self.comm.Irecv(piece, peer, _DATA) for piece in _messages(theirs)),
                *(self.comm.Isend(piece, peer, _DATA) for piece in _messages(ours)),
            ]
            for peer, ours, theirs in zip(peers, outgoing, incoming, strict=True)
        }
        self._swaps.update(peers)
        self._unfinished.append(requests)
        try:
            self._wait(peers, lambda peer: self.mpi.Request.Testall(requests[peer]))
        except self.mpi.Exception as error:
            self._break(f"rank {self.number} lost its link to one of ranks {[*peers]}: {error}")
        self._unfinished.pop()
        return incoming

    def _wait(self, peers: Sequence[int], is_done: Callable[[int], bool]) -> None:
        start = time.monotonic()
        while peers := [peer for peer in peers if not is_done(peer)]:
            if (waited := time.monotonic() - start) < _SPIN_SECONDS:
                os.sched_yield()
                continue
            self._read_notices()
            for peer in peers:
                for notice in self._notices[peer]:
                    if notice.swaps < self._swaps[peer]:
                        self._break(notice.reason)
            if waited > self.timeout:
                self._break(f"rank {peers[0]} has stalled or died: rank {self.number} waited {self.timeout:g} s for it")
            time.sleep(_NAP_SECONDS)

    def _read_notices(self) -> None:
        status = self.mpi.Status()
        while self.comm.iprobe(tag=_NOTICE, status=status):
            self._notices[status.source].append(_Notice(*self.comm.recv(source=status.source, tag=_NOTICE)))

    def _notify(self, reason: str, is_last: bool) -> None:
        for peer in self.others:
            self._unfinished.append(self.comm.isend((self._swaps[peer], reason[:1000], is_last), peer, _NOTICE))

    def _break(self, reason: str) -> NoReturn:
        self.broken = reason
        self._notify(reason, is_last=True)
        raise DimcError(reason)

    def _has_notice(self, peer: int) -> bool:
        self._read_notices()
        return bool(self._notices[peer])

    def settle(self, error: BaseException) -> None:
        """After a failure, find out whether every rank failed at the same point."""
        if self.broken:
            return
        reason = f"rank {self.number} failed: {error if isinstance(error, DimcError) else repr(error)}"
        self._notify(reason, is_last=False)
        try:
            self._wait(self.others, self._has_notice)
        except DimcError:
            return
        notices = {peer: self._notices[peer][0] for peer in self.others}
        if any(notice.is_last or notice.swaps != self._swaps[peer] for peer, notice in notices.items()):
            self.broken = reason
            return
        for peer in self.others:
            self._notices[peer].pop(0)
        self._unfinished = [each for each in self._unfinished if isinstance(each, dict) or not each.Test()]

    def _leave(self) -> None:
        if not self.process.is_current or self.mpi.Is_finalized():
            return
        error = getattr(sys, "last_value", None)
        if not self.broken:
            self._notify(f"rank {self.number} " + (f"raised {error!r}" if error else "has ended"), is_last=True)
        if self.broken or error:
            time.sleep(0.5)  # So that the launcher passes on what the ranks have printed.
            self.mpi.COMM_WORLD.Abort(1)
        while not all(self._has_notice(peer) and self._notices[peer][-1].is_last for peer in self.others):
            time.sleep(0.01)


def _messages(array: Array) -> list[Array]:
    """The array's bytes, in pieces that MPI's 32-bit counts can describe."""
    contents = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return [contents[start : start + _LONGEST_MESSAGE] for start in range(0, contents.size, _LONGEST_MESSAGE)]


_worlds: list[_World] = []


class MpiJob:
    """Runs this process's one rank of a mesh."""

    def __init__(self, mesh: Mesh, timeout: float) -> None:
        _worlds[:] = _worlds or [_World(timeout)]
        self._world = _worlds[0]
        self._timeout = timeout
        if self._world.size != mesh.ranks:
            raise DimcError(
                f"the artifact's mesh {mesh} has {mesh.ranks} ranks, but this job has {self._world.size}; "
                f"start it with mpiexec -n {mesh.ranks}"
            )
        self.ranks = [Rank(mesh, self._world.number, self._world)]
        self.cores_on_host: Sequence[frozenset[int]] = self._world.cores_on_host
        self.first_on_host = _variable("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID") or 0

    def run(self, work: Callable[[Rank], T], summary: Callable[[], str]) -> list[T]:
        with self._world.lock:
            if self._world.broken:
                raise DimcError(f"the job is broken: {self._world.broken}")
            self._world.timeout = self._timeout
            try:
                self._agree(summary())
                return [work(self.ranks[0])]
            except BaseException as error:
                self._world.settle(error)
                raise

    def _agree(self, summary: str) -> None:
        text = summary.encode()
        if len(text) > _SUMMARY_BYTES:
            text = text[: _SUMMARY_BYTES - 12] + b"... %08x" % zlib.crc32(text)
        own = np.frombuffer(text.ljust(_SUMMARY_BYTES), np.uint8)
        all_gather = self.ranks[0].all_gather(range(self._world.size), own)
        first, *others = (each.tobytes().decode(errors="replace").rstrip() for each in all_gather)
        for peer, other in enumerate(others, 1):
            if other != first:
                raise DimcError(
                    f"the ranks disagree, but must all make the same call:\n  rank 0: {first}\n  rank {peer}: {other}"
                )
