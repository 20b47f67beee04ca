"""Gathering the statistics of a Flax model's layers, and compressing their kernels by them."""

import functools
import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from viva_jax.calibration.methods import (
    compress_with_outcome,
    dense_weight,
    describe,
    needs_inputs,
    plain,
    require_finite_inputs,
)
from viva_jax.calibration.statistics import Statistics, gather
from viva_jax.nn.editing import Observer
from viva_jax.nn.finding import Layer
from viva_jax.nn.selection import Job, Result
from viva_jax.weights.compress import apply_recipe

# Given an observer and the layers' paths, returns the model's forward pass with it attached.
Observed = Callable[[Observer, Collection[str]], Callable[..., Any]]


def calibrate(observed: Observed, jobs: Sequence[Job], batches: Iterable[Any]) -> Iterator[Result]:
    """Runs the dense model on every batch, and then yields each job's weight and a remark."""
    layers = [layer for layer, recipe in jobs if needs_inputs(recipe, layer.path)]
    for layer in layers:
        dense_weight(layer.kernel, layer.path)
    statistics = gather_layers(observed, layers, batches)
    for path, one in statistics.items():  # before the first weight is replaced
        require_finite_inputs(one, path)
    for layer, recipe in jobs:
        axes: Any = {"in_axis": layer.in_axis, "out_axis": layer.out_axis, "name": layer.path}
        if layer.path not in statistics:
            yield layer.path, apply_recipe(layer.kernel, plain(recipe), **axes), None
            continue
        weight, outcome = compress_with_outcome(
            layer.kernel, recipe, statistics.pop(layer.path), **axes
        )
        assert outcome is not None
        errors = (float(np.max(error)) for error in (outcome.error, outcome.plain_error))
        yield layer.path, weight, remark(*errors, note=describe(outcome, layer.matrix_shape[-2]))


def remark(error: float, plain_error: float, note: str | None) -> str:
    """What a summary says of a calibrated layer."""
    errors = f"outputs off by {error:.2%}, plainly {plain_error:.2%}" if plain_error else None
    return "; ".join(filter(None, (errors, note)))


def gather_layers(
    observed: Observed, layers: Sequence[Layer], batches: Iterable[Any]
) -> dict[str, Statistics]:
    """Returns the statistics of each layer's inputs, by path, with the axes of its stack in front.

    A batch is the model's one argument, a tuple of its arguments, or a mapping of its keyword
    arguments. A lone array is one batch.
    """
    if isinstance(batches, str | bytes) or not isinstance(batches, Iterable):
        raise TypeError(
            f"calibration must be batches of the model's inputs, not a {type(batches).__name__}"
        )
    lone = hasattr(batches, "shape") or isinstance(batches, Mapping)
    collector = _Collector()
    run, count = observed(collector.observe, [layer.path for layer in layers]), 0
    for batch in [batches] if lone else batches:
        if isinstance(batch, Mapping):
            result = run(**batch)
        else:
            result = run(*batch) if isinstance(batch, tuple) else run(batch)
        jax.block_until_ready(result)
        collector.settle()
        count += 1
    if not count:
        raise ValueError("calibration holds no batch; an iterator can be used only once")
    return {layer.path: collector.take(layer) for layer in layers}


class _Collector:
    """Sums statistics for each matrix of each layer."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, int], Statistics] = {}
        self._waiting: list[tuple[Any, ...]] = []
        self._lock = threading.Lock()

    def observe(self, path: str, x: jax.Array, index: jax.Array, sizes: jax.Array | None) -> None:
        if any(isinstance(a, jax.core.Tracer) for a in (x, index, sizes, jnp.zeros(()))):
            jax.debug.callback(functools.partial(self._wait, path), x, index, sizes)
        else:
            self._add(path, x, index, sizes)

    def settle(self) -> None:
        """Adds the inputs that compiled code has handed over."""
        jax.effects_barrier()
        while self._waiting:
            self._add(*self._waiting.pop(0))

    def take(self, layer: Layer) -> Statistics:
        *stack, inputs, _ = layer.matrix_shape
        nothing = gather(jnp.zeros((0, inputs), jnp.float32))
        each = [self._sums.pop((layer.path, i), nothing) for i in range(math.prod(stack))]
        return jax.tree.map(lambda *a: jnp.stack(a).reshape((*stack, *a[0].shape)), *each)

    def _wait(self, path: str, *arrays: Any) -> None:
        # A callback must not start JAX computations of its own, which could deadlock.
        with self._lock:
            self._waiting.append((path, *jax.tree.map(np.array, arrays)))

    def _add(self, path: str, x: Any, index: Any, sizes: Any) -> None:
        if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize not in (2, 4):
            x = x.astype(jnp.float32)
        if sizes is None:
            return self._count(path, int(index), gather(x))
        ends = np.minimum(np.cumsum(sizes), len(x)).tolist()
        for expert, start, end in zip(np.ravel(index).tolist(), [0, *ends], ends, strict=False):
            if end > start:
                # Whole powers of two, so that ragged groups share a few compiled programs.
                rows = start + np.arange(max(64, 1 << (end - start - 1).bit_length()))
                self._count(path, expert, gather(x[np.minimum(rows, end - 1)], where=rows < end))

    def _count(self, path: str, index: int, statistics: Statistics) -> None:
        key = path, index
        self._sums[key] = self._sums[key] + statistics if key in self._sums else statistics
