"""Smaller weights and faster matrix products for JAX."""

import importlib
from types import ModuleType

from viva_jax.ops.explain import explain
from viva_jax.ops.gemm import gemm
from viva_jax.ops.linear import gated_linear, linear
from viva_jax.weights.compress import compress
from viva_jax.weights.prune import prune
from viva_jax.weights.quantize import decompress, quantize
from viva_jax.weights.recipe import Recipe
from viva_jax.weights.sharding import leaf_shardings, shard
from viva_jax.weights.stats import compression_stats
from viva_jax.weights.weight import CompressedWeight

__all__ = [
    "CompressedWeight",
    "Recipe",
    "compress",
    "compression_stats",
    "decompress",
    "explain",
    "gated_linear",
    "gemm",
    "leaf_shardings",
    "linear",
    "prune",
    "quantize",
    "shard",
]

# These need Flax, which is an extra and slow to import. Each names the extra that installs it.
_ON_DEMAND = {"linen": "flax", "models": "models", "nn": "flax", "training": "flax"}


def __getattr__(name: str) -> ModuleType:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if (error.name or __name__).startswith(__name__):
            raise
        raise ModuleNotFoundError(
            f"{__name__}.{name} needs {error.name}; in a clone of viva-jax, run "
            f'pip install ".[{_ON_DEMAND[name]}]"',
            name=error.name,
        ) from error


def __dir__() -> list[str]:
    return sorted({*globals(), *_ON_DEMAND})
