"""Matmuls of bfloat16 operands with float32 accumulators, where most of calibration's time goes.

Their rounding noise is far below that of any compressed format, and they run at twice the speed
of float32 on GPUs and on recent CPUs.
"""

import jax
import jax.numpy as jnp

from viva_jax.weights.layout import staged


@jax.custom_vjp
def bf16_matmul(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x [..., in] @ w [in, out]` as float32; its derivatives are made the same way."""
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.bfloat16)
    y = jnp.dot(rows, w.astype(jnp.bfloat16), preferred_element_type=jnp.float32)
    return y.reshape(*x.shape[:-1], w.shape[1])


def rounded_matmul(x: jax.Array, w: jax.Array) -> jax.Array:
    """`bf16_matmul` whose results pass through bfloat16, which on a GPU halves their traffic."""
    return (x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).astype(jnp.float32)


def bf16_outer(a: jax.Array, b: jax.Array) -> jax.Array:
    """Sums the outer products of the rows of `a [..., m]` and `b [..., n]` to `[m, n]`."""
    return bf16_matmul(_transposed(a.reshape(-1, a.shape[-1])), b.reshape(-1, b.shape[-1]))


def _transposed(matrix: jax.Array) -> jax.Array:
    # XLA would fold the transpose into the matmul, and its CPU backend then computes in float32.
    return staged(matrix.astype(jnp.bfloat16).T.ravel()).reshape(matrix.shape[::-1])


def _backward(operands: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, w = operands
    return bf16_matmul(dy, _transposed(w)).astype(x.dtype), bf16_outer(x, dy).astype(w.dtype)


bf16_matmul.defvjp(lambda x, w: (bf16_matmul(x, w), (x, w)), _backward)
