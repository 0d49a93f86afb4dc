"""Defaults that RETURNN reads from its config, for the layers and for code that follows them."""

from dimc.frontend.compat.behavior import current_behavior


def dropout_broadcast_default() -> bool:
    """Whether the layers' dropout makes one choice for each feature, and shares it along the other dims."""
    return current_behavior().broadcasts_dropout


def use_mask_default(
    *,
    default: bool | None = None,
    default_false_for_behavior_version_up_to: int | None = None,
    func_name: str | None = None,
) -> bool | None:
    """Return `default`. The other arguments have no effect."""
    return default


def batch_norm_distributed_default() -> bool:
    """Return the default of a batch norm's `distributed`, which is False outside a config.

    A batch norm takes the moments of the whole batch on any mesh in either case.
    """
    return current_behavior().distributes_batch_norm
