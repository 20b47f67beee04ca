"""Running and compressing one stage of a block: the layers that share their inputs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from viva_jax.calibration.gptq import refit
from viva_jax.calibration.matmul import bf16_matmul
from viva_jax.calibration.methods import Outcome, needs_inputs, solve_layer
from viva_jax.calibration.statistics import Drift, Statistics
from viva_jax.models.architecture.block import Gate, Weights, combine
from viva_jax.models.architecture.config import Config
from viva_jax.ops.grouped import grouped_linear
from viva_jax.ops.routing import Routing
from viva_jax.weights.quantize import decompress, peak_of, takes_peak
from viva_jax.weights.recipe import Recipe
from viva_jax.weights.weight import CompressedWeight


class Part(NamedTuple):
    """The tensors that calibration changed, and the outcome for each layer that it solved."""

    tensors: dict[str, Any]
    outcomes: dict[str, Outcome]


def stage_recipes(config: Config, stage: str, recipes: Mapping[str, Recipe]) -> dict[str, Recipe]:
    """Those of a block's recipes that are for this stage."""
    return {n: recipes[n] for layer in config.stages[stage] if (n := f"{layer}.weight") in recipes}


def reads_inputs(recipes: Mapping[str, Recipe], prefix: str) -> bool:
    """Whether any of the layers is to be solved, and not just rounded."""
    return any(needs_inputs(recipe, prefix + name) for name, recipe in recipes.items())


def solve_stage(
    weights: Weights, recipes: Mapping[str, Recipe], inputs: Statistics | Drift | None, prefix: str
) -> Part:
    """Compresses a stage's layers. Given a `Drift`, those that refit first undo it."""
    part, targets = Part({}, {}), {name: weights[name] for name in recipes}
    if isinstance(inputs, Drift):
        names = [n for n, one in recipes.items() if one.refits and needs_inputs(one, n)]
        targets |= {name: refit(targets[name], inputs) for name in names}
        inputs = inputs.statistics
    peak = _shared_peak(targets, recipes)
    for name, recipe in recipes.items():
        options: Any = {"name": prefix + name, "dtype": weights[name].dtype, "peak": peak}
        part.tensors[name], outcome = solve_layer(
            targets.pop(name), recipe, inputs, folded=True, **options
        )
        if outcome is not None:
            part.outcomes[name] = outcome
    return part


def _shared_peak(weights: Weights, recipes: Mapping[str, Recipe]) -> jax.Array | None:
    """The peak of a stage's layers, which a server fuses."""
    group = {name: recipe for name, recipe in recipes.items() if takes_peak(recipe)}
    if len(group) < 2:
        return None
    # Kept weights grow as they make up for pruned ones. A power of two changes no other rounding.
    room = 4 if any(recipe.sparsity and recipe.uses_data for recipe in group.values()) else 1
    return room * peak_of(weights[name] for name in group)


def stage_matmul(
    config: Config,
    weights: Weights,
    stage: str,
    x: jax.Array,
    gate: Gate = None,
    routing: Routing | None = None,
    matmul: Callable[[jax.Array, jax.Array], jax.Array] = bf16_matmul,
) -> jax.Array:
    """The block's `Matmul` for dense weights, with bfloat16 operands and float32 results."""

    def layer(w: jax.Array, bias: Any) -> jax.Array:
        if routing is None:
            return matmul(x, w) + lax.broadcast_to_rank(0 if bias is None else bias, x.ndim)
        dtypes: Any = {"compute_dtype": jnp.bfloat16, "out_dtype": jnp.float32}
        return grouped_linear(x, w, routing.sizes, bias, **dtypes)

    names = config.stages[stage]
    return combine([layer(weights[f"{n}.weight"], weights.get(f"{n}.bias")) for n in names], gate)


def dequantized(weights: Weights) -> dict[str, jax.Array]:
    """The weights, with each compressed one as float32."""
    return {
        name: decompress(w, jnp.float32) if isinstance(w, CompressedWeight) else w
        for name, w in weights.items()
    }
