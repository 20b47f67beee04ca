"""Compressing a matrix from a file a few outputs at a time, to bound the memory that it takes.

Rounding a whole matrix on a CPU takes float32 temporaries of two to four times its size.
Outputs are independent of each other, so slabs of them give the same bits.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from viva_jax.formats.catalog import FORMATS
from viva_jax.weights.compress import apply_recipe
from viva_jax.weights.layout import TILE
from viva_jax.weights.recipe import Recipe
from viva_jax.weights.weight import CompressedWeight

SLAB_ELEMENTS = 2**20


def compress_in_slabs(
    read: Callable[[int, int], np.ndarray],
    shape: tuple[int, ...],
    recipe: Recipe,
    *,
    dtype: Any = None,
    out_axis: int = 1,
    name: str = "w",
) -> Any:
    """`apply_recipe` for a matrix of this shape, cast to `dtype` first.

    `read(start, stop)` gives those outputs as `[stop - start, in]`.
    """
    columns = shape[out_axis]
    width = _slab_width(shape[1 - out_axis], columns)

    def compress(outputs: np.ndarray) -> Any:
        array = jnp.asarray(jax.device_put(outputs.T if out_axis else outputs), dtype)
        axes = {"in_axis": 1 - out_axis, "out_axis": out_axis}
        return jax.block_until_ready(apply_recipe(array, recipe, name=name, **axes))

    def slabs() -> Iterator[np.ndarray]:
        return (read(start, min(start + width, columns)) for start in range(0, columns, width))

    only_casts = recipe.format not in FORMATS and recipe.sparsity is None
    if only_casts or width == columns or not _on_host():
        return compress(read(0, columns))
    # A two-level format scales by the whole matrix's largest value. Each slab learns it from one
    # more tile that holds it, which is dropped afterwards.
    two_level, parts = recipe.format in FORMATS and FORMATS[recipe.format].two_level, slabs()
    if two_level:
        largest = max(np.abs(slab.astype(np.float32)).max() for slab in slabs())
        parts = (np.pad(slab, [(TILE, 0), (0, 0)], constant_values=largest) for slab in parts)
    try:
        results = [compress(part) for part in parts]
    except ValueError:
        return compress(read(0, columns))  # raises it again, with the index in the whole matrix
    return _join(results, two_level)


def _on_host() -> bool:
    """An accelerator has its own memory for the temporaries, and is faster on whole matrices."""
    return jax.default_backend() == "cpu"


def _slab_width(rows: int, columns: int) -> int:
    """Whole tiles, and if possible a divisor, so that all slabs share one compiled program."""
    widest = max(SLAB_ELEMENTS // rows // TILE, 1) * TILE
    if widest >= columns:
        return columns
    return next((w for w in range(widest, widest // 4, -TILE) if columns % w == 0), widest)


@functools.partial(jax.jit, static_argnums=1)
def _join(slabs: list[CompressedWeight], drop_first_tile: bool) -> CompressedWeight:
    """Unlike `join_outputs` this unpacks nothing, since all slabs but the last are whole tiles."""
    tiles = [slab._codes.shape[1] for slab in slabs]

    def join(*leaves: jax.Array) -> jax.Array:
        start = drop_first_tile * leaves[0].shape[1] // tiles[0]
        return jnp.concatenate([leaf[:, start:] for leaf in leaves], axis=1)

    columns = sum(slab._matrix_shape[1] - drop_first_tile * TILE for slab in slabs)
    ragged = (slabs[0]._ragged[0], columns if columns % TILE else None)
    return jax.tree.map(join, *(dataclasses.replace(slab, _ragged=ragged) for slab in slabs))
