"""The entry points of a function whose buffers have capacities in place of exact sizes.

dimc's runtime calls the body through the entry point for buckets. The usual entry points let stock IREE call it too.
They take each buffer's shape for its capacity, wait for the body's report of its checks and of the results' true sizes,
and cut the results to those.
"""

from collections.abc import Mapping, Sequence

from dimc.format.buckets import Convention, bucket_entry
from dimc.format.manifest import Signature
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import HANDLE, I32
from dimc.targets.common.emit.tensors import TensorCode
from dimc.targets.iree.lowering import entries


def body_name(signature: Signature) -> str:
    return f"{signature.name}.body"


def of(
    code: TensorCode,
    signature: Signature,
    body: Block,
    convention: Convention,
    reflection: Mapping[str, str],
    takes_rows: bool,
) -> list[str]:
    """Return the text of all entry points of one function."""
    takes = [HANDLE] * len(convention.argument_axes)
    gives = len(convention.result_axes)
    exact = f"{signature.name}.exact"
    if takes_rows:
        stock = [
            entries.padded_entry(signature, exact, reflection),
            entries.forwarding(signature.rows_entry, exact, takes, gives, {}),
        ]
    else:
        stock = [entries.forwarding(signature.name, exact, takes, gives, reflection)]
    padded = [*[HANDLE] * len(body.arguments), I32]
    for_buckets = entries.forwarding(bucket_entry(signature.name), body_name(signature), padded, gives + 1, {})
    return [*stock, for_buckets, _exact(code, exact, signature, body, convention)]


def _exact(code: TensorCode, name: str, signature: Signature, body: Block, convention: Convention) -> str:
    """Emit the function that takes and gives buffers of exact sizes, and calls the body."""
    arguments = [code.fresh(HANDLE) for _ in convention.argument_axes]
    with entries.function(code, name, arguments, len(convention.result_axes), is_shared=True):
        sizes: dict[int, Ssa] = {}
        for handle, numbers in zip(arguments, convention.argument_axes, strict=True):
            for axis, number in enumerate(numbers):
                if number is not None and number not in sizes:
                    sizes[number] = entries.size_of(code, handle, axis)
        further = [
            _measures(code, arguments[at], body.arguments[at], _extent(code, signature, arguments, at))
            for at in convention.measured
        ]
        further += [code.handle(code.splat(sizes[number].to_int32(), [], "int32")) for number in range(len(sizes))]
        operands = [*arguments, *further, code.constant(0, I32)]
        *results, handle = entries.call(code, body_name(signature), operands, len(body.results))
        report = code.held_by(handle, body.results[-1].dims, "int32")
        status, *reported = (code.element(report, [cell]) for cell in range(report.dims[0].size))
        code.require_status(status, convention.messages)
        sizes |= {
            number: code.after_effects(size).max(0).to_index() for number, size in enumerate(reported, len(sizes))
        }
        true_shapes = [
            [None if each is None else sizes[each] for each in numbers] for numbers in convention.result_axes
        ]
        entries.give(code, [_cut(code, *each) for each in zip(results, body.results, true_shapes, strict=False)])
    return "\n".join(code.lines)


def _extent(code: TensorCode, signature: Signature, arguments: Sequence[Ssa], lengths: int) -> Ssa:
    """Return the extent of an input along the ragged dim whose lengths are the argument at this position."""
    full = signature.with_pools
    dim = signature.input_lengths[lengths - len(full.inputs)]
    position, tensor = next((at, each) for at, each in enumerate(full.inputs) if dim in each.dims)
    return entries.size_of(code, arguments[position], tensor.dims.index(dim))


def _measures(code: TensorCode, handle: Ssa, lengths: Value, extent: Ssa) -> Ssa:
    """Make the empty tensor of shape [longest, total, 0] that tells the body the capacities for these lengths.

    The body refuses a length beyond the extent, but only after it has allocated its memory. So both are clamped here.
    """
    dims = entries.dims_of(code, handle, lengths.dims)

    def measured() -> Ssa:
        tensor = code.held_by(handle, dims, "int32")
        scalars = code.to_host([code.reduce(name, tensor, dims, 0) for name in ("maximum", "add")])
        longest, total = (each.max(0).to_index() for each in scalars)
        is_valid = longest.compare("le", extent)
        return entries.empty_handle(code, [longest.min(extent), is_valid.select(total, extent), 0], "int32")

    def nothing() -> Ssa:
        return entries.empty_handle(code, [code.index(0), code.index(0), 0], "int32")

    is_empty = code.is_empty(dims)
    return code.either(is_empty, HANDLE, nothing, measured) if is_empty else measured()


def _cut(code: TensorCode, handle: Ssa, result: Value, sizes: Sequence[Ssa | None]) -> Ssa:
    """Cut a result down to its true sizes. Along an axis whose size is None, it stays whole."""
    if not any(sizes):
        return handle
    wholes = entries.dims_of(code, handle, result.dims)
    parts: list[DimExpr] = [code.new_dim(size) if size else dim for size, dim in zip(sizes, wholes, strict=True)]

    def corner() -> Ssa:
        tensor = code.held_by(handle, wholes, result.dtype)
        for whole, part in zip(wholes, parts, strict=True):
            tensor = tensor if whole is part else code.slice(tensor, whole, part)
        return code.handle(tensor)

    is_empty = code.is_empty(parts)
    assert is_empty
    return code.either(
        is_empty, HANDLE, lambda: entries.empty_handle(code, [*map(code.size, parts)], result.dtype), corner
    )
