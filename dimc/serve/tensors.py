"""The Open Inference Protocol's requests and responses as bytes: JSON, perhaps followed by binary tensors."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dimc.errors import DimcError, suggest
from dimc.format.dtypes import COMPLEX, Array, numpy_dtype
from dimc.format.manifest import Signature, TensorInfo
from dimc.runtime.batching.merging import count_tokens
from dimc.serve.json_fields import field, parse, shown

HEADER_LENGTH = "Inference-Header-Content-Length"
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16"} | {f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Inference:
    """A decoded inference request."""

    id: str | None
    inputs: Mapping[str, Array]
    outputs: Mapping[str, bool]  # For each, whether it is wanted in binary.


def outputs_of(signature: Signature) -> list[TensorInfo]:
    """The outputs, and their lengths under the names that `with_lengths` gives them."""
    tensors = list(signature.outputs)
    for output in signature.outputs:
        for name, index in signature.named_lengths(output).items():
            tensors.append(TensorInfo(name, "int32", signature.dims[index].over, None))
    return tensors


def metadata(signature: Signature) -> list[list[dict[str, Any]]]:
    """Return the metadata of the inputs, and of the outputs."""
    return [[_metadata(signature, each) for each in side] for side in (signature.arguments, outputs_of(signature))]


def _metadata(signature: Signature, tensor: TensorInfo) -> dict[str, Any]:
    shape = [-1 if (size := signature.dims[index].size) is None else size for index in tensor.dims]
    datatype = _DATATYPES[COMPLEX.get(tensor.dtype, tensor.dtype)]
    if tensor.dtype in COMPLEX:
        shape = [*shape, 2]
    return {"name": tensor.name, "datatype": datatype, "shape": shape}


def json_length(body: bytes, header_length: str | None) -> int:
    if header_length is None:
        return len(body)
    if not re.fullmatch("[0-9]{1,12}", header_length) or int(header_length) > len(body):
        raise DimcError(f"{HEADER_LENGTH} must be a number of bytes within the body, not {header_length!r}")
    return int(header_length)


def decode(signature: Signature, body: bytes, end: int, max_tokens: int) -> Inference:
    """Decode an inference request. Its JSON reaches up to `end`, and binary tensors follow."""
    request = parse(body[:end])
    binary = memoryview(body)[end:]
    known = {tensor.name: tensor for tensor in signature.arguments}
    inputs: dict[str, Array] = {}
    for entry in field(request, "inputs", list):
        name = _known(entry, known, "input", signature)
        if name in inputs:
            raise DimcError(f"the input {name} is given twice")
        shape = _shape(signature, known[name], entry, max_tokens)
        dtype = _dtype(entry)
        if (size := _parameter(entry, "binary_data_size", int)) is None:
            inputs[name] = _from_json(name, field(entry, "data", list), shape, dtype)
        elif size != math.prod(shape) * dtype.itemsize or size > len(binary):
            raise DimcError(
                f"{name} has {math.prod(shape) * dtype.itemsize} bytes, but says {size}, and {len(binary)} follow"
            )
        else:
            contents = np.frombuffer(binary[:size], np.uint8).reshape(*shape, dtype.itemsize)
            inputs[name] = (contents != 0 if dtype.kind == "b" else contents.view(dtype))[..., 0]
            binary = binary[size:]
    if len(binary):
        raise DimcError(f"{len(binary)} bytes follow the last input")
    as_binary = bool(_parameter(request, "binary_data_output", bool))
    offered = [each.name for each in outputs_of(signature)]
    outputs = {}
    for entry in field(request, "outputs", list, optional=True) or ():
        own = _parameter(entry, "binary_data", bool)
        outputs[_known(entry, offered, "output", signature)] = as_binary if own is None else own
        if _parameter(entry, "classification", int) or _parameter(entry, "shared_memory_region", str):
            raise DimcError("this server has neither the classification nor the shared memory extension")
    return Inference(field(request, "id", str, optional=True), inputs, outputs or dict.fromkeys(offered, as_binary))


def _parameter(entry: Any, name: str, kind: type) -> Any:
    return field(field(entry, "parameters", dict, optional=True) or {}, name, kind, optional=True)


def _known(entry: Any, names: Mapping[str, Any] | Sequence[str], role: str, signature: Signature) -> str:
    name: str = field(entry, "name", str)
    if name not in names:
        raise DimcError(
            f"{signature.name} has no {role} {shown(name)}{suggest(name[:60], names)}; it has {', '.join(names)}"
        )
    return name


def _dtype(entry: Any) -> np.dtype[Any]:
    if (datatype := field(entry, "datatype", str)) not in _DTYPES:
        raise DimcError(f"the datatype {shown(datatype)} is not one of {', '.join(_DTYPES)}")
    return numpy_dtype(_DTYPES[datatype])


def _shape(signature: Signature, tensor: TensorInfo, entry: Any, max_tokens: int) -> list[int]:
    """Read and check a tensor's shape. Many clients cannot send a scalar, so a vector of one stands for it."""
    shape = field(entry, "shape", list)
    shape = [] if shape == [1] and not tensor.dims else shape
    sizes = [signature.dims[index].size for index in tensor.dims]
    are_sizes = len(shape) == len(sizes) and all(type(size) is int and size >= 0 for size in shape)
    if not are_sizes or any(size not in (None, given) for size, given in zip(sizes, shape, strict=True)):
        raise DimcError(f"{tensor.name} is {signature.describe(tensor)}, and cannot have the shape {shown(shape)}")
    if count_tokens(signature, tensor, shape) > max_tokens:
        raise DimcError(
            f"{tensor.name} of shape {shown(shape)} has more than the {max_tokens} tokens that a request may"
        )
    return list(shape)


def _from_json(name: str, data: list[Any], shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    while data and all(type(item) is list for item in data):
        data = [item for row in data for item in row]
    if len(data) != math.prod(shape):
        raise DimcError(f"{name} has {len(data)} values, but its shape {shape} has {math.prod(shape)}")
    kinds: set[type] = {bool} if dtype.kind == "b" else {int} if dtype.kind in "iu" else {int, float}
    if not kinds.issuperset(map(type, data)):
        wrong = next(item for item in data if type(item) not in kinds)
        raise DimcError(f"{name} holds {shown(wrong)}, which is not {_DATATYPES[dtype.name]}")
    try:
        # Floats stay wide, so that the model refuses one that its input's type cannot hold.
        return np.array(data, np.float64 if float in kinds else dtype).reshape(shape)
    except OverflowError:
        raise DimcError(f"{name} holds a number that does not fit in {_DATATYPES[dtype.name]}") from None


def encode(
    model: str, id: str | None, wanted: Mapping[str, bool], arrays: Mapping[str, Array]
) -> tuple[bytes, list[bytes]]:
    """Encode an inference response, and return its JSON and the binary tensors that follow it."""
    outputs = []
    binary = []
    for name, as_binary in wanted.items():
        array = arrays[name]
        array = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
        entry: dict[str, Any] = {"name": name, "datatype": _DATATYPES[array.dtype.name], "shape": array.shape}
        if as_binary:
            binary.append(array.tobytes())
            outputs.append(entry | {"parameters": {"binary_data_size": array.nbytes}})
        else:
            outputs.append(entry | {"data": array.ravel().tolist()})
    response = {"model_name": model, "model_version": "1", "outputs": outputs}
    return json.dumps(response | ({} if id is None else {"id": id}), separators=(",", ":")).encode(), binary
