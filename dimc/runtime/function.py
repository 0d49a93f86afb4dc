"""One function of a loaded artifact, and what runs it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

from dimc.errors import DimcError
from dimc.format.manifest import Signature
from dimc.runtime.caches.pools import run_from_start
from dimc.runtime.calls.inputs import Argument, prepare_arguments
from dimc.runtime.calls.packed import repays_packing, with_packed_inputs
from dimc.runtime.calls.result import Result
from dimc.runtime.calls.state import Stateful
from dimc.runtime.calls.validation import check_values
from dimc.runtime.devices.device_array import is_borrowable
from dimc.support.cancellation import CancelledError, interruptible, raise_if_cancelled


class Runner(Stateful, Protocol):
    """Runs the functions of a loaded artifact, and holds its parameters."""

    def run(self, signature: Signature, arguments: Sequence[Argument]) -> Result: ...

    def can_stop(self, signature: Signature) -> bool:
        """Whether the function has loops that read a stop flag."""


@runtime_checkable
class PackingRunner(Protocol):
    """A runner that can also take a function's rows packed, without padding."""

    def run(self, signature: Signature, arguments: Sequence[Argument], *, packed: bool = False) -> Result: ...

    def takes_packed_rows(self, signature: Signature) -> bool: ...


class Function:
    """One function of a model: call it with its inputs as keyword arguments."""

    def __init__(self, signature: Signature, runner: Runner) -> None:
        self._signature = signature
        self._dimc_state = runner
        self._sampler: Function | None = None  # A step function's variant that also samples.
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
        if any(map(is_borrowable, inputs.values())):
            inputs = _with_borrowed(signature, inputs, self._dimc_state)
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
        """Make a call that Ctrl-C stops, and whose error names a bad value."""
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


def _with_borrowed(signature: Signature, inputs: Mapping[str, Any], runner: Runner) -> dict[str, Any]:
    # Imported here, so that no other call loads CUDA's bindings.
    from dimc.runtime.cuda.borrowing import with_borrowed
    from dimc.runtime.cuda.session import CudaSession

    if isinstance(runner, CudaSession):
        return with_borrowed(signature, inputs, runner, runner.context)
    return with_borrowed(signature, inputs, None, None)


def _blame_inputs(signature: Signature, arguments: Sequence[Argument]) -> None:
    """Raise an error that names the bad input, if there is one.

    The artifact only knows that a value is bad. The host can say which.
    """
    try:
        check_values(signature, arguments)
    except DimcError as error:
        raise error from None
