"""A loaded artifact that runs on a mesh. It takes and returns whole arrays."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.format.manifest import Signature
from dimc.format.mesh import Mesh, put_shard, shard_of
from dimc.runtime.artifact import Opened, StrPath
from dimc.runtime.calls.device_pools import Pools, open_pools
from dimc.runtime.calls.inputs import Argument
from dimc.runtime.calls.result import Result
from dimc.runtime.calls.validation import unpadded
from dimc.runtime.devices.callbacks import Callbacks
from dimc.runtime.devices.device_array import DeviceArray
from dimc.runtime.distributed import mpi
from dimc.runtime.distributed.startup import RankSession, open_session
from dimc.runtime.distributed.threads import ThreadJob
from dimc.support.cancellation import shielded
from dimc.support.collectives import Rank
from dimc.support.host import cpu_quota, own_cores

T = TypeVar("T")


class Job(Protocol):
    """The ranks that this process runs."""

    @property
    def ranks(self) -> Sequence[Rank]: ...

    cores_on_host: Sequence[frozenset[int]]  # The cores of each rank on this host.
    first_on_host: int

    def run(self, work: Callable[[Rank], T], summary: Callable[[], str]) -> list[T]:
        """Run the work, and return each rank's result.

        Ranks in several processes first compare their summaries of the work.
        """


def share_of_cores(cores_on_host: Sequence[frozenset[int]]) -> int:
    """Return this rank's number of workers. Ranks that a launcher has bound to other cores take nothing from it."""
    own = own_cores()
    sharers = sum(bool(own & cores) for cores in cores_on_host)
    share = len(own) // max(sharers, 1)
    if quota := cpu_quota():
        share = min(share, quota // len(cores_on_host))
    return max(share, 1)


class ShardedSession:
    """Makes each call on all ranks of a mesh."""

    def __init__(
        self,
        opened: Opened,
        mesh: Mesh,
        device: str | None,
        threads: int | None,
        weights: StrPath | None,
        timeout: float,
    ) -> None:
        self._job: Job = mpi.MpiJob(mesh, timeout) if mpi.is_launched() else ThreadJob(mesh, timeout)
        self.parameters = opened.manifest.parameters
        self._mesh = mesh
        self._name = f"artifact {opened.crc32:08x}"
        self._ranks: dict[Rank, tuple[RankSession, Callbacks]] = {}
        threads = share_of_cores(self._job.cores_on_host) if threads is None else threads
        shards = opened.weights([rank.coordinates for rank in self._job.ranks], weights)
        for place, (rank, own) in enumerate(zip(self._job.ranks, shards, strict=True), self._job.first_on_host):
            self._ranks[rank] = open_session(opened, own, device, threads, rank, place)
        self._everywhere(lambda rank, session: None, lambda: "loading")

    def _everywhere(self, work: Callable[[Rank, RankSession], T], summary: Callable[[], str]) -> T:
        def on_rank(rank: Rank) -> T:
            session, imports = self._ranks[rank]
            with imports.unwrapping():
                return work(rank, session)

        self._ranks[self._job.ranks[0]][0].require_own_process()
        return self._job.run(on_rank, lambda: f"{summary()} in {self._name}")[0]

    def run(self, signature: Signature, arguments: Sequence[Argument]) -> Result:
        return self.call(signature, arguments, lambda _, own: own.run(signature, arguments))

    def call(
        self, signature: Signature, arguments: Sequence[Argument], work: Callable[[Rank, RankSession], Result]
    ) -> Result:
        """Do the work of a call with these arguments on every rank."""
        call = partial(self._everywhere, work, lambda: _summary(signature, arguments))
        return call() if self.can_stop(signature) else shielded(call)

    def pools(self, signature: Signature, most_timesteps: Mapping[int, int]) -> Pools:
        parts = {rank: open_pools(signature, session, most_timesteps) for rank, (session, _) in self._ranks.items()}
        return _MeshPools(signature, self, parts)

    @property
    def is_on_gpu(self) -> bool:
        return getattr(self._ranks[self._job.ranks[0]][0], "is_on_gpu", False)

    def can_stop(self, signature: Signature) -> bool:
        """Whether a call can be stopped.

        Ranks may stop at different steps. In several processes, or with state, they would then disagree.
        """
        session, _ = self._ranks[self._job.ranks[0]]
        return session.can_stop(signature) and isinstance(self._job, ThreadJob) and not signature.writes_state

    def read(self) -> dict[str, Array]:
        def assembled(rank: Rank, session: RankSession) -> dict[str, Array]:
            values = session.read()
            for info in (info for info in self.parameters if any(info.cuts)):
                group = rank.group(tuple(cut.axis for cut in info.cuts if cut))
                shards = rank.all_gather(group, values[info.name])
                values[info.name] = np.empty(info.shape, shards[0].dtype)
                for peer, shard in zip(group, shards, strict=True):
                    put_shard(values[info.name], shard, info.cuts, self._mesh.coordinates(peer))
            return values

        return self._everywhere(assembled, lambda: "saving state")

    def write(self, values: Mapping[str, Array]) -> None:
        def own_part(rank: Rank, session: RankSession) -> None:
            mutable = (info for info in self.parameters if info.mutable)
            session.write({info.name: shard_of(values[info.name], info.cuts, rank.coordinates) for info in mutable})

        self._everywhere(own_part, lambda: "restoring state")

    def traffic(self) -> dict[str, int]:
        kinds = sorted({kind for rank in self._ranks for kind in rank.traffic})
        return {kind: max(rank.traffic[kind] for rank in self._ranks) for kind in kinds}


class _MeshPools:
    """The caches' pools on a mesh. Each rank keeps its own part of each pool."""

    def __init__(self, signature: Signature, mesh: ShardedSession, parts: Mapping[Rank, Pools]) -> None:
        full = signature.with_pools
        self._without_pools = replace(full, inputs=full.inputs[: -len(signature.caches)])
        self._mesh = mesh
        self._parts = parts

    def fit(self, timesteps: Mapping[int, int], slots: int) -> None:
        for part in self._parts.values():
            part.fit(timesteps, slots)

    def call(self, before: Sequence[Argument], after: Sequence[Argument]) -> Result:
        return self._mesh.call(
            self._without_pools, [*before, *after], lambda rank, _: self._parts[rank].call(before, after)
        )


def _summary(signature: Signature, arguments: Sequence[Argument]) -> str:
    """A call's sizes and lengths, and a checksum of the other values that are on the host."""
    count = len(signature.inputs)
    crc32 = 0
    parts = []
    lengths = dict(zip(signature.input_lengths, map(np.asarray, arguments[count:]), strict=True))
    for position, (tensor, array) in enumerate(zip(signature.arguments, arguments, strict=True)):
        if isinstance(array, DeviceArray):
            parts.append(f"{tensor.name} of shape {array.shape}")
            continue
        values = unpadded(signature, lengths, array, tensor.dims)
        parts.append(
            f"{tensor.name} of shape {array.shape}" if position < count else f"{tensor.name}={values.tolist()}"
        )
        crc32 = zlib.crc32(values.tobytes(), crc32)
    return f"{signature.name}({', '.join(parts)}) with values {crc32:08x}"


def traffic(model: object) -> dict[str, int]:
    """The bytes that each kind of collective has moved so far, for the busiest of this process's ranks.

    They are counted as `dimc plan` counts them: what a rank puts into an all-reduce, and what it receives otherwise.
    """
    if not (state := getattr(model, "_dimc_state", None)):
        raise DimcError(f"expected what dimc.load returns, not {type(model).__name__}")
    return state.traffic() if isinstance(state, ShardedSession) else {}
