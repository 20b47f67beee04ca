"""Quantizing activations, with one scale for each token."""

import jax
import jax.numpy as jnp
from jax import lax

from viva_jax.formats.catalog import FORMATS
from viva_jax.formats.grid import Grid, encode, fit_grid


def quantize_tokens(
    x: jax.Array, input_format: str, split_axes: tuple[str, ...] = ()
) -> tuple[jax.Array, jax.Array]:
    """Returns uint8 codes `[..., in]` and float32 scales `[..., 1]` for `x [..., in]`.

    Inside `shard_map`, the devices along `split_axes` each hold a part of every token.
    """
    format = FORMATS[input_format]
    column = x.astype(jnp.float32)[..., None]
    scales = fit_grid(format, column, dtype=jnp.float32).scales
    if split_axes:
        scales = jnp.where(jnp.isnan(scales), scales, lax.pmax(scales, split_axes))
    return encode(format, column, Grid(scales))[..., 0], scales[..., 0]
