"""What model code can ask about the function that it runs in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunCtx:
    train_flag: bool


def get_run_ctx() -> RunCtx:
    """Exports run in inference mode."""
    return RunCtx(train_flag=False)
