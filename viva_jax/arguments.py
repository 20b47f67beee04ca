"""Checks on the plain arguments that many functions take."""

import operator
from typing import Any


def read_count(name: str, value: Any, *, least: int = 1) -> int:
    """Returns an integer from `least` up, and refuses anything else."""
    try:
        count = operator.index(value)
    except TypeError:
        count = None
    if count is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return count
