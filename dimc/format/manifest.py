"""What an artifact says about itself. It travels as JSON in the `.vmfb`, so its fields are a stored format."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from dimc.format.caches import ADDED, BY_ROW, GROUP_NAMES, CacheInfo, cache_groups
from dimc.format.dtypes import FLOATS, INTEGERS, numpy_dtype
from dimc.format.mesh import DimSharding, Mesh
from dimc.format.panels import Panels
from dimc.format.sampling import LIMITS, TABLES, TOKENS, limit_words

MESH_MODULE = "dimc_mesh"  # What a sharded artifact imports its collectives from.
PARAMETER_SCOPE = "model"
RANDOM_PARAMETERS = ("random:seed_low", "random:seed_high", "random:draws")
REFLECTION_KEY = "dimc.manifest"
# An artifact with mutable parameters has a function that returns every buffer, and one that takes the mutable ones.
READ_STATE = "dimc$read_state"
WRITE_STATE = "dimc$write_state"
READ_WORK = "dimc$read_work"
SAMPLER_SUFFIX = "$sampler"  # After a step function's name. Only the scheduler calls that function.
# An artifact with loops has a function that returns their stop flag. Each function with one has this reflection key.
STOP_FLAG = "dimc$stop_flag"
LOOPS_KEY = "dimc.loops"


@dataclass(frozen=True)
class DimInfo:
    """A dim. Here and in `TensorInfo`, dims are referred to by their position in `Signature.dims`."""

    name: str
    size: int | None
    over: Sequence[int]
    max: int | None


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str
    dims: Sequence[int]
    sparse_dim: int | None


@dataclass(frozen=True)
class GreedySearch:
    """A function that the runtime makes of a step function. It continues prompts up to an `end` token."""

    name: str
    end: Sequence[int]
    repetition_penalty: float


@dataclass(frozen=True)
class Signature:
    """The interface of one function.

    A function takes `inputs` and then the lengths of `input_lengths`, and returns its outputs in the same way.

    `rows` is a dim along which its calls can be merged, if there is one. A step function that `samples` also chooses
    each row's next token, as `dimc.format.sampling` defines it. One with a `decoder_start` has an encoder: a stream's
    first call takes its whole prompt and then that token, and each later call takes one token.
    """

    name: str
    dims: Sequence[DimInfo]
    inputs: Sequence[TensorInfo]
    input_lengths: Sequence[int]
    outputs: Sequence[TensorInfo]
    output_lengths: Sequence[int]
    rows: int | None
    writes_state: bool
    caches: Sequence[CacheInfo] = ()  # Format 1 has none.
    samples: bool = False
    greedy: GreedySearch | None = None
    decoder_start: int | None = None

    @cached_property
    def greedy_signature(self) -> Signature | None:
        """The signature of the `greedy` search, which has no entry point in the module."""
        if not self.greedy:
            return None
        (tokens,) = self.inputs
        batch, time = (self.dims[index] for index in tokens.dims)
        vocab = self.dims[tokens.sparse_dim or 0]
        dims = [batch, dataclasses.replace(time, over=[0]), vocab, DimInfo("tokens", None, [0], None)]
        inputs = [TensorInfo("prompt", "int32", [0, 1], 2), TensorInfo("max_new_tokens", "int32", [], None)]
        return Signature(self.greedy.name, dims, inputs, [1], [TensorInfo("tokens", "int32", [0, 3], 2)], [3], 0, False)

    @cached_property
    def sampler_signature(self) -> Signature:
        """The signature of the function that samples from a step's logits within limits, if the artifact has one."""
        assert self.logits_position is not None
        (vocab,) = (self.dims[at] for at in self.outputs[self.logits_position].dims if self.dims[at].size)
        sizes = [*TABLES.values(), limit_words(vocab.size or 0)]
        dims = [self.dims[self.inputs[0].dims[0]], vocab, DimInfo("edits", None, [], None)]
        dims += [DimInfo("fields", size, [], None) for size in sizes]
        tables = zip([*TABLES, LIMITS], ([0, 3], [2, 4], [0, 5]), strict=True)
        inputs = [TensorInfo("logits", "float32", [0, 1], None)]
        inputs += [TensorInfo(name, "int32", own, None) for name, own in tables]
        outputs = [TensorInfo(TOKENS, "int32", [0], None)]
        return Signature(self.name + SAMPLER_SUFFIX, dims, inputs, [], outputs, [], None, False)

    @cached_property
    def with_pools(self) -> Signature:
        """The signature of the entry point itself, which also takes and gives what the caches need."""
        if not self.caches:
            return self
        dims = [*self.dims]

        def new_dim(name: str, size: int | None = None) -> int:
            dims.append(DimInfo(name, size, [], None))
            return len(dims) - 1

        batch = self.inputs[0].dims[0]
        by_row = [TensorInfo(f"cache:{name}", "int32", [batch], None) for name in BY_ROW]
        names = dict(zip(cache_groups(self.caches), GROUP_NAMES, strict=False))
        pages = [TensorInfo(f"cache:{name}", "int32", [batch, new_dim(name)], None) for name, _ in names.values()]
        added = TensorInfo(ADDED, "int32", [batch], None)
        timesteps = {table: new_dim(name) for table, (_, name) in names.items()}
        slots = new_dim("cached_slots")
        pools = []
        for number, cache in enumerate(self.caches):
            own = [
                timesteps[cache.table] if cache.is_paged else slots,
                *(new_dim("features", size) for size in cache.frame),
            ]
            pools.append(TensorInfo(f"cache:{number}", cache.dtype, own, None))
        inputs = [*self.inputs, *by_row, *pages]
        outputs = [*self.outputs, added]
        if self.samples:
            for (name, fields), lines in zip(TABLES.items(), (batch, new_dim("edits")), strict=True):
                inputs.append(TensorInfo(name, "int32", [lines, new_dim("fields", fields)], None))
            outputs.append(TensorInfo(TOKENS, "int32", [batch], None))
        return dataclasses.replace(self, dims=dims, inputs=inputs + pools, outputs=outputs + pools, caches=())

    def with_first_outputs(self, count: int) -> Signature:
        if count not in self._shortened:
            self._shortened[count] = dataclasses.replace(self, outputs=self.outputs[:count])
        return self._shortened[count]

    @cached_property
    def _shortened(self) -> dict[int, Signature]:
        return {}

    @property
    def longest_stream(self) -> float:
        """The most timesteps that its caches let a stream get."""
        return min((each.max for each in self.caches if each.max is not None), default=math.inf)

    @property
    def is_step(self) -> bool:
        """Whether it has caches, and takes only ragged rows of tokens."""
        match self.inputs:
            case [tokens] if self.caches and tokens.dtype in INTEGERS:
                return [list(self.dims[index].over) for index in tokens.dims] == [[], tokens.dims[:1]]
        return False

    @property
    def logits_position(self) -> int | None:
        """The position of a step function's logits, if they are floats over its batch and one static dim."""
        position = self.output_positions.get("output", self.output_positions.get("logits"))
        if position is None or self.outputs[position].dtype not in FLOATS:
            return None
        dims = self.outputs[position].dims
        others = [bool(self.dims[index].size) for index in dims if index != self.inputs[0].dims[0]]
        return position if len(dims) == 2 and others == [True] else None

    @cached_property
    def arguments(self) -> list[TensorInfo]:
        return [*self.inputs, *map(self._lengths_tensor, self.input_lengths)]

    @cached_property
    def results(self) -> list[TensorInfo]:
        return [*self.outputs, *map(self._lengths_tensor, self.output_lengths)]

    @cached_property
    def dtypes(self) -> list[str]:
        return [tensor.dtype for tensor in self.arguments]

    @cached_property
    def numpy_dtypes(self) -> list[np.dtype[Any]]:
        return [*map(numpy_dtype, self.dtypes)]

    @cached_property
    def argument_names(self) -> list[str]:
        return [tensor.name for tensor in self.arguments]

    @cached_property
    def output_positions(self) -> dict[str, int]:
        return {tensor.name: position for position, tensor in enumerate(self.outputs)}

    @property
    def rows_entry(self) -> str:
        """The name of the entry point that takes packed rows, if the artifact has one."""
        return f"{self.name}.rows"

    @cached_property
    def packable_inputs(self) -> list[int]:
        """The positions of the inputs that the entry point for rows takes packed."""
        return self._packable(self.inputs)

    @cached_property
    def packable_outputs(self) -> list[int]:
        return self._packable(self.outputs)

    def _packable(self, tensors: Sequence[TensorInfo]) -> list[int]:
        batch = next((tensor.dims[0] for tensor in self.inputs if self._is_list_of_rows(tensor)), None)
        return [at for at, tensor in enumerate(tensors) if self._is_list_of_rows(tensor) and tensor.dims[0] == batch]

    def _is_list_of_rows(self, tensor: TensorInfo) -> bool:
        if len(tensor.dims) < 2 or self.ragged_dims(tensor) != [tensor.dims[1]]:
            return False
        return self.dims[tensor.dims[0]].size is None and list(self.dims[tensor.dims[1]].over) == [tensor.dims[0]]

    def describe_dim(self, index: int) -> str:
        dim = self.dims[index]
        return dim.name if dim.size is None else f"{dim.name}={dim.size}"

    def describe(self, tensor: TensorInfo) -> str:
        sparse = "" if tensor.sparse_dim is None else f" -> {self.describe_dim(tensor.sparse_dim)}"
        return f"{tensor.dtype}[{', '.join(map(self.describe_dim, tensor.dims))}]{sparse}"

    def ragged_dims(self, tensor: TensorInfo) -> list[int]:
        return [index for index in tensor.dims if self.dims[index].over]

    def named_lengths(self, output: TensorInfo) -> dict[str, int]:
        """An output's ragged dims: the first as NAME.lengths, and any other as NAME.lengths.DIM."""
        return {
            f"{output.name}.lengths" + (f".{self.dims[index].name}" if position else ""): index
            for position, index in enumerate(self.ragged_dims(output))
        }

    def _lengths_tensor(self, index: int) -> TensorInfo:
        return TensorInfo(self.dims[index].name, "int32", self.dims[index].over, None)


