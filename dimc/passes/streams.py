"""Changes what a function with caches takes and gives, and its signature with it. No result of the user's changes."""

from collections.abc import Sequence
from dataclasses import replace

from dimc.format.manifest import Signature
from dimc.format.sampling import TABLES
from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.program import Program
from dimc.ir.rewrite import Rewriter
from dimc.ir.types import TensorType
from dimc.ir.uses import rounding_of


def prepare_streams(
    program: Program, signatures: Sequence[Signature], *, narrows: bool, samples: bool
) -> tuple[Program, list[Signature]]:
    """Prepare the functions that have caches.

    With `narrows`, pools that are only read in 16 bits hold those. With `samples`, steps choose their tokens.
    """
    functions = dict(program.functions)
    prepared = {each.name: each for each in signatures}
    for name in (each.name for each in signatures if each.caches):
        rewriter = _PrepareStreams(functions[name], prepared[name], narrows, samples)
        functions[name] = rewriter.run()
        prepared[name] = rewriter.signature
        if prepared[name].samples:
            sampler = prepared[name].sampler_signature
            functions[sampler.name] = _sampler(sampler)
            prepared[sampler.name] = sampler
    return Program(functions) if any(each.caches for each in signatures) else program, [*prepared.values()]


def _sampler(signature: Signature) -> Block:
    builder = Builder()
    dims = [DimExpr(each.size, name=each.name, max=each.max) for each in signature.dims]
    operands = [
        builder.argument(TensorType(tuple(dims[at] for at in each.dims), each.dtype)) for each in signature.inputs
    ]
    logits, options, edits, limits = operands
    return builder.finish(
        [builder.emit(ops.Sample(logits.dims[1], options.dims[1], edits.dims, limits.dims[1:]), *operands)]
    )


def with_timesteps_of(function: Block, signature: Signature) -> Signature:
    """The signature, with the timesteps that the function's pools have."""
    pools = zip(signature.caches, _pools(function, signature), strict=True)
    return replace(signature, caches=[replace(each, frame=[dim.size for dim in pool.dims[1:]]) for each, pool in pools])


def _pools(function: Block, signature: Signature) -> Sequence[Value]:
    end = len(signature.with_pools.inputs)
    return function.arguments[end - len(signature.caches) : end]


def _stored_type(function: Block, pool: Value) -> str:
    """The 16-bit type to which all readers of the pool's timesteps round them, or else its own."""
    match function.users[pool]:
        case [Value(ops.Overwrite()) as written] if pool.dtype == "float32":
            reads = function.users[written]
            types = {rounding_of(function, each) if isinstance(each.op, ops.Gather) else None for each in reads}
            return (types.pop() if len(types) == 1 else None) or pool.dtype
    return pool.dtype


class _PrepareStreams(Rewriter):
    """Rewrites one function with caches. `signature` is that of the new function."""

    def __init__(self, old: Block, signature: Signature, narrows: bool, samples: bool) -> None:
        super().__init__(old)
        pools = _pools(old, signature)
        self._types = {pool: _stored_type(old, pool) if narrows else pool.dtype for pool in pools}
        self._first_pool = pools[0]
        self._logits = signature.logits_position if samples and signature.is_step else None
        caches = [replace(each, dtype=self._types[pool]) for each, pool in zip(signature.caches, pools, strict=True)]
        self.signature = replace(signature, caches=caches, samples=self._logits is not None)

    def run(self) -> Block:
        """Rebuild the function with narrow pools, and with any sampling after its logits."""
        batch = self.old.arguments[0].dims[0]
        tables = []
        for argument in self.old.arguments:
            self.location = argument.location
            if argument is self._first_pool and self._logits is not None:
                shapes = zip((batch, DimExpr(name="edits")), map(DimExpr, TABLES.values()), strict=True)
                tables = [self.argument(TensorType(dims, "int32")) for dims in shapes]
            dtype = self._types.get(argument, argument.dtype)
            self.replacements[argument] = self.argument(replace(argument.type, dtype=dtype))
        for value in self.old.values:
            self.location = value.location
            self.replacements[value] = self._control(value) if value.op.regions else self.rewrite(value)
        results = self.handed_on(self.old.results, None)
        if self._logits is not None:
            logits = self.cast(results[self._logits], "float32")
            options, edits = tables
            (vocab,) = logits.type.without([batch])
            sample = ops.Sample(vocab, options.dims[1], edits.dims)
            results.insert(len(self.signature.outputs) + 1, self.emit(sample, logits, options, edits))
        return self.finish(results)

    def rewrite(self, value: Value) -> Value:
        operands = [*map(self.new, value.operands)]
        if isinstance(value.op, ops.Overwrite):
            operands[1] = self.cast(operands[1], operands[0].dtype)
        return self.emit(value.op, *operands)
