"""NNX layers whose kernels may be compressed."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import viva_jax as vj
from viva_jax.nn import products
from viva_jax.nn.products import TABLE_AXES, Activation, Wrapped
from viva_jax.nn.variables import holding
from viva_jax.weights.recipe import Recipe, as_recipe
from viva_jax.weights.weight import CompressedWeight


class Linear(nnx.Linear):
    """`activation(x @ kernel + bias)` in one product; otherwise the same as `nnx.Linear`.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's.
        recipe: Compresses the kernel as soon as it is initialized, which also freezes it.
        activation: A name, such as "gelu", or a function.
        compute_dtype: What the product rounds `x` to. By default, bfloat16 for a float32 `x`
            and a compressed kernel on a GPU, and otherwise the dtype of `x`.
        backend: "auto", "pallas" or "xla".
        **options: Those of `nnx.Linear`, `rngs` among them.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        recipe: Recipe | str | None = None,
        activation: Activation = None,
        compute_dtype: DTypeLike | None = None,
        backend: str = "auto",
        **options: Any,
    ):
        super().__init__(in_features, out_features, **options)
        self.activation = activation
        self.compute_dtype = compute_dtype
        self.backend = backend
        if recipe is not None:
            self.kernel = holding(vj.compress(self.kernel[...], as_recipe(recipe)), self.kernel)

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        kernel, bias = self.kernel[...], None if self.bias is None else self.bias[...]
        x = jnp.asarray(inputs)
        x = x.astype(self.dtype or jnp.result_type(x, kernel.dtype))
        return products.linear(
            x,
            kernel,
            bias,
            activation=self.activation,
            compute_dtype=self.compute_dtype,
            out_dtype=self.preferred_element_type,
            backend=self.backend,
        )


class GatedMLP(nnx.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, with the first two in one product."""

    def __init__(
        self,
        features: int,
        hidden_features: int,
        *,
        activation: Activation = "silu",
        **options: Any,
    ):
        self.gate_proj = Linear(features, hidden_features, use_bias=False, **options)
        self.up_proj = Linear(features, hidden_features, use_bias=False, **options)
        self.down_proj = Linear(hidden_features, features, use_bias=False, **options)
        self.activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        gate = self.gate_proj
        hidden = products.gated_linear(
            x.astype(gate.dtype or jnp.result_type(x, gate.kernel.dtype)),
            gate.kernel[...],
            self.up_proj.kernel[...],
            activation=self.activation,
            compute_dtype=gate.compute_dtype,
            backend=gate.backend,
        )
        return self.down_proj(hidden)


class Embed(nnx.Embed):
    """An `nnx.Embed` whose table may be compressed."""

    compute_dtype: DTypeLike | None = None
    backend: str = "auto"

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        table = self.embedding[...]
        if not isinstance(table, CompressedWeight | Wrapped):
            return super().__call__(inputs, out_sharding)
        return products.columns(products.as_matrices(table, TABLE_AXES), inputs).astype(self.dtype)

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        table = self.embedding[...]
        if not isinstance(table, CompressedWeight | Wrapped):
            return super().attend(query, out_sharding)
        return products.linear(
            query.astype(self.dtype),
            products.as_matrices(table, TABLE_AXES),
            compute_dtype=self.compute_dtype,
            backend=self.backend,
        )
