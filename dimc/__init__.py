"""An ahead-of-time compiler for tensor programs with named dims.

The public interface is this module's `__all__` and that of `dimc.frontend`. Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dimc.errors import DimcError, QueueFullError
from dimc.support.extras import require_compiler

if TYPE_CHECKING:
    from dimc.driver.compiler import Artifact, compile
    from dimc.driver.interpreter import interpret
    from dimc.driver.pretrained import Checkpoint
    from dimc.driver.saving import restore_state, save_state
    from dimc.frontend.exports.declaration import Spec, export
    from dimc.pipeline.pipeline import Pipeline
    from dimc.runtime.batching.batcher import Batcher
    from dimc.runtime.caches.pages import CacheFullError
    from dimc.runtime.calls.result import Result
    from dimc.runtime.devices.device_array import DeviceArray
    from dimc.runtime.distributed.sharded import traffic
    from dimc.runtime.generation.results import Generation
    from dimc.runtime.generation.scheduler import Scheduler
    from dimc.runtime.generation.streams import Stream, Streams
    from dimc.runtime.model import Model, load
    from dimc.support.cancellation import Cancellation, CancelledError

__version__ = "0.2.0"

__all__ = [
    "Artifact",
    "Batcher",
    "CacheFullError",
    "Cancellation",
    "CancelledError",
    "Checkpoint",
    "DeviceArray",
    "DimcError",
    "Generation",
    "Model",
    "Pipeline",
    "QueueFullError",
    "Result",
    "Scheduler",
    "Spec",
    "Stream",
    "Streams",
    "compile",
    "export",
    "interpret",
    "load",
    "restore_state",
    "save_state",
    "traffic",
]

# Imported on first use, so that serving never imports the compiler.
_HOMES = {
    "Artifact": "driver.compiler",
    "Checkpoint": "driver.pretrained",
    "compile": "driver.compiler",
    "interpret": "driver.interpreter",
    "Spec": "frontend.exports.declaration",
    "export": "frontend.exports.declaration",
    "Batcher": "runtime.batching.batcher",
    "CacheFullError": "runtime.caches.pages",
    "Generation": "runtime.generation.results",
    "Scheduler": "runtime.generation.scheduler",
    "Stream": "runtime.generation.streams",
    "Streams": "runtime.generation.streams",
    "Cancellation": "support.cancellation",
    "CancelledError": "support.cancellation",
    "DeviceArray": "runtime.devices.device_array",
    "Model": "runtime.model",
    "Pipeline": "pipeline.pipeline",
    "load": "runtime.model",
    "Result": "runtime.calls.result",
    "restore_state": "driver.saving",
    "save_state": "driver.saving",
    "traffic": "runtime.distributed.sharded",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dimc' has no attribute {name!r}")
    if _HOMES[name].startswith(("driver", "frontend")):
        require_compiler(f"dimc.{name}")
    return getattr(importlib.import_module(f"dimc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
