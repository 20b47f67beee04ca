"""Checks on the arrays that users hand in as weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from viva_jax.weights.weight import FLOAT_DTYPES, CompressedWeight

_FLOATS = frozenset(map(jnp.dtype, FLOAT_DTYPES))


def float_dtype(value: Any, name: str) -> jnp.dtype:
    """Returns the supported float type that JAX gives this array, or raises a `TypeError`."""
    dtype = getattr(value, "dtype", None)
    if dtype in _FLOATS:
        return dtype
    if not isinstance(dtype, np.dtype):
        raise TypeError(f"{name} must be a JAX or NumPy array, not {type(value).__name__}")
    if jax.dtypes.canonicalize_dtype(dtype) not in _FLOATS:
        raise TypeError(f"{name} has dtype {dtype}; cast it to {', '.join(FLOAT_DTYPES)}")
    return jax.dtypes.canonicalize_dtype(dtype)


def read_dtype(name: str, dtype: Any) -> jnp.dtype:
    """Returns the supported float type that an option names, or raises a `TypeError`."""
    try:
        known = jnp.dtype(dtype)
    except TypeError:
        raise TypeError(f"{name}={dtype!r} is no dtype; use {', '.join(FLOAT_DTYPES)}") from None
    if known not in _FLOATS:
        raise TypeError(f"{name} is {known}; choose one of {', '.join(FLOAT_DTYPES)}")
    return known


def as_float_array(value: Any, name: str) -> jax.Array:
    """Returns `value` as a JAX array of a supported float type, or raises a `TypeError`."""
    float_dtype(value, name)
    return as_array(value, name)


def as_array(value: Any, name: str) -> jax.Array:
    """`jnp.asarray`, with a clear `TypeError` for what has a dtype but no plain values."""
    if isinstance(value, CompressedWeight):
        raise TypeError(f"{name} must be a dense array, not {value}")
    if isinstance(value, str) or callable(value):
        raise TypeError(f"{name} must be an array, not {value!r}")
    refuse_abstract(value, name)
    return jnp.asarray(value)


def refuse_abstract(value: Any, name: str) -> None:
    """Raises a `TypeError` for an array or a compressed weight that has a shape but no values."""
    array = value._codes if isinstance(value, CompressedWeight) else value
    if isinstance(array, jax.ShapeDtypeStruct):
        raise TypeError(f"{name} is only a shape; pass an array, or call through jax.eval_shape")


def refuse_tree(value: Any, function: str) -> None:
    """Raises a `TypeError` for a tree that holds compressed weights, where one weight is wanted."""
    leaves = jax.tree.leaves(value, is_leaf=lambda leaf: isinstance(leaf, CompressedWeight))
    if any(isinstance(leaf, CompressedWeight) and leaf is not value for leaf in leaves):
        raise TypeError(
            f"{function} takes one weight, not a {type(value).__name__}; use jax.tree.map with "
            "is_leaf=lambda w: isinstance(w, viva_jax.CompressedWeight)"
        )


def refuse_cast(w: Any, name: str) -> None:
    """Raises a `TypeError` for a compressed weight whose leaves were cast along with its tree.

    Leaves are read as bits, so bfloat16 scales cast to float16 would give plausible numbers.
    """
    if not isinstance(w, CompressedWeight):
        return
    scales = jnp.dtype(w._encoding.scale_dtype or "uint8")
    for leaf, dtype in (
        (w._codes, "uint32"),
        (w._scales, "uint8" if scales.itemsize == 1 else scales.name),
        (w._channel_scales, "float32"),
    ):
        if leaf is not None and leaf.dtype != dtype:
            raise TypeError(
                f"a private leaf of {name} was cast from {dtype} to {leaf.dtype}; cast before "
                "compressing, or make jax.tree.map pass compressed weights by, with is_leaf="
            )


def require_finite(array: jax.Array, name: str) -> None:
    """Raises a `ValueError` for a NaN or an infinity, unless the values are being traced."""
    if isinstance(array, jax.core.Tracer):
        return
    finite = _all_finite(array)
    if not isinstance(finite, jax.core.Tracer) and not finite:
        culprit = "NaN or inf"
        if array.is_fully_addressable:
            values = np.asarray(array)
            first = tuple(map(int, np.unravel_index(np.argmin(np.isfinite(values)), values.shape)))
            culprit = f"{values[first]} at index {first}"
        raise ValueError(f"{name} holds {culprit}; only finite weights can be compressed")


@jax.jit
def _all_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()
