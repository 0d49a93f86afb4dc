"""Serves a CUDA artifact's own allocations, which IREE would take from the driver in each call."""

import re
from collections.abc import Callable
from typing import Any

import iree.runtime as rt

from dimc.format.dtypes import Array
from dimc.runtime.devices.buffer_cache import BufferRequest
from dimc.runtime.devices.callbacks import Callbacks

_MODULE = "dimc_cache"
_IMPORT = b"hal.device.queue.alloca"
_SIGNATURE = "0rIrrIiiII_r"


def redirect_import(module: Array) -> None:
    """In the bytes of a module, rename its import, since IREE cannot replace a single function of `hal`.

    Both names have the same length, so nothing moves.
    """
    stored = len(_IMPORT).to_bytes(4, "little") + _IMPORT + b"\0"
    if found := re.search(re.escape(stored), module.data):
        module.data[found.start() + 4 : found.end() - 1] = f"{_MODULE}.queue_alloca".encode()


def _signal_after(device: Any, earlier: Any, ready: Any) -> None:
    if earlier is None or earlier.wait(timeout=0):
        ready.signal()
        return
    # The device passes the signal on, so the host need not wait.
    nothing = rt.HalCommandBuffer(device)
    nothing.end()
    device.queue_execute(nothing, earlier, ready)


def alloca_module(callbacks: Callbacks, device: Any, take: Callable[[BufferRequest, Any], Any]) -> Any:
    """`take` gets a request, and the fence of the work before it or None."""

    def queue_alloca(
        _device: Any,
        _affinity: int,
        wait: Any,
        signal: Any,
        _pool: int,
        memory_type: int,
        usage: int,
        size: int,
        _flags: int,
    ) -> Any:
        earlier = wait.deref(rt.HalFence, True)
        ready = signal.deref(rt.HalFence, True)
        buffer = take(BufferRequest(memory_type, usage, size), earlier)
        if ready is not None:
            _signal_after(device, earlier, ready)
        return buffer.ref

    return callbacks.create_module(_MODULE, {_SIGNATURE: queue_alloca})
