"""Causal attention, from the projections' outputs to the output projection's inputs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from viva_jax.arguments import read_count, read_positive
from viva_jax.ops.attention import cudnn, native, pallas, xla
from viva_jax.ops.attention.cache import KVCache
from viva_jax.ops.attention.operands import (
    Operands,
    Options,
    require_heads,
    require_shapes,
)
from viva_jax.ops.operands import operand
from viva_jax.weights.leaves import is_traced
from viva_jax.weights.sharding import automatically, typed_spec


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cache: KVCache | None = None,
    *,
    token_mask: ArrayLike | None = None,
    rope: tuple[ArrayLike, ArrayLike] | None = None,
    q_norm: ArrayLike | None = None,
    k_norm: ArrayLike | None = None,
    norm_eps: float = 1e-6,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    fresh: bool = False,
) -> Any:
    """Computes `softmax(scale * q @ k.T) @ v` over each token and those before it.

    First q and k are normalized and rotated, if that is asked for, and k and v are appended to the
    cache. Under a `jit` that donates the cache, it is updated in place.

    Args:
        q: `[batch, length, heads, head_dim]`, as for `jax.nn.dot_product_attention`.
        k: `[batch, length, kv_heads, head_dim]`. Each serves `heads / kv_heads` adjacent heads.
        v: Like `k`.
        cache: The earlier tokens of each row, which may differ in number.
        token_mask: bool `[batch, length]`, False for padding. Padding may lie anywhere and hold
            anything: it takes no position and no slot, nothing sees it, and its result is 0.
        rope: The cosines and sines of each token's `n` angles, `[length, n]` or
            `[batch, length, n]`. Angle `i` turns the pair `(i, n + i)` of each head of q and k.
        q_norm: The gain of an RMSNorm over each head of q, `[head_dim]` or `[heads, head_dim]`.
        k_norm: The same for k.
        norm_eps: Added to the mean square in both.
        scale: By default `head_dim ** -0.5`.
        window: How many tokens each one sees at most, itself included.
        soft_cap: Turns each scaled score `s` into `soft_cap * tanh(s / soft_cap)`.
        sinks: `[heads]`: for each head one more score in the softmax, whose value is zero.
        fresh: The tokens begin their sequences. The cache is emptied and written, but not read,
            which is the fast way to take in a prompt.

    Returns:
        An array like `q`, which can be differentiated; or with a cache, that array and the new
        cache. Under `jit`, a token for which the cache has no room gives NaN.

    Raises:
        TypeError: If q, k and v are not floats of one dtype, or an option has the wrong type.
        ValueError: If shapes differ, an option is out of range, or the cache has no room.
    """
    heads = operand(q, "q"), operand(k, "k"), operand(v, "v")
    require_heads(*heads)
    if cache is not None and not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache or None, not a {type(cache).__name__}")
    extras = {"q_norm": q_norm, "k_norm": k_norm, "sinks": sinks}
    arrays = {name: operand(value, name) for name, value in extras.items() if value is not None}
    given = Operands(*heads, cache, _read_mask(token_mask), *_read_rope(rope), **arrays)
    require_shapes(given)
    options = Options(
        given.q.shape[-1] ** -0.5 if scale is None else read_positive("scale", scale),
        None if window is None else min(read_count("window", window), 2**30),
        None if soft_cap is None else read_positive("soft_cap", soft_cap),
        read_positive("norm_eps", norm_eps),
        bool(fresh) or cache is None,
    )
    y, cache = _apply(given, options) if given.q.size else (jnp.asarray(given.q), cache)
    if cache is None:
        return y
    if not is_traced(cache.lengths) and (needed := int(cache.lengths.max())) > cache.capacity:
        raise ValueError(f"a row would have {needed} tokens, but the cache holds {cache.capacity}")
    return y, cache


def _read_mask(mask: Any) -> jax.Array | None:
    if mask is not None and (mask := jnp.asarray(mask)).dtype != bool:
        raise TypeError(f"token_mask must hold booleans, not {mask.dtype}; pass `mask != 0`")
    return mask


def _read_rope(rope: Any) -> tuple[jax.Array | None, jax.Array | None]:
    if rope is None:
        return None, None
    if not isinstance(rope, tuple | list) or len(rope) != 2:
        raise TypeError(f"rope must be a pair (cos, sin), not a {type(rope).__name__}")
    cos, sin = (jnp.asarray(operand(part, "rope"), jnp.float32) for part in rope)
    return (cos[None], sin[None]) if cos.ndim == 2 else (cos, sin)


@functools.partial(jax.jit, static_argnums=1)
def _apply(given: Operands, options: Options) -> tuple[jax.Array, KVCache | None]:
    """On an explicit mesh, the result is split as q is, and the cache as it was, or else as k."""

    def spec(leaf: jax.Array) -> PartitionSpec:
        rows, _, heads, _ = typed_spec(given.k)
        own = typed_spec(leaf)
        return PartitionSpec(*(own if any(own) else (rows, heads)[: leaf.ndim]))

    specs = PartitionSpec(*typed_spec(given.q)), jax.tree.map(spec, given.cache)
    return automatically(functools.partial(_run, options=options), specs, given)


def _run(given: Operands, options: Options) -> tuple[jax.Array, KVCache | None]:
    if options.fresh:
        return xla.prefill(given, options, (cudnn if cudnn.takes(given, options) else xla).causal)
    if plan := pallas.plan_for(given, options):
        return pallas.step(given, plan)
    return (native if native.takes(given) else xla).step(given, options)
