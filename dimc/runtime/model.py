"""A loaded artifact."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

from dimc.errors import DimcError, suggest
from dimc.format.manifest import Signature
from dimc.runtime.artifact import Opened, StrPath, open_artifact
from dimc.runtime.caches.pools import run_from_start
from dimc.runtime.calls.inputs import Argument, prepare_arguments
from dimc.runtime.calls.packed import repays_packing, with_packed_inputs
from dimc.runtime.calls.result import Result
from dimc.runtime.calls.state import Stateful
from dimc.runtime.calls.validation import check_values
from dimc.runtime.distributed.mpi import is_launched
from dimc.runtime.distributed.sharded import ShardedSession
from dimc.runtime.distributed.startup import open_session
from dimc.support.cancellation import CancelledError, interruptible, raise_if_cancelled
from dimc.support.extras import require_extra

TIMEOUT = 60.0


class Runner(Stateful, Protocol):
    def run(self, signature: Signature, arguments: Sequence[Argument]) -> Result: ...

    def can_stop(self, signature: Signature) -> bool:
        """Whether the function has loops that read a stop flag."""


@runtime_checkable
class PackingRunner(Protocol):
    def run(self, signature: Signature, arguments: Sequence[Argument], *, packed: bool = False) -> Result: ...

    def takes_packed_rows(self, signature: Signature) -> bool: ...


class Function:
    """One function of a model: call it with its inputs as keyword arguments."""

    def __init__(self, signature: Signature, runner: Runner) -> None:
        self._signature = signature
        self._dimc_state = runner
        self._can_stop = runner.can_stop(signature)
        self._run_packed: Callable[..., Result] | None = None
        if isinstance(runner, PackingRunner) and runner.takes_packed_rows(signature):
            self._run_packed = partial(runner.run, packed=True)

    def __call__(self, /, *positional: Any, **inputs: Any) -> Result:
        if positional:
            keywords = ", ".join(f"{tensor.name}=..." for tensor in self._signature.inputs)
            raise DimcError(f"inputs are passed by name: {self._signature.name}({keywords})")
        raise_if_cancelled()
        signature = self._signature
        run_packed = self._run_packed if self._run_packed and repays_packing(signature, inputs) else None
        arguments = prepare_arguments(signature, inputs, packed=bool(run_packed))
        if run_packed:
            return self._guarded(partial(run_packed, signature), with_packed_inputs(signature), arguments)
        return self._guarded(self._run, signature, arguments)

    def _run(self, arguments: Sequence[Argument]) -> Result:
        if self._signature.caches:
            return run_from_start(self._signature, self._dimc_state, arguments)
        return self._dimc_state.run(self._signature, arguments)

    def _guarded(
        self, run: Callable[[Sequence[Argument]], Result], signature: Signature, arguments: Sequence[Argument]
    ) -> Result:
        """A call that Ctrl-C stops, and whose error names a bad value."""
        call = partial(run, arguments)
        try:
            return interruptible(call) if self._can_stop else call()
        except CancelledError:
            raise
        except DimcError:
            _blame_inputs(signature, arguments)
            raise

    def __repr__(self) -> str:
        inputs = ", ".join(f"{tensor.name}: {self._signature.describe(tensor)}" for tensor in self._signature.inputs)
        return f"<function {self._signature.name}({inputs})>"


def _blame_inputs(signature: Signature, arguments: Sequence[Argument]) -> None:
    """The artifact only knows that a value is bad. The host can say which."""
    try:
        check_values(signature, arguments)
    except DimcError as error:
        raise error from None


class _UnknownFunction(DimcError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


class Functions:
    """Functions as attributes, or by `model[name]`. There are no other attributes, so no name is taken."""

    __slots__ = ("__dict__", "__weakref__", "_dimc_state")

    def __init__(self, signatures: Sequence[Signature], runner: Runner) -> None:
        self._dimc_state = runner
        vars(self).update({signature.name: Function(signature, runner) for signature in signatures})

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
