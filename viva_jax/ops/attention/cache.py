"""The KV cache, and reading and writing its slots."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from viva_jax.arguments import read_count
from viva_jax.formats.tokens import round_tokens
from viva_jax.weights.checks import read_dtype

# What each format is stored as. Where a device has no fp8, XLA would widen a whole array of that
# dtype to write one token.
CACHE_FORMATS = {"fp8": jnp.dtype("uint8"), "int8": jnp.dtype("int8")}


class KVCache(NamedTuple):
    """One layer's keys, after their norm and RoPE, and its values. Start from `KVCache.empty`.

    Slot `i` of a row holds its token `i`. To forget tokens, lower `lengths`.

    Attributes:
        keys: `[batch, heads, capacity, head_dim]`. "fp8" holds the bits of e4m3 as uint8.
        values: Likewise.
        lengths: int32 `[batch]`: the tokens that each row holds.
        key_scales: For an 8-bit cache, float32 `[batch, heads, capacity]`, by which each stored key
            is to be multiplied; otherwise None.
        value_scales: Likewise.
    """

    keys: jax.Array
    values: jax.Array
    lengths: jax.Array
    key_scales: jax.Array | None = None
    value_scales: jax.Array | None = None

    @classmethod
    def empty(
        cls,
        batch: int,
        capacity: int,
        heads: int,
        head_dim: int,
        dtype: DTypeLike = jnp.bfloat16,
        *,
        format: str | None = None,
    ) -> "KVCache":
        """Room for `capacity` tokens in each row, in `dtype` or the `format` "fp8" or "int8"."""
        sizes = {"batch": batch, "heads": heads, "capacity": capacity, "head_dim": head_dim}
        shape = tuple(read_count(name, size) for name, size in sizes.items())
        format = read_cache_format("format", format)
        stored = read_dtype("dtype", dtype) if format is None else CACHE_FORMATS[format]
        scales = (jnp.zeros(shape[:3], jnp.float32) for _ in range(2 if format else 0))
        lengths = jnp.zeros(batch, jnp.int32)
        return cls(jnp.zeros(shape, stored), jnp.zeros(shape, stored), lengths, *scales)

    @property
    def capacity(self) -> int:
        """The most tokens that a row can hold."""
        return self.keys.shape[2]

    @property
    def format(self) -> str | None:
        """The 8-bit format, or None."""
        return next((n for n, dtype in CACHE_FORMATS.items() if dtype == self.keys.dtype), None)


class Slots(NamedTuple):
    """Some keys and values, laid out as in `KVCache`."""

    keys: jax.Array
    values: jax.Array
    key_scales: jax.Array | None = None
    value_scales: jax.Array | None = None


def read_cache_format(name: str, format: Any) -> str | None:
    """Returns the name of an 8-bit format or None, and refuses anything else."""
    if format is not None and format not in tuple(CACHE_FORMATS):
        raise ValueError(f'{name} must be "fp8", "int8" or None, not {format!r}')
    return format


def slots_of(cache: KVCache) -> Slots:
    return Slots(cache.keys, cache.values, cache.key_scales, cache.value_scales)


def write(cache: KVCache, new: Slots, positions: jax.Array | None) -> KVCache:
    """Stores new tokens at `positions [batch, length]`, but for those at -1 or past the end.

    Without positions, they take the first slots.
    """
    if cache.format is not None:
        keys, key_scales = _quantize(new.keys, cache.format)
        values, value_scales = _quantize(new.values, cache.format)
        new = Slots(keys, values, key_scales, value_scales)

    def overwrite(array: jax.Array, update: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(array, update.astype(array.dtype), 0, 2)

    if positions is None:
        return cache._replace(**jax.tree.map(overwrite, slots_of(cache), new)._asdict())
    # Each dropped token gets an index of its own, so that the scatter needs no atomics.
    dropped = -1 - jnp.arange(positions.shape[1], dtype=jnp.int32)[None]
    indices = jnp.where(positions < 0, dropped, positions)

    def scatter(array: jax.Array, update: jax.Array) -> jax.Array:
        # With the heads as a batch axis, the indexed axes lead. Else XLA would transpose the cache.
        each = jnp.broadcast_to(indices[:, None, :, None], (*update.shape[:3], 1))
        window = tuple(range(3, array.ndim))
        axes = lax.ScatterDimensionNumbers(window, (2,), (2,), (0, 1), (0, 1))
        update = update.astype(array.dtype)
        return lax.scatter(array, each, update, axes, unique_indices=True, mode="drop")

    return cache._replace(**jax.tree.map(scatter, slots_of(cache), new)._asdict())


def read(cache: KVCache, first: jax.Array, size: int) -> Slots:
    """`size` slots from `first` on, which is one number, or one for each row."""

    def cut(array: jax.Array) -> jax.Array:
        if first.size == 1:
            return lax.dynamic_slice_in_dim(array, first.reshape(()), size, 2)
        return jax.vmap(lambda row, at: lax.dynamic_slice_in_dim(row, at, size, 1))(array, first)

    return slots_of(cache) if size == cache.capacity else jax.tree.map(cut, slots_of(cache))


def widen(stored: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Stored keys or values in a float dtype, without their scales."""
    return (stored.view(jnp.float8_e4m3fn) if stored.dtype == jnp.uint8 else stored).astype(dtype)


def _quantize(heads: jax.Array, format: str) -> tuple[jax.Array, jax.Array]:
    values, scales = round_tokens(heads.astype(jnp.float32), format, None)
    assert scales is not None
    if format == "fp8":
        values = values.astype(jnp.float8_e4m3fn).view(jnp.uint8)
    return values, scales[..., 0]
