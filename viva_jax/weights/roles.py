"""Telling the linear layers' kernels from the other arrays in a tree of parameters."""

import collections
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from viva_jax.weights.axes import AxisSpec
from viva_jax.weights.rules import Rules, path_name
from viva_jax.weights.weight import CompressedWeight

_KERNELS = ("kernel", "w", "weight")
_EMBEDDING = re.compile(r"(?<!un)embed(?!_out)|(^|/)(wte|wpe)(/|$)|(^|[/_])emb([/_]|$)")
_NOT_LINEAR = re.compile(r"norm|conv(?!er)|(^|[/_])ln([/_\d]|$)")
_NOT_KERNEL = re.compile(r"bias|scale|gamma|beta|mask|cache|token$|lora|^(mean|var|b\d+|b_.*)$")


class Role(NamedTuple):
    """The axes that a weight is compressed along; None for the default."""

    in_axis: AxisSpec = None
    out_axis: AxisSpec = None


def find_roles(pairs: list[tuple[Any, Any]], rules: Rules) -> list[Role | None]:
    """For each key path and leaf, the weight's role, or None if it is to be left alone."""
    names = [path_name(path) for path, _ in pairs]
    layers: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for name, (_, leaf) in zip(names, pairs, strict=True):
        layer, _, own = _plain(name).rpartition("/")
        layers[layer][own] = leaf
    if all(isinstance(key, jax.tree_util.SequenceKey) for path, _ in pairs for key in path):
        return _roles_without_names(pairs)
    return [
        _role(_plain(name), leaf, layers, rules.names(name))
        for name, (_, leaf) in zip(names, pairs, strict=True)
    ]


def _roles_without_names(pairs: list[tuple[Any, Any]]) -> list[Role | None]:
    """Every array, but for the biases in a list of layers such as `[(w, b), (w, b)]`."""
    layers = {path[:-1] for path, leaf in pairs if len(path) > 1 and _has_two_axes(leaf)}
    return [
        None if path[:-1] in layers and not _has_two_axes(leaf) else Role() for path, leaf in pairs
    ]


def _has_two_axes(leaf: Any) -> bool:
    return len(getattr(leaf, "shape", ())) >= 2


def _plain(name: str) -> str:
    """A flat dict with dots in its keys, as from a checkpoint, reads as the nested one does."""
    return name.lower().replace(".", "/")


def _role(name: str, leaf: Any, layers: dict[str, dict[str, Any]], named: bool) -> Role | None:
    if isinstance(leaf, CompressedWeight):
        return Role()
    layer, _, own = name.rpartition("/")
    if not _has_two_axes(leaf):
        return None
    if own not in _KERNELS and not jnp.issubdtype(leaf.dtype, jnp.floating):
        return None
    last_two = "/".join(name.split("/")[-2:])
    if own != "kernel" and _EMBEDDING.search(last_two):
        return Role(-1, -2) if named else None  # a row is one token, as a tied head needs it
    beside_kernel = own not in _KERNELS and any(key in layers[layer] for key in _KERNELS)
    if own == "kernel" and (role := _attention_role(layer, layers)):
        return role
    bias = getattr(layers[layer].get("bias"), "shape", None) if own == "kernel" else None
    if len(leaf.shape) == 3 and bias not in (None, leaf.shape[::2]):  # so it is not a stack
        if bias == leaf.shape[1:]:
            return Role(0, (1, 2))
        return Role((0, 1), 2) if named else None  # a convolution, for all that one can tell
    doubtful = beside_kernel or _NOT_KERNEL.search(own) or _NOT_LINEAR.search(last_two)
    return Role() if named or not (doubtful or len(leaf.shape) > 3) else None


def _attention_role(layer: str, layers: dict[str, dict[str, Any]]) -> Role | None:
    """Flax's attention has kernels `[in, heads, width]` and `[heads, width, out]`."""
    parent, slash, own = layer.rpartition("/")
    query, out = (
        getattr(layers.get(parent + slash + name, {}).get("kernel"), "shape", ())
        for name in ("query", "out")
    )
    if len(query) < 3 or len(query) != len(out) or query[-2:] != out[-3:-1]:
        return None
    if own == "out":
        return Role((-3, -2), -1)
    return Role(-3, (-2, -1)) if own in ("query", "key", "value") else None
