"""Compares the answers of an imported program with those that PyTorch gives for each row alone."""

from collections.abc import Mapping

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from dimc.format.dtypes import Array
from dimc.pytorch.program import as_numpy, output_names


def answer_alone(
    program: ExportedProgram, module: torch.nn.Module, row: Mapping[str, Array]
) -> dict[str, Array] | None:
    """Run one row through PyTorch, or return None if it refuses that. Inputs and outputs have no batch axis."""
    examples = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    given = [each.arg for each in program.graph_signature.input_specs if each.kind == InputKind.USER_INPUT]
    leaves = [
        torch.tensor(row[each.name][None]).to(examples[each.name].dtype)
        if each.name in row
        else getattr(each, "value", None)
        for each in given
    ]
    arguments, keywords = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    try:
        with torch.no_grad():
            results = pytree.tree_leaves(module(*arguments, **keywords))
    except (RuntimeError, AssertionError, IndexError, ValueError):
        return None
    named = zip(output_names(program), results, strict=True)
    arrays = {name: as_numpy(torch.as_tensor(each)) for name, each in named if each is not None}
    return {name: each[0] if each.shape[:1] == (1,) else each for name, each in arrays.items()}
