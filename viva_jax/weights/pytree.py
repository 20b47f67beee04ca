"""Registering compressed weights with JAX, under key paths that say how to read the leaves.

Orbax and its kind store leaves by key path, and drop static fields. Restored into a weight of
another format, or by a release with another layout, the same bytes would decode to other
numbers. With a tag of both in every key, such a restore finds no leaves and fails instead.
"""

import dataclasses
import functools
import hashlib
import operator
from collections.abc import Iterable
from typing import Any, TypeVar

import jax

from viva_jax.weights import layout

Class = TypeVar("Class", bound=type)


def register_tagged(cls: Class) -> Class:
    """Like `register_dataclass`, for a dataclass whose static fields come last."""
    fields = dataclasses.fields(cls)
    static = [field.name for field in fields if field.metadata.get("static")]
    names = tuple(field.name for field in fields[: -len(static)])
    leaves_of, statics_of = operator.attrgetter(*names), operator.attrgetter(*static)
    every_name = (*names, *static)

    def flatten(weight: Any) -> tuple[Any, Any]:
        return leaves_of(weight), statics_of(weight)

    def flatten_with_keys(weight: Any) -> tuple[Any, Any]:
        leaves, statics = flatten(weight)
        return list(zip(_keys(names, statics, layout.LAYOUT_VERSION), leaves, strict=True)), statics

    def unflatten(statics: Any, leaves: Iterable[Any]) -> Any:
        weight: Any = object.__new__(cls)  # a frozen dataclass's constructor is slower
        weight.__dict__.update(zip(every_name, (*leaves, *statics), strict=True))
        return weight

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


@functools.lru_cache(maxsize=1024)
def _keys(names: tuple[str, ...], statics: tuple[Any, ...], version: int) -> tuple[Any, ...]:
    """Keys such as `codes-layout1-int4-0a1b2c3d4e5f`, which may serve as file names."""
    encoding = statics[0]
    digest = hashlib.sha256(repr(_facts((*statics, encoding.layout))).encode()).hexdigest()
    tag = f"layout{version}-{encoding.format or encoding.dtype}-{digest[:12]}"
    return tuple(jax.tree_util.DictKey(f"{name.lstrip('_')}-{tag}") for name in names)


def _facts(value: Any) -> Any:
    """Plain values. Fields at their default are left out, so a new one changes no old tag."""
    if dataclasses.is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return sorted((f.name, _facts(held)) for f, held in pairs if held != f.default)
    return [_facts(item) for item in value] if isinstance(value, tuple) else str(value)
