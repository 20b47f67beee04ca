"""The kernels' one entry point: whether a product can run on them, and running it."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from viva_jax.weights.weight import CompressedWeight

FUSED_ACTIVATIONS = ("relu", "gelu", "gelu_exact", "silu")


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Whether a kernel can run a product, whether it beats XLA, and why, as one sentence."""

    possible: bool
    preferred: bool
    reason: str


def judge(
    x: jax.ShapeDtypeStruct | jax.Array,
    weights: Sequence[CompressedWeight | jax.Array],
    *,
    grouped: bool = False,
    activation: str | None = None,
    has_bias: bool = False,
) -> Verdict:
    """Judges a call to `multiply` for the default device, from shapes and dtypes alone."""
    return Verdict(False, False, "the kernels need an NVIDIA GPU")


def multiply(
    x: jax.Array,
    weights: Sequence[CompressedWeight | jax.Array],
    bias: jax.Array | None = None,
    group_sizes: jax.Array | None = None,
    *,
    activation: str | None = None,
    out_dtype: jnp.dtype,
) -> jax.Array:
    """Computes `act(x @ weights[0] + bias)`, times `x @ weights[1]` if there are two.

    Args:
        x: bfloat16 or float16 `[tokens, in]`, with any permutation and input scales of the
            weights applied already. It is quantized here if the weights have an input format.
        weights: One or two `[in, out]` matrices; with `group_sizes`, `[experts, in, out]`.
        bias: Any float type `[out]`; with `group_sizes`, `[experts, out]`.
        group_sizes: int32 `[experts]`. Negative sizes count as 0, and rows past the sum are 0.
        activation: One of `FUSED_ACTIVATIONS`, or None.
        out_dtype: float32, bfloat16 or float16.
    """
    raise ValueError(judge(x, weights).reason)
