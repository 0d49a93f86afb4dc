"""A simulated CUDA device, which interprets PTX on the CPU. README.md says what it checks."""

from .build import NoCompilerError
from .control import device_bytes, install, limited_memory, recording, stubbed
from .estimate import Log

__all__ = ["Log", "NoCompilerError", "device_bytes", "install", "limited_memory", "recording", "stubbed"]
