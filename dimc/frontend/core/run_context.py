"""What model code can ask about the function that it runs in."""

from dataclasses import dataclass

from dimc.frontend.core.trace import current_trace


@dataclass(frozen=True)
class RunCtx:
    train_flag: bool


def get_run_ctx() -> RunCtx:
    """`train_flag` is the `train=` of the export that is being compiled."""
    return RunCtx(train_flag=current_trace().is_training)
