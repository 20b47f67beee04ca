"""Smaller weights and faster matrix products for JAX."""

from viva_jax.weights.prune import prune
from viva_jax.weights.quantize import decompress, quantize
from viva_jax.weights.recipe import Recipe
from viva_jax.weights.weight import CompressedWeight

__all__ = [
    "CompressedWeight",
    "Recipe",
    "decompress",
    "prune",
    "quantize",
]
