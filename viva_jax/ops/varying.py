"""Keeping the types right inside `shard_map`, where each says which mesh axes it varies over."""

from typing import Any

import jax
from jax import lax


def varying_axes(tree: Any) -> frozenset[str]:
    """The manual mesh axes over which any leaf varies."""
    types = (jax.typeof(leaf).manual_axis_type for leaf in jax.tree.leaves(tree))
    return frozenset().union(*(kind.varying for kind in types))


def vary_like(tree: Any, others: Any) -> Any:
    """Marks each leaf as varying over every axis that one of `others` does. It moves no data."""
    wanted = varying_axes(others)

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(sorted(wanted - varying_axes(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree) if wanted else tree
