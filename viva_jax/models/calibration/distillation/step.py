"""One step of distillation as one program: both models, the gradient, and Adam.

Each device takes its share of the windows through scans over the blocks. A block's dense weights
and activations exist only while it runs, and are made again for the backward pass.

The loss is the KL divergence, and at first also the distances between the two residual streams.
A token's distribution tells of only a few directions, and so gives a noisy gradient by itself.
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
from viva_jax.models.calibration.block import distance
from viva_jax.models.calibration.distillation.stacks import STACKED, Stack
from viva_jax.models.calibration.distillation.trainable import Rates, dense_weights
from viva_jax.models.calibration.mesh import AXIS, SPLIT, WHOLE
from viva_jax.models.calibration.stage import stage_matmul
from viva_jax.weights.outputs import lookup_outputs
from viva_jax.weights.weight import CompressedWeight

# Gradients by offsets are tiny, and the usual epsilon would hold them back.
ADAM = optax.scale_by_adam(b2=0.95, eps=1e-15)
MOST_LOGIT_ROWS = 2048
# How much the streams count beside the divergence, at full pace.
STREAM_WEIGHT = 2.0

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
    nothing = [None] * len(plan)
    target, streams = _hidden(plan, teacher, ids, rates, nothing, nothing)
    run = functools.partial(_hidden, plan, student, ids, rates, streams)
    (x, distances), pullback = jax.vjp(run, state.offsets)
    loss, dx = _divergence(plan[-1][0], (teacher.head, student.head), target, x)
    tokens = ids.size * lax.axis_size(AXIS)
    loss, distances = lax.psum((loss / tokens, distances), AXIS)
    (gradients,) = pullback((dx / tokens, _shares(STREAM_WEIGHT * pace * loss, distances)))
    moments: Any = optax.ScaleByAdamState(done, state.first, state.second)
    directions, moments = ADAM.update(gradients, moments)
    offsets = jax.tree.map(lambda a, d: a - pace * d, state.offsets, directions)
    return State(offsets, moments.mu, moments.nu), loss


def _shares(total: jax.Array, distances: list[jax.Array]) -> list[jax.Array]:
    """The factors that make each distance an equal part of `total`, unless it is next to none."""
    every = jnp.concatenate(distances)
    least = every.mean() / 100 + jnp.finfo(jnp.float32).tiny
    return [total / len(every) / (own + least) for own in distances]


def _hidden(
    plan: Plan, model: Model, ids: jax.Array, rates: Rates, streams: Any, offsets: Any
) -> tuple[jax.Array, list[jax.Array]]:
    """What the head takes, as float32 `[windows, length, hidden]`, and a record for each stack.

    That holds the stream ahead of each turn, or its distance from the one in `streams`.
    """

    def turn(configs: tuple[Config, ...], x: jax.Array, rows: Any) -> tuple[jax.Array, jax.Array]:
        stack, stream, moves = rows
        blocks = stack.gathered()
        record = x.astype(jnp.bfloat16) if stream is None else distance(x, stream)
        moves = [{}] * len(blocks) if moves is None else moves.gathered()
        for config, weights, own in zip(configs, blocks, moves, strict=True):
            x = _apply(config, dense_weights(config, weights, own, rates), x)
        return x, record

    if isinstance(model.table, CompressedWeight):
        x = lookup_outputs(model.table, ids, jnp.float32)
    else:
        x = model.table[ids].astype(jnp.float32)
    x *= plan[0][0].embedding_scale
    records = []
    for configs, *rows in zip(plan, model.stacks, streams, offsets, strict=True):
        x, record = lax.scan(jax.checkpoint(functools.partial(turn, configs)), x, rows)
        records.append(record)
    return x, records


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
