"""A tree's structure as JSON, and back. Nothing in a file ever names a class or runs code."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from viva_jax.checkpoints.documents import Fields, brief
from viva_jax.weights.weight import CompressedWeight

MAX_TREE_DEPTH = 64

TreePath = tuple[Any, ...]
_SCALARS = (type(None), bool, int, float, str)
_ARRAYS = (CompressedWeight, jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
_NODE_FIELDS = {"dict", "list", "tuple", "value", "float", "weight", "array"}


@dataclasses.dataclass(frozen=True)
class Node:
    """One level of a tree: its kind in the file, its children by key, and how to remake it.

    The kind is "dict", "list", "tuple", or "box" for a wrapper that the file leaves out.
    """

    kind: str
    children: dict[Any, Any]
    remake: Callable[[list[Any]], Any]


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where a file's tree holds an array or a compressed weight; `node` is its JSON."""

    node: Fields


def open_node(value: Any) -> Node | None:
    """None for a leaf. Any pytree that is not a plain list or tuple is seen as a dict."""
    if isinstance(value, _ARRAYS + _SCALARS):
        return None
    if type(value) is dict:
        return Node("dict", value, lambda children: dict(zip(value, children, strict=True)))
    if type(value) in (list, tuple):
        return Node(type(value).__name__, dict(enumerate(value)), type(value))
    nnx = sys.modules.get("flax.nnx")  # whoever holds a module has imported it
    if nnx is not None and isinstance(value, nnx.Module | nnx.Pytree):
        graph, state = nnx.split(value)  # unlike flattening, this keeps shared variables shared
        return Node("box", {"": state}, lambda children: nnx.merge(graph, children[0]))
    pairs, structure = jax.tree.flatten_with_path(value, is_leaf=lambda child: child is not value)
    if jax.tree_util.treedef_is_leaf(structure) and pairs:
        return None
    keys = [key for (key,), _ in pairs]
    is_box = keys == [jax.tree_util.GetAttrKey("value")] and not isinstance(value, tuple)
    children = {_plain_key(key): child for (key,), child in pairs}
    remake = functools.partial(jax.tree.unflatten, structure)
    return Node("box" if is_box else "dict", children, remake)


def label(path: TreePath) -> str:
    """What a leaf is called in a file and in messages."""
    return "/".join(map(str, path)) if path else "root"


def encode_tree(value: Any, store: Callable[[Any, TreePath], Any], path: TreePath = ()) -> Any:
    """The JSON of a tree. `store` gives that of each array or compressed weight."""
    node = open_node(value)
    if node is None:
        if isinstance(value, _ARRAYS):
            return store(value, path)
        if type(value) not in _SCALARS:
            raise TypeError(
                f"cannot save {label(path)}, a {type(value).__name__}: leaves must be arrays, "
                "compressed weights, numbers, strings or None"
            )
        return {"float": repr(value)} if isinstance(value, float) else {"value": value}
    if node.kind == "box":
        (inner,) = node.children.values()
        return encode_tree(inner, store, path)
    if len(path) == MAX_TREE_DEPTH:
        raise ValueError(
            f"the tree holds itself, or nests deeper than the limit of {MAX_TREE_DEPTH} levels, "
            f"at {brief(label(path))}"
        )
    items = [encode_tree(child, store, (*path, key)) for key, child in node.children.items()]
    if node.kind != "dict":
        return {node.kind: items}
    keys = [_encode_key(key, path) for key in node.children]
    return {"dict": list(zip(keys, items, strict=True))}


