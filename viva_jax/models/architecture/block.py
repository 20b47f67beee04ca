"""The decoder block, as one pure function. Its callers differ in the matmul and the attention."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, cast

import jax
import jax.numpy as jnp

from viva_jax.models.architecture.config import HIDDEN_ACTS, QK_NORMS, SINKS, Config
from viva_jax.models.architecture.families import ROUTER
from viva_jax.ops.norm import rms_norm
from viva_jax.ops.options import ACTIVATIONS
from viva_jax.ops.reduce import weighted_reduce
from viva_jax.ops.routing import Routing, Scoring, route
from viva_jax.weights.sharding import whole_last_axis

# A block's tensors, by names such as "input_layernorm.weight". The block itself reads the norms,
# the sinks and the router; the linear layers are in whatever form the matmul takes.
Weights: TypeAlias = Mapping[str, Any]
# From q, k and v side by side, `[batch, length, width]`, to the inputs of `o_proj`. It takes the
# options of `viva_jax.attention`.
Attention: TypeAlias = Callable[..., jax.Array]
# The name of the activation in `activation(gate) * up`, or any function of the two.
Gate: TypeAlias = str | Callable[[jax.Array, jax.Array], jax.Array] | None


class Matmul(Protocol):
    """Applies the linear layers of one of a config's `stages`, and returns what `combine` would.

    With a `routing` the layers are stacks of experts, and `x` is rows that are sorted by expert.
    Otherwise there may be `ends`: the `norm`, `norm_eps` and `residual` of `viva_jax.linear`.
    """

    def __call__(
        self,
        weights: Weights,
        stage: str,
        x: jax.Array,
        gate: Gate = None,
        routing: Routing | None = None,
        **ends: Any,
    ) -> jax.Array: ...


def unfused(bare: Callable[..., jax.Array]) -> Matmul:
    """Does the ends around a matmul that takes none, and so is given the normed inputs."""

    def matmul(weights: Weights, stage: str, x: jax.Array, *rest: Any, **ends: Any) -> jax.Array:
        if "norm" in ends:
            x = rms_norm(x, ends["norm"], ends["norm_eps"])
        y = bare(weights, stage, x, *rest)
        return ends["residual"] + y if "residual" in ends else y

    return cast(Matmul, matmul)


def block(
    config: Config, weights: Weights, x: jax.Array, matmul: Matmul, attention: Attention
) -> jax.Array:
    """Takes the residual stream `[batch, length, hidden]` through attention and the MLP.

    `config` is the block's own, from `block_config`.
    """
    norms, output_norms = config.family.norms, config.family.output_norms

    def add(x: jax.Array, branch: Callable[..., jax.Array], output_norm: str | None) -> jax.Array:
        if output_norm is None and config.residual_multiplier == 1:
            return branch(residual=x)
        y = branch()
        y = y if output_norm is None else normalize(config, y, weights[f"{output_norm}.weight"])
        return x + (y if config.residual_multiplier == 1 else y * config.residual_multiplier)

    first, second = (gain(config, weights[f"{name}.weight"]) for name in norms)
    qkv = matmul(weights, "qkv", x, norm=first, norm_eps=config.rms_norm_eps)
    h = _attend(config, weights, qkv, attention)
    x = add(x, functools.partial(matmul, weights, "o", h), output_norms[0])
    mlp = _mixture if config.num_experts else _mlp
    return add(x, functools.partial(mlp, config, weights, x, second, matmul), output_norms[1])


def _attend(config: Config, weights: Weights, qkv: jax.Array, attention: Attention) -> jax.Array:
    family = config.family
    options: dict[str, Any] = {"scale": config.score_scale, "window": config.sliding_window}
    norms = [weights[f"{name}.weight"] for name in QK_NORMS if family.qk_norm]
    if family.qk_norm == "head":
        q_norm, k_norm = (gain(config, norm) for norm in norms)
        options |= {"q_norm": q_norm, "k_norm": k_norm, "norm_eps": config.rms_norm_eps}
    elif family.qk_norm == "whole":
        q, k, v = jnp.split(whole_last_axis(qkv), [len(norms[0]), sum(map(len, norms))], -1)
        qkv = combine([normalize(config, q, norms[0]), normalize(config, k, norms[1]), v])
    if config.clip_qkv is not None:
        qkv = jnp.clip(qkv, -config.clip_qkv, config.clip_qkv)
    return attention(qkv, sinks=weights.get(SINKS), **options)


def _mlp(
    config: Config, weights: Weights, x: jax.Array, norm: jax.Array, matmul: Matmul, **ends: Any
) -> jax.Array:
    h = matmul(weights, "gate_up", x, gate_of(config), norm=norm, norm_eps=config.rms_norm_eps)
    return matmul(weights, "down", h, **ends)


def _mixture(
    config: Config, weights: Weights, x: jax.Array, norm: jax.Array, matmul: Matmul, **ends: Any
) -> jax.Array:
    scoring = Scoring(x, weights[f"{ROUTER}.weight"], weights.get(f"{ROUTER}.bias"), norm)
    choice = config.num_experts_per_tok, config.norm_topk_prob
    rows, routing = route(scoring, *choice, config.rms_norm_eps)
    rows = matmul(weights, "gate_up", rows, gate_of(config), routing)
    rows = matmul(weights, "down", rows, None, routing)
    y = weighted_reduce(rows, routing.weights, routing.positions, out_dtype=x.dtype)
    return ends["residual"] + y if ends else y


def gate_of(config: Config) -> Gate:
    """How the MLP combines the outputs of its gate and up layers."""
    if not config.has_clamped_gate:
        return HIDDEN_ACTS[config.hidden_act]

    def clamped_swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
        limit = config.swiglu_limit
        wide = jnp.minimum(gate.astype(jnp.float32), limit)
        wide *= jax.nn.sigmoid(config.swiglu_alpha * wide)
        return (wide * (jnp.clip(up.astype(jnp.float32), -limit, limit) + 1)).astype(up.dtype)

    return clamped_swiglu


def combine(outputs: Sequence[jax.Array], gate: Gate = None) -> jax.Array:
    """A stage's outputs side by side, or the two of them gated."""
    if gate is None:
        return jnp.concatenate(outputs, -1)
    return ACTIVATIONS[gate](outputs[0]) * outputs[1] if isinstance(gate, str) else gate(*outputs)


def finish_logits(config: Config, logits: jax.Array) -> jax.Array:
    """Scales and caps what the head gives."""
    if config.logits_scaling != 1:
        logits /= config.logits_scaling
    cap = config.final_logit_softcapping
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def gain(config: Config, weight: jax.Array) -> jax.Array:
    """What a norm with this weight multiplies by."""
    offset = config.family.norm_offset
    return weight.astype(jnp.float32) + offset if offset else weight


def normalize(config: Config, x: jax.Array, weight: jax.Array) -> jax.Array:
    """The family's RMSNorm."""
    return rms_norm(x, gain(config, weight), config.rms_norm_eps)
