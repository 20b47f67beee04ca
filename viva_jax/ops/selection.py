"""Keeping the likeliest tokens of each row of logits, without sorting them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from viva_jax.kernels.api import MOST_TOKENS, Gpu, launch_select
from viva_jax.ops import trials
from viva_jax.ops.options import on_gpu
from viva_jax.ops.rules import twins
from viva_jax.ops.rules.sharding import is_on_one_device


class Plan(NamedTuple):
    """All that is static in a call. Only the kernel needs a `gpu`."""

    nucleus: bool
    gpu: Gpu | None = None


def likeliest(logits: jax.Array, amount: jax.Array, *, nucleus: bool) -> jax.Array:
    """Keeps each token that has under `amount` betters, in float32 logits whose largest is 0.

    For a `nucleus`, `amount` is the betters' share of the probability. Ties with a kept token stay.
    """
    given, gpu = (logits, amount.astype(jnp.float32)), trials.gpu_for_kernels()
    plan = Plan(nucleus, gpu)
    fits = gpu and gpu.hopper and is_on_one_device(given) and logits.shape[1] <= MOST_TOKENS
    if fits and trials.trusted("The selection kernel", failure, plan):
        cut = twins.call("cuda", on_kernel, on_xla, given, plan)
    else:
        cut = on_xla(given, plan)
    return jnp.where(_gaps(logits) <= cut, logits, -jnp.inf)


def on_kernel(given: tuple[jax.Array, jax.Array], plan: Plan) -> jax.Array:
    assert plan.gpu is not None
    return launch_select(*given, plan.nucleus, plan.gpu.capability)


def on_xla(given: tuple[jax.Array, jax.Array], plan: Plan) -> jax.Array:
    """The largest gap that stays, by a radix select: a digit at a time, from the top.

    A GPU wants few passes, and a CPU few comparisons.
    """
    (logits, amount), bits = given, 4 if on_gpu() else 1
    gaps, digits = _gaps(logits), jnp.arange(1, 2**bits, dtype=jnp.uint32)[None]
    weights = jnp.exp(logits) if plan.nucleus else jnp.ones_like(logits)
    total = amount * weights.sum(-1, keepdims=True) if plan.nucleus else amount

    def refine(cut: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        trials = cut + (digits << shift)
        above = jnp.where(gaps[:, None] < trials[..., None], weights[:, None], 0).sum(-1)
        return cut + ((above < total).sum(-1, jnp.uint32, keepdims=True) << shift), None

    shifts = jnp.arange(0, 32, bits, dtype=jnp.uint32)[::-1]
    return jax.lax.scan(refine, jnp.zeros_like(gaps[:, :1]), shifts, unroll=on_gpu())[0]


def _gaps(logits: jax.Array) -> jax.Array:
    """How far each lies below 0, as integers: floats of one sign have the order of their bits."""
    return jnp.abs(logits).view(jnp.uint32)


def failure(plan: Plan) -> str | None:
    """Runs the kernel on random logits with ties, and says how it differs from XLA, if it does."""
    logits = np.float32(np.random.default_rng(0).integers(-99, 1, (2, 5000)) / 7)
    given = logits, np.float32(0.7 if plan.nucleus else 300)
    ways: Any = jax.jit(lambda given: [way(given, plan) for way in (on_kernel, on_xla)])
    return None if np.array_equal(*ways(given)) else "its cut is another"
