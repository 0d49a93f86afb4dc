"""A session on one of IREE's GPU devices, for an artifact that has no launch plan."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from dimc.errors import DimcError, OutOfMemoryError
from dimc.format.dtypes import Array, stored_itemsize
from dimc.format.manifest import ParameterInfo, Signature
from dimc.format.mesh import shard_shape
from dimc.runtime.artifact import Opened
from dimc.runtime.calls.inputs import Argument
from dimc.runtime.calls.result import Result
from dimc.runtime.devices.callbacks import Callbacks
from dimc.runtime.devices.device_array import view_held_on
from dimc.runtime.devices.gpu import GpuDevice
from dimc.runtime.devices.hal import IREE_ERRORS, call_failure, iree_message
from dimc.runtime.devices.tuning import without_preempting
from dimc.runtime.sessions.session import Session, create_context, function_name, result_views


def require_bindable_parameters(device: GpuDevice, parameters: Sequence[ParameterInfo]) -> None:
    for info in parameters:
        size = math.prod(shard_shape(info.shape, info.cuts)) * stored_itemsize(info.dtype)
        device.require_bindable(f"the parameter {info.name}", size)


def require_bindable_inputs(device: GpuDevice, signature: Signature, arguments: Sequence[Argument]) -> None:
    for tensor, array in zip(signature.arguments, arguments, strict=True):
        device.require_bindable(f"the input {tensor.name}", math.prod(array.shape) * stored_itemsize(tensor.dtype))


class _ResultView:
    """A buffer view that any thread may drop."""

    def __init__(self, view: Any, device: GpuDevice) -> None:
        self.shape = view.shape
        self.byte_length = view.byte_length
        self._handles = [view]
        device.release_with(self, self._handles)

    @property
    def raw(self) -> Any:
        return self._handles[0]

    def get_buffer(self) -> Any:
        return self.raw.get_buffer()


class GpuSession(Session):
    """A session in which IREE's runtime launches the kernels on a GPU."""

    device: GpuDevice
    is_on_gpu = True

    def __init__(self, opened: Opened, device: GpuDevice, weights: Mapping[str, Array], imports: Any = None) -> None:
        super().__init__(opened, device)
        require_bindable_parameters(device, self.parameters)
        self._callbacks = Callbacks()
        with device.current():
            device.trim()
            try:
                self._handles = [create_context(opened, device, weights, imports, self._memory_module())]
            except IREE_ERRORS as error:
                raise DimcError(f"{device.name} cannot hold the artifact: {iree_message(error)}") from None
            except DimcError as error:
                raise DimcError(f"{error}\n{device.needs()}") from None
            device.release_with(self, self._handles)
            device.trim()  # Frees the buffers that the weights came through.

    def _memory_module(self) -> Any:
        """Make the module that checks each large allocation of a Vulkan artifact, which a shader gets as one buffer."""
        device = self.device

        def check(buffer: Any) -> None:
            device.require_bindable("the working memory of this call", buffer.byte_length())

        return self._callbacks.memory_module(check)

    def run(self, signature: Signature, arguments: Sequence[Argument], *, packed: bool = False) -> Result:
        require_bindable_inputs(self.device, signature, arguments)
        views = self._invoke(signature.rows_entry if packed else signature.name, arguments, signature.dtypes)
        for tensor, view in zip(signature.results, views, strict=True):
            self.device.require_bindable(f"the output {tensor.name}", view.byte_length)
        return Result(signature, views, self, packed=packed)

    def _invoke(self, name: str, arguments: Sequence[Argument], dtypes: Sequence[str]) -> list[Any]:
        self.require_own_process()
        self.device.require_open()
        with self._lock, self.device.current():
            try:
                return self._execute(name, arguments, dtypes)
            except IREE_ERRORS as error:
                failure = call_failure(function_name(name), self.device.name, error)
            # Only now has the traceback let go of the call's buffers.
            if isinstance(failure, OutOfMemoryError):
                self.device.trim()
            try:
                raise failure
            finally:
                del failure  # Its traceback leads here, and the cycle would keep the call's inputs.

    def _execute(self, name: str, arguments: Sequence[Argument], dtypes: Sequence[str]) -> list[Any]:
        held = [view_held_on(self.device, array) for array in arguments]
        missing = [at for at, view in enumerate(held) if view is None]
        uploaded = iter(
            self.device.upload_all([np.asarray(arguments[at]) for at in missing], [dtypes[at] for at in missing])
        )
        inputs = rt.VmVariantList(len(arguments))
        for view in held:
            inputs.push_ref(next(uploaded) if view is None else view.raw)
        outputs = rt.VmVariantList(0)
        (context,) = self._handles
        with self._watching(context, name), self._callbacks.unwrapping():
            without_preempting(context.invoke, self._functions[name], inputs, outputs)
        return [_ResultView(view, self.device) for view in result_views(outputs)]
