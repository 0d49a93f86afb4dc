"""One instance of an artifact's module on one device."""

import functools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import iree.runtime as rt

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.format.manifest import LOOPS_KEY, PARAMETER_SCOPE, READ_STATE, READ_WORK, STOP_FLAG, WRITE_STATE, Signature
from dimc.runtime.artifact import Opened
from dimc.runtime.calls.inputs import Argument
from dimc.runtime.calls.result import Result
from dimc.runtime.calls.state import no_state, unpacked
from dimc.runtime.devices.callbacks import Callbacks
from dimc.runtime.devices.device_array import view_on
from dimc.runtime.devices.discovery import open_device
from dimc.runtime.devices.hal import IREE_ERRORS, Device, call_failure, iree_message, never_empty
from dimc.runtime.devices.tuning import memory_module, without_preempting
from dimc.runtime.sessions.inlining import InlineHeuristic
from dimc.support.cancellation import Turns, watching
from dimc.support.forks import OwningProcess


def create_context(opened: Opened, device: Device, weights: Mapping[str, Array], *imports: Any) -> Any:
    instance = rt.VmInstance()
    modules = [rt.create_hal_module(instance, device.handle), *filter(None, imports), opened.module]
    if weights:
        index = rt.ParameterIndex()
        for name, contents in weights.items():
            index.add_buffer(name, contents, writable=False)
        modules.insert(1, rt.create_io_parameters_module(instance, index.create_provider(scope=PARAMETER_SCOPE)))
    try:
        return rt.VmContext(instance, modules)
    except IREE_ERRORS as error:
        advice = (
            f"it was built for {opened.manifest.target.arch}; if the device is older, rebuild it with another --arch"
        )
        raise DimcError(f"{device.name} cannot run the artifact: {iree_message(error)}\n{advice}") from None


def result_views(outputs: Any) -> list[Any]:
    return [outputs.get_as_object(position, rt.HalBufferView) for position in range(len(outputs))]


def function_name(entry: str) -> str:
    return entry.partition(".")[0]


def entry_points(opened: Opened) -> tuple[set[str], set[str]]:
    """The functions that have loops, and those that take packed rows."""
    find = opened.module.lookup_function
    functions = opened.manifest.functions
    looping = {each.name for each in functions if LOOPS_KEY in find(each.name).reflection}
    return looping, {each.name for each in functions if find(each.rows_entry)}


class Session(ABC):
    """A VM context, which holds the mutable parameters and runs one call at a time."""

    def __init__(self, opened: Opened, device: Device) -> None:
        manifest = opened.manifest
        names = [READ_STATE, READ_WORK, WRITE_STATE, STOP_FLAG]
        names += [name for each in manifest.functions for name in (each.name, each.rows_entry)]
        self.device = device
        self.parameters = manifest.parameters
        self._functions = {name: opened.module.lookup_function(name) for name in names}
        self._buffers = manifest.buffers()
        self._looping, self._packing = entry_points(opened)
        self._stop_flags: dict[int, memoryview] = {}
        self._lock = Turns()
        self._process = OwningProcess()

    @abstractmethod
    def run(self, signature: Signature, arguments: Sequence[Argument], *, packed: bool = False) -> Result: ...

    @abstractmethod
    def _invoke(self, name: str, arguments: Sequence[Argument], dtypes: Sequence[str]) -> list[Any]:
        """The buffer views that an entry point returns."""

    def takes_packed_rows(self, signature: Signature) -> bool:
        return signature.name in self._packing

    def can_stop(self, signature: Signature) -> bool:
        return signature.name in self._looping

    def _watching(self, context: Any, name: str) -> AbstractContextManager[None]:
        """Return a context in which a cancellation sets the stop flag of this entry point."""
        if function_name(name) not in self._looping:
            return nullcontext()
        if id(context) not in self._stop_flags:
            outputs = rt.VmVariantList(0)
            context.invoke(self._functions[STOP_FLAG], rt.VmVariantList(0), outputs)
            self._stop_flags[id(context)] = memoryview(outputs.get_as_object(0, rt.VmBuffer))
        return watching(self._stop_flags[id(context)])

    def read(self) -> dict[str, Array]:
        if not self._functions[READ_STATE]:
            raise no_state()
        views = self._invoke(READ_STATE, [], [])
        arrays = self.device.download_all(views, [info.buffer_dtype for info in self._buffers.values()])
        contents = dict(zip(self._buffers, arrays, strict=True))
        return {each.name: unpacked(each, contents[each.buffer]) for each in self.parameters}

    def write(self, values: Mapping[str, Array]) -> None:
        if mutable := [each for each in self._buffers.values() if each.mutable]:
            filled = [never_empty(values[each.name]) for each in mutable]
            self._invoke(WRITE_STATE, filled, [each.dtype for each in mutable])

    def require_own_process(self) -> None:
        self._process.require()


class CpuSession(Session):
    """A session on the CPU, which can use the caller's arrays in place."""

    def __init__(self, opened: Opened, device: Device, weights: Mapping[str, Array], imports: Any = None) -> None:
        super().__init__(opened, device)
        manifest = opened.manifest
        self._callbacks = Callbacks()
        self._context = create_context(opened, device, weights, imports, memory_module(self._callbacks))
        # Without state, a second context can make the quickest calls on the caller's own thread.
        may_inline = device.has_workers and not imports and not any(each.mutable for each in manifest.parameters)
        self._heuristics = {each.name: InlineHeuristic() for each in manifest.functions if may_inline}
        self._inline = functools.cache(lambda: create_context(opened, open_device(manifest.target, None, 1), weights))

    def run(self, signature: Signature, arguments: Sequence[Argument], *, packed: bool = False) -> Result:
        # A parameter could come to be an argument's memory.
        borrowed: list[Array] | None = None if signature.writes_state else []
        views = self._invoke(signature.rows_entry if packed else signature.name, arguments, signature.dtypes, borrowed)
        if borrowed:
            views = [self.device.detached(view, borrowed) for view in views]
        return Result(signature, views, self, packed=packed)

    def work(self) -> list[tuple[int, int]]:
        """The FLOPs and bytes so far of each of dimc's own kernels."""
        outputs = rt.VmVariantList(0)
        if self._functions[READ_WORK]:
            self._context.invoke(self._functions[READ_WORK], rt.VmVariantList(0), outputs)
        return [(outputs.get_variant(at), outputs.get_variant(at + 1)) for at in range(0, len(outputs), 2)]

    def _invoke(
        self, name: str, arguments: Sequence[Argument], dtypes: Sequence[str], borrowed: list[Array] | None = None
    ) -> list[Any]:
        """Call an entry point of the module, and turn IREE's errors into dimc's."""
        self.require_own_process()
        inputs = rt.VmVariantList(len(arguments))
        outputs = rt.VmVariantList(0)
        try:
            with self._lock:
                for array, dtype in zip(arguments, dtypes, strict=True):
                    inputs.push_ref(view_on(self.device, array, dtype, borrowed))
                heuristic = self._heuristics.get(name)
                size = sum([math.prod(each.shape) for each in arguments])
                inline = self._inline() if heuristic and heuristic.expects_quick(size) else None
                start = time.perf_counter()
                with self._watching(inline or self._context, name), self._callbacks.unwrapping():
                    if inline:
                        inline.invoke(self._functions[name], inputs, outputs)
                    else:
                        without_preempting(self._context.invoke, self._functions[name], inputs, outputs)
                if heuristic:
                    heuristic.note(size, time.perf_counter() - start)
        except IREE_ERRORS as error:
            raise call_failure(function_name(name), "the machine", error) from None
        return result_views(outputs)
