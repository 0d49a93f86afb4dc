"""Predicts which calls are so short that they should run on the caller's thread, and not wait for workers to wake."""

_QUICK_SECONDS = 300e-6
_STREAK = 16


class InlineHeuristic:
    """Guesses whether a call of one function is quick.

    After a streak of quick calls, one whose inputs are no larger is likely to be quick too.
    """

    def __init__(self) -> None:
        self._streak = 0
        self._largest = 0

    def expects_quick(self, size: int) -> bool:
        return self._streak >= _STREAK and size <= self._largest

    def note(self, size: int, seconds: float) -> None:
        if seconds < _QUICK_SECONDS:
            self._streak = self._streak + 1
            self._largest = max(self._largest, size)
        elif size <= self._largest:
            self._streak = 0
            self._largest = 0
