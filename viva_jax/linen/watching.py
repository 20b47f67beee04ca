"""Gathering the statistics of a Linen model's layers."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flax import linen

from viva_jax.calibration.statistics import Statistics
from viva_jax.linen.editing import observe
from viva_jax.linen.finding import find_layers
from viva_jax.nn.watching import as_batches, call_with, gather_layers, watchable


def statistics(
    model: linen.Module, variables: Mapping[str, Any], batches: Iterable[Any], **kwargs: Any
) -> dict[str, Statistics]:
    """The twin of `viva_jax.nn.statistics`; `kwargs` go to `apply`, such as `train=False`."""
    rest = iter(as_batches(batches))
    first = list(itertools.islice(rest, 1))
    find = functools.partial(find_layers, model, variables, **kwargs)
    layers = watchable(call_with(find, first[0])) if first else []

    def observed(observer: Any, paths: Any) -> Callable[..., Any]:
        return functools.partial(observe(model, layers, observer, paths).apply, variables, **kwargs)

    return gather_layers(observed, layers, itertools.chain(first, rest))
