"""Declaring a model's functions and their inputs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import Any

from dimc.errors import DimcError
from dimc.format.dtypes import COMPLEX, FLOATS, INTEGERS, PARTS_NAME
from dimc.format.manifest import GreedySearch
from dimc.frontend.caches import Cache
from dimc.frontend.control.nested import flatten
from dimc.frontend.core.creation import dtype_name
from dimc.frontend.core.dims import Dim, as_dim, as_dims, over
from dimc.frontend.core.parameter import Parameter, state_variables
from dimc.frontend.nn.module import Module, parameter_paths
from dimc.frontend.rng.state import STATE_NAMES
from dimc.ir.dims import unique
from dimc.ir.graph import Location
from dimc.ir.types import TensorType

# A complex input arrives as a real one with this last dim, so that no target or server need know of it.
PAIR = Dim(2, name=PARTS_NAME)


class Spec:
    """The dims and dtype of one input. A float input's feature dim defaults to its last static dim."""

    def __init__(
        self,
        dims: Sequence[Dim],
        dtype: str,
        *,
        sparse_dim: Dim | None = None,
        feature_dim: Dim | EllipsisType | None = ...,
    ) -> None:
        self.dims = as_dims(dims, "Spec")
        self.dtype = dtype if dtype in COMPLEX else dtype_name(dtype)
        for dim in self.dims:
            if any(each.is_dynamic() and not each.root for each in (dim, *dim.over)):
                raise DimcError(f"an input cannot have the derived dim {dim}; give it a Dim of its own")
        if sparse_dim and self.dtype not in INTEGERS:
            raise DimcError(f"an input that is sparse over {sparse_dim} holds integers, not {self.dtype}")
        if feature_dim is ...:
            static = [dim for dim in self.dims if dim.is_static()]
            feature_dim = static[-1] if static and self.dtype in (*FLOATS, *COMPLEX) else None
        TensorType(self.dims, self.dtype).require(as_dims(feature_dim or (), "feature_dim"), "feature_dim")
        self.sparse_dim = sparse_dim and as_dim(sparse_dim, "sparse_dim")
        self.feature_dim = feature_dim


def _as_real(spec: Spec) -> Spec:
    if spec.dtype not in COMPLEX:
        return spec
    return Spec([*spec.dims, PAIR], COMPLEX[spec.dtype], feature_dim=spec.feature_dim)


class Export:
    """A function with the specs of its inputs. Calling it calls the function, so one export can use another."""

    def __init__(
        self,
        function: Callable[..., Any],
        specs: Mapping[str, Spec],
        model: object,
        train: bool,
        caches: Sequence[Cache] = (),
    ) -> None:
        self.function = function
        self.specs = {name: _as_real(spec) for name, spec in specs.items()}
        self.model = model
        self.train = train
        self.caches = caches
        self.greedy: GreedySearch | None = None  # What the runtime adds to a checkpoint's step function.
        self.decoder_start: int | None = None  # The decoder's first token, if a step function has an encoder.
        self.name: str = getattr(function, "__name__", "forward").replace("<lambda>", "forward")
        self.__doc__ = function.__doc__
        code = getattr(inspect.unwrap(function), "__code__", None)
        self.location = Location(code.co_filename, code.co_firstlineno) if code else None
        self.ragged_dims = ragged_dims([spec.dims for spec in self.specs.values()])
        try:
            inspect.signature(function).bind(**self.specs)
        except TypeError as error:
            raise DimcError(f"{self.name} does not take the inputs {', '.join(specs)} as keywords: {error}") from None
        keywords = [*self.specs, *(dim.name for dim in self.ragged_dims)]
        for keyword in keywords:
            if keywords.count(keyword) > 1:
                raise DimcError(
                    f"{self.name} has two inputs or ragged dims named {keyword!r}; callers pass a ragged dim's lengths "
                    "under its name, so each needs its own"
                )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<export {self.name}({', '.join(self.specs)})>"


def export(
    specs: Mapping[str, Spec], *, model: Module | None = None, train: bool = False, caches: Any = None
) -> Callable[[Callable[..., Any]], Export]:
    """Mark a function for compilation. Its parameters are named by their attribute paths from `model`.

    With `train`, dropout drops, and batch norm takes the batch's moments and updates its running ones.

    `caches` are those that it uses, alone or nested in lists and dicts. Each row of a call then continues a stream.
    The rows lie along the first dim of the first input.
    """
    if not isinstance(specs, Mapping) or not all(isinstance(k, str) and isinstance(v, Spec) for k, v in specs.items()):
        raise DimcError('dimc.export takes a dict of specs: @dimc.export({"x": dimc.Spec([batch, feat], "float32")})')
    if model is not None and not isinstance(model, Module | Mapping | list | tuple):
        raise DimcError(f"model= takes an rf.Module, not {type(model).__name__}")
    listed = [] if caches is None else _listed_caches(caches, specs)
    return lambda function: Export(function, specs, model, bool(train), listed)


def _listed_caches(caches: Any, specs: Mapping[str, Spec]) -> list[Cache]:
    leaves = flatten(caches, "caches")
    for path, leaf in leaves.items():
        if not isinstance(leaf, Cache):
            raise DimcError(f"{path} must be an rf.PagedCache or an rf.SlotCache, not {type(leaf).__name__}")
    first = next(iter(specs.values()), None)
    if not first or not first.dims or first.dims[0].is_static() or first.dims[0].over:
        raise DimcError("with caches, the first input's first dim counts the streams, and so is dynamic, as a batch is")
    return [*dict.fromkeys(leaves.values())]


def ragged_dims(tensors: Sequence[Sequence[Dim]]) -> tuple[Dim, ...]:
    """The dims whose lengths travel beside these tensors, in order: each comes after those that it ranges over."""
    return unique(each for dims in tensors for dim in dims for each in (*over(dim), dim) if each.over)


def name_parameters(exports: Sequence[Export]) -> dict[Parameter, list[str]]:
    """The attribute paths of each parameter. The first is its name, and weights may use any.

    Where one export's model is part of another's, the larger model does the naming.
    """
    paths: dict[Parameter, list[str]] = {}
    owners: dict[str, Parameter] = {}
    for found in sorted((list(parameter_paths(each.model)) for each in exports), key=len, reverse=True):
        named_before = set(paths)
        for path, parameter in found:
            if parameter in named_before:
                continue
            if owners.setdefault(path, parameter) is not parameter:
                raise DimcError(
                    f"two exports' models each have a parameter named {path!r}; "
                    "make both models attributes of one Module, and pass that as model="
                )
            paths.setdefault(parameter, []).append(path)
    return paths | {
        each: [f"{names[0]}:{key}"] for owner, names in paths.items() for key, each in state_variables(owner).items()
    }


def parameter_names(exports: Sequence[Export]) -> dict[Parameter, str]:
    """The name under which each parameter, and each part of the random state, is stored."""
    return {parameter: paths[0] for parameter, paths in name_parameters(exports).items()} | STATE_NAMES
