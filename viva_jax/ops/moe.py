"""A whole mixture-of-experts layer."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from viva_jax.ops import operands
from viva_jax.ops.grouped import grouped_linear
from viva_jax.ops.operands import operand, weight_operand
from viva_jax.ops.options import NORM_EPS, Activation, read_options
from viva_jax.ops.reduce import weighted_reduce
from viva_jax.ops.routing import Scoring, route
from viva_jax.weights.weight import CompressedWeight


def moe(
    x: ArrayLike,
    router: CompressedWeight | ArrayLike,
    gate: CompressedWeight | ArrayLike,
    up: CompressedWeight | ArrayLike,
    down: CompressedWeight | ArrayLike,
    *,
    top_k: int,
    normalize: bool = True,
    activation: Activation = "silu",
    norm: ArrayLike | None = None,
    norm_eps: float = NORM_EPS,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    backend: str = "auto",
) -> jax.Array:
    """Sends each token through its `top_k` best experts, and adds up their weighted outputs.

    Expert `e` computes `(activation(x @ gate[e]) * (x @ up[e])) @ down[e]`, and its weight is
    `softmax(x @ router)[e]`. No token is dropped, however uneven the routing.

    Args:
        x: `[..., features]`.
        router: `[features, experts]`. Its scores are kept in float32.
        gate: Plain or compressed `[experts, features, hidden]`.
        up: Likewise.
        down: Plain or compressed `[experts, hidden, out]`.
        top_k: Experts for each token. The earlier expert wins a tie.
        normalize: Whether the chosen weights are scaled to add up to 1.
        activation: Of the gate, as in `linear`.
        norm: `[features]`: the gain of an RMSNorm of `x`, for the router and the experts.
        norm_eps: Added to the mean square.
        compute_dtype: Of the experts' products, as in `linear`.
        out_dtype: By default the dtype of `x`.
        backend: Of the experts' products, as in `linear`.

    Returns:
        `[..., out]`, differentiable with respect to `x` and every plain weight.
    """
    x, router = operand(x, "x"), weight_operand(router, "router")
    stacks = {"gate": gate, "up": up, "down": down}
    gate, up, down = (weight_operand(w, name) for name, w in stacks.items())
    for name, w in (("gate", gate), ("up", up), ("down", down)):
        operands.require_stack_rank(w, name, 1)
        if router.ndim != 2 or router.shape[1] != operands.matrix_shape(w)[0]:
            raise ValueError(
                f"router has shape {router.shape} and {name} has shape {w.shape}, but they must "
                "be [features, experts] and [experts, in, out]"
            )
    _, features, hidden = operands.matrix_shape(gate)
    if (router.shape[0], operands.matrix_shape(down)[1]) != (features, hidden):
        raise ValueError(
            f"gate has shape {gate.shape}, so router needs {features} inputs and down {hidden}, "
            f"but they have shapes {router.shape} and {down.shape}"
        )
    norm_eps = read_options(activation, compute_dtype, out_dtype, backend, norm_eps)[0].norm_eps
    gain = None if norm is None else operands.flat_norm(operand(norm, "norm"), router)
    options: Any = {"compute_dtype": compute_dtype, "backend": backend}

    def experts(rows: jax.Array, sizes: jax.Array, _: jax.Array) -> jax.Array:
        gated: Any = {"up": up, "activation": activation, "out_dtype": compute_dtype}
        hidden = grouped_linear(rows, gate, sizes, prefetch=down, **gated, **options)
        return grouped_linear(hidden, down, sizes, out_dtype=rows.dtype, **options)

    given = Scoring(x, router, norm=gain)  # type: ignore[arg-type]
    return mix(given, experts, top_k, normalize, norm_eps, out_dtype)


def mix(
    given: Scoring,
    experts: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    top_k: int,
    normalize: bool,
    norm_eps: float = NORM_EPS,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """Routes the tokens, calls `experts(rows, group_sizes, positions)`, and combines the result."""
    x, router, *_ = given
    require_top_k(top_k, router.shape[1])
    operands.token_shape(x.shape, router, ("x", "router"))
    rows, (sizes, weights, positions) = route(given, int(top_k), bool(normalize), norm_eps)
    dtype = x.dtype if out_dtype is None else out_dtype
    return weighted_reduce(experts(rows, sizes, positions), weights, positions, out_dtype=dtype)


def require_top_k(top_k: Any, experts: int) -> None:
    """Refuses anything but a whole number from 1 to `experts`."""
    if isinstance(top_k, bool) or not isinstance(top_k, numbers.Integral):
        raise TypeError(f"top_k must be a Python integer, not {top_k!r}")
    if not 1 <= int(top_k) <= experts:
        raise ValueError(f"top_k is {top_k}, but it must be from 1 to the {experts} experts")
