"""A decode step of attention on the GPU's kernel."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from viva_jax.kernels.api import (
    TILE,
    DecodeConfig,
    DecodeProblem,
    Extra,
    Gpu,
    choose_config,
    launch_decode,
)
from viva_jax.ops import trials
from viva_jax.ops.attention import xla
from viva_jax.ops.attention.cache import KVCache, Slots, slots_of, widen, write
from viva_jax.ops.attention.operands import Operands, Options, is_lone_step, lengths_after
from viva_jax.ops.rules import twins

_EXTRAS = ("q_norm", "k_norm", "sinks")


class Plan(NamedTuple):
    """All that is static in a launch."""

    problem: DecodeProblem
    config: DecodeConfig
    gpu: Gpu


def plan_for(given: Operands, options: Options) -> Plan | None:
    """How the kernel runs this call on the default device; None if it does not."""
    if (gpu := trials.gpu_for_kernels()) is None or not is_lone_step(given):
        return None
    cache, (batch, _, heads, width) = given.cache, given.q.shape
    assert cache is not None
    stored = given.q.dtype if cache.format is None else cache.keys.dtype
    scales = {a.dtype.name for a in (cache.key_scales, cache.value_scales) if a is not None}
    if not stored == cache.keys.dtype == cache.values.dtype or scales - {"float32"}:
        return None
    extras: Any = {name: getattr(given, name) for name in _EXTRAS}
    problem = DecodeProblem(
        batch,
        heads,
        given.k.shape[2],
        width,
        cache.capacity,
        given.q.dtype.name,
        options.scale,
        cache.format,
        0 if given.cos is None else given.cos.shape[-1],
        options.window,
        options.soft_cap,
        options.norm_eps,
        **{name: Extra(a.dtype.name, a.ndim == 2) for name, a in extras.items() if a is not None},
    )
    if not problem.runs_on(gpu):
        return None
    plan = Plan(problem, choose_config(problem, gpu), gpu)
    return plan if trials.trusted("The decode kernel", failure, shrunk(plan)) else None


def step(given: Operands, plan: Plan) -> tuple[jax.Array, KVCache]:
    """The twin of `xla.step`."""
    return twins.call("cuda", on_kernel, on_xla, given, plan)


def on_kernel(given: Operands, plan: Plan) -> tuple[jax.Array, KVCache]:
    assert given.cache is not None
    positions = given.cache.lengths.astype(jnp.int32)
    if given.token_mask is not None:
        positions = jnp.where(given.token_mask[:, 0], positions, -1)
    # XLA drops this concatenation where the three were split from one projection.
    inputs = {"qkv": jnp.concatenate(given[:3], axis=2)[:, 0], "positions": positions}
    inputs |= {name: a for name in _EXTRAS if (a := getattr(given, name)) is not None}
    for name in ("cos", "sin") if plan.problem.angles else ():
        shape = len(positions), plan.problem.angles
        inputs[name] = jnp.broadcast_to(getattr(given, name)[:, 0], shape)
    slots = {name: a for name, a in slots_of(given.cache)._asdict().items() if a is not None}
    y, slots = launch_decode(*plan, inputs, slots)
    return y[:, None], KVCache(lengths=lengths_after(given), **slots)


def on_xla(given: Operands, plan: Plan) -> tuple[jax.Array, KVCache]:
    p = plan.problem
    return xla.step(given, Options(p.scale, p.window, p.soft_cap, p.norm_eps))


def shrunk(plan: Plan) -> Plan:
    """The same kind of launch on three rows, with a few tiles for each warp."""
    p, config = plan.problem, plan.config._replace(parts=min(plan.config.parts, 2))
    capacity, kv_heads = 2 * TILE * config.warps * config.splits + 3 * TILE, min(p.kv_heads, 2)
    sizes: Any = {"batch": 3, "heads": kv_heads * p.group, "kv_heads": kv_heads}
    window, soft_cap = p.window and capacity - TILE - 5, p.soft_cap and 2.0
    small = dataclasses.replace(
        p, **sizes, capacity=capacity, window=window, scale=p.width**-0.5, soft_cap=soft_cap
    )
    return Plan(small, config, plan.gpu)


def trial_operands(p: DecodeProblem) -> Operands:
    """Random operands. The rows are nearly full, nearly empty and padding, in turns."""
    random, rows = np.random.default_rng(0), np.arange(p.batch) % 3

    def normal(dtype: str, *shape: int) -> Any:
        return random.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))

    def extra(kind: Extra | None, heads: int, *shape: int) -> Any:
        return kind and normal(kind.dtype, *[heads] * kind.per_head, *shape)

    q, k, v = (normal(p.dtype, p.batch, 1, n, p.width) for n in (p.heads, p.kv_heads, p.kv_heads))
    lengths = np.int32([p.capacity - 1, 2, 5])[rows]
    old = normal(p.dtype, 2, p.batch, p.kv_heads, p.capacity, p.width)
    # A write is judged by the change that it makes, which between like scales is mostly rounding.
    old[:, np.arange(p.batch), :, lengths] /= 16
    cache = _filled(Slots(*old), p.cache_format)._replace(lengths=lengths)
    turns = normal("float32", p.batch, 1, p.angles)
    cos, sin = (np.cos(turns), np.sin(turns)) if p.angles else (None, None)
    mask: Any = rows[:, None] < 2
    gains = extra(p.q_norm, p.heads, p.width), extra(p.k_norm, p.kv_heads, p.width)
    return Operands(q, k, v, cache, mask, cos, sin, *gains, extra(p.sinks, 0, p.heads))


@functools.partial(jax.jit, static_argnums=1)
def _filled(slots: Slots, format: str | None) -> Any:
    batch, heads, capacity, width = slots.keys.shape
    cache = KVCache.empty(batch, capacity, heads, width, slots.keys.dtype, format=format)
    return write(cache, slots, jnp.broadcast_to(jnp.arange(capacity), (batch, capacity)))


def failure(plan: Plan) -> str | None:
    """Runs the kernel on `trial_operands`, and says how it differs from XLA, if it does."""
    found, expected = _outcomes(trial_operands(plan.problem), plan)
    differences = (trials.mismatch(name, found[name], expected[name]) for name in expected)
    return next(filter(None, differences), None)


@functools.partial(jax.jit, static_argnums=1)
def _outcomes(given: Operands, plan: Plan) -> list[dict[str, jax.Array]]:
    """Each way's result, and what it changed in the cache."""

    def change(new: jax.Array, old: jax.Array) -> jax.Array:
        return widen(new, jnp.float32) - widen(old, jnp.float32)

    def outcome(y: jax.Array, cache: KVCache) -> dict[str, jax.Array]:
        changes = jax.tree.map(change, cache, given.cache)._asdict().items()
        return {"result": y} | {f"write of {name}": a for name, a in changes if a is not None}

    return [outcome(*way(given, plan)) for way in (on_kernel, on_xla)]
