"""A loaded artifact."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import iree.runtime as rt
import numpy as np

from dimc.errors import DimcError, suggest
from dimc.runtime.device import iree_message, open_device
from dimc.runtime.dtypes import Array
from dimc.runtime.held import view_on
from dimc.runtime.inputs import Argument, prepare_arguments
from dimc.runtime.manifest import READ_STATE, REFLECTION_KEY, WRITE_STATE, Manifest, Signature
from dimc.runtime.result import Result
from dimc.runtime.state import Stateful, unpacked
from dimc.runtime.values import check_values

StrPath = str | os.PathLike[str]

_IREE_ERRORS = (RuntimeError, ValueError, IndexError, NotImplementedError)
_ALIGNMENT = 64  # IREE uses embedded weights in place if they are aligned to this.


class Runner(Stateful, Protocol):
    def run(self, signature: Signature, arguments: Sequence[Argument]) -> Result: ...


class Function:
    """One function of a model: call it with its inputs as keyword arguments."""

    def __init__(self, signature: Signature, runner: Runner) -> None:
        self._signature, self._dimc_state = signature, runner

    def __call__(self, /, *positional: Any, **inputs: Any) -> Result:
        if positional:
            keywords = ", ".join(f"{tensor.name}=..." for tensor in self._signature.inputs)
            raise DimcError(f"inputs are passed by name: {self._signature.name}({keywords})")
        arguments = prepare_arguments(self._signature, inputs)
        try:
            return self._dimc_state.run(self._signature, arguments)
        except DimcError as error:
            refusal = error
        check_values(self._signature, arguments)
        raise refusal

    def __repr__(self) -> str:
        inputs = ", ".join(f"{tensor.name}: {self._signature.describe(tensor)}" for tensor in self._signature.inputs)
        return f"<function {self._signature.name}({inputs})>"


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


def load(path: StrPath, *, device: str | None = None, threads: int | None = None) -> Model:
    """Load a `.vmfb` that dimc built.

    `device` is the artifact's target, optionally with a number ("cuda:1"). `threads` is the number of CPU workers, by
    default one for each physical core.
    """
    module, manifest = open_artifact(path)
    return Model(manifest.functions, _Session(module, manifest, device, threads))


def open_artifact(path: StrPath) -> tuple[Any, Manifest]:
    """The artifact's VM module and manifest. This needs no device."""
    if not isinstance(path, str | os.PathLike):
        raise DimcError(f"expected the path of a .vmfb file, not {type(path).__name__}; save an artifact to load it")
    try:
        contents = _read_aligned(Path(path))
        module = rt.VmModule.wrap_buffer(rt.VmInstance(), contents)
        functions = [module.lookup_function(name) for name in module.function_names]
        texts = [each.reflection[REFLECTION_KEY] for each in functions if each and REFLECTION_KEY in each.reflection]
        if not texts:
            raise DimcError("it is an IREE module, but dimc did not build it")
        return module, Manifest.from_json(texts[0])
    except OSError as error:
        raise DimcError(f"cannot load {path}: {error.strerror}") from None
    except DimcError as error:
        raise DimcError(f"cannot load {path}: {error}") from None
    except (*_IREE_ERRORS, KeyError, TypeError) as error:
        raise DimcError(
            f"cannot load {path}: it is not a .vmfb file, or it is damaged ({iree_message(error)})"
        ) from None


def _read_aligned(path: Path) -> Array:
    """Read rather than mapped: overwriting a mapped file would crash every process that serves it."""
    size = path.stat().st_size
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    contents = spare[-spare.ctypes.data % _ALIGNMENT :][:size]
    with path.open("rb") as file:
        file.readinto(contents.data)
    return contents


class _Session:
    """A VM context, which holds the model's mutable parameters and runs one call at a time."""

    def __init__(self, module: Any, manifest: Manifest, device: str | None, threads: int | None) -> None:
        self.device = open_device(manifest.target, device, threads)
        instance = rt.VmInstance()
        try:
            self.context = rt.VmContext(instance, [rt.create_hal_module(instance, self.device.handle), module])
        except _IREE_ERRORS as error:
            raise DimcError(f"{self.device.name} cannot run the artifact: {iree_message(error)}") from None
        names = [READ_STATE, WRITE_STATE, *(each.name for each in manifest.functions)]
        self.functions = {name: module.lookup_function(name) for name in names}
        self.parameters, self.buffers = manifest.parameters, manifest.buffers()
        self.lock, self.process = threading.Lock(), os.getpid()

    def run(self, signature: Signature, arguments: Sequence[Argument]) -> Result:
        typed = [(array, tensor.dtype) for array, tensor in zip(arguments, signature.arguments, strict=True)]
        return Result(signature, self._invoke(signature.name, typed), self)

    def read(self) -> dict[str, Array]:
        if not self.functions[READ_STATE]:
            raise DimcError("no function of this model writes a parameter, so it has no state to save")
        views = zip(self.buffers.items(), self._invoke(READ_STATE, []), strict=True)
        contents = {name: self.device.download(view, info.dtype) for (name, info), view in views}
        return {each.name: unpacked(each, contents[each.buffer]) for each in self.parameters}

    def write(self, values: Mapping[str, Array]) -> None:
        if mutable := [(values[each.name], each.dtype) for each in self.buffers.values() if each.mutable]:
            # No buffer is empty.
            filled = [(x if x.size else np.zeros(np.maximum(x.shape, 1)), dtype) for x, dtype in mutable]
            self._invoke(WRITE_STATE, filled)

    def _invoke(self, name: str, arguments: Sequence[tuple[Argument, str]]) -> list[Any]:
        if os.getpid() != self.process:
            raise DimcError("a loaded model does not survive a fork; call dimc.load in the child process")
        inputs, outputs = rt.VmVariantList(len(arguments)), rt.VmVariantList(0)
        try:
            with self.lock:
                for array, dtype in arguments:
                    inputs.push_ref(view_on(self.device, array, dtype))
                self.context.invoke(self.functions[name], inputs, outputs)
        except _IREE_ERRORS as error:
            raise DimcError(f"{name} failed: {iree_message(error)}") from None
        return [outputs.get_as_object(position, rt.HalBufferView) for position in range(len(outputs))]
