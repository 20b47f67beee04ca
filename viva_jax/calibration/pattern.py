"""Searching for a whole 2:4 pattern at once, by the alternating direction method of multipliers.

A sweep fixes each run's pattern as it passes. Here a dense copy of the weight, which only minds
the outputs, and a 2:4 copy are pulled together ever more strongly, so every run can change its
mind while the others settle (Boža, "Fast and Effective Weight Update for Pruned Large Language
Models", 2024).
"""

import jax
import jax.numpy as jnp
from jax import lax

from viva_jax.calibration.products import rough_dot
from viva_jax.calibration.sweep import Solution
from viva_jax.weights.prune import two_of_four

STEPS = 40
# The pull between the copies at the start and at the end, where each input has energy 1.
FIRST_PULL, LAST_PULL = 0.1, 3.0
POLISHING_STEPS = 8


def search_pattern(weight: jax.Array, gram: jax.Array) -> Solution:
    """Returns the 2:4 weight whose outputs are nearest, for a positive definite `gram`."""
    size = jnp.sqrt(jnp.diag(gram))[:, None]
    weight, gram = weight * size, gram / size / size.T
    energies, directions = jnp.linalg.eigh(gram)
    into, back = directions.T.astype(jnp.bfloat16), directions.astype(jnp.bfloat16)
    growth = (LAST_PULL / FIRST_PULL) ** (1 / STEPS)

    def step(index: jax.Array, state: tuple[Solution, jax.Array]) -> tuple[Solution, jax.Array]:
        sparse, debt = state
        pull = FIRST_PULL * growth**index
        yielding = (pull / (energies + pull))[:, None]
        dense = weight + rough_dot(back, yielding * rough_dot(into, sparse.values - debt - weight))
        wanted = dense + debt
        mask = two_of_four(jnp.abs(wanted))
        return Solution(jnp.where(mask, wanted, 0), mask), jnp.where(mask, 0, wanted / growth)

    start = Solution(weight, jnp.ones(weight.shape, bool)), jnp.zeros_like(weight)
    (values, mask), _ = lax.fori_loop(0, STEPS, step, start)
    # With the pattern fixed, the best kept values solve a linear system.
    change, _ = jax.scipy.sparse.linalg.cg(
        lambda change: mask * rough_dot(gram, change),
        mask * (gram @ (weight - values)),
        maxiter=POLISHING_STEPS,
    )
    return Solution((values + change) / size, mask)
