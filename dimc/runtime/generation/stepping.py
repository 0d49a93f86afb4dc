"""Calls a step function on rows of tokens, and gets each row's next one: from the device, if the function samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from dimc.errors import DimcError
from dimc.format.caches import ADDED, PAGE_SIZE
from dimc.format.dtypes import Array
from dimc.format.manifest import RANDOM_PARAMETERS, TensorInfo
from dimc.format.sampling import TOKENS
from dimc.runtime.caches.pages import BlockTable
from dimc.runtime.calls.inputs import Argument
from dimc.runtime.calls.result import Result
from dimc.runtime.function import Function
from dimc.runtime.generation.sampling import Sampler, sampling_tables
from dimc.runtime.generation.streams import pools_of
from dimc.support.sampling import sampled_tokens

# A stream, the tokens that it gets, and how its next one is chosen.
Row = tuple[BlockTable, Sequence[int], Sampler]
_UNKNOWN_VOCAB = 2**31  # Tokens without a sparse dim may be any int32.


class StepFunction:
    """A step function with its pools.

    It `is_rewindable` while each token adds one timestep, and no other state changes. A stream can then be cut short
    anywhere, and can take another's pages.
    """

    def __init__(
        self, function: Function, cache_tokens: int | None, max_rows: int, step_tokens: float = math.inf
    ) -> None:
        if isinstance(function, Function) and function._signature.caches and not function._signature.is_step:
            raise DimcError(f"a step function's one input is integers over [batch, a ragged dim], unlike {function!r}")
        self.pools = pools_of(function, cache_tokens, max_rows, step_tokens)
        self.allocator = self.pools.allocator
        signature = function._signature
        (tokens,) = signature.inputs
        batch, chunk = (signature.dims[index] for index in tokens.dims)
        self.vocab = (tokens.sparse_dim is not None and signature.dims[tokens.sparse_dim].size) or _UNKNOWN_VOCAB
        self.token_dtype = tokens.dtype
        self.samples = signature.samples
        self.most_rows = batch.max or math.inf
        self.longest_row = chunk.max or math.inf
        self.decoder_start = signature.decoder_start
        self.longest_stream = signature.longest_stream
        has_state = any(each.mutable and each.name not in RANDOM_PARAMETERS for each in function._dimc_state.parameters)
        self.is_rewindable = (
            all(each.is_paged for each in signature.caches) and not has_state and not signature.writes_state
        )
        position = signature.logits_position
        sizes = [] if position is None else [signature.dims[index].size for index in signature.outputs[position].dims]
        self.logit_count = max(filter(None, sizes), default=self.vocab)
        self._sampler = function._sampler

    @property
    def budget(self) -> int:
        """The cache's budget, in timesteps."""
        return int(self.allocator.pages.most) * PAGE_SIZE

    def require_logits(self) -> None:
        if self.logit_count == _UNKNOWN_VOCAB:
            raise DimcError("min_p and a constraint need a step function whose tokens have a sparse_dim")

    def run(self, rows: Sequence[Row]) -> "StepOutput":
        """Run one step. If the call fails, no stream has changed. It frees no page."""
        block_tables, given, samplers = zip(*rows, strict=True)
        counts = [*map(len, given)]
        lengths = np.array(counts, np.int32)
        tokens = np.zeros((len(rows), max(counts)), self.token_dtype)
        tokens[np.arange(tokens.shape[1]) < lengths[:, None]] = [*chain.from_iterable(given)]
        tables = sampling_tables(samplers)
        result = self.pools.extend(block_tables, [tokens, lengths], tables)
        self.is_rewindable &= result[ADDED].tolist() == counts
        return StepOutput(result, tables, self._sampler)


@dataclass
class StepOutput:
    """What a step has computed for each row. Its logits leave the device only if they are asked for."""

    result: Result
    tables: Sequence[Array]
    sampler: Function | None

    def tokens(self, limits: Array | None = None) -> list[int]:
        """Each row's next token, within any `limits` as `dimc.format.sampling` defines them."""
        if limits is None and TOKENS in self.result:
            chosen = self.result[TOKENS]
        elif limits is None or not self.sampler:
            chosen = sampled_tokens(self.logits, self.tables[0], self.tables[1], limits)
        else:
            logits: Argument = self.result.on_device(self._info.name)
            if self._info.dtype != "float32" or self._is_transposed:
                logits = np.ascontiguousarray(self.logits, np.float32)
            chosen = self.sampler._run([logits, *self.tables, limits])[TOKENS]
        return list(chosen.tolist())

    @property
    def logits(self) -> Array:
        """The logits, as [batch, vocab]."""
        logits = self.result[self._info.name]
        return logits.T if self._is_transposed else logits

    @property
    def _is_transposed(self) -> bool:
        return self._info.dims[0] != self.result._signature.inputs[0].dims[0]

    @cached_property
    def _info(self) -> TensorInfo:
        signature = self.result._signature
        info = signature.outputs[self.result._position("output" if "output" in self.result else "logits")]
        if len(info.dims) != 2 or signature.inputs[0].dims[0] not in info.dims or signature.ragged_dims(info):
            raise DimcError(f"a step function's logits are over [batch, vocab], not {signature.describe(info)}")
        return info
