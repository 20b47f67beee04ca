"""Running prompts into KV caches, in bounded memory and few shapes."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from viva_jax.models.architecture.attention import Cursor, on_cpu
from viva_jax.models.generation.network import Network, begin, extend
from viva_jax.ops.attention.cache import Slots
from viva_jax.weights.leaves import tree_bytes
from viva_jax.weights.sharding import split_like, whole_last_axis

# A prompt runs in chunks of the last length, and the rest is padded to one of these. Each is a
# program to compile. A GPU takes long chunks, as attention is fastest within a prompt's first.
CPU_CHUNKS = (1, 16, 32, 64, 128, 192, 256, 384, 512)
GPU_CHUNKS = (*CPU_CHUNKS, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
# Enough tokens to keep a GPU's tensor cores busy.
GROUP_TOKENS = 4096
# Layers of a short prompt move to the batch's caches together: each call costs the host time.
PLACED_BYTES = 2**27
# The host takes longer to start a block's program than a GPU to run it on a short prompt.
CPU_BLOCKS_PER_CALL, GPU_BLOCKS_PER_CALL = 1, 4


class Group(NamedTuple):
    """Prompts that go through the blocks together.

    Attributes:
        rows: Their places in the batch. Places past its end only fill the group.
        ids: Their tokens, padded on the right.
        counts: How many tokens each has.
    """

    rows: np.ndarray
    ids: np.ndarray
    counts: np.ndarray


def chunk_lengths(length: int) -> list[int]:
    """The chunks in which a prompt runs, with their padding."""
    sizes = CPU_CHUNKS if on_cpu() else GPU_CHUNKS
    whole, rest = divmod(length - 1, sizes[-1])
    rest = max(rest, sizes[-1] // 4 - 1) if whole else rest  # or long prompts would need every size
    return [sizes[-1]] * whole + [next(size for size in sizes if size > rest)]


def prompt_groups(prompts: Mapping[int, list[int]], batch: int) -> Iterator[Group]:
    """Groups the prompts of some rows of a batch, the longest first."""
    order, count = sorted(prompts, key=lambda row: -len(prompts[row])), len(prompts)
    while order:
        chunks = chunk_lengths(len(prompts[order[0]]))
        # Equal parts of the whole, so that the other prompts' lengths change no shape.
        size = -(-count // -(-count // max(GROUP_TOKENS // chunks[0], 1)))
        filled = sum(sum(chunk_lengths(len(prompts[row]))) for row in order[:size])
        if sum(chunks) > CPU_CHUNKS[-1] and 2 * filled < size * sum(chunks):
            size = 1  # the group would be long, and mostly padding
        taken, order = order[:size], order[size:]
        rows = np.array([*taken, *range(batch, batch + size - len(taken))], np.int32)
        ids, counts = np.zeros((size, sum(chunks)), np.int32), np.zeros(size, np.int32)
        for place, row in enumerate(taken):
            counts[place] = len(prompts[row])
            ids[place, : counts[place]] = prompts[row]
        yield Group(rows, ids, counts)


def prefill(
    network: Network,
    caches: list[Slots],
    prompts: Mapping[int, list[int]],
    shared: int = 0,
    ahead: int = 0,
) -> jax.Array:
    """Runs prompts into their rows of the caches, whose list is updated.

    Args:
        network: The model.
        caches: One for each layer.
        prompts: By their rows.
        shared: For a batch of one: how many tokens before the prompt's the caches hold already.
        ahead: RoPE is that of rows that are longer by this many tokens.

    Returns:
        The last block's result for each prompt's last token, `[batch, 1, hidden]`.
    """
    batch = len(caches[0].keys)
    last = jnp.zeros((batch, 1, network.config.hidden_size), network.dtype)
    for rows, ids, counts in prompt_groups(prompts, batch):
        edges = np.cumsum([0, *chunk_lengths(int(counts[0]))], dtype=np.int32)
        xs: list[jax.Array] = []
        cursors = []
        for first, end in itertools.pairwise(edges):
            before = shared + np.minimum(counts, first) if shared or first else None
            mask = np.arange(first, end) < counts[:, None]
            cursors.append(Cursor(*jax.device_put((before, mask, counts + shared + ahead))))
            xs.append(network.embedded(ids[:, first:end]))
        # The group has a cache of its own, so that its programs serve any batch and capacity.
        span = int(edges[-1]) if len(xs) == 1 else 1 << int(edges[-1] - 1).bit_length()
        # A block takes all the chunks in turn, so that cache exists for few layers at a time.
        parts: list[Slots] = []
        for layer, block in enumerate(network.streamed(xs.copy)):
            part = caches[layer]
            for index, cursor in enumerate(cursors):
                x = xs[index]
                if cursor.before is None:
                    xs[index], [part] = begin([block], x, cursor, span, network.cache_format)
                else:
                    xs[index], part = extend(block, x, part, cursor)
            parts.append(part)
            if len(parts) * 2 * part.keys.nbytes >= PLACED_BYTES or layer + 1 == len(caches):
                own = slice(layer + 1 - len(parts), layer + 1)
                caches[own], parts = parts if shared else _placed(caches[own], parts, rows), []
        for first, x in zip(edges[:-1], xs, strict=True):
            last = _keep_last(last, rows, x, counts - first)
    return last


def is_short(network: Network, prompt: list[int]) -> bool:
    """Whether a prompt is one chunk, whose caches are small enough to exist twice."""
    config, chunks = network.config, chunk_lengths(len(prompt))
    values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return len(chunks) == 1 and chunks[0] * values * network.dtype.itemsize <= PLACED_BYTES


def prefill_short(
    network: Network, prompt: list[int], by_blocks: bool
) -> tuple[list[Slots], jax.Array]:
    """Runs one prompt that `is_short` in few calls, unless it has to go `by_blocks`.

    Returns:
        Caches that are as long as its chunk, and what `prefill` returns.
    """
    ((_, ids, counts),) = prompt_groups({0: prompt}, 1)
    span = ids.shape[1]
    cursor = Cursor(None, *jax.device_put((np.arange(span) < counts[:, None], counts)))
    length = 1 if by_blocks else CPU_BLOCKS_PER_CALL if on_cpu() else GPU_BLOCKS_PER_CALL
    x, caches = network.embedded(ids), []
    for blocks in network.runs(length, lambda: x):  # noqa: B023
        x, parts = begin(blocks, x, cursor, span, network.cache_format)
        caches += parts
    return caches, _last_token(x, cursor.totals)


def resize(caches: list[Slots], capacity: int) -> None:
    """Gives the caches in the list that many slots, a few at a time, to free the old ones."""
    if caches[0].keys.shape[2] != capacity:
        count = max(PLACED_BYTES // tree_bytes(caches[0]), 1)
        for first in range(0, len(caches), count):
            caches[first : first + count] = _resized(caches[first : first + count], capacity)


@functools.partial(jax.jit, static_argnums=1)
def _resized(slots: list[Slots], capacity: int) -> list[Slots]:
    def pad(array: jax.Array) -> jax.Array:
        edges = [(0, (axis == 2) * (capacity - size), 0) for axis, size in enumerate(array.shape)]
        return lax.pad(array, jnp.zeros((), array.dtype), edges)

    return jax.tree.map(pad, slots)


@functools.partial(jax.jit, donate_argnums=0)
def _placed(slots: list[Slots], parts: list[Slots], rows: jax.Array) -> list[Slots]:
    def place(array: jax.Array, new: jax.Array) -> jax.Array:
        axes = lax.ScatterDimensionNumbers(tuple(range(1, array.ndim)), (0,), (0,))
        new = new[:, :, : array.shape[2]]
        return lax.scatter(
            split_like(array, new), rows[:, None], new, axes, unique_indices=True, mode="drop"
        )

    return jax.tree.map(place, slots, parts)


@functools.partial(jax.jit, donate_argnums=0)
def _keep_last(last: jax.Array, rows: jax.Array, x: jax.Array, counts: jax.Array) -> jax.Array:
    """Takes each row's last token from this chunk, unless the row ended before it."""
    x = _last_token(x, counts)
    return split_like(last, x).at[jnp.where(counts < 1, len(last), rows)].set(x, mode="drop")


@jax.jit
def _last_token(x: jax.Array, counts: jax.Array) -> jax.Array:
    wanted = jnp.arange(x.shape[1])[None] == counts[:, None] - 1
    return whole_last_axis(jnp.where(wanted[..., None], x, 0).sum(1, keepdims=True))
