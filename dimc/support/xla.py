"""Compiles and runs StableHLO with JAX and jaxlib. Import it only for the xla target.

JAX has no stable way to compile StableHLO that it did not write. So this uses `jax.extend` and jaxlib's bindings, and
the extra `xla` has an upper bound.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.extend import backend, mlir
from jax.interpreters.mlir import make_ir_context
from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.format.portable import CHECKS_KEY, NAME_KEY, STOPPABLE_KEY

STABLEHLO_VERSION = "1.7.0"  # Older than jaxlib's own, so that older consumers read it too.
XlaError = jax.errors.JaxRuntimeError
Placed = Any  # A `jax.Array`, which has a buffer on each replica's device.

# A function that asks the host whether a loop may go on. All replicas get the same answer.
_POLL = """
func.func private @poll() -> tensor<i1> {{
  %own = stablehlo.custom_call @xla_ffi_python_{platform}_callback() {{
    has_side_effect = true, mhlo.backend_config = {{index = 0 : ui64}}
  }} : () -> tensor<i1>
  %all = "stablehlo.all_reduce"(%own) ({{
  ^entry(%a: tensor<i1>, %b: tensor<i1>):
    %both = stablehlo.and %a, %b : tensor<i1>
    stablehlo.return %both : tensor<i1>
  }}) {{replica_groups = dense<> : tensor<0x0xi64>}} : (tensor<i1>) -> tensor<i1>
  return %all : tensor<i1>
}}
"""


def canonical_text(text: str) -> str:
    with make_ir_context():
        return str(ir.Module.parse(text))


def serialized(text: str) -> bytes:
    with make_ir_context():
        return bytes(stablehlo.serialize_portable_artifact(ir.Module.parse(text), STABLEHLO_VERSION))


@dataclass(frozen=True)
class PortableFunction:
    """A module with one function, `main`: the names of its arguments and results, and the messages of its checks."""

    bytecode: bytes
    arguments: Sequence[str]
    results: Sequence[str]
    checks: Sequence[str]
    has_loop: bool

    def refined(self, shapes: Sequence[Sequence[int]], aliases: Mapping[int, int]) -> bytes:
        """Specialise the module for arguments of these shapes.

        `aliases` says which result takes over an argument's buffer.
        """
        with make_ir_context(), ir.Location.unknown():
            module = ir.Module.parse(self.bytecode)
            (main,) = module.body.operations
            for argument, shape in zip(main.arguments, shapes, strict=True):
                argument.set_type(ir.RankedTensorType.get(list(shape), argument.type.element_type))
            type = ir.FunctionType.get([each.type for each in main.arguments], main.type.results)
            main.attributes["function_type"] = ir.TypeAttr.get(type)
            donated = {at: {"tf.aliasing_output": ir.Attribute.parse(f"{to} : i32")} for at, to in aliases.items()}
            main.arg_attrs = [ir.DictAttr.get(donated.get(position, {})) for position in range(len(shapes))]
            return bytes(mlir.refine_polymorphic_shapes(_bytecode(module)))


def deserialized(artifact: bytes, version: str) -> dict[str, PortableFunction]:
    """Read the functions of a portable StableHLO artifact."""
    if stablehlo.get_smaller_version(version, own := stablehlo.get_current_version()) != version:
        raise DimcError(f"the artifact holds StableHLO {version}, and this jaxlib reads up to {own}; upgrade it")

    def names(attributes: Any) -> list[str]:
        return [each[NAME_KEY].value for each in attributes]

    functions = {}
    with make_ir_context() as context, ir.Location.unknown():
        whole = stablehlo.deserialize_portable_artifact(context, artifact)
        for function in list(whole.body.operations):
            name = function.attributes["sym_name"].value
            function.attributes["sym_name"] = ir.StringAttr.get("main")
            alone = ir.Module.create()
            alone.body.append(function)
            checks = [each.value for each in function.attributes[CHECKS_KEY]]
            arguments = names(function.attributes["arg_attrs"])
            results = names(function.attributes["res_attrs"])
            functions[name] = PortableFunction(_bytecode(alone), arguments, results, checks, bool(_loops(alone)))
    return functions


def _loops(module: Any) -> list[Any]:
    loops = []

    def visit(op: Any) -> Any:
        if STOPPABLE_KEY in op.attributes:
            loops.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return loops


def _polling(bytecode: bytes, platform: str) -> Any:
    """The module, with a call of `_POLL` in the condition of each of the model's loops."""
    with make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(bytecode)
        helpers = ir.Module.parse(_POLL.format(platform=platform))  # It must outlive the move of its function.
        (poll,) = helpers.body.operations
        module.body.append(poll)
        for loop in _loops(module):
            *_, verdict = loop.regions[0].blocks[0].operations
            with ir.InsertionPoint(verdict):
                verdict.operands[0] = stablehlo.and_(verdict.operands[0], func.CallOp(poll, []).result)
        return module


def _bytecode(module: Any) -> bytes:
    module.operation.write_bytecode(buffer := io.BytesIO())
    return buffer.getvalue()


def find_devices(wanted: int) -> list[Any]:
    """Return JAX's devices.

    It fixes the number of CPU devices when it starts, so a mesh may need a client of its own.
    """
    devices = list(jax.local_devices())
    if devices[0].platform == "cpu" and len(devices) < wanted:
        return list(_cpu_client(wanted).local_devices())
    return devices


@cache
def _cpu_client(count: int) -> Any:
    return xla_client.make_cpu_client(num_devices=count)


class Replicas:
    """Devices that all run one program."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.name = f"{devices[0].device_kind} through XLA"
        self._devices = devices
        mesh = jax.sharding.Mesh(np.array(devices), "replicas")
        self._sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())

    def __len__(self) -> int:
        return len(self._devices)

    def place(self, arrays: Sequence[Array]) -> Placed:
        """Copy one array to each replica's device."""
        with jax.enable_x64(True):
            return self._joined([jax.device_put(*pair) for pair in zip(arrays, self._devices, strict=True)])

    def _joined(self, arrays: Sequence[Any]) -> Placed:
        if len(arrays) == 1:
            return arrays[0]
        return jax.make_array_from_single_device_arrays(arrays[0].shape, self._sharding, arrays)

    def fetch(self, placed: Placed, replica: int = 0) -> Array:
        """Return a replica's array. It may lie in the device's own memory."""
        return np.asarray(placed if len(self) == 1 else placed.addressable_shards[replica].data)

    @property
    def can_poll(self) -> bool:
        return self._devices[0].platform in ("cpu", "gpu")

    def compile(self, module: bytes, may_go_on: Callable[[], bool] | None = None) -> Any:
        """Compile a module. Before each of its steps, a loop asks `may_go_on`, on some thread of XLA's."""
        client = self._devices[0].client
        assignment = np.array([[device.id] for device in self._devices])
        options = backend.get_compile_options(len(self), 1, assignment, backend=client)
        # XLA would otherwise drop a rounding to 16 bits where it likes.
        options.env_option_overrides = [("xla_allow_excess_precision", False)]
        devices = xla_client.DeviceList(tuple(self._devices))
        if not may_go_on:
            return client.compile_and_load(module, devices, options)
        polling = _polling(module, self._devices[0].platform)
        return client.compile_and_load(polling, devices, options, [lambda: (np.array(may_go_on()),)])

    def execute(self, executable: Any, arguments: Sequence[Placed]) -> list[Placed]:
        with jax.enable_x64(True):
            results = executable.execute_sharded(arguments).disassemble_into_single_device_arrays()
            return [*map(self._joined, results)]
