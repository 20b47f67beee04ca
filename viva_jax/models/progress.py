"""How long jobs tell how far they are."""

from collections.abc import Callable
from typing import Any, TypeAlias

# Called with what is being done, the steps done so far, and the steps in all.
Progress: TypeAlias = Callable[[str, int, int], None]


def quiet(description: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


def read_progress(progress: Any) -> Progress:
    """Checks a caller's `progress`, which may be None."""
    if progress is not None and not callable(progress):
        raise TypeError(
            f"progress must be a function of a description, the steps done and their number, "
            f"such as print, not {progress!r}"
        )
    return quiet if progress is None else progress
