"""The rule for `vmap`, which kernels do not have themselves."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from viva_jax.ops.options import Options, finish

Product = Callable[..., jax.Array]


def batchable(run: Product, options: Options) -> Product:
    """Wraps `run(x, weights, bias, group_sizes, options)`, and binds its options.

    A batch that shares its weights becomes one product, which reads them once. Any other batch
    is a loop.
    """

    @jax.custom_batching.custom_vmap
    def function(*arguments: Any) -> jax.Array:
        return run(*arguments, options)

    @function.def_vmap
    def rule(size: int, batched: Any, *arguments: Any) -> tuple[jax.Array, bool]:
        x, weights, bias, group_sizes = arguments
        if group_sizes is None and not any(jax.tree.leaves(batched[1])):
            return _as_tokens(run, x, weights, bias, batched[2], options), True
        return loop_over_batch(function, arguments, batched), True

    return function


def loop_over_batch(function: Product, arguments: Any, batched: Any) -> jax.Array:
    """Calls the function for each slice of the leaves that `batched` marks."""
    leaves, tree = jax.tree.flatten(arguments)
    pairs = list(zip(leaves, jax.tree.leaves(batched), strict=True))

    def one(slices: list[jax.Array]) -> jax.Array:
        rest = iter(slices)
        merged = [next(rest) if flag else leaf for leaf, flag in pairs]
        return function(*jax.tree.unflatten(tree, merged))

    return lax.map(one, [leaf for leaf, flag in pairs if flag])


def _as_tokens(
    run: Product, x: jax.Array, weights: Any, bias: Any, bias_is_batched: bool, options: Options
) -> jax.Array:
    def product(weights: Any, bias: Any, options: Options) -> jax.Array:
        tokens = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        y = batchable(run, options)(tokens, weights, bias, None)
        return y.reshape(*x.shape[:-1], y.shape[-1])

    if not bias_is_batched:
        return product(weights, bias, options)
    sums = [product((w,), None, options.unfinished()) for w in weights]
    sums[0] = sums[0] + bias[:, None].astype(jnp.float32)
    return finish(sums, options.activation, options.out_dtype)
