"""Picking each group's scale by the error that it leaves."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from viva_jax.formats.catalog import Format
from viva_jax.formats.elements import Minifloat
from viva_jax.formats.grid import Grid, decode, encode, fit_grid


def search_grid(
    format: Format,
    groups: jax.Array,
    *,
    dtype: DTypeLike,
    symmetric: bool = True,
    channel_scales: jax.Array | None = None,
    importance: jax.Array | float = 1.0,
) -> Grid:
    """Like `fit_grid`, but keeps the stretch with the least squared error in each group.

    `importance` broadcasts against `groups` and weighs each error. The plain fit is tried
    first, so the result is never worse than it.
    """

    def attempt(stretch: jax.Array) -> tuple[jax.Array, Grid]:
        grid = fit_grid(
            format,
            groups,
            dtype=dtype,
            symmetric=symmetric,
            channel_scales=channel_scales,
            stretch=stretch,
        )
        error = decode(format, encode(format, groups, grid), grid) - groups
        total = jnp.sum(importance * error**2, -2, keepdims=True)
        return total, grid._replace(channel_scales=None)

    def keep_better(
        best: tuple[jax.Array, Grid], stretch: jax.Array
    ) -> tuple[tuple[jax.Array, Grid], None]:
        new = attempt(stretch)
        return jax.tree.map(lambda a, b: jnp.where(new[0] < best[0], a, b), new, best), None

    stretches = jnp.asarray(_stretches(format, symmetric))
    (_, grid), _ = lax.scan(keep_better, attempt(jnp.float32(1)), stretches)
    return grid._replace(channel_scales=channel_scales)


def _stretches(format: Format, symmetric: bool) -> np.ndarray:
    if format.scale_dtype == "float8_e8m0fnu":
        return np.array([0.5, 2.0], np.float32)
    if isinstance(format.element, Minifloat):  # a wider range moves the top value to a finer binade
        return np.linspace(0.8, 1.6, 21, dtype=np.float32)
    if format.bits == 8:
        # Clipping by one per cent already costs more than a step, so most tries lie near 1.
        near = np.linspace(0.985, 1.015, 16)
        return np.concatenate([near, [0.97, 0.94, 0.9, 0.85]]).astype(np.float32)
    stretches = np.linspace(0.65, 1.1, 19, dtype=np.float32)
    # These grids are lopsided, so a negative scale, which mirrors them, is a second choice.
    return np.concatenate([stretches, -stretches]) if symmetric else stretches
