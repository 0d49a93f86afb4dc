"""The templates of `extern_data` and `model_outputs`, and the dims that a config makes for them."""

from collections import UserDict
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.frontend.compat.dims import DimKind
from dimc.frontend.exports.declaration import Spec
from dimc.returnn.config import get_global_config
from dimc.returnn.vocabulary import as_vocabulary

_SHAPE_OPTIONS = (
    "dims",
    "dim_tags",
    "shape",
    "dim",
    "feature_dim",
    "feature_dim_axis",
    "batch_dim_axis",
    "time_dim_axis",
)
_OPTIONS = (*_SHAPE_OPTIONS, "name", "sparse", "sparse_dim", "dtype", "vocab", "version", "available_for_inference")
_ONLY_OF_ENTRIES = ("dim_tags", "shape", "dim", "sparse", "batch_dim_axis", "time_dim_axis", "vocab")


class _AnyDim(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, rf.Dim)


class ConfigDim(rf.Dim, metaclass=_AnyDim):
    """Stands in for RETURNN's `Dim`, and makes plain dims.

    RETURNN learns later what a dim's lengths range over, and here that is the batch.
    """

    def __new__(cls, dimension: Any = None, **options: Any) -> Any:
        if options.get("kind") == DimKind.Batch:
            return rf.batch_dim
        if options.get("vocab") is not None:
            options["vocab"] = as_vocabulary(options["vocab"])
        lengths = options.pop("dyn_size_ext", None) if dimension is None else dimension
        if isinstance(lengths, rf.Tensor) and not lengths.is_template:
            return rf.Dim(lengths, **options)
        if lengths is None or isinstance(lengths, rf.Tensor):
            options.setdefault("over", rf.batch_dim if lengths is None else lengths.dims)
            options["name"] = _unused_name(options.get("name") or options.get("description") or "time")
            return rf.Dim(None, **options)
        return rf.Dim(dimension, **options)


class _AnyTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, rf.Tensor)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, rf.Tensor)


class ConfigTensor(rf.Tensor, metaclass=_AnyTensor):
    """Stands in for RETURNN's `Tensor`, and makes plain tensors.

    It also takes an entry of `extern_data`, as in `Tensor(name, **entry)`.
    """

    def __new__(cls, name: str | None = None, *described: Any, **options: Any) -> Any:
        options = dict(zip(("dims", "dtype"), described, strict=False)) | options
        is_entry = options.keys() & _ONLY_OF_ENTRIES or (options.get("sparse_dim") and not options.get("dtype"))
        if is_entry and "raw_tensor" not in options:
            return template_of(name or "data", options)
        if options.get("vocab") is not None:
            options["vocab"] = as_vocabulary(options["vocab"])
        return rf.Tensor(name, **options)


def _unused_name(name: str) -> str:
    """Number a dim's name if the config has used it before. Callers pass a ragged dim's lengths under its name."""
    config = get_global_config(return_empty_if_none=True)
    assert config
    config.dim_names[name] += 1
    return name if config.dim_names[name] == 1 else f"{name}{config.dim_names[name]}"


def spatial_dim(description: str, dimension: int | None = None, **options: Any) -> rf.Dim:
    dim: rf.Dim = ConfigDim(dimension, name=description, **options)
    return dim


feature_dim = spatial_dim


class TensorDict(UserDict[str, rf.Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        raise DimcError(f"there is no {name!r} here, only {', '.join(self)}; see available_for_inference")

    def update(self, data: Any = (), /, **options: Any) -> None:
        """Add entries. One that is not a tensor describes a template."""
        self.data |= {name: template_of(name, each) for name, each in dict(data).items()}


def template_of(name: str, options: Any) -> rf.Tensor:
    """Make an input's template from its dims, or from the older `shape`, `dim` and `sparse`."""
    if isinstance(options, rf.Tensor):
        return options
    if not isinstance(options, Mapping):
        raise DimcError(f"{name} is described by a dict such as {{'dims': [...], 'dtype': ...}}, not by {options!r}")
    if unknown := [each for each in options if each not in _OPTIONS]:
        raise DimcError(f"dimc does not support the option {unknown[0]!r} of {name}; give its dims")
    sparse_dim = options.get("sparse_dim")
    vocab = None if sparse_dim and sparse_dim.vocab else as_vocabulary(options.get("vocab"))
    if options.get("sparse") and not sparse_dim and (classes := options.get("dim") or (vocab and vocab.num_labels)):
        sparse_dim = rf.Dim(classes, name=f"{name}_classes")
    is_sparse = bool(sparse_dim or options.get("sparse"))
    given = options.get("dims", options.get("dim_tags"))
    dims = _dims_of_shape(name, options, is_sparse) if given is None else [*given]
    dtype = options.get("dtype") or ("int32" if is_sparse else "float32")
    template = rf.Tensor(name, dims, dtype, sparse_dim=sparse_dim, feature_dim=_feature_dim(options, dims, is_sparse))
    if vocab and (labelled := template.sparse_dim or template.feature_dim) and not getattr(labelled, "vocab", None):
        if vocab.num_labels != labelled.dimension:
            raise DimcError(f"{name} has the classes {labelled}, but its vocab has {vocab.num_labels} labels")
        setattr(labelled, "vocab", vocab)  # noqa: B010
    return template


def _feature_dim(options: Mapping[str, Any], dims: list[rf.Dim], is_sparse: bool) -> rf.Dim | None:
    if "feature_dim" in options:
        return options["feature_dim"] or None
    if "feature_dim_axis" in options:
        return None if options["feature_dim_axis"] is None else dims[options["feature_dim_axis"]]
    return None if is_sparse else next((dim for dim in reversed(dims) if dim.is_static()), None)


def _dims_of_shape(name: str, options: Mapping[str, Any], is_sparse: bool) -> list[rf.Dim]:
    shape = options.get("shape")
    if shape is None:
        if not is_sparse and "dim" not in options:
            raise DimcError(f"{name} needs its dims")
        shape = [None] if options.get("time_dim_axis", 1) is not None else []
        shape += [] if is_sparse else [options["dim"]]
    dims: list[rf.Dim] = []
    for axis, size in enumerate(shape):
        kind = "time" if size is None else "features"
        is_first = all((earlier is None) != (size is None) for earlier in shape[:axis])
        dims.append(ConfigDim(size, name=f"{name}_{kind}{'' if is_first else axis}"))
    if (batch_axis := options.get("batch_dim_axis", 0)) is not None:
        dims.insert(batch_axis, rf.batch_dim)
    return dims


def specs_of(templates: Iterable[tuple[str, rf.Tensor]]) -> dict[str, Spec]:
    return {
        name: Spec(each.dims, each.dtype, sparse_dim=each.sparse_dim, feature_dim=each.feature_dim)
        for name, each in templates
    }
