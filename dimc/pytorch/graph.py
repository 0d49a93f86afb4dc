"""Runs an exported graph's nodes through their rules."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

import dimc.frontend as rf
from dimc.errors import DimcError, listing
from dimc.frontend.core.trace import current_trace
from dimc.ir.graph import Location
from dimc.pytorch.decompositions import DECOMPOSITIONS
from dimc.pytorch.positional import Positional, broadcast
from dimc.pytorch.rules import rule_of
from dimc.pytorch.rules.registry import AtenCall, dtype_of, require
from dimc.pytorch.sizes import SymbolicSizes

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)
_IGNORED = ("aten._assert_tensor_metadata.default", "aten.sym_constrain_range_for_size.default")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def decomposed(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Rewrite a program without writes in place, and in ops that have rules. If others remain, an error lists them."""
    table = {op: each for op, each in torch.export.default_decompositions().items() if not rule_of(op)}
    program = program.run_decompositions(table | DECOMPOSITIONS)
    nodes = (
        node for module in program.graph_module.modules() if hasattr(module, "graph") for node in module.graph.nodes
    )
    calls = (node for node in nodes if node.op not in ("placeholder", "output", "get_attr"))
    if missing := [f"{node.target} at {_line(node) or 'an unknown line'}" for node in calls if not _is_known(node)]:
        raise listing("dimc cannot translate these ops:", [*dict.fromkeys(missing)], most=len(missing))
    return program


def embeddings_of(node: Node) -> Iterator[Node]:
    """The embeddings that look up this node's values, as they are, in a table of static size."""
    for user in node.users:
        if str(user.target) == "aten.embedding.default" and user.args[1] is node:
            if isinstance(user.args[0].meta["val"].shape[0], int):
                yield user
        elif str(user.target) in ("aten.view.default", "aten.alias.default"):
            yield from embeddings_of(user)


def _is_known(node: Node) -> bool:
    is_number = isinstance(node.meta.get("val"), _SYMBOLIC)
    is_check = str(node.target) in (*_IGNORED, "aten._assert_scalar.default", "aten._assert_async.msg")
    return (
        is_number
        or is_check
        or node.target in (operator.getitem, torch.ops.higher_order.cond)
        or rule_of(node.target) is not None
    )


def _line(node: Node) -> Location | None:
    """The innermost line that is not PyTorch's own."""
    frames = [Location(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    own = [each for each in frames if not re.search(r"[/\\]torch[/\\]", each.file)] or frames
    return own[-1] if own else None


def run(graph: torch.fx.Graph, sizes: SymbolicSizes, given: Mapping[str, Any]) -> Sequence[Any]:
    """Translate a graph node by node, and return its results. `given` has the values of its placeholders."""
    values: dict[Node, Any] = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            values[node] = given.get(node.name)
            continue
        if node.op == "get_attr":
            values[node] = getattr(graph.owning_module, node.target).graph
            continue
        arguments, options = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            return [*arguments[0]]
        line = _line(node)
        current_trace().fixed_location = line or current_trace().location
        try:
            values[node] = _translated(node, sizes, arguments, options)
        except DimcError as error:
            raise DimcError(f"{node.target}: {error.message}", where=str(line) if line else None) from None
    return []


def _translated(node: Node, sizes: SymbolicSizes, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Translate one node of the graph, which gives a size, a tensor or several."""
    example = node.meta.get("val")
    if isinstance(example, _SYMBOLIC):
        size = sizes.of(example)
        if str(node.target) in ("aten._local_scalar_dense.default", "aten.item.default"):
            sizes.values[size] = arguments[0].renamed([None] * len(arguments[0].axes))
        return sizes.number(size) if size.is_number else size
    if node.target is operator.getitem:
        return arguments[0][arguments[1]] if arguments[1] < len(arguments[0]) else None
    if node.target is torch.ops.higher_order.cond:
        return [_conformed(*pair, sizes) for pair in zip(_chosen(sizes, *arguments), example, strict=True)]
    if str(node.target) == "aten._assert_async.msg":
        return rf.assert_(arguments[0].tensor, arguments[1])
    if not (rule := rule_of(node.target)):
        if str(node.target) not in _IGNORED and arguments[0] is not True:
            rf.assert_(sizes.number(arguments[0]), str(arguments[1]))
        return None
    if isinstance(example, torch.Tensor):
        return _conformed(rule(AtenCall(sizes, node, example), *arguments, **options), example, sizes)
    assert isinstance(example, Sequence)
    results = rule(AtenCall(sizes, node, example[0]), *arguments, **options)
    return [_conformed(each, own, sizes) for each, own in zip(results, example, strict=False)]


def _chosen(
    sizes: SymbolicSizes, condition: Any, if_true: torch.fx.Graph, if_false: torch.fx.Graph, operands: Sequence[Any]
) -> Iterator[Positional]:
    """Translate `torch.cond`. Rows may choose differently, so both branches are computed."""
    is_tensor = isinstance(condition, Positional)
    holds = condition.renamed([None] * len(condition.axes)) if is_tensor else sizes.number(sizes.of(condition))
    results = []
    for branch in (if_true, if_false):
        names = [node.name for node in branch.find_nodes(op="placeholder")]
        results.append(run(branch, sizes, dict(zip(names, operands, strict=True))))
    for pair in zip(*results, strict=True):
        require([*map(sizes.size, pair[0].axes)] == [*map(sizes.size, pair[1].axes)], "branches of different shapes")
        aligned, axes = broadcast(sizes, pair)
        yield Positional(rf.where(holds, *aligned), axes)


def _conformed(result: Positional, example: torch.Tensor, sizes: SymbolicSizes) -> Positional:
    """Return the result with PyTorch's type, no dim of size 1, and for each dynamic size a dim that later rules know it
    by.
    """
    axes = [*result.axes]
    for at, (dim, size) in enumerate(zip(result.axes, map(sizes.of, example.shape), strict=True)):
        axes[at] = None if size == 1 else sizes.adopted(size, dim, axes) if dim else sizes.dim(size, axes)
    return Positional(rf.cast(result.renamed(axes), dtype_of(example.dtype)), axes)
