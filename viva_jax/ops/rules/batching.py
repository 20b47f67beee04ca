"""The rule for `vmap`, which kernels do not have themselves."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from viva_jax.kernels.api import Operands
from viva_jax.ops.ends import around
from viva_jax.ops.options import Options, finish

Matmul = Callable[[Operands, Options], jax.Array]


def batchable(run: Matmul, options: Options) -> Callable[[Operands], jax.Array]:
    """Wraps `run`, and binds its options.

    A batch that shares its weights becomes one matmul, which reads them once. Any other batch
    is a loop.
    """

    @jax.custom_batching.custom_vmap
    def function(operands: Operands) -> jax.Array:
        return run(operands, options)

    @function.def_vmap
    def rule(size: int, batched: Any, operands: Operands) -> tuple[jax.Array, bool]:
        operands, flags = operands._replace(prefetch=()), batched[0]._replace(prefetch=())
        if operands.group_sizes is not None or any(jax.tree.leaves(flags.weights)):
            return _loop_over_batch(function, (operands,), (flags,)), True
        ends = operands.norm is not None or operands.residual is not None
        if ends and (flags.norm or flags.residual is False or not flags.x or any(flags.biases)):
            axes = jax.tree.map(lambda flag: 0 if flag else None, flags._replace(weights=None))
            return jax.vmap(lambda given: around(function, given, options), (axes,))(operands), True
        return _as_tokens(run, operands, flags.biases, options), True

    rule.options = options  # type: ignore[attr-defined]  # by this `lift` knows our matmul
    return function


def _loop_over_batch(function: Callable[..., jax.Array], arguments: Any, batched: Any) -> jax.Array:
    """Calls the function for each slice of the leaves that `batched` marks."""
    leaves, tree = jax.tree.flatten(arguments)
    pairs = list(zip(leaves, jax.tree.leaves(batched), strict=True))

    def one(slices: list[jax.Array]) -> jax.Array:
        rest = iter(slices)
        merged = [next(rest) if flag else leaf for leaf, flag in pairs]
        return function(*jax.tree.unflatten(tree, merged))

    return lax.map(one, [leaf for leaf, flag in pairs if flag])


def batch_by_loop(primitive: Any, arguments: Any, axes: Any, **parameters: Any) -> tuple[Any, int]:
    """A batching rule for any primitive."""
    pairs = zip(arguments, axes, strict=True)
    arguments = [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs]
    bind = functools.partial(primitive.bind, **parameters)
    return _loop_over_batch(bind, arguments, [axis is not None for axis in axes]), 0


def _as_tokens(run: Matmul, operands: Operands, batched_biases: Any, options: Options) -> jax.Array:
    x = operands.x
    if not any(batched_biases):
        rows, residual = jax.tree.map(lambda a: lax.collapse(a, 0, -1), (x, operands.residual))
        y = batchable(run, options)(operands._replace(x=rows, residual=residual))
        return y.reshape(*x.shape[:-1], y.shape[-1])
    sums = []
    for w, bias in zip(operands.weights, operands.biases, strict=True):
        y = _as_tokens(run, Operands(x, (w,)), (), options.unfinished())
        sums.append(y if bias is None else y + jnp.atleast_2d(bias)[:, None].astype(jnp.float32))
    return finish(sums, options.activation, options.out_dtype)