def public_functions(signatures: Sequence[Signature]) -> list[Signature]:
    """The signatures of all that a loaded model offers. A search over a step function comes before that."""
    own = (each for each in signatures if not each.name.endswith(SAMPLER_SUFFIX))
    return [each for signature in own for each in (signature.greedy_signature, signature) if each]


def main_function(signatures: Sequence[Signature]) -> str | None:
    """The only function, or the only one without caches."""
    candidates = [each for each in signatures if not each.caches] or signatures
    return candidates[0].name if len(candidates) == 1 else None


@dataclass(frozen=True)
class ParameterInfo:
    """A row of the parameter table. Without `panels`, the buffer holds this parameter alone, in row-major order.

    On a mesh, each rank's buffer holds its shard, which `cuts` takes from the whole.
    """

    name: str
    dims: Sequence[str]
    shape: Sequence[int]
    dtype: str
    mutable: bool
    buffer: str
    panels: Panels | None
    crc32: int | None  # It covers the value in row-major order. From format 5 on, the trailer stores it.
    cuts: Sequence[DimSharding | None]

    @property
    def buffer_dtype(self) -> str:
        return "int32" if self.panels and self.panels.bits else self.dtype

    def key(self, coordinates: Sequence[int]) -> str:
        """The name in an archive of the buffer of the rank at these coordinates."""
        return self.buffer + "".join(f"@{coordinates[cut.axis]}" for cut in self.cuts if cut)


