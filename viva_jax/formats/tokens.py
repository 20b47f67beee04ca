"""Quantizing activations, with one scale for each token."""

import jax
import jax.numpy as jnp

from viva_jax.formats.catalog import get_format
from viva_jax.formats.grid import encode, fit_grid


def quantize_tokens(x: jax.Array, input_format: str) -> tuple[jax.Array, jax.Array]:
    """Returns uint8 codes `[..., in]` and float32 scales `[..., 1]` for `x [..., in]`."""
    format = get_format(input_format)
    column = x.astype(jnp.float32)[..., None]
    grid = fit_grid(format, column, dtype=jnp.float32)
    return encode(format, column, grid)[..., 0], grid.scales[..., 0]
