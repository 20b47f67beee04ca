"""Questions about the leaves of a weight or a tree, which may be abstract or traced."""

import math
from collections.abc import Callable
from typing import Any

import jax


def tree_bytes(tree: Any) -> int:
    """The bytes of all arrays in a tree."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def is_abstract(tree: Any) -> bool:
    """Whether any leaf is only a shape and a dtype."""
    return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(tree))


def is_traced(tree: Any) -> bool:
    """Whether any leaf is being traced."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_split(tree: Any) -> bool:
    """Whether any leaf is known to lie in shards."""
    known = (leaf for leaf in jax.tree.leaves(tree) if not isinstance(leaf, jax.core.Tracer))
    shardings = (getattr(leaf, "sharding", None) for leaf in known)
    return any(s is not None and not s.is_fully_replicated for s in shardings)


def evaluate(function: Callable[[Any], Any], tree: Any) -> Any:
    """Calls the function, or for an abstract tree, finds the shapes of its result."""
    return jax.eval_shape(function, tree) if is_abstract(tree) else function(tree)
