"""Rotary positions and grouped-query attention."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from viva_jax.models.config import Config
from viva_jax.ops.decoded import precision_for
from viva_jax.weights.sharding import split_like, whole_last_axis

Rotation = tuple[jax.Array, jax.Array]

# Queries go in pieces, each of which skips the keys that come after it.
QUERY_PIECES, SMALLEST_PIECE = 4, 128


def frequencies(config: Config) -> np.ndarray:
    """RoPE's radians a position, float32 `[head_dim / 2]`."""
    rates = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    scaling = dict(config.rope_scaling)
    if scaling.get("rope_type") == "linear":
        rates /= scaling["factor"]
    elif scaling.get("rope_type") == "llama3":
        # Waves that turn often within the trained context stay, and slow ones are stretched.
        turns = scaling["original_max_position_embeddings"] * rates / (2 * math.pi)
        kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
        rates *= kept + (1 - kept) / scaling["factor"]
    return rates.astype(np.float32)


@functools.partial(jax.jit, static_argnums=0)
def rotation_at(config: Config, positions: jax.Array) -> Rotation:
    """Cosines and signed sines `[batch, length, 1, head_dim]` for positions `[batch, length]`."""
    times = positions[..., None, None].astype(jnp.float32)
    angles = times * lax.broadcast_to_rank(frequencies(config), times.ndim)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1)


def rotate(heads: jax.Array, rotation: Rotation) -> jax.Array:
    """Turns each pair `(i, i + head_dim / 2)` of `[batch, length, heads, head_dim]`."""
    cos, sin = rotation
    partners = jnp.flip(heads.reshape(*heads.shape[:-1], 2, -1), -2).reshape(heads.shape)
    return (heads * cos + partners * sin).astype(heads.dtype)


def split_heads(config: Config, qkv: jax.Array, rotation: Rotation) -> list[jax.Array]:
    """Joined projections to rotated q and k, and v, each `[batch, heads, length, head_dim]`."""
    heads = whole_last_axis(qkv).reshape(*qkv.shape[:2], -1, config.head_dim)
    first = config.num_attention_heads
    q, k, v = jnp.split(heads, [first, first + config.num_key_value_heads], axis=2)
    return [part.swapaxes(1, 2) for part in (rotate(q, rotation), rotate(k, rotation), v)]


def attend(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    """Returns `[batch, length, heads * head_dim]`; `visible` is bool `[batch, length, keys]`."""
    batch, heads, length, width = q.shape
    grouped = q.reshape(batch, k.shape[1], -1, length, width)
    einsum = functools.partial(jnp.einsum, precision=precision_for(q))
    scores = einsum("bhgqd,bhkd->bhgqk", grouped, k, preferred_element_type=jnp.float32)
    # A finite floor keeps the rows of padding, which see nothing, free of NaN.
    scores = jnp.where(visible[:, None, None], scores * width**-0.5, -1e30)
    mixed = einsum("bhgqk,bhkd->bhgqd", jax.nn.softmax(scores).astype(v.dtype), v)
    return mixed.reshape(q.shape).swapaxes(1, 2).reshape(batch, length, heads * width)


@functools.partial(jax.jit, static_argnums=0)
def causal_attention(config: Config, qkv: jax.Array) -> jax.Array:
    """Attention of whole sequences `[batch, length, q + k + v]` that start at position 0."""
    positions = jnp.arange(qkv.shape[1])[None]
    q, k, v = split_heads(config, qkv, rotation_at(config, positions))
    length, pieces = qkv.shape[1], []
    size = max(-(-length // QUERY_PIECES), SMALLEST_PIECE)
    for first in range(0, length, size):
        end = first + size
        visible = positions[:, first:end, None] >= positions[:, None, :end]
        pieces.append(attend(q[:, :, first:end], k[:, :, :end], v[:, :, :end], visible))
    return jnp.concatenate(pieces, 1)


class Cache(NamedTuple):
    """A layer's rotated keys and its values, each `[batch, heads, capacity, head_dim]`."""

    keys: jax.Array
    values: jax.Array

    @classmethod
    def empty(cls, config: Config, batch: int, capacity: int, dtype: DTypeLike) -> "Cache":
        shape = (batch, config.num_key_value_heads, capacity, config.head_dim)
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


class Cursor(NamedTuple):
    """Where new tokens go in the cache, and what they see there; the same for every layer."""

    slot: jax.Array
    rotation: Rotation
    visible: jax.Array


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def cursor_at(
    config: Config, slot: jax.Array, starts: jax.Array, length: int, capacity: int
) -> Cursor:
    """For `length` tokens from `slot` on. Row `i` is padding before slot `starts[i]`."""
    slots, keys = slot + jnp.arange(length)[None], jnp.arange(capacity)[None, None]
    visible = (starts[:, None, None] <= keys) & (keys <= slots[..., None])
    return Cursor(slot, rotation_at(config, slots - starts[:, None]), visible)


def cached_attention(
    config: Config, qkv: jax.Array, cache: Cache, cursor: Cursor
) -> tuple[jax.Array, Cache]:
    """Writes the new keys and values into the cache, and attends over it."""
    q, k, v = split_heads(config, qkv, cursor.rotation)
    write = functools.partial(
        jax.lax.dynamic_update_slice_in_dim,
        start_index=cursor.slot,
        axis=2,
        allow_negative_indices=False,
    )
    cache = Cache(write(split_like(cache.keys, k), k), write(split_like(cache.values, v), v))
    return attend(q, cache.keys, cache.values, cursor.visible), cache
