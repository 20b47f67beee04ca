"""Linear layers, plain and gated."""

import functools
import math
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from viva_jax.kernels.api import Operands
from viva_jax.ops import operands
from viva_jax.ops.ends import normed
from viva_jax.ops.matmul import matmul
from viva_jax.ops.operands import Weight, bias_operand, operand, weight_operand
from viva_jax.ops.options import NORM_EPS, Activation, Options, finish, read_options
from viva_jax.ops.prefetch import read_prefetch
from viva_jax.ops.rules.sharding import on_explicit_mesh
from viva_jax.ops.xla.grouped import zero_past_groups
from viva_jax.weights.checks import refuse_cast
from viva_jax.weights.sharding import explicit_mesh, split_like, typed_spec
from viva_jax.weights.weight import CompressedWeight


def linear(
    x: ArrayLike,
    w: CompressedWeight | ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = None,
    norm: ArrayLike | None = None,
    norm_eps: float = NORM_EPS,
    residual: ArrayLike | None = None,
    prefetch: Any = None,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    backend: str = "auto",
) -> jax.Array:
    """Computes `activation(x @ w + bias)`, with float32 sums and one final rounding.

    Args:
        x: float32, bfloat16 or float16 `[..., in]`.
        w: A compressed or plain `[in, out]`. One compressed with `in_axis` and `out_axis` sums
            over its input axes, in which `x` must end, and the result ends in its output axes.
        bias: `[out]`.
        activation: "relu", "gelu" (tanh), "gelu_exact" or "silu", which kernels fuse, as they
            do the same functions of `jax.nn`; or any elementwise function of float32.
        norm: `[in]`. `x` is first divided by its root mean square, and multiplied by this gain.
        norm_eps: Added to the mean square.
        residual: `[..., out]`, added last. The GPU kernels may round their result before that.
        prefetch: The weight that the next call reads, or a gated pair. A kernel of few tokens
            starts to load a compressed one as it ends (Hopper). The result does not depend on it.
        compute_dtype: What both operands are rounded to. By default the dtype of `x`, or for a
            plain `w` the promotion of the two. The kernels need bfloat16 or float16.
        out_dtype: By default the dtype of `x`, or its promotion with that of `residual`.
        backend: "auto" takes a kernel where one is faster. "pallas" demands the GPU's and
            "native" the CPU's, and "xla" never takes one. `explain` tells which.

    Returns:
        `[..., out]`, differentiable with respect to every array but a compressed `w`.

    Raises:
        TypeError: If an operand does not hold floats, or a compressed weight is differentiated.
        ValueError: If shapes or devices differ, an option is unknown, or a kernel was demanded
            and none can run.
    """
    x, weights = operand(x, "x"), {"w": weight_operand(w, "w")}
    options = read_options(activation, compute_dtype, out_dtype, backend, norm_eps)
    ends = _ends(norm, residual, prefetch)
    return apply_weights(x, weights, (bias_operand(bias),), None, *options, **ends)


def gated_linear(
    x: ArrayLike,
    gate: CompressedWeight | ArrayLike,
    up: CompressedWeight | ArrayLike,
    bias: ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None = None,
    *,
    activation: Activation = "silu",
    norm: ArrayLike | None = None,
    norm_eps: float = NORM_EPS,
    residual: ArrayLike | None = None,
    prefetch: Any = None,
    compute_dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    backend: str = "auto",
) -> jax.Array:
    """Computes `activation(x @ gate + bias) * (x @ up)`, in one kernel if both are encoded alike.

    `gate` and `up` have the same shape. `bias` is the gate's, or a pair for the gate and for
    `up`. All else is as in `linear`.
    """
    x = operand(x, "x")
    weights = {"gate": weight_operand(gate, "gate"), "up": weight_operand(up, "up")}
    options = read_options(activation, compute_dtype, out_dtype, backend, norm_eps)
    ends = _ends(norm, residual, prefetch)
    return apply_weights(x, weights, gated_biases(bias), None, *options, **ends)


def gated_biases(bias: Any) -> tuple[jax.Array | None, ...]:
    """Reads the `bias` of a gated product as a pair."""
    pair = bias if isinstance(bias, tuple) and len(bias) == 2 else (bias, None)
    return tuple(map(bias_operand, pair))


