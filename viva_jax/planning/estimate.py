"""Predicting the time of a product with a compressed weight."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from viva_jax.hardware.devices import DeviceSpec, device_spec
from viva_jax.hardware.roofline import LAUNCH_SECONDS, Estimate
from viva_jax.planning.sizes import abstract_weight, count
from viva_jax.weights.batches import tree_bytes
from viva_jax.weights.checks import float_dtype
from viva_jax.weights.recipe import Recipe
from viva_jax.weights.weight import CompressedWeight

BANDWIDTH_SHARE = 0.92
PEAK_SHARE = 0.72
OVERLAP = 2.0


def estimate(
    shape: Sequence[int],
    recipe: Recipe | str | None = None,
    *,
    tokens: int = 1,
    dtype: DTypeLike = "bfloat16",
    device: Any = None,
) -> Estimate:
    """Predicts the time of `linear(x, w)`, with the weight read from memory and not from L2.

    Args:
        shape: The weight's `(in, out)`.
        recipe: What is done to it; None leaves it dense.
        tokens: The rows of `x`.
        dtype: Of `x`, the result, and the weight before the recipe.
        device: As for `device_spec`.
    """
    spec, tokens = device_spec(device), count(tokens, "tokens")
    weight = abstract_weight(shape, recipe, dtype)
    if weight.ndim != 2 or not weight.size:
        raise ValueError(f"shape must be a weight's (in, out), both positive, not {weight.shape}")
    return product_time(spec, weight, tokens, float_dtype(jnp.dtype(dtype).type(0), "x"))


def product_time(spec: DeviceSpec, weight: Any, tokens: int, dtype: jnp.dtype) -> Estimate:
    """`estimate` for an abstract weight."""
    compressed = isinstance(weight, CompressedWeight)
    kind = dtype.name
    if compressed and weight._encoding.eight_bit_mma and weight.format in spec.peaks:
        kind = weight.format
    peak = spec.peak(kind, sparse=compressed and weight.sparsity is not None)
    flops = 2 * tokens * weight.size
    nbytes = tree_bytes(weight) + tokens * sum(weight.shape) * dtype.itemsize
    times = {
        "compute": flops / (PEAK_SHARE * peak),
        "memory": nbytes / (BANDWIDTH_SHARE * spec.bandwidth),
        "latency": LAUNCH_SECONDS,
    }
    return Estimate(
        seconds=times["latency"] + math.hypot(times["compute"], times["memory"]),
        bottleneck=max(times, key=times.__getitem__),
        flops=flops,
        nbytes=nbytes,
        peak=peak,
        device=spec.name,
    )
