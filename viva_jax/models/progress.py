"""How long jobs tell how far they are."""

from collections.abc import Callable
from typing import TypeAlias

# Called with what is being done, the steps done so far, and the steps in all.
Progress: TypeAlias = Callable[[str, int, int], None]


def quiet(description: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""
