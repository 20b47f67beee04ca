"""Attention in plain JAX, a block of scores at a time. It defines the answer for any kernel."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from viva_jax.ops.attention.cache import KVCache, Slots, read, widen, write
from viva_jax.ops.attention.operands import Operands, Options, token_positions
from viva_jax.ops.norm import rms_norm
from viva_jax.ops.operands import vary_like
from viva_jax.ops.options import on_gpu
from viva_jax.ops.xla.reference import precision_for

# Without a cache, queries go in chunks, each of which skips the keys that come after it.
QUERY_CHUNKS, SMALLEST_CHUNK = 4, 128
# The most float32 scores that exist at once. A GPU needs many to stay busy.
CPU_SCORES, GPU_SCORES = 2**24, 2**28
# The most slots of a cache that are read at once. On a GPU, a loop whose length depends on data
# waits for the host at every turn, which is worth it only for a long cache.
CPU_SLOTS, GPU_SLOTS = 256, 16384
# Stands for minus infinity where that would give NaN, as for padding, which sees nothing.
FLOOR = -1e30


class Softmax(NamedTuple):
    """An online softmax, in float32, for queries `[batch, kv_heads, group, length]`.

    Attributes:
        peak: The largest score so far, `[..., 1]`.
        total: The sum of `exp(score - peak)`, `[..., 1]`.
        mixed: The sum of the values with those weights, `[..., head_dim]`.
    """

    peak: jax.Array
    total: jax.Array
    mixed: jax.Array

    @classmethod
    def start(cls, q: jax.Array, sinks: jax.Array | None) -> "Softmax":
        """Before any key. A sink is a first score whose value is zero."""
        mixed = jnp.zeros(q.shape, jnp.float32)
        zero = mixed[..., :1]
        if sinks is None:
            return cls(zero + FLOOR, zero, mixed)
        scores = zero + sinks.astype(jnp.float32).reshape(1, *q.shape[1:3], 1, 1)
        peak = lax.stop_gradient(jnp.maximum(scores, FLOOR))
        return cls(peak, jnp.exp(scores - peak), mixed)

    def add(self, q: jax.Array, slots: Slots, visible: jax.Array, options: Options) -> "Softmax":
        """Takes in a block of keys; `visible` is bool `[batch, length, keys]`."""
        einsum = functools.partial(
            jnp.einsum, precision=precision_for(q), preferred_element_type=jnp.float32
        )
        scores = einsum("bhgqd,bhkd->bhgqk", q, widen(slots.keys, q.dtype)) * options.scale
        if slots.key_scales is not None:
            scores *= slots.key_scales[:, :, None, None]
        if options.soft_cap is not None:
            scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
        scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
        peak = lax.stop_gradient(jnp.maximum(self.peak, scores.max(-1, keepdims=True)))
        weights, decay, dtype = jnp.exp(scores - peak), jnp.exp(self.peak - peak), q.dtype
        total = self.total * decay + weights.sum(-1, keepdims=True)
        if slots.value_scales is not None:
            weights *= slots.value_scales[:, :, None, None]
            if dtype == jnp.float16:  # which cannot hold small scales
                dtype = jnp.dtype(jnp.bfloat16)
        mixed = einsum("bhgqk,bhkd->bhgqd", weights.astype(dtype), widen(slots.values, dtype))
        return Softmax(peak, total, self.mixed * decay + mixed)

    def result(self) -> jax.Array:
        return self.mixed / jnp.where(self.total == 0, 1, self.total)


def max_scores() -> int:
    return GPU_SCORES if on_gpu() else CPU_SCORES


def step(given: Operands, options: Options) -> tuple[jax.Array, KVCache]:
    """Appends tokens to the cache and attends over it: for one token, a whole decode step."""
    assert given.cache is not None
    q, new = _prepare(given, options)
    positions = token_positions(q.shape[3], given.token_mask, given.cache.lengths)
    cache = _append(given.cache, new, positions)
    y = _over_cache(q, cache, positions, given.sinks, options)
    return _finish(y, positions, cache, q.dtype), cache


def prefill(
    given: Operands, options: Options, attend: Callable[..., jax.Array]
) -> tuple[jax.Array, KVCache | None]:
    """Attends among tokens that begin their sequences, by `causal` or a twin, and stores them."""
    q, new = _prepare(given, options)
    positions, cache = token_positions(q.shape[3], given.token_mask), given.cache
    fits = cache is not None and given.token_mask is None and q.shape[3] <= cache.capacity
    if cache is not None:
        cache = _append(cache._replace(lengths=jnp.zeros_like(cache.lengths)), new, positions, fits)
    y = attend(q, new, positions, options, given.token_mask is not None, given.sinks)
    return _finish(y, positions, None if fits else cache, q.dtype), cache


def causal(
    q: jax.Array,
    new: Slots,
    positions: jax.Array,
    options: Options,
    padded: bool,
    sinks: jax.Array | None,
) -> jax.Array:
    """Attention among the new tokens alone. Its loops have fixed lengths, so it has derivatives."""
    length, chunks = q.shape[3], []
    size = max(-(-length // QUERY_CHUNKS), SMALLEST_CHUNK)
    for first in range(0, length, size):
        # Padding takes no position, so across it a window may reach any way back.
        reach = first if options.window is None or padded else options.window
        rows, keys = slice(first, first + size), slice(max(first - reach, 0), first + size)
        seen = Slots(new.keys[:, :, keys], new.values[:, :, keys]), positions[:, keys]
        chunks.append(_chunk(q[:, :, :, rows], positions[:, rows], *seen, sinks, options))
    return jnp.concatenate(chunks, 3)


def _chunk(
    q: jax.Array,
    positions: jax.Array,
    slots: Slots,
    key_positions: jax.Array,
    sinks: jax.Array | None,
    options: Options,
) -> jax.Array:
    """Some queries' attention, in a loop if their scores are too many."""

    def attend(q: jax.Array, positions: jax.Array) -> jax.Array:
        visible = _visible(positions, key_positions, options.window)
        return Softmax.start(q, sinks).add(q, slots, visible, options).result()

    size = max(max_scores() // (q[..., 0, 0].size * key_positions.shape[1]), 1)
    if size >= q.shape[3]:
        return attend(q, positions)
    one = jax.checkpoint(lambda at: attend(at[0][:, :, :, None], at[1][:, None])[:, :, :, 0])
    return jnp.moveaxis(lax.map(one, (jnp.moveaxis(q, 3, 0), positions.T), batch_size=size), 0, 3)


def _over_cache(
    q: jax.Array, cache: KVCache, positions: jax.Array, sinks: jax.Array | None, options: Options
) -> jax.Array:
    """Reads the blocks of the cache from the first slot that a query sees to the last."""
    reach, first = cache.capacity, jnp.zeros(1, jnp.int32)
    if options.window is not None and options.window + q.shape[3] - 1 < reach:
        reach = options.window + q.shape[3] - 1
        first = jnp.maximum(cache.lengths - reach, 0)
    most = min(GPU_SLOTS if on_gpu() else CPU_SLOTS, max(max_scores() // q[..., 0].size, 64))
    size = -(-reach // -(-reach // most))

    def add_block(index: jax.Array | int, softmax: Softmax) -> Softmax:
        due = first + index * size
        start = jnp.minimum(due, cache.capacity - size)  # the last block may overlap the one before
        slots = start[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
        visible = _visible(positions, jnp.where(slots < due[:, None], -1, slots), options.window)
        return softmax.add(q, read(cache, start, size), visible, options)

    softmax = Softmax.start(q, sinks)
    if size == reach:
        return add_block(0, softmax).result()
    blocks = -(-(jnp.minimum(cache.lengths, cache.capacity) - first).max() // size)
    return lax.fori_loop(0, blocks, add_block, vary_like(softmax, (q, cache))).result()


def _visible(positions: jax.Array, key_positions: jax.Array, window: int | None) -> jax.Array:
    behind = positions[:, :, None] - key_positions[:, None]
    visible = (behind >= 0) & (key_positions[:, None] >= 0)
    return visible if window is None else visible & (behind < window)


def _prepare(given: Operands, options: Options) -> tuple[jax.Array, Slots]:
    """The queries `[batch, kv_heads, group, length, head_dim]`, and the new keys and values."""

    def heads(x: jax.Array, gain: jax.Array | None = None, turn: bool = True) -> jax.Array:
        wide = x.astype(jnp.float32)
        if given.token_mask is not None:  # padding may hold NaN, which no zero weight would cancel
            wide = jnp.where(given.token_mask[..., None, None], wide, 0)
        if gain is not None:
            wide = rms_norm(wide, gain, options.norm_eps)
        if turn and given.cos is not None and given.sin is not None:
            wide = _rotate(wide, given.cos[:, :, None], given.sin[:, :, None])
        return wide.astype(x.dtype).swapaxes(1, 2)

    q, k, v = heads(given.q, given.q_norm), heads(given.k, given.k_norm), heads(given.v, turn=False)
    return q.reshape(*k.shape[:2], -1, *k.shape[2:]), Slots(k, v)


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    half = cos.shape[-1]
    turned, rest = x[..., : 2 * half], x[..., 2 * half :]
    partners = jnp.flip(turned.reshape(*x.shape[:-1], 2, half), -2).reshape(turned.shape)
    turned = turned * jnp.concatenate([cos, cos], -1) + partners * jnp.concatenate([-sin, sin], -1)
    return jnp.concatenate([turned, rest], -1) if rest.size else turned


def _append(cache: KVCache, new: Slots, positions: jax.Array, first: bool = False) -> KVCache:
    """`first` says that the positions are known to be each row's first slots."""
    lengths = jnp.maximum(cache.lengths, positions.max(1) + 1)
    return write(cache, new, None if first else positions)._replace(lengths=lengths)


def _finish(
    y: jax.Array, positions: jax.Array, cache: KVCache | None, dtype: jnp.dtype
) -> jax.Array:
    """Back to the layout of the caller's q, with NaN for the tokens that the cache had to drop."""
    y = y.reshape(len(y), -1, *y.shape[3:]).swapaxes(1, 2).astype(dtype)
    if cache is None:
        return y
    return jnp.where(positions[..., None, None] < cache.capacity, y, jnp.nan)
