"""Gathering the statistics of a Linen model's layers."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flax import linen

from viva_jax.calibration.statistics import Statistics
from viva_jax.linen.editing import observe
from viva_jax.linen.finding import find_layers_by_batch
from viva_jax.nn.watching import gather_layers, watchable


def statistics(
    model: linen.Module, variables: Mapping[str, Any], batches: Iterable[Any], **kwargs: Any
) -> dict[str, Statistics]:
    """The twin of `viva_jax.nn.statistics`; `kwargs` go to `apply`, such as `train=False`."""
    found, batches = find_layers_by_batch(model, variables, batches, **kwargs)
    layers = watchable(found)

    def observed(observer: Any, paths: Any) -> Callable[..., Any]:
        return functools.partial(observe(model, layers, observer, paths).apply, variables, **kwargs)

    return gather_layers(observed, layers, batches)
