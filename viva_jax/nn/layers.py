"""NNX layers whose kernels may be compressed."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from viva_jax.conversion import matmuls
from viva_jax.conversion.matmuls import TABLE_AXES, Wrapped
from viva_jax.nn.variables import holding
from viva_jax.ops.operands import stored_dtype
from viva_jax.ops.options import NORM_EPS, Activation, read_options
from viva_jax.weights.compress import apply_recipe
from viva_jax.weights.recipe import Recipe
from viva_jax.weights.sharding import explicit_mesh, typed_spec
from viva_jax.weights.weight import CompressedWeight

_PROMOTE = nnx.nn.dtypes.promote_dtype


class Linear(nnx.Linear):
    """`activation(x @ kernel + bias)` in one matmul; otherwise the same as `nnx.Linear`.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's.
        recipe: Compresses the kernel as soon as it is initialized, which also freezes it.
        activation: A name, such as "gelu", or a function.
        compute_dtype: What the matmul rounds `x` to. By default, bfloat16 for a float32 `x`
            and a compressed kernel on a GPU, unless `precision` asks for more.
        backend: "auto", "pallas", "native" or "xla".
        **options: Those of `nnx.Linear`, `rngs` among them, but not `dot_general`.
    """

    kernel: Any  # a Param, a Compressed, or what training puts around either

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
        read_options(activation, compute_dtype, None, backend)
        if options.get("dot_general", lax.dot_general) is not lax.dot_general:
            raise ValueError("this layer has its own matmul; for a dot_general, use nnx.Linear")
        super().__init__(in_features, out_features, **options)
        self.activation = activation
        self.compute_dtype = compute_dtype
        self.backend = backend
        if recipe is not None:
            weight = apply_recipe(self.kernel[...], recipe, name="kernel")
            self.kernel = holding(weight, self.kernel)

    def __call__(
        self,
        inputs: jax.Array,
        out_sharding: Any = None,
        *,
        norm: jax.Array | None = None,
        norm_eps: float = NORM_EPS,
        residual: jax.Array | None = None,
        prefetch: Any = None,
    ) -> jax.Array:
        """Applies the layer. The options are those of `linear`."""
        x, kernel, bias = self._operands(inputs)
        y = matmuls.linear(
            x,
            kernel,
            bias,
            activation=self.activation,
            compute_dtype=self.compute_dtype,
            out_dtype=self.preferred_element_type,
            precision=self.precision,
            backend=self.backend,
            norm=norm,
            norm_eps=norm_eps,
            residual=residual,
            prefetch=prefetch,
        )
        return matmuls.resharded(y, out_sharding)

    def _operands(self, x: jax.Array) -> tuple:
        """The input, the kernel and the bias, in the dtype that `nnx.Linear` would give them."""
        stored, bias = self.kernel[...], None if self.bias is None else self.bias[...]
        x, kernel, bias = matmuls.Promote(self.promote_dtype)((x, stored, bias), dtype=self.dtype)
        # The matmul widens a 16-bit kernel as it reads it, so no float32 copy is needed.
        widens = self.promote_dtype is _PROMOTE and stored.dtype == stored_dtype(stored, x.dtype)
        return x, stored if widens else kernel, bias


class GatedMLP(nnx.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, with the first two in one matmul.

    Args:
        features: The size of the input and of the output.
        hidden_features: The size between them.
        activation: Of the gate.
        **options: Those of `Linear`, such as `recipe` and `rngs`. There are no biases.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        *,
        activation: Activation = "silu",
        **options: Any,
    ):
        read_options(activation, None, None, "auto")
        self.gate_proj = Linear(features, hidden_features, use_bias=False, **options)
        self.up_proj = Linear(features, hidden_features, use_bias=False, **options)
        self.down_proj = Linear(hidden_features, features, use_bias=False, **options)
        self.activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        x, gate, _ = self.gate_proj._operands(x)
        x, up, _ = self.up_proj._operands(x)
        hidden = matmuls.gated_linear(
            x,
            gate,
            up,
            activation=self.activation,
            compute_dtype=self.gate_proj.compute_dtype or self.up_proj.compute_dtype,
            precision=self.gate_proj.precision,
            backend=self.gate_proj.backend,
        )
        return self.down_proj(hidden)


class Embed(nnx.Embed):
    """An `nnx.Embed` whose table may be compressed. A lookup dequantizes only the rows it needs."""

    compute_dtype: DTypeLike | None = None
    backend: str = "auto"

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        table = self.embedding[...]
        if not isinstance(table, CompressedWeight | Wrapped):
            split = typed_spec(table)[0] or any(typed_spec(jnp.asarray(inputs)))
            if out_sharding is None and split and (mesh := explicit_mesh((table, inputs))):
                # JAX will not guess how rows for split ids, or from a split vocabulary, are to lie.
                out_sharding = NamedSharding(mesh, PartitionSpec(*typed_spec(inputs)))
            return super().__call__(inputs, out_sharding)
        return matmuls.resharded(matmuls.look_up(table, inputs).astype(self.dtype), out_sharding)

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        table = self.embedding[...]
        if not isinstance(table, CompressedWeight | Wrapped):
            return super().attend(query, out_sharding)
        logits = matmuls.linear(
            jnp.asarray(query, self.dtype),
            matmuls.as_matrices(table, TABLE_AXES),
            compute_dtype=self.compute_dtype,
            backend=self.backend,
        )
        return matmuls.resharded(logits, out_sharding)
