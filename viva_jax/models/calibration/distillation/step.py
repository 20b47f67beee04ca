"""One step of distillation as one program: both models, the gradient, and Adam.

Each device takes its share of the windows through scans over the blocks. A block's dense weights
and activations exist only while it runs, and are made again for the backward pass.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh

from viva_jax.calibration.matmul import bf16_matmul, rounded_matmul
from viva_jax.models.architecture.attention import causal_attention, on_cpu
from viva_jax.models.architecture.block import Weights, block, finish_logits, normalize, unfused
from viva_jax.models.architecture.config import NORM, Config
from viva_jax.models.calibration.distillation.stacks import STACKED, Stack
from viva_jax.models.calibration.distillation.trainable import Rates, dense_weights
from viva_jax.models.calibration.mesh import AXIS, SPLIT, WHOLE
from viva_jax.models.calibration.stage import stage_matmul
from viva_jax.weights.outputs import lookup_outputs
from viva_jax.weights.weight import CompressedWeight

# Gradients by offsets are tiny, and the usual epsilon would hold them back.
ADAM = optax.scale_by_adam(b2=0.95, eps=1e-15)
MOST_LOGIT_ROWS = 2048

# For each stack, the configs of a turn's blocks. The last stack is the final norm, as a block.
Plan = tuple[tuple[Config, ...], ...]


class Model(NamedTuple):
    """A decoder's stacks, of a list of blocks each; and its two ends, which every device holds."""

    stacks: list[Stack]
    table: Any
    head: jax.Array


class State(NamedTuple):
    """The offsets of the student's stacks, and Adam's two moments of them."""

    offsets: list[Stack]
    first: list[Stack]
    second: list[Stack]


@jax.jit(static_argnums=(0, 1), donate_argnums=2)
def step(
    plan: Plan,
    mesh: Mesh,
    state: State,
    models: tuple[Model, Model],
    ids: jax.Array,
    rates: Rates,
    schedule: tuple[int, float],
) -> tuple[State, jax.Array]:
    """Returns the next state, and the KL divergence before the step, in nats a token.

    `models` is the teacher and the student, and `schedule` the steps done and this one's size.
    """
    model = Model(STACKED, WHOLE, WHOLE)  # type: ignore[arg-type]
    return jax.shard_map(
        functools.partial(_on_device, plan),
        mesh=mesh,
        in_specs=(STACKED, (model, model), SPLIT, WHOLE, WHOLE),
        out_specs=(STACKED, WHOLE),
        check_vma=False,
    )(state, models, ids, rates, schedule)


def _on_device(
    plan: Plan, state: State, models: tuple[Model, Model], ids: Any, rates: Rates, schedule: Any
) -> tuple[State, jax.Array]:
    (teacher, student), (done, pace) = models, schedule
    target = _hidden(plan, teacher, ids, rates, [None] * len(plan))
    x, pullback = jax.vjp(functools.partial(_hidden, plan, student, ids, rates), state.offsets)
    loss, dx = _divergence(plan[-1][0], (teacher.head, student.head), target, x)
    tokens = ids.size * lax.axis_size(AXIS)
    (gradients,) = pullback(dx / tokens)
    moments: Any = optax.ScaleByAdamState(done, state.first, state.second)
    directions, moments = ADAM.update(gradients, moments)
    offsets = jax.tree.map(lambda a, d: a - pace * d, state.offsets, directions)
    return State(offsets, moments.mu, moments.nu), lax.psum(loss, AXIS) / tokens


def _hidden(plan: Plan, model: Model, ids: jax.Array, rates: Rates, offsets: Any) -> jax.Array:
    """What the head takes, as float32 `[windows, length, hidden]`."""

    def turn(configs: tuple[Config, ...], x: jax.Array, rows: Any) -> tuple[jax.Array, None]:
        blocks = rows[0].gathered()
        moves = [{}] * len(blocks) if rows[1] is None else rows[1].gathered()
        for config, weights, own in zip(configs, blocks, moves, strict=True):
            x = _apply(config, dense_weights(config, weights, own, rates), x)
        return x, None

    if isinstance(model.table, CompressedWeight):
        x = lookup_outputs(model.table, ids, jnp.float32)
    else:
        x = model.table[ids].astype(jnp.float32)
    x *= plan[0][0].embedding_scale
    for configs, *rows in zip(plan, model.stacks, offsets, strict=True):
        x, _ = lax.scan(jax.checkpoint(functools.partial(turn, configs)), x, rows)
    return x


def _apply(config: Config, weights: Weights, x: jax.Array) -> jax.Array:
    def attention(qkv: jax.Array, **options: Any) -> jax.Array:
        return causal_attention(config, qkv if on_cpu() else qkv.astype(jnp.bfloat16), **options)

    if NORM in weights:
        return normalize(config, x, weights[NORM])
    product = bf16_matmul if on_cpu() else rounded_matmul
    matmul = unfused(functools.partial(stage_matmul, config, matmul=product))
    return block(config, weights, x, matmul, attention)


def _divergence(
    config: Config, heads: tuple[jax.Array, jax.Array], target: jax.Array, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The sum over tokens, and its gradient by `x`. Only a few tokens' logits exist at once."""

    def total(x: jax.Array, target: jax.Array) -> jax.Array:
        wanted, given = (
            jax.nn.log_softmax(finish_logits(config, bf16_matmul(rows, head)))
            for rows, head in zip((target, x), heads, strict=True)
        )
        return jnp.sum(jnp.exp(wanted) * (wanted - given))

    tokens = x.shape[0] * x.shape[1]
    size = next(n for n in range(MOST_LOGIT_ROWS, 0, -1) if tokens % n == 0)
    chunks = [a.reshape(-1, size, a.shape[-1]) for a in (x, target)]
    losses, dx = lax.map(lambda pair: jax.value_and_grad(total)(*pair), chunks)
    return losses.sum(), dx.reshape(x.shape)