@dataclass(frozen=True)
class TargetInfo:
    """The target that an artifact was built for.

    `needs` are the CPU features that the code uses, or the words of which a GPU's name must contain one.
    """

    name: str
    arch: str
    needs: Sequence[str]


@dataclass(frozen=True)
class Manifest:
    """The description of an artifact: its target, functions and parameters, and the options that it was built with."""

    target: TargetInfo
    functions: Sequence[Signature]
    parameters: Sequence[ParameterInfo]
    weight_bytes: int  # The bytes that one rank holds.
    mesh: Mesh | None
    layout: str
    # Format 1 does not record these.
    precision: str | None = None
    quantization: str | None = None

    def buffers(self) -> dict[str, ParameterInfo]:
        """Each buffer with one of its parameters, in the order of the numbers that their names begin with."""
        return {each.buffer: each for each in sorted(self.parameters, key=lambda each: int(each.buffer.split(".")[0]))}

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        fields["mesh"] = fields["mesh"] and Mesh(**fields["mesh"])
        fields["target"] = TargetInfo(**fields["target"])
        fields["functions"] = [_signature(each) for each in fields["functions"]]
        fields["parameters"] = [_parameter(each) for each in fields["parameters"]]
        return cls(**fields)


def _signature(fields: dict[str, Any]) -> Signature:
    tensors = {key: [TensorInfo(**each) for each in fields[key]] for key in ("inputs", "outputs")}
    fields.update(tensors, dims=[DimInfo(**each) for each in fields["dims"]])
    fields["caches"] = [CacheInfo(**each) for each in fields.get("caches", ())]
    fields["greedy"] = fields.get("greedy") and GreedySearch(**fields["greedy"])
    return Signature(**fields)


def _parameter(fields: dict[str, Any]) -> ParameterInfo:
    fields["cuts"] = [cut and DimSharding(**cut) for cut in fields["cuts"]]
    fields["panels"] = fields["panels"] and Panels(**fields["panels"])
    return ParameterInfo(**fields)
