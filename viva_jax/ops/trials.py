"""Judging a GPU's kernel against XLA on a small problem, before it is trusted."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from viva_jax.kernels.api import Gpu, can_run, checked_once, default_gpu, why_no_kernels


def gpu_for_kernels() -> Gpu | None:
    """The default device, if the kernels run on it."""
    return None if why_no_kernels(gpu := default_gpu()) else gpu


def trusted(name: str, failure: Callable[[Any], str | None], plan: Any) -> bool:
    """Whether `plan.gpu` is proven, or `failure(plan)` finds nothing, now or in an earlier run."""
    return (
        plan.gpu.is_proven
        or not can_run()
        or passed(name, checked_once(plan, functools.partial(failure, plan)))
    )


def mismatch(what: str, found: Any, expected: Any, tolerance: float = 0.02) -> str | None:
    """Says how far apart two arrays are, if any of their rows is too far."""
    found, expected = (np.asarray(a, np.float32).reshape(len(a), -1) for a in (found, expected))
    sizes = np.maximum(np.linalg.norm(expected, axis=1), 1e-20)
    error = np.max(np.linalg.norm(found - expected, axis=1) / sizes)
    return None if error < tolerance else f"its {what} is off by {error:.1%}"


def passed(name: str, failure: str | None) -> bool:
    """Warns of a failure."""
    if failure is not None:
        message = f"viva_jax is using XLA, which is slower. {name} failed: {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return failure is None
