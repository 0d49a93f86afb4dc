"""The modules that a config gets when it imports `returnn`."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import math
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import dimc.frontend as rf
from dimc.returnn import config, gathering, templates, vocabulary
from dimc.returnn.absence import absent

ROOT = "returnn"
_FRONTEND = f"{ROOT}.frontend"


class BehaviorVersion:
    @staticmethod
    def get() -> int:
        return config.behavior_version(config.get_global_config(raise_exception=False))

    get_if_set = get


class ForwardCallbackIface:
    """Stands in for RETURNN's class of that name.

    A config may derive from it. Whoever calls the artifact gets the outputs instead.
    """


class CollectOutputsDict(dict[str, Any]):
    """RETURNN's dict of layers' outputs.

    It keeps every layer's output, since one that is not used costs an artifact nothing.
    """

    def __init__(self, *items: Any, allowed_key_patterns: object = None, **named: Any) -> None:
        super().__init__(*items, **named)


def _do_nothing(*_: object, **__: object) -> None:
    pass


_TENSORS = {
    "Tensor": templates.ConfigTensor,
    "Dim": templates.ConfigDim,
    "TensorDict": templates.TensorDict,
    "batch_dim": rf.batch_dim,
    "single_step_dim": rf.single_step_dim,
}
_OLDER_TENSORS = _TENSORS | {
    "Data": templates.ConfigTensor,
    "SpatialDim": templates.spatial_dim,
    "FeatureDim": templates.feature_dim,
}
_UTILITIES = {"NotSpecified": ..., "BehaviorVersion": BehaviorVersion, "get_fwd_compat_kwargs": dict}
_MEMBERS: Mapping[str, Mapping[str, object]] = {
    "tensor": _TENSORS,
    "tensor.tensor": _TENSORS,
    "tensor.dim": _TENSORS,
    "tensor.tensor_dict": _TENSORS,
    "tf.util.data": _OLDER_TENSORS,
    "frontend": _TENSORS | {"gather": gathering.gather},
    "frontend.array_": {"gather": gathering.gather},
    "config": {
        "Config": config.ReturnnConfig,
        "get_global_config": config.get_global_config,
        "global_config_ctx": config.global_config_ctx,
    },
    "datasets.util.vocabulary": vocabulary.KINDS,
    "forward_iface": {"ForwardCallbackIface": ForwardCallbackIface},
    "log": {"log": types.SimpleNamespace(print_warning=_do_nothing, **{f"v{at}": sys.stderr for at in range(1, 6)})},
    "util": _UTILITIES,
    "util.basic": _UTILITIES | {"cf": str, "prod": math.prod},
    "util.better_exchook": {"install": _do_nothing},
    "util.collect_outputs_dict": {"CollectOutputsDict": CollectOutputsDict},
    "util.math": {
        "ceil_div": lambda a, b: -(-a // b),
        "next_power_of_two": lambda number: 1 << (number - 1).bit_length(),
    },
}


class _StandIn(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        path = f"{self.__name__}.{name}"
        if self.__name__.startswith(_FRONTEND):
            own = _frontend_module(self.__name__)
            if (member := getattr(own, name, getattr(rf, name, None) if name in rf.__all__ else None)) is not None:
                is_module = isinstance(member, types.ModuleType)
                return importlib.import_module(path) if is_module else member
        is_known = any(f"{ROOT}.{each}.".startswith(f"{path}.") for each in _MEMBERS)
        return importlib.import_module(path) if is_known else absent(path)


def _frontend_module(name: str) -> types.ModuleType:
    """Return the module of dimc's frontend that has the members of this module of RETURNN's.

    Where dimc has none of that name, it is `rf` itself.
    """
    with contextlib.suppress(ImportError):
        return importlib.import_module(name.replace(_FRONTEND, rf.__name__, 1))
    return rf


class StandInFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The import hook that answers every import of `returnn` with a stand-in."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        return importlib.util.spec_from_loader(fullname, self, is_package=True) if is_returnn(fullname) else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        members = _MEMBERS.get(module.__name__.removeprefix(f"{ROOT}."), {})
        vars(module).update(members)
        if module.__name__.startswith(_FRONTEND):
            vars(module)["__all__"] = [*getattr(_frontend_module(module.__name__), "__all__", ()), *members]


def is_returnn(module: str) -> bool:
    return module.partition(".")[0] == ROOT
