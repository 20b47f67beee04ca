"""One decoder block, as pure functions."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from viva_jax.models.attention import causal_attention
from viva_jax.models.config import BLOCK_NORMS, STAGES, Config
from viva_jax.ops.linear import linear


@functools.partial(jax.jit, static_argnums=2)
def rms_norm(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    """Normalizes the last axis in float32, and returns the dtype of `x`."""
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + epsilon)
    return (wide * scale).astype(x.dtype)


def run_block(
    x: jax.Array,
    norm: Callable[[str, jax.Array], jax.Array],
    project: Callable[[str, jax.Array], jax.Array],
    attention: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """The wiring of a block, whatever holds its weights.

    Args:
        x: `[batch, length, hidden]`.
        norm: Applies one of `BLOCK_NORMS`.
        project: Applies one of `STAGES`: "qkv" gives q, k and v side by side, and "gate_up"
            gives `silu(gate) * up`.
        attention: Takes the result of "qkv" to the input of "o".
    """
    x += project("o", attention(project("qkv", norm(BLOCK_NORMS[0], x))))
    return x + project("down", project("gate_up", norm(BLOCK_NORMS[1], x)))


def block_with_inputs(
    config: Config, weights: Mapping[str, Any], x: jax.Array
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Runs a block on whole sequences, and also returns the input of each of `STAGES`.

    Under `jit`, whatever the caller does not use is never computed.

    Args:
        config: The decoder's; static under `jit`.
        weights: Arrays or compressed weights, named as in `config.block_shapes()`.
        x: `[batch, length, hidden]`, in the dtype to compute in.
    """
    inputs = {}

    def norm(name: str, x: jax.Array) -> jax.Array:
        return rms_norm(x, weights[f"{name}.weight"], config.rms_norm_eps)

    def project(stage: str, x: jax.Array) -> jax.Array:
        inputs[stage] = x
        outputs = [
            linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))
            for name in STAGES[stage]
        ]
        if stage == "gate_up":
            return jax.nn.silu(outputs[0]) * outputs[1]
        return jnp.concatenate(outputs, -1)

    return run_block(x, norm, project, functools.partial(causal_attention, config)), inputs
