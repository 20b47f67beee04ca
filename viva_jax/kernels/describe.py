"""From operands to a `Product`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from viva_jax.kernels.product import Product
from viva_jax.weights.weight import CompressedWeight

Shaped = jax.Array | jax.ShapeDtypeStruct


def describe(
    x: Shaped,
    weights: Sequence[CompressedWeight | Shaped],
    *,
    grouped: bool = False,
    bias_dtype: DTypeLike | None = None,
    activation: str | None = None,
    out_dtype: DTypeLike | None = None,
) -> Product:
    """Describes `x [tokens, in]` times weights that are alike."""
    first = weights[0]
    packed = first if isinstance(first, CompressedWeight) else None
    *stack, inputs, outputs = first.shape if packed is None else packed._matrix_shape
    return Product(
        tokens=x.shape[0],
        inputs=inputs,
        outputs=outputs,
        dtype=jnp.dtype(x.dtype).name,
        encoding=None if packed is None else packed._encoding,
        zero_points=packed is not None and packed._zeros is not None,
        channel_scales=packed is not None and packed._channel_scales is not None,
        weights=len(weights),
        experts=stack[0] if grouped else None,
        bias_dtype=None if bias_dtype is None else jnp.dtype(bias_dtype).name,
        activation=activation,
        out_dtype=jnp.dtype(x.dtype if out_dtype is None else out_dtype).name,
    )
