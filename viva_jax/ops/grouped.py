"""Multiplying each run of rows by its own expert."""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from viva_jax.ops.linear import apply_weights, gated_biases
from viva_jax.ops.operands import bias_operand, index_operand, operand, weight_operand
from viva_jax.ops.options import Activation, read_options
from viva_jax.weights.weight import CompressedWeight


def grouped_linear(
    rows: ArrayLike,
    experts: CompressedWeight | ArrayLike,
    group_sizes: ArrayLike,
    bias: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    *,
    up: CompressedWeight | ArrayLike | None = None,
    activation: Activation = None,
    prefetch: Any = None,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    backend: str = "auto",
) -> jax.Array:
    """Computes `activation(rows[run] @ experts[e] + bias[e])` for each expert's run of rows.

    Rows past the sum of the sizes come out zero, and an expert with no rows is never read.

    Args:
        rows: `[n, in]`, sorted by expert.
        experts: A plain or compressed stack `[experts, in, out]`.
        group_sizes: Integers `[experts]`, the lengths of the runs. They may be traced. On a
            device they are not checked: a negative size counts as 0, and runs end at row `n`.
        bias: `[experts, out]`, or `[out]` for all. With `up`, it may be a pair, one for each.
        up: A second stack, for the gated form: the result is multiplied by `rows[run] @ up[e]`.
        activation: As in `linear`.
        prefetch: As in `linear`. Of a stack, only the experts that have rows are fetched.
        compute_dtype: As in `linear`.
        out_dtype: As in `linear`.
        backend: As in `linear`.

    Returns:
        `[n, out]`, differentiable with respect to `rows`, `bias` and plain `experts`.
    """
    rows, weights = operand(rows, "rows"), {"experts": weight_operand(experts, "experts")}
    options = read_options(activation, compute_dtype, out_dtype, backend)
    if up is not None:
        weights["up"] = weight_operand(up, "up")
    biases = (bias_operand(bias),) if up is None else gated_biases(bias)
    sizes = _sizes(group_sizes, rows)
    return apply_weights(rows, weights, biases, sizes, *options, prefetch=prefetch)


def _sizes(value: Any, rows: Any) -> jax.Array:
    sizes = index_operand(value, "group_sizes")
    on_host = isinstance(sizes, np.ndarray)  # where looking at them costs no wait
    if on_host and rows.ndim and ((sizes < 0).any() or sizes.sum(dtype=np.int64) > len(rows)):
        raise ValueError(
            f"group_sizes must not be negative, nor add up to more than the {len(rows)} rows, "
            f"but they are {np.asarray(value)}"
        )
    return sizes
