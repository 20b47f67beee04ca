"""A block's attention: from its joined projections and its config to a call of `attention`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from viva_jax.models.architecture.config import Config
from viva_jax.models.architecture.rope import rope_at
from viva_jax.ops.attention.api import attention
from viva_jax.ops.attention.cache import KVCache
from viva_jax.ops.attention.operands import token_positions
from viva_jax.weights.sharding import whole_last_axis


class Cursor(NamedTuple):
    """Where new tokens stand in their rows; the same for every layer.

    Attributes:
        before: `[batch]`: the tokens in the cache. None if the new ones begin their rows.
        mask: bool `[batch, length]`, False for padding; None if there is none. Where rows begin in
            a cache, it must follow their tokens.
        totals: `[batch]`: each row's tokens, with those that later chunks of its prompt bring.
    """

    before: jax.Array | None
    mask: Any
    totals: jax.Array


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def causal_attention(
    config: Config, qkv: jax.Array, mask: jax.Array | None = None, **options: Any
) -> jax.Array:
    """Attention of whole sequences `[batch, length, q + k + v]`, with `attention`'s options.

    Tokens that are False in `mask [batch, length]` take no position, and no other token sees them.
    """
    totals = jnp.full(1, qkv.shape[1]) if mask is None else mask.sum(1)
    return cached_attention(config, qkv, None, Cursor(None, mask, totals), **options)[0]


def cached_attention(
    config: Config, qkv: jax.Array, cache: KVCache | None, cursor: Cursor, **options: Any
) -> tuple[jax.Array, Any]:
    """The same for tokens that continue those of a cache, which comes back with them in it."""
    batch, length, _ = qkv.shape
    heads = whole_last_axis(qkv).reshape(batch, length, -1, config.head_dim)
    if cache is not None and cursor.before is None and cursor.mask is not None:
        # A prompt's padding comes last, so no token sees it. As zeros, it needs no mask.
        heads = jnp.where(cursor.mask[..., None, None], heads, 0)
        cursor = cursor._replace(mask=None)
    first = config.num_attention_heads
    q, k, v = jnp.split(heads, [first, first + config.num_key_value_heads], axis=2)
    rope = rope_at(config, token_positions(length, cursor.mask, cursor.before), cursor.totals)
    options |= {"rope": rope, "token_mask": cursor.mask, "fresh": cursor.before is None}
    result = attention(q, k, v, cache, **options)
    y, cache = (result, None) if cache is None else result
    return y.reshape(batch, length, -1), cache