def _ends(norm: Any, residual: Any, prefetch: Any) -> dict[str, Any]:
    given = {"norm": norm, "residual": residual}
    ends = {name: operand(value, name) for name, value in given.items() if value is not None}
    return ends | {"prefetch": prefetch}


def apply_weights(
    x: Any,
    weights: dict[str, Weight],
    biases: tuple[jax.Array | None, ...],
    group_sizes: jax.Array | None,
    options: Options,
    function: Activation = None,
    *,
    norm: jax.Array | None = None,
    residual: jax.Array | None = None,
    prefetch: Any = None,
) -> jax.Array:
    """Multiplies by one weight or a gated pair, which are named for the sake of errors."""
    names, values, following = tuple(weights), tuple(weights.values()), read_prefetch(prefetch)
    if function is None:
        return _apply(x, values, biases, group_sizes, names, options, norm, residual, following)
    _require_alike(values, names)
    options = operands.with_dtypes(options, x, values, residual)
    sums = [
        _apply(x, (w,), (bias,), group_sizes, (name,), options.unfinished(), norm)
        for name, w, bias in zip(names, values, biases, strict=True)
    ]
    residual = operands.full_residual(residual, sums[0].shape)
    return zero_past_groups(finish(sums, function, options.out_dtype, residual), group_sizes)


# Shapes are checked inside, so that an eager call pays for that only once.
@functools.partial(jax.jit, static_argnums=(4, 5))
def _apply(
    x: jax.Array,
    w: tuple[Weight, ...],
    bias: tuple[jax.Array | None, ...],
    group_sizes: jax.Array | None,
    names: tuple[str, ...],
    options: Options,
    norm: jax.Array | None = None,
    residual: jax.Array | None = None,
    prefetch: tuple[CompressedWeight, ...] = (),
) -> jax.Array:
    grouped = group_sizes is not None
    for name, weight in zip(names, w, strict=True):
        refuse_cast(weight, name)
    operands.require_stack_rank(w[0], names[0], int(grouped))
    _require_alike(w, names)
    *stack, rows, columns = operands.matrix_shape(w[0])
    tokens = operands.token_shape(x.shape, w[0], ("rows" if grouped else "x", names[0]))
    if group_sizes is not None:
        if len(tokens) != 1:
            raise ValueError(f"rows must be [n, {rows}], but has shape {x.shape}")
        if group_sizes.shape != tuple(stack) or not stack[0]:
            raise ValueError(
                f"group_sizes has shape {group_sizes.shape}, but {names[0]} of shape "
                f"{w[0].shape} needs one size for each expert, and at least one expert"
            )
    matrices = tuple(map(operands.as_matrices, w))
    biases = tuple(operands.flat_bias(b, w[0]) for b in bias)
    given = Operands(x, matrices, biases, group_sizes, operands.flat_norm(norm, w[0]))
    options = operands.with_dtypes(options, x, w, residual)
    shape = (*tokens, *operands.feature_shapes(w[0])[1])
    residual = operands.full_residual(residual, shape)
    if (mesh := explicit_mesh((x, w, norm, residual))) is not None:
        given = normed(given._replace(x=x.reshape(*tokens, rows)), options)
        y = on_explicit_mesh(matmul, given, options, mesh).reshape(shape)
        if residual is None:
            return y
        y = split_like(y, residual) if any(typed_spec(residual)) else y
        return finish([y], None, options.out_dtype, residual)
    count = math.prod(tokens)
    residual = None if residual is None else residual.reshape(count, columns)
    given = given._replace(x=x.reshape(count, rows), residual=residual, prefetch=prefetch)
    return matmul(given, options).reshape(shape)


def _require_alike(weights: tuple[Weight, ...], names: tuple[str, ...]) -> None:
    if len({(operands.matrix_shape(w), operands.feature_shapes(w)) for w in weights}) > 1:
        raise ValueError(
            f"{names[0]} has shape {weights[0].shape} and {names[1]} has shape "
            f"{weights[1].shape}, but they need the same inputs and outputs"
        )