def decode_tree(json: Any, file: str, path: TreePath = ()) -> Any:
    """The tree that `encode_tree` described, with a `Slot` for each stored leaf."""
    fields = Fields(json, f"{file}: the tree's node {brief(label(path))}")
    kinds = fields.values.keys() & _NODE_FIELDS
    extras = fields.values.keys() - kinds - ({"dtype", "prng"} if "array" in kinds else set())
    if len(kinds) != 1 or extras:
        raise ValueError(f"{fields.where} has the unknown form {brief(sorted(fields.values))}")
    (kind,) = kinds
    if kind in ("array", "weight"):
        return Slot(fields)
    if kind == "value":
        if isinstance(json[kind], dict | list | float):
            raise fields.refuse(kind, "it must be null, true, false, an integer or a string")
        return json[kind]
    if kind == "float":
        try:
            return float(fields.get(kind, str))
        except ValueError:
            raise fields.refuse(kind, "it must be a number in a string") from None
    if len(path) == MAX_TREE_DEPTH:
        raise ValueError(f"{fields.where} nests deeper than the limit of {MAX_TREE_DEPTH} levels")
    if kind != "dict":
        items = [decode_tree(v, file, (*path, i)) for i, v in enumerate(fields.get(kind, list))]
        return items if kind == "list" else tuple(items)
    children = {}
    for pair in fields.list(kind, list):
        key = tuple(pair[0]) if pair and isinstance(pair[0], list) else pair[0] if pair else 0.0
        if len(pair) != 2 or not _is_key(key) or key in children:
            raise ValueError(f"{fields.where} has the bad or repeated item {brief(pair)}")
        children[key] = decode_tree(pair[1], file, (*path, key))
    return children


def map_slots(function: Callable[[Slot, TreePath], Any], tree: Any, path: TreePath = ()) -> Any:
    """Replaces each slot of a decoded tree. Unlike `jax.tree.map`, it keeps dicts in order."""
    node = open_node(tree)
    if node is None:
        return function(tree, path) if isinstance(tree, Slot) else tree
    return node.remake([map_slots(function, v, (*path, k)) for k, v in node.children.items()])


def fill_like(
    like: Any, saved: Any, fill: Callable[[Any, Any, TreePath], Any], file: str, path: TreePath = ()
) -> Callable[[], Any]:
    """Checks that `like` has the paths of the decoded tree `saved`, and plans a copy of `like`.

    `fill(leaf of like, saved leaf, path)` checks one leaf and returns a function that reads it,
    so that nothing is read until everything is known to fit.
    """
    node, other = open_node(like), open_node(saved)
    if node is not None and node.kind == "box":
        (inner,) = node.children.values()
        plans = [fill_like(inner, saved, fill, file, path)]
    elif node is None and other is None:
        return fill(like, saved, path)
    elif node is None or other is None:
        here, there = ("a leaf", "a subtree") if node is None else ("a subtree", "a leaf")
        raise ValueError(f"{file} holds {there} at {label(path)}, where `like` has {here}")
    else:
        problems = [
            f"{owner} has {brief(keys)}"
            for owner, keys in (
                ("only the file", [key for key in other.children if key not in node.children]),
                ("only `like`", [key for key in node.children if key not in other.children]),
            )
            if keys
        ]
        if problems:
            raise ValueError(
                f"{file} differs from `like` under {label(path)}: {'; '.join(problems)}"
            )
        plans = [
            fill_like(child, other.children[key], fill, file, (*path, key))
            for key, child in node.children.items()
        ]
    return lambda: node.remake([plan() for plan in plans])


def _plain_key(key: Any) -> Any:
    for attribute in ("key", "idx", "name"):
        if hasattr(key, attribute):
            return getattr(key, attribute)
    return str(key)


def _is_key(key: Any) -> bool:
    parts = key if type(key) is tuple else (key,)
    return all(type(part) in (str, int, bool, type(None)) for part in parts)


def _encode_key(key: Any, path: TreePath) -> Any:
    plain = key.item() if isinstance(key, np.integer | np.str_) else key
    if not _is_key(plain):
        raise TypeError(
            f"cannot save the key {brief(key)} under {label(path)}: keys must be strings, "
            "integers or tuples of them"
        )
    return plain
