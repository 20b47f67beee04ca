"""Putting what was read on its devices, one weight at a time."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from viva_jax.checkpoints.documents import brief
from viva_jax.checkpoints.trees import TreePath, label, open_node
from viva_jax.weights.sharding import dense_spec, entries_of, shard
from viva_jax.weights.weight import CompressedWeight

_PLACES = (Sharding, PartitionSpec, jax.Device, CompressedWeight, type(None))


class Placement:
    """The `sharding=` of `load` and `import_weights`: where each leaf goes.

    It is one sharding for all, a tree of them that may stop short or leave parts out, or a
    function of a leaf's name and `jax.ShapeDtypeStruct`.
    """

    def __init__(self, sharding: Any, paths: Iterable[TreePath]) -> None:
        self._function: Callable[..., Any] | None = None
        self._places: dict[TreePath, Any] = {}
        if callable(sharding) and open_node(sharding) is None:
            self._function = sharding
            return
        self._collect(sharding, ())
        known = {path[:end] for path in paths for end in range(len(path) + 1)}
        for path, place in self._places.items():
            if path and place is not None and path not in known:
                raise ValueError(f"sharding names {label(path)!r}, which the checkpoint lacks")

    def of(self, path: TreePath, shape: tuple[int, ...], dtype: Any) -> Any:
        if self._function is not None:
            return self._function(label(path), jax.ShapeDtypeStruct(shape, dtype))
        prefixes = (path[:end] for end in range(len(path) + 1))
        return next((self._places[p] for p in prefixes if p in self._places), None)

    def _collect(self, tree: Any, path: TreePath) -> None:
        if isinstance(tree, _PLACES):
            self._places[path] = tree
            return
        node = open_node(tree)
        if node is None:
            raise TypeError(
                "sharding must be a Sharding, a tree of them or a function of a name and a "
                f"shape, but holds {brief(tree)}"
            )
        for key, child in node.children.items():
            self._collect(child, path if node.kind == "box" else (*path, key))


def place(fetch: Callable[[], Any], sharding: Any, name: str) -> Any:
    """Reads a weight and waits until it is placed, so that reads never pile up in memory."""
    if isinstance(sharding, CompressedWeight):  # one sharding for each of its leaves
        sharding = _dense_sharding(sharding, sharding._codes)
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        sharding = None if jax.sharding.get_abstract_mesh().empty else sharding.spec
    value = fetch()
    if isinstance(value, np.ndarray) and jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        return value  # JAX would narrow a 64-bit array
    if sharding is None or isinstance(sharding, jax.Device):
        return jax.block_until_ready(jax.device_put(value, sharding))
    try:
        return jax.block_until_ready(shard(value, sharding))
    except ValueError as error:
        raise ValueError(f"cannot place {name}, of shape {value.shape}: {error}") from None


def sharding_of(like: Any) -> Any:
    """Where a leaf of `like=` lies, if anyone chose that."""
    array = like._codes if isinstance(like, CompressedWeight) else like
    if isinstance(array, jax.Array) and not array.committed:
        return None
    sharding = getattr(array, "sharding", None)
    return _dense_sharding(like, sharding) if isinstance(like, CompressedWeight) else sharding


def _dense_sharding(weight: CompressedWeight, of_codes: Any) -> Any:
    spec = of_codes.spec if isinstance(of_codes, NamedSharding) else of_codes
    if not isinstance(spec, PartitionSpec) or not any(spec):
        return of_codes
    rank = getattr(weight._codes, "ndim", max(len(spec), 3))
    dense = dense_spec(weight._axes, entries_of(spec, rank)[:-1])
    return of_codes.update(spec=dense) if isinstance(of_codes, NamedSharding) else dense
