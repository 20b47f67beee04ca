"""Trying a kernel out: random operands for a product, and the answer with its tolerance."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from viva_jax.formats.catalog import FORMATS
from viva_jax.formats.tokens import quantize_tokens
from viva_jax.kernels.describe import describe
from viva_jax.kernels.product import Product
from viva_jax.kernels.run import Weight
from viva_jax.weights.compress import apply_recipe
from viva_jax.weights.quantize import decompress
from viva_jax.weights.recipe import Recipe, as_recipe

_ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}


class Operands(NamedTuple):
    x: jax.Array
    weights: tuple[Weight, ...]
    bias: jax.Array | None
    group_sizes: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Trial:
    """A product in users' terms. `weight_dtype` is that of the weight before compression."""

    recipe: Recipe | str
    tokens: int
    inputs: int
    outputs: int
    dtype: str = "bfloat16"
    weight_dtype: str | None = None
    weights: int = 1
    experts: int | None = None
    bias_dtype: str | None = None
    activation: str | None = None
    out_dtype: str | None = None

    @functools.cached_property
    def shapes(self) -> Operands:
        return jax.eval_shape(self.operands, jax.ShapeDtypeStruct((2,), jnp.uint32))

    @functools.cached_property
    def product(self) -> Product:
        return describe(
            self.shapes.x,
            self.shapes.weights,
            grouped=self.experts is not None,
            bias_dtype=self.bias_dtype,
            activation=self.activation,
            out_dtype=self.out_dtype,
        )

    def operands(self, key: jax.Array) -> Operands:
        """Normal values; the rows go to the experts at random, and a second weight is larger."""
        x_key, bias_key, sizes_key, *keys = jax.random.split(key, 3 + self.weights)
        stack = () if self.experts is None else (self.experts,)
        weights = []
        for i, weight_key in enumerate(keys):
            dense = jax.random.normal(weight_key, (*stack, self.inputs, self.outputs))
            dense = (dense * (10**i / self.inputs**0.5)).astype(self.weight_dtype or self.dtype)
            weights.append(apply_recipe(dense, as_recipe(self.recipe)))
        bias = sizes = None
        if self.bias_dtype is not None:
            bias = jax.random.normal(bias_key, (*stack, self.outputs), self.bias_dtype)
        if self.experts is not None:
            choices = jax.random.randint(sizes_key, (self.tokens,), 0, self.experts)
            sizes = jnp.bincount(choices, length=self.experts).astype(jnp.int32)
        x = jax.random.normal(x_key, (self.tokens, self.inputs)).astype(self.dtype)
        # Without the barrier XLA may hand the reference values that were never rounded.
        return jax.lax.optimization_barrier(Operands(x, tuple(weights), bias, sizes))


@functools.partial(jax.jit, static_argnums=0)
def reference(product: Product, operands: Operands) -> tuple[jax.Array, jax.Array]:
    """The float32 answer, and how far from it each of a kernel's results may lie.

    A decoded weight is rounded at most three times (value, scale, their product). Such errors
    add up like a random walk, which the bound puts at about seven standard deviations.
    """
    x = operands.x.astype(jnp.float32)
    if product.input_format is not None:
        codes, scales = quantize_tokens(operands.x, product.input_format)
        x = FORMATS[product.input_format].element.decode(codes) * scales
    weights = [decompress(weight, jnp.float32) for weight in operands.weights]
    if operands.group_sizes is None:
        return _dense_reference(product, x, weights, operands.bias)
    ends = jnp.cumsum(jnp.clip(operands.group_sizes, 0, len(x)))
    owner = jnp.searchsorted(ends, jnp.arange(len(x)), side="right", method="compare_all")

    def add_expert(expert: jax.Array, so_far: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        own = jax.tree.map(lambda a: a[expert], (weights, operands.bias))
        pairs = zip(_dense_reference(product, x, *own), so_far, strict=True)
        return tuple(jnp.where((owner == expert)[:, None], new, old) for new, old in pairs)

    zeros = jnp.zeros((product.tokens, product.outputs))
    return jax.lax.fori_loop(0, len(ends), add_expert, (zeros, zeros))


@jax.jit
def worst_error(y: jax.Array, answer: jax.Array, tolerance: jax.Array) -> jax.Array:
    """The largest error as a share of its tolerance: over 1 is wrong, and so is NaN."""
    error = jnp.abs(y.astype(jnp.float32) - answer)
    return jnp.max(jnp.where(error == 0, 0, jnp.nan_to_num(error / tolerance, nan=jnp.inf)))


def _dense_reference(
    product: Product, x: jax.Array, weights: list[jax.Array], bias: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    dot = functools.partial(jnp.dot, precision="highest")
    # Hopper's fp8 MMAs keep fewer bits of their sums than float16 has.
    rounding = float(jnp.finfo("bfloat16" if product.kind == "e4m3" else product.dtype).eps) / 2
    sums = [dot(x, w) for w in weights]
    errors = [6 * rounding * jnp.sqrt(dot(x * x, w * w)) for w in weights]
    before = sums[0] if bias is None else sums[0] + bias.astype(jnp.float32)
    answer, tolerance = _ACTIVATIONS[product.activation](before), errors[0]
    if product.activation is not None:  # no slope is above 1.2, and a rough tanh has 11 bits
        tolerance = 1.2 * tolerance + 2**-11 * jnp.abs(before) * (product.out_dtype == "bfloat16")
    if len(weights) == 2:
        tolerance = tolerance * (jnp.abs(sums[1]) + errors[1]) + errors[1] * jnp.abs(answer)
        answer *= sums[1]
    return answer, tolerance + float(jnp.finfo(product.out_dtype).eps) * jnp.abs(answer)
