"""The two records that describe a call of attention, and their checks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from viva_jax.ops.attention.cache import KVCache
from viva_jax.ops.rules.sharding import is_on_one_device


class Operands(NamedTuple):
    """The arrays of one call. Those that it does without are None.

    Attributes:
        q: `[batch, length, heads, head_dim]`.
        k: `[batch, length, kv_heads, head_dim]`, of the same dtype.
        v: Likewise.
        cache: The earlier tokens.
        token_mask: bool `[batch, length]`; False for padding.
        cos: `[batch or 1, length, rotary_dim / 2]`.
        sin: Likewise.
        q_norm: `[head_dim]` or `[heads, head_dim]`.
        k_norm: `[head_dim]` or `[kv_heads, head_dim]`.
        sinks: `[heads]`.
    """

    q: jax.Array
    k: jax.Array
    v: jax.Array
    cache: KVCache | None = None
    token_mask: jax.Array | None = None
    cos: jax.Array | None = None
    sin: jax.Array | None = None
    q_norm: jax.Array | None = None
    k_norm: jax.Array | None = None
    sinks: jax.Array | None = None


class Options(NamedTuple):
    """All that is static in a call."""

    scale: float
    window: int | None = None
    soft_cap: float | None = None
    norm_eps: float = 1e-6
    fresh: bool = False


def token_positions(
    length: int, token_mask: jax.Array | None, before: jax.Array | None = None
) -> jax.Array:
    """int32 `[batch or 1, length]`, for rows that have `before` tokens already; -1 for padding."""
    if token_mask is None:
        positions = jnp.arange(length, dtype=jnp.int32)[None]
    else:
        positions = jnp.cumsum(token_mask, 1, dtype=jnp.int32) - 1
    if before is not None:
        positions += before[:, None]
    return positions if token_mask is None else jnp.where(token_mask, positions, -1)


def is_lone_step(given: Operands) -> bool:
    """Whether this is what the decode kernels take: one token a row, on one device."""
    return given.cache is not None and is_on_one_device(given) and given.q.shape[1] == 1


def lengths_after(step: Operands) -> jax.Array:
    """The cache's lengths after a step of one token a row."""
    assert step.cache is not None
    return step.cache.lengths + (1 if step.token_mask is None else step.token_mask[:, 0])


def require_heads(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    """Refuses queries, keys and values that do not belong together."""
    if q.ndim != 4 or 0 in q.shape[2:]:
        raise ValueError(f"q must be [batch, length, heads, head_dim], but has shape {q.shape}")
    batch, length, heads, width = q.shape
    if k.ndim != 4 or k.shape != (batch, length, k.shape[2], width) or v.shape != k.shape:
        raise ValueError(
            f"k has shape {k.shape} and v {v.shape}, but q of shape {q.shape} needs both to be "
            f"[{batch}, {length}, kv_heads, {width}]; earlier tokens go in a KVCache"
        )
    if not k.shape[2] or heads % k.shape[2]:
        raise ValueError(f"q has {heads} heads, which is no multiple of the {k.shape[2]} of k")
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v need one dtype, not {q.dtype}, {k.dtype} and {v.dtype}")


def require_shapes(given: Operands) -> None:
    """Refuses any other operand that does not fit q and k."""
    batch, length, heads, width = given.q.shape
    shared = given.k.shape[2]
    half = 0 if given.cos is None or not given.cos.ndim else given.cos.shape[-1]
    if 2 * half > width:
        raise ValueError(
            f"rope has {half} angles for each token, but a head of {width} has only {width // 2} "
            "pairs; give each angle once"
        )
    angles = [(batch, length, half), (1, length, half)]
    wanted: dict[str, tuple[jax.Array | None, list[Any]]] = {
        "token_mask": (given.token_mask, [(batch, length)]),
        "rope's cos": (given.cos, angles),
        "rope's sin": (given.sin, angles),
        "q_norm": (given.q_norm, [(width,), (heads, width)]),
        "k_norm": (given.k_norm, [(width,), (shared, width)]),
        "sinks": (given.sinks, [(heads,)]),
    }
    if (cache := given.cache) is not None:
        slots = (batch, shared, *cache.keys.shape[2:3])
        wanted |= {
            "cache.keys": (cache.keys, [(*slots, width)]),
            "cache.values": (cache.values, [(*slots, width)]),
            "cache.lengths": (cache.lengths, [(batch,)]),
            "cache.key_scales": (cache.key_scales, [slots]),
            "cache.value_scales": (cache.value_scales, [slots]),
        }
        if {cache.key_scales is None, cache.value_scales is None} != {cache.format is None}:
            raise ValueError("an 8-bit cache needs scales, and no other has any; use KVCache.empty")
    for name, (array, shapes) in wanted.items():
        if array is not None and array.shape not in shapes:
            raise ValueError(
                f"{name} has shape {array.shape}, but q of shape {given.q.shape} and k of shape "
                f"{given.k.shape} need {' or '.join(map(str, dict.fromkeys(shapes)))}"
            )
