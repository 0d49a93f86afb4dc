"""RETURNN's choices of a backend and a device. `--target` and `dimc.load` make those, so these have no effect."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NoReturn

from dimc.errors import DimcError
from dimc.frontend.compat.dims import TWICE

if TYPE_CHECKING:
    from dimc.frontend.core.dims import Dim
    from dimc.frontend.core.tensor import Tensor


def select_backend(name: str) -> None:
    """Do nothing. It exists for code that was written for RETURNN."""


def select_backend_torch() -> None:
    """Do nothing. It exists for code that was written for RETURNN."""


def select_backend_numpy() -> None:
    """Do nothing. It exists for code that was written for RETURNN."""


def select_backend_tf() -> None:
    """Do nothing. It exists for code that was written for RETURNN."""


def select_backend_returnn_layers_tf() -> None:
    """Do nothing. It exists for code that was written for RETURNN."""


def get_selected_backend() -> str:
    """Return "dimc"."""
    return "dimc"


def is_executing_eagerly() -> bool:
    """Return false, under `dimc.interpret` too, so that a model takes the same path there as when it is compiled."""
    return False


def is_static_traceable() -> bool:
    """Return false: dims need no capacity, since sizes stay dynamic."""
    return False


def copy_to_device(x: Tensor, device: str | None = None) -> Tensor:
    """Return `x` itself."""
    return x


def get_default_device() -> None:
    """Return None, since no tensor has a `device`."""


def get_default_dim_size_device() -> None:
    """Return None, since no tensor has a `device`."""


def set_default_device(device: str | None) -> None:
    """Do nothing. It exists for code that was written for RETURNN."""


def set_default_device_ctx(device: str | None) -> AbstractContextManager[None]:
    """Do nothing. It exists for code that was written for RETURNN."""
    return nullcontext()


def control_flow_ctx(ctx: Any = None) -> AbstractContextManager[Any]:
    """Do nothing, since what does not change in a loop is moved out of it anyway."""
    return nullcontext(ctx)


def get_current_control_flow_ctx() -> None:
    """Return None."""


def gradient_checkpoint_scope() -> AbstractContextManager[None]:
    """Do nothing, since the compiler decides which values it keeps for the gradient."""
    return nullcontext()


def dim_match_priority_when_needed(dim: Dim, *other_dims: Dim) -> Dim:
    """Return `dim`, which must not be among the others."""
    if dim in other_dims:
        raise DimcError(f"dim {dim} is needed twice, but {TWICE}")
    return dim


def init_train_step_run_ctx(**options: Any) -> NoReturn:
    """Raise an error, since in dimc a step is an export."""
    raise DimcError("a training step is a function under dimc.export(..., train=True), which has its own run context")


def init_forward_step_run_ctx(**options: Any) -> NoReturn:
    """Raise an error, since in dimc a step is an export."""
    raise DimcError("a forward step is a function under dimc.export, which has its own run context")


def is_backend_raw_tensor_dim_tag_independent() -> bool:
    """Return false: tensors with different dims share no value."""
    return False


def pack(source: Tensor, **options: Any) -> Tensor:
    """Return `source` itself: the compiler decides which tensors it stores without their padding."""
    return source


def unpack(source: Tensor) -> Tensor:
    """Return `source` itself."""
    return source


def is_packed(source: Tensor) -> bool:
    """Return false, since no program can tell."""
    return False
