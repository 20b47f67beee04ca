"""Tuning one compressed block to give its original's outputs, as the last part of "best".

What moves is the kept values of a 2:4 weight, the float scales of a quantized one, and the norms.
Codes and patterns stay, so the result has the same encoding and size.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from viva_jax.formats.catalog import FORMATS
from viva_jax.models.architecture.block import Weights
from viva_jax.models.architecture.config import (
    Config,
)
from viva_jax.models.calibration.block import (
    Streams,
    dequantized,
    distance,
    forward,
    run_windows,
)
from viva_jax.weights.parts import Parts, matrix_values, pack, unpack
from viva_jax.weights.recipe import Recipe
from viva_jax.weights.weight import FLOAT_DTYPES, CompressedWeight

_ADAM = optax.scale_by_adam(b2=0.99, eps=1e-12)
WARM_UP_STEPS = 6
# Passes over the windows. Scales are few, and have little to learn from a second one.
EPOCHS_FOR_VALUES, EPOCHS_FOR_SCALES = 2, 1


class Rates(NamedTuple):
    """The largest step, relative to a layer's mean kept weight, to a 4-bit scale, and to a norm."""

    values: float
    scales: float
    norms: float


class Trainee(NamedTuple):
    """Weights in training.

    Attributes:
        fixed: Each weight as it was, with the compressed ones as `Parts`.
        free: The float32 arrays that move, under their weights' names.
        moments: Adam's state.
    """

    fixed: dict[str, Any]
    free: dict[str, jax.Array]
    moments: Any


RATES = Rates(values=0.004, scales=0.003, norms=0.001)


def tune_block(
    config: Config, weights: Weights, recipes: Mapping[str, Recipe], x: jax.Array, untuned: Streams
) -> tuple[dict[str, Any], Streams]:
    """Trains a block's "best" layers and its norms, on inputs `x`, to give the original's outputs.

    Returns the tensors that change, and the outputs. Training that gets no nearer is dropped.
    """
    assert untuned.original is not None
    best = {name: recipe for name, recipe in recipes.items() if recipe.method == "best"}
    free = {n: w for n, w in weights.items() if n in best or n.endswith("norm.weight")}
    frozen = dequantized({name: w for name, w in weights.items() if name not in free})
    has_values = any(getattr(weights[name], "format", "") is None for name in best)
    epochs = EPOCHS_FOR_VALUES if has_values else EPOCHS_FOR_SCALES
    tuned = _train(config, free, frozen, x, untuned.original, epochs * len(x))
    outputs = run_windows(config, dequantized({**weights, **tuned}), x)
    if distance(outputs, untuned.original) < distance(untuned.compressed, untuned.original):
        return tuned, untuned._replace(compressed=outputs)
    return {}, untuned


@functools.partial(jax.jit, static_argnums=0)
def _train(
    config: Config, weights: Weights, frozen: Weights, x: jax.Array, target: jax.Array, steps: int
) -> dict[str, Any]:
    first = _start(weights)

    def loss(free: Weights, index: jax.Array) -> jax.Array:
        current = {**frozen, **_values(first.fixed, free)}
        return distance(forward(config, current, x[index][None]), target[index][None])

    def step(index: jax.Array, trainee: Trainee) -> Trainee:
        gradients = jax.grad(loss)(trainee.free, index % len(x))
        return _adam_step(trainee._replace(fixed=first.fixed), gradients, RATES, steps)

    return _finish(lax.fori_loop(0, steps, step, first))


@jax.jit
def _start(weights: Weights) -> Trainee:
    """Takes the weights apart for training."""
    fixed = {n: unpack(w) if isinstance(w, CompressedWeight) else w for n, w in weights.items()}
    free = {n: a.astype(jnp.float32) for n, w in fixed.items() if (a := _free(n, w)) is not None}
    return Trainee(fixed, free, _ADAM.init(free))


def _values(fixed: Weights, free: Weights) -> dict[str, jax.Array]:
    """The dense weights, as a differentiable function of `free`."""
    weights = {name: _with(w, free[name]) if name in free else w for name, w in fixed.items()}
    return {
        name: w.axes.unfold(matrix_values(w)) if isinstance(w, Parts) else w
        for name, w in weights.items()
    }


def _adam_step(
    trainee: Trainee, gradients: Weights, rates: Rates, steps: int | jax.Array
) -> Trainee:
    """One of `steps` steps, whose size rises briefly and then falls to zero."""
    done = trainee.moments.count
    pace = jnp.minimum((done + 1) / WARM_UP_STEPS, 1) * (1 - done / steps)
    directions, moments = _ADAM.update(dict(gradients), trainee.moments)
    free = {
        name: array - pace * _step_size(trainee.fixed[name], rates) * directions[name]
        for name, array in trainee.free.items()
    }
    return Trainee(trainee.fixed, free, moments)


@jax.jit
def _finish(trainee: Trainee) -> dict[str, Any]:
    """The weights that were trained, in their own types again."""
    trained = {}
    for name, array in trainee.free.items():
        old = trainee.fixed[name]
        new = _with(old, array.astype(_free(name, old).dtype))
        trained[name] = pack(new) if isinstance(new, Parts) else new
    return trained


def _field(parts: Parts) -> str:
    return "codes" if parts.encoding.format is None else "scales"


def _free(name: str, weight: Any) -> Any:
    if not isinstance(weight, Parts):
        return weight if name.endswith("norm.weight") else None
    # A one-byte scale is too coarse to train, and the float32 one above it is shared with others.
    array = getattr(weight, _field(weight))
    return array if array.dtype.name in FLOAT_DTYPES else None


def _with(weight: Any, array: jax.Array) -> Any:
    if not isinstance(weight, Parts):
        return array
    change: Any = {_field(weight): array}
    return dataclasses.replace(weight, **change)


def _step_size(weight: Any, rates: Rates) -> jax.Array:
    if not isinstance(weight, Parts):
        return rates.norms * jnp.abs(weight.astype(jnp.float32))
    size = jnp.abs(getattr(weight, _field(weight)).astype(jnp.float32))
    if weight.encoding.format is None:
        return rates.values * 2 * size.mean()  # half of the entries are dropped, and zero
    # Finer codes leave less to win back, unless half of them were pruned.
    bits = 4 if weight.encoding.sparsity else max(FORMATS[weight.encoding.format].bits, 4)
    return rates.scales * 2.0 ** (4 - bits) * size
