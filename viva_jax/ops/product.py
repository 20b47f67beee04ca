"""The product of matrices behind every public function, with its derivative and batching rules."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from viva_jax.kernels import dispatch
from viva_jax.ops import reference
from viva_jax.ops.choice import choose, require_backend
from viva_jax.ops.operands import Weight, matrix_shape
from viva_jax.ops.options import Options, finish
from viva_jax.weights.weight import CompressedWeight

KERNEL_PLATFORM = "cuda"


def product(
    x: jax.Array,
    weights: tuple[Weight, ...],
    biases: tuple[jax.Array | None, ...],
    group_sizes: jax.Array | None,
    options: Options,
) -> jax.Array:
    """Computes `act(x @ weights[0] + biases[0])`, times the second such sum if there is one.

    `x` is `[tokens, in]`, a weight `[in, out]` and a bias `[out]`. With `group_sizes`, weights
    and biases have a leading axis of experts. The options name both dtypes.
    """
    if len(weights) == 2 and (biases[1] is not None or any(map(_transforms_inputs, weights))):
        sums = [
            product(x, (w,), (bias,), group_sizes, options.unfinished())
            for w, bias in zip(weights, biases, strict=True)
        ]
        return finish(sums, options.activation, options.out_dtype)
    if _transforms_inputs(weights[0]):
        x = _transform_inputs(x, weights[0])
    x = x.astype(options.compute_dtype)
    weights = tuple(_stored(w, x.dtype) for w in weights)
    return _differentiable(x, weights, biases[0], group_sizes, options)


def _transforms_inputs(w: Weight) -> bool:
    return isinstance(w, CompressedWeight) and not (w._permutation is w._input_scales is None)


def _transform_inputs(x: jax.Array, w: Any) -> jax.Array:
    if w._permutation is not None:
        x = jnp.take(x, w._permutation[:, 0], axis=1, mode="clip", unique_indices=True)
    return x if w._input_scales is None else x * w._input_scales[:, 0]


def _stored(w: Weight, dtype: jnp.dtype) -> Weight:
    """The matrix that multiplies `x` once that is permuted and scaled."""
    if isinstance(w, CompressedWeight):
        return dataclasses.replace(w, _permutation=None, _input_scales=None)
    return w.astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def _differentiable(
    x: jax.Array,
    weights: tuple[Weight, ...],
    bias: jax.Array | None,
    group_sizes: jax.Array | None,
    options: Options,
) -> jax.Array:
    return _batchable(options)(x, weights, bias, group_sizes)


def _derivative(options: Options, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, weights, bias, group_sizes = primals
    dx, dweights, dbias, _ = tangents

    def affine(w: Weight, dw: Any, first: bool, options: Options) -> tuple[jax.Array, jax.Array]:
        y = _differentiable(x, (w,), bias if first else None, group_sizes, options)
        terms = []
        if _varies(dx):
            terms.append(reference.tangent(dx, w, group_sizes))
        if _varies(dw):
            if isinstance(w, CompressedWeight):
                raise TypeError(
                    "a compressed weight has no gradient; differentiate with respect to x and "
                    "bias only (jax.lax.stop_gradient does that), or see viva_jax.training"
                )
            terms.append(reference.tangent(x, dw, group_sizes))
        if first and _varies(dbias):
            terms.append(jnp.broadcast_to(dbias.astype(jnp.float32), y.shape))
        return y, sum(terms[1:], terms[0]).astype(y.dtype) if terms else jnp.zeros_like(y)

    if len(weights) == 1 and options.activation is None:
        return affine(weights[0], dweights[0], True, options)
    # The activation's derivative needs the sums, so they leave the kernel unfinished.
    pairs = [
        affine(w, dw, i == 0, options.unfinished())
        for i, (w, dw) in enumerate(zip(weights, dweights, strict=True))
    ]
    sums, dsums = map(list, zip(*pairs, strict=True))
    return jax.jvp(lambda s: finish(s, options.activation, options.out_dtype), (sums,), (dsums,))


_differentiable.defjvp(_derivative, symbolic_zeros=True)


def _varies(tangent: Any) -> bool:
    return any(
        not isinstance(leaf, SymbolicZero) and leaf.dtype != jax.dtypes.float0
        for leaf in jax.tree.leaves(tangent)
    )


def _batchable(options: Options) -> Any:
    """Returns `_run` with a rule for `vmap`, which kernels do not have themselves."""

    def run(x: Any, weights: Any, bias: Any, group_sizes: Any) -> jax.Array:
        return _run(x, weights, bias, group_sizes, options)

    def rule(size: int, batched: Any, *arguments: Any) -> tuple[jax.Array, bool]:
        x, weights, bias, group_sizes = arguments
        if group_sizes is None and not any(jax.tree.leaves(batched[1])):
            return _fold_batch(size, batched, x, weights, bias, options), True
        leaves, tree = jax.tree.flatten(arguments)
        flags = jax.tree.leaves(batched)

        def one(mapped: list[jax.Array]) -> jax.Array:
            rest = iter(mapped)
            merged = [next(rest) if flag else a for a, flag in zip(leaves, flags, strict=True)]
            return function(*jax.tree.unflatten(tree, merged))

        return lax.map(one, [a for a, flag in zip(leaves, flags, strict=True) if flag]), True

    function = jax.custom_batching.custom_vmap(run)
    function.def_vmap(rule)
    return function


def _fold_batch(
    size: int, batched: Any, x: jax.Array, weights: Any, bias: Any, options: Options
) -> jax.Array:
    """One product for a whole batch that shares its weights, which are then read only once."""
    tokens = x.shape[:-1]
    x = x.reshape(math.prod(tokens), x.shape[-1])
    shape = (*tokens, matrix_shape(weights[0])[-1])
    if not batched[2]:
        return _batchable(options)(x, weights, bias, None).reshape(shape)
    sums = [_batchable(options.unfinished())(x, (w,), None, None).reshape(shape) for w in weights]
    sums[0] = sums[0] + bias[:, None].astype(jnp.float32)
    return finish(sums, options.activation, options.out_dtype)


def _run(
    x: jax.Array,
    weights: tuple[Weight, ...],
    bias: jax.Array | None,
    group_sizes: jax.Array | None,
    options: Options,
) -> jax.Array:
    assert options.out_dtype is not None
    arguments = x, weights, bias, group_sizes
    epilogue: Any = {"activation": options.activation, "out_dtype": options.out_dtype}
    on_xla = functools.partial(reference.multiply, **epilogue)
    if 0 in (*x.shape, *weights[0].shape):
        return on_xla(*arguments)
    grouped, has_bias = group_sizes is not None, bias is not None
    choice = choose(x, weights, options, grouped=grouped, has_bias=has_bias)
    if choice.backend == "pallas":
        on_kernel = functools.partial(dispatch.multiply, **epilogue)
        if options.backend == "pallas":
            return on_kernel(*arguments)
        return lax.platform_dependent(*arguments, default=on_xla, **{KERNEL_PLATFORM: on_kernel})
    if len(weights) == 2:  # the kernels may still take the two one at a time
        sums = [
            _run(x, (w,), b, group_sizes, options.unfinished())
            for w, b in zip(weights, (bias, None), strict=True)
        ]
        return finish(sums, options.activation, options.out_dtype)
    require_backend(choice, options)
    return on_xla(*arguments)
