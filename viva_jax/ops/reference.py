"""The products in plain `jax.numpy`: the answer that kernels are held to, and the fallback."""

import functools

import jax
import jax.numpy as jnp

from viva_jax.formats.catalog import FORMATS
from viva_jax.formats.tokens import quantize_tokens
from viva_jax.ops import tiles
from viva_jax.ops.decoded import decoded_dot
from viva_jax.ops.operands import Weight, matrix_shape
from viva_jax.ops.options import finish
from viva_jax.weights.weight import CompressedWeight


def multiply(
    x: jax.Array,
    weights: tuple[Weight, ...],
    bias: jax.Array | None = None,
    group_sizes: jax.Array | None = None,
    *,
    activation: str | None = None,
    out_dtype: jnp.dtype,
    split_axes: tuple[str, ...] = (),
) -> jax.Array:
    """The twin of `kernels.dispatch.multiply`, which also takes float32.

    `split_axes` are the mesh axes along which `in` is split; they share each token's scale.
    """
    sums = [_sums(x, w, group_sizes, split_axes) for w in weights]
    if bias is not None:
        sums[0] += tiles.for_each_row(bias.astype(jnp.float32), group_sizes, len(x))
    return finish(sums, activation, out_dtype)


def _sums(
    x: jax.Array, w: Weight, group_sizes: jax.Array | None, split_axes: tuple[str, ...]
) -> jax.Array:
    if 0 in (*x.shape, *w.shape):
        return jnp.zeros((len(x), matrix_shape(w)[-1]), jnp.float32)
    scales = None
    if isinstance(w, CompressedWeight) and w.input_format is not None:
        codes, scales = quantize_tokens(x, w.input_format, split_axes)
        x = FORMATS[w.input_format].element.decode(codes).astype(x.dtype)  # exact in 16 bits
        scales = tiles.zero_past_groups(scales, group_sizes)
    by_matrix = functools.partial(decoded_dot, dtype=jnp.dtype("float32"))
    if group_sizes is None:
        sums = by_matrix(x, w)
    else:
        sums = tiles.one_tile_at_a_time(by_matrix, x, w, group_sizes)
    return sums if scales is None else sums * scales
