"""Checks on the arrays that users hand in as weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from viva_jax.weights.weight import FLOAT_DTYPES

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


def as_float_array(value: Any, name: str) -> jax.Array:
    """Returns `value` as a JAX array of a supported float type, or raises a `TypeError`."""
    float_dtype(value, name)
    return jnp.asarray(value)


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
