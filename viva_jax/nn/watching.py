"""Running a Flax model on batches, and gathering the statistics of its layers' inputs."""

import functools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from viva_jax.calibration.statistics import Statistics, gather
from viva_jax.nn import editing
from viva_jax.nn.finding import Layer, find_layers
from viva_jax.nn.observing import Observer, observe

# Given an observer and the layers' paths, returns the model's forward pass with it attached.
Watchable = Callable[[Observer, Collection[str]], Callable[..., Any]]
NO_BATCH = "calibration holds no batch; an iterator can be used only once"


def statistics(model: nnx.Module, batches: Iterable[Any]) -> dict[str, Statistics]:
    """Returns the statistics of each linear layer's inputs, by path, for `calibration.compress`.

    A batch is the model's one argument, a tuple of its arguments, or a mapping of its keyword
    arguments. A stack of layers or of experts has its axes in front.
    """
    with editing.editing(model, inplace=False) as copy:
        layers = watchable(find_layers(copy))
        return gather_layers(functools.partial(observe, copy), layers, batches)


def watchable(layers: Iterable[Layer]) -> list[Layer]:
    """The layers that multiply their inputs by a kernel."""
    return [layer for layer in layers if layer.obstacle is None and layer.kind != "embedding"]


def as_batches(batches: Any) -> Iterable[Any]:
    """A lone array or mapping is one batch."""
    if isinstance(batches, str | bytes) or not isinstance(batches, Iterable):
        raise TypeError(
            f"calibration must be batches of the model's inputs, not a {type(batches).__name__}"
        )
    return [batches] if hasattr(batches, "shape") or isinstance(batches, Mapping) else batches


def call_with(function: Callable[..., Any], batch: Any) -> Any:
    """Passes a batch as keyword arguments, as arguments, or as the only one."""
    if isinstance(batch, Mapping):
        return function(**batch)
    return function(*batch) if isinstance(batch, tuple) else function(batch)


def gather_layers(
    observed: Watchable, layers: Sequence[Layer], batches: Iterable[Any]
) -> dict[str, Statistics]:
    """Returns the statistics of each layer's inputs, in the order in which the layers first ran."""
    sums: dict[str, dict[int, Statistics]] = {}

    def add(path: str, x: Any, index: Any, sizes: Any) -> None:
        own = sums.setdefault(path, {})
        for matrix, new in _by_matrix(x, index, sizes):
            own[matrix] = own[matrix] + new if matrix in own else new

    run, count = watch(observed, [layer.path for layer in layers], add), 0
    for batch in as_batches(batches):
        run(batch)
        count += 1
    if not count:
        raise ValueError(NO_BATCH)
    by_path = {layer.path: layer for layer in layers}
    return {path: _stacked(by_path[path], sums.pop(path, {})) for path in {**sums, **by_path}}


def watch(observed: Watchable, paths: Collection[str], observer: Observer) -> Callable[[Any], None]:
    """Returns a function that runs a batch, and shows the observer values, never tracers."""
    waiting: deque[tuple[Any, ...]] = deque()

    def wait(path: str, *arrays: Any) -> None:
        # A callback must not start JAX computations of its own, which could deadlock.
        waiting.append((path, *jax.tree.map(np.array, arrays)))

    def intercept(path: str, x: jax.Array, index: jax.Array, sizes: jax.Array | None) -> None:
        x = x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)
        # Inside a transformation even a sum of known arrays is traced.
        if any(isinstance(a, jax.core.Tracer) for a in (x, index + 0, sizes)):
            jax.debug.callback(functools.partial(wait, path), x, index, sizes)
        else:
            observer(path, x, index, sizes)

    forward = observed(intercept, paths)

    def run(batch: Any) -> None:
        jax.block_until_ready(call_with(forward, batch))
        jax.effects_barrier()
        while waiting:
            observer(*waiting.popleft())

    return run


def _by_matrix(x: Any, index: Any, sizes: Any) -> Iterable[tuple[int, Statistics]]:
    """The statistics of the rows that each matrix of a stack met."""
    if sizes is None:
        yield int(index), gather(x)
        return
    ends = np.minimum(np.cumsum(np.asarray(sizes)), len(x)).tolist()
    for expert, start, end in zip(np.ravel(index).tolist(), [0, *ends], ends, strict=False):
        if end > start:
            # Whole powers of two, so that ragged groups share a few compiled programs.
            rows = start + np.arange(max(64, 1 << (end - start - 1).bit_length()))
            yield expert, gather(x[np.minimum(rows, end - 1)], where=rows < end)


def _stacked(layer: Layer, sums: Mapping[int, Statistics]) -> Statistics:
    *stack, inputs, _ = layer.matrix_shape
    no_rows = jnp.zeros((0, inputs), jnp.float32)
    each = [sums.get(i) or gather(no_rows) for i in range(math.prod(stack))]
    if not stack:
        return each[0]
    return jax.tree.map(lambda *a: jnp.stack(a).reshape(*stack, *a[0].shape), *each)
