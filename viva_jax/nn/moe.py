"""The mixture-of-experts layer."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from viva_jax.conversion import matmuls
from viva_jax.nn.variables import holding
from viva_jax.ops.moe import mix, require_top_k
from viva_jax.ops.operands import operand
from viva_jax.ops.options import Activation, read_options
from viva_jax.ops.routing import Scoring
from viva_jax.weights.compress import apply_recipe
from viva_jax.weights.recipe import Recipe

_ROUTER_INIT = nnx.initializers.lecun_normal()
_EXPERT_INIT = nnx.initializers.lecun_normal(batch_axis=(0,))


class MoE(nnx.Module):
    """Gated experts behind a top-k router: `viva_jax.moe`, holding its weights.

    Args:
        features: The size of the input and of the output.
        hidden_features: The size inside each expert.
        num_experts: How many there are.
        top_k: How many each token passes through.
        normalize: Whether the chosen experts' weights are scaled to add up to 1.
        activation: Of the gate.
        recipe: Compresses the experts as soon as they are initialized, which also freezes them.
            The router stays dense.
        dtype: What `x` is cast to; by default it stays as it is.
        param_dtype: Of the weights as initialized.
        compute_dtype: As in `Linear`.
        backend: As in `Linear`.
        kernel_init: Initializes each stack `[experts, in, out]`.
        router_init: Initializes the router `[features, experts]`.
        rngs: The source of random numbers.
    """

    kernel_kinds: ClassVar = {"gate": "experts", "up": "experts", "down": "experts"}

    def __init__(
        self,
        features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int = 2,
        *,
        normalize: bool = True,
        activation: Activation = "silu",
        recipe: Recipe | str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        compute_dtype: DTypeLike | None = None,
        backend: str = "auto",
        kernel_init: nnx.Initializer = _EXPERT_INIT,
        router_init: nnx.Initializer = _ROUTER_INIT,
        rngs: nnx.Rngs,
    ):
        read_options(activation, compute_dtype, dtype, backend)
        require_top_k(top_k, num_experts)

        def experts(name: str, *shape: int) -> nnx.Variable:
            dense = nnx.Param(kernel_init(rngs.params(), (num_experts, *shape), param_dtype))
            if recipe is None:
                return dense
            return holding(apply_recipe(dense[...], recipe, name=name), dense)

        self.router = nnx.Param(router_init(rngs.params(), (features, num_experts), param_dtype))
        self.gate = experts("gate", features, hidden_features)
        self.up = experts("up", features, hidden_features)
        self.down = experts("down", hidden_features, features)
        self.top_k = top_k
        self.normalize = normalize
        self.activation = activation
        self.dtype = dtype
        self.compute_dtype = compute_dtype
        self.backend = backend

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jnp.asarray(operand(x, "x"), self.dtype)
        return mix(Scoring(x, self.router[...]), self._experts, self.top_k, self.normalize)

    def _experts(self, rows: jax.Array, sizes: jax.Array, positions: jax.Array) -> jax.Array:
        options: dict = {
            "group_sizes": sizes,
            "compute_dtype": self.compute_dtype,
            "backend": self.backend,
        }
        gate, up, down = (
            w.routed(positions) if isinstance(w, matmuls.Wrapped) else w
            for w in (self.gate[...], self.up[...], self.down[...])
        )
        hidden = matmuls.gated_linear(rows, gate, up, activation=self.activation, **options)
        return matmuls.linear(hidden, down, **options)
