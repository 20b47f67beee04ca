"""A decode step of attention on the CPU's kernel."""

import jax
import jax.numpy as jnp

from viva_jax.kernels.api import Call, library, on_cpu
from viva_jax.ops.attention import xla
from viva_jax.ops.attention.cache import KVCache
from viva_jax.ops.attention.operands import Operands, Options, is_lone_step, lengths_after
from viva_jax.ops.rules import twins


def takes(given: Operands) -> bool:
    """Whether this is one token for each row of a cache of floats, on one CPU device."""
    floats = given.cache is not None and given.cache.format is None
    return floats and on_cpu() and is_lone_step(given) and not library().problem


def step(given: Operands, options: Options) -> tuple[jax.Array, KVCache]:
    """The twin of `xla.step`."""
    return twins.call("cpu", _step, xla.step, given, options)


def describe(given: Operands, options: Options) -> Call:
    """The kernel's call. Its results are `y`, the keys and the values."""
    q, k, v, cache, mask, cos, *rest = given
    assert cache is not None
    batch, _, heads, width = q.shape
    sizes = batch, heads, k.shape[2], width, cache.capacity, 0 if cos is None else cos.shape[-1]
    window = options.window or cache.capacity
    mask = None if mask is None else mask.astype(jnp.uint8)
    return Call(
        "attention",
        [q, k, v, cache.keys, cache.values, cache.lengths.astype(jnp.int32), mask, cos, *rest],
        [*sizes, window, options.scale, options.soft_cap or 0, options.norm_eps],
        [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (q, cache.keys, cache.values)],
        aliases=[(3, 1), (4, 2)],
    )


def _step(given: Operands, options: Options) -> tuple[jax.Array, KVCache]:
    y, keys, values = describe(given, options).run()
    return y, KVCache(keys, values, lengths_after(given))
