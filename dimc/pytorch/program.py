"""Makes an export and its weights from a program of `torch.export`."""

import importlib
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ml_dtypes
import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.frontend.core.arithmetic import broadcasting
from dimc.frontend.exports.declaration import Export, Spec, export
from dimc.ir.dims import show
from dimc.pytorch import graph
from dimc.pytorch.guards import parsed_guard
from dimc.pytorch.positional import Positional
from dimc.pytorch.rules.registry import CHECKED_ON_ENTRY, dtype_of
from dimc.pytorch.sizes import Size, SymbolicSizes, expression

_LEAST_EXPORTED = 2  # PyTorch gives this lower bound to every dynamic size.


def read_program(path: Path) -> ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            models = b"".join(archive.read(each) for each in archive.namelist() if re.search(r"models/.*json$", each))
        # transformers registers the classes of its outputs when their module is imported.
        for module in {*re.findall(rb"\b(transformers(?:\.[a-z_0-9]+)+)\.[A-Z]\w+", models)}:
            with suppress(ImportError):  # The file may only name it as a layer's source.
                importlib.import_module(module.decode())
        return torch.export.load(path)
    except OSError as error:
        raise DimcError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # PyTorch raises many kinds.
        raise DimcError(f"cannot read {path} as a file of torch.export.save: {error}") from None


def as_numpy(tensor: torch.Tensor) -> Array:
    is_bfloat16 = tensor.dtype == torch.bfloat16
    array: Array = (tensor.view(torch.int16) if is_bfloat16 else tensor).numpy(force=True)
    return array.view(ml_dtypes.bfloat16) if is_bfloat16 else array


def output_names(program: ExportedProgram) -> list[str]:
    """Name a program's outputs: by a dict's keys, or as `output` with any index in a tuple."""
    structure = program.call_spec.out_spec
    paths = [path for path, _ in pytree.tree_flatten_with_path(structure.unflatten(range(structure.num_leaves)))[0]]
    names = ["_".join(re.sub(r"\W", "", str(key)) for key in path) for path in paths]
    return [name if name.isidentifier() else f"output_{name}".rstrip("_") for name in names]


