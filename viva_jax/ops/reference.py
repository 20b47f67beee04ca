"""The products in plain `jax.numpy`: the answer that kernels are held to, and the fallback."""

import jax
import jax.numpy as jnp
from jax import lax

from viva_jax.formats.catalog import FORMATS
from viva_jax.formats.tokens import quantize_tokens
from viva_jax.ops.operands import Weight
from viva_jax.ops.options import finish
from viva_jax.weights.quantize import decompress
from viva_jax.weights.weight import CompressedWeight


def multiply(
    x: jax.Array,
    weights: tuple[Weight, ...],
    bias: jax.Array | None = None,
    group_sizes: jax.Array | None = None,
    *,
    activation: str | None = None,
    out_dtype: jnp.dtype,
) -> jax.Array:
    """The twin of `kernels.dispatch.multiply`, which also takes float32."""
    sums = [_sums(x, w) for w in weights]
    if bias is not None:
        sums[0] += bias.astype(jnp.float32)
    return finish(sums, activation, out_dtype)


def dot(a: jax.Array, b: jax.Array, dtype: jnp.dtype | None = None) -> jax.Array:
    """`a @ b`, at float32's full accuracy unless the user has set a default precision."""
    exact = a.dtype == jnp.float32 and jax.config.jax_default_matmul_precision is None
    precision = lax.Precision.HIGHEST if exact else None
    return jnp.matmul(a, b, precision=precision, preferred_element_type=dtype)


def tangent(dx: jax.Array, w: Weight, group_sizes: jax.Array | None) -> jax.Array:
    """`dx @ w` without input quantization, in the dtype of `dx` so that its transpose is too."""
    if not isinstance(w, CompressedWeight):
        return dot(dx, w)
    # The backward pass decompresses again, rather than keep a dense weight alive.
    return jax.checkpoint(lambda dx, w: dot(dx, decompress(w, dx.dtype)))(dx, w)


def _sums(x: jax.Array, w: Weight) -> jax.Array:
    float32 = jnp.dtype("float32")
    if not isinstance(w, CompressedWeight):
        return dot(x, w, float32)
    if w.input_format is None:
        return dot(x, decompress(w, x.dtype), float32)
    codes, scales = quantize_tokens(x, w.input_format)
    values = FORMATS[w.input_format].element.decode(codes).astype(x.dtype)
    return dot(values, decompress(w, x.dtype), float32) * scales
