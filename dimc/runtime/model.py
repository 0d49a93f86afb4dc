"""A loaded artifact."""

import math
from collections.abc import Iterator, Sequence

from dimc.errors import DimcError, suggest
from dimc.format.manifest import SAMPLER_SUFFIX, Signature, public_functions
from dimc.runtime.artifact import Opened, StrPath, open_artifact
from dimc.runtime.distributed.mpi import is_launched
from dimc.runtime.distributed.sharded import ShardedSession
from dimc.runtime.distributed.startup import open_session
from dimc.runtime.function import Function, Runner
from dimc.runtime.generation.greedy import GreedyRunner
from dimc.support.extras import require_extra

TIMEOUT = 60.0


class _UnknownFunction(DimcError, AttributeError):
    """A function that the model lacks. It is also an AttributeError, so that `hasattr` works."""


class Functions:
    """Functions as attributes, or by `model[name]`. There are no other attributes, so no name is taken."""

    __slots__ = ("__dict__", "__weakref__", "_dimc_state")

    def __init__(self, signatures: Sequence[Signature], runner: Runner) -> None:
        self._dimc_state = runner
        functions = {each.name: Function(each, runner) for each in signatures}
        for name, function in functions.items():
            function._sampler = functions.get(name + SAMPLER_SUFFIX)
        for function in [*functions.values()]:
            if greedy := function._signature.greedy_signature:
                functions[greedy.name] = Function(greedy, GreedyRunner(function))
        vars(self).update({each.name: functions[each.name] for each in public_functions(signatures)})

    def __getattr__(self, name: str) -> Function:
        raise _UnknownFunction(f"the model has no function {name!r}{suggest(name, self)}; it has {', '.join(self)}")

    def __getitem__(self, name: str) -> Function:
        return vars(self).get(name) or self.__getattr__(name)

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __repr__(self) -> str:
        return f"<model with {', '.join(self)}>"


class Model(Functions):
    """What `dimc.load` returns. Calls from several threads take turns."""


def load(
    path: StrPath,
    *,
    device: str | None = None,
    threads: int | None = None,
    weights: StrPath | None = None,
    timeout: float = TIMEOUT,
) -> Model:
    """Load an artifact that dimc built, whatever its file is called.

    `device` is the artifact's target, optionally with a number ("cuda:1"). `threads` is the number of CPU workers for
    each rank; by default the ranks share out the cores. `weights` is the `.irpa` of a build with external weights, if
    that does not lie beside it. A rank that has waited `timeout` seconds for another ends the job. XLA has threads and
    timeouts of its own, so those two have no effect on an xla build.
    """
    return load_opened(open_artifact(path), device, threads, weights, timeout)


def load_opened(
    opened: Opened, device: str | None, threads: int | None, weights: StrPath | None, timeout: float
) -> Model:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise DimcError(f"timeout is a positive number of seconds, not {timeout!r}")
    manifest = opened.manifest
    if opened.trailer.portable:
        return Model(manifest.functions, _open_on_xla(opened, device, weights))
    if manifest.mesh:
        return Model(manifest.functions, ShardedSession(opened, manifest.mesh, device, threads, weights, timeout))
    (own,) = opened.weights([()], weights)
    return Model(manifest.functions, open_session(opened, own, device, threads)[0])


def _open_on_xla(opened: Opened, device: str | None, weights: StrPath | None) -> Runner:
    if opened.manifest.mesh and is_launched():
        raise DimcError("an xla artifact runs its whole mesh in one process; start it without mpirun")
    require_extra("xla", "jax")
    # Imported here, so that no other artifact loads JAX.
    from dimc.runtime.xla.session import XlaSession

    return XlaSession(opened, device, weights)