class ImportedProgram:
    """A program as a function of dimc's tensors.

    `parameters` are the parameters and the floating buffers that it uses, by their names in PyTorch, and `weights`
    are their values.
    """

    def __init__(self, program: ExportedProgram) -> None:
        self._guards = getattr(program, "_guards_code", [])
        with warnings.catch_warnings(action="ignore"):  # They are about PyTorch's own code.
            self._program = graph.decomposed(program)
        signature = self._program.graph_signature
        if changed := [each.target for each in signature.output_specs if each.kind != OutputKind.USER_OUTPUT]:
            raise DimcError(f"the program changes {changed[0]}; call the model's eval() before you export it")
        nodes = {node.name: node for node in self._program.graph.find_nodes(op="placeholder")}
        given = [each.arg.name for each in signature.input_specs if each.kind == InputKind.USER_INPUT]
        examples = {name: nodes[name].meta.get("val") for name in given}
        self._inputs = {name: each for name, each in examples.items() if isinstance(each, torch.Tensor)}
        self._batch = rf.Dim(name="batch")
        self._sizes = self._input_sizes()
        self._specs = {name: self._spec(nodes[name]) for name in self._inputs}
        self._stored = {
            each.arg.name: str(each.target)
            for each in signature.input_specs
            if each.arg.name not in given and nodes[each.arg.name].users
        }
        state = self._program.state_dict
        floats = (name for name in self._stored.values() if name in state and state[name].is_floating_point())
        self.weights = {name: as_numpy(state[name]) for name in floats}
        trained = {*signature.parameters}
        self.parameters = {
            name: rf.Parameter(
                self._static_dims(state[name]), dtype_of(state[name].dtype), auxiliary=name not in trained
            )
            for name in self.weights
        }

    def exported(self) -> Export:
        def forward(**inputs: rf.Tensor) -> dict[str, rf.Tensor]:
            return self(**inputs)

        return export(self._specs, model=self.parameters)(forward)  # type: ignore[arg-type]

    def __call__(self, **inputs: rf.Tensor) -> dict[str, rf.Tensor]:
        """Run the program on dimc's tensors.

        Each input has a batch and then a dim for each further axis, in PyTorch's order. So has each output.
        """
        given = {}
        replaced: dict[rf.Dim, rf.Dim] = {}
        for name, spec in self._specs.items():
            tensor = inputs[name]
            if [dim.dimension for dim in tensor.dims[1:]] != [dim.dimension for dim in spec.dims[1:]]:
                raise DimcError(f"{name} has the dims {show(tensor.dims)}, and needs some like {show(spec.dims)}")
            pairs = [*zip(spec.dims, tensor.dims, strict=True)]
            replaced |= {own: dim for own, dim in pairs if own.is_dynamic() or own is self._batch}
            axes = [None, *(replaced.get(own, own) for own in spec.dims[1:])]
            given[name] = _positional(Positional(tensor, [None, *tensor.dims[1:]]).renamed(axes), axes)
        for own, dim in replaced.items():
            if own.max is not None and (dim.max is None or dim.max > own.max):
                rf.assert_(dim.get_size_tensor() <= own.max, f"the model takes a {dim.name} of at most {own.max}")
        with broadcasting():
            return self._forward(given, self._sizes.copy(replaced), replaced[self._batch])

    def _input_sizes(self) -> SymbolicSizes:
        """Find the dims of the inputs. A ragged dim is named after the first input and axis that have it."""
        if not self._inputs:
            raise DimcError("the program has no tensor as an input")
        ones = set()
        for name, example in self._inputs.items():
            first = expression(example.shape[0]) if example.dim() else None
            if first is None or not (first == 1 or first.is_Symbol):
                shape = [*example.shape]
                raise DimcError(f"{name} has the shape {shape}; export for one example, so that its first axis is 1")
            ones |= first.free_symbols
        dims: dict[Size, list[rf.Dim]] = {}
        for name, example in self._inputs.items():
            shape = [*map(expression, example.shape)]
            for at, size in enumerate(shape):
                if not size.is_number and size not in ones and shape[: at + 1].count(size) > len(dims.get(size, [])):
                    limit = self._program.range_constraints.get(size)
                    most = int(limit.upper) if limit and limit.upper < 2**31 else None
                    dims.setdefault(size, []).append(rf.Dim(name=f"{name}_{at}", over=self._batch, max=most))
        return SymbolicSizes(dims, ones)

    def _static_dims(self, tensor: torch.Tensor) -> list[rf.Dim]:
        return self._sizes.dims(map(self._sizes.of, tensor.shape))

    def _spec(self, node: torch.fx.Node) -> Spec:
        """Return the `Spec` of one of the program's inputs.

        An input that is embedded is sparse over the smallest of those tables.
        """
        example = node.meta["val"]
        embeddings = [*graph.embeddings_of(node)]
        for each in embeddings:
            each.meta[CHECKED_ON_ENTRY] = True
        rows = [self._sizes.of(each.args[0].meta["val"].shape[0]) for each in embeddings]
        dims = [self._batch, *self._sizes.dims(map(self._sizes.of, example.shape[1:]))]
        return Spec(dims, dtype_of(example.dtype), sparse_dim=self._sizes.dim(min(rows)) if rows else None)

    def _forward(self, given: dict[str, Positional], sizes: SymbolicSizes, batch: rf.Dim) -> dict[str, rf.Tensor]:
        for placeholder, name in self._stored.items():
            tensor: rf.Tensor
            if name in self.parameters:
                tensor = self.parameters[name]
            else:
                held = (self._program.state_dict | self._program.constants)[name]
                values = as_numpy(held).astype(dtype_of(held.dtype))
                if not held.is_floating_point() and (values != as_numpy(held)).any():
                    raise DimcError(f"{name} holds integers beyond 32 bits")
                tensor = rf.convert_to_tensor(values, dims=sizes.dims(map(sizes.of, held.shape)))
            given[placeholder] = _positional(tensor, tensor.dims)
        for condition, text in self._assumptions():
            rf.assert_(sizes.number(sizes.of(condition)), f"the program was exported for {text}")
        results = zip(output_names(self._program), graph.run(self._program.graph, sizes, given), strict=True)
        return {name: _output(each, sizes, batch) for name, each in results if each is not None}

    def _assumptions(self) -> Iterator[tuple[Size, str]]:
        """What the export has assumed of the sizes, except that they are not 0 or 1."""
        for name, example in self._inputs.items():
            for at, size in enumerate(map(expression, example.shape[1:]), 1):
                if (limit := self._program.range_constraints.get(size)) and limit.lower > _LEAST_EXPORTED:
                    yield sympy.Ge(size, limit.lower, evaluate=False), f"{name}.size({at}) >= {limit.lower}"
        shapes = {name: [*map(expression, each.shape)] for name, each in self._inputs.items()}
        for text in self._guards:
            if (condition := parsed_guard(text, shapes)) is not None:
                yield condition, re.sub(r"L\['(\w+)'\]", r"\1", text)


def _output(result: Any, sizes: SymbolicSizes, batch: rf.Dim) -> rf.Tensor:
    if not isinstance(result, Positional):
        result = Positional(rf.convert_to_tensor(sizes.number(sizes.of(result))), [])
    first = 1 if result.axes and result.axes[0] is None else 0
    result, dims = result.along(*range(first, len(result.axes)))
    tensor = result.tensor if batch in result.tensor.dims else rf.expand_dim(result.tensor, batch)
    return tensor.copy_transpose([batch, *dims])


def _positional(tensor: rf.Tensor, dims: Sequence[rf.Dim | None]) -> Positional:
    axes = [None if dim is None or dim.dimension == 1 else dim for dim in dims]
    return Positional(Positional(tensor, dims).renamed(axes), axes)
