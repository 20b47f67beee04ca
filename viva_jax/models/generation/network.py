"""A decoder's parts as jitted functions over KV caches. Blocks that are alike share one program."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from viva_jax.models.architecture.attention import Cursor, cached_attention
from viva_jax.models.architecture.config import Config
from viva_jax.models.architecture.decoder import Decoder
from viva_jax.models.architecture.offloading import places_to_fetch
from viva_jax.ops.attention.cache import KVCache, Slots, slots_of
from viva_jax.streaming.weights import prefetched


@jax.tree_util.register_pytree_node_class
class Flat:
    """A module flattened once, since `jit` would do that in slow Python at every call.

    That waits for its first use, so that a GPU can run one block while the next is flattened.
    """

    def __init__(self, flatten: Callable[[], tuple[Any, Any]]) -> None:
        self._flatten = functools.cache(flatten)

    @classmethod
    def of(cls, module: Any) -> "Flat":
        return cls(lambda: jax.tree.flatten(module))

    def tree_flatten(self) -> tuple[Any, Any]:
        return self._flatten()

    @classmethod
    def tree_unflatten(cls, structure: Any, leaves: Any) -> "Flat":
        return cls(lambda: (leaves, structure))

    def module(self) -> Any:
        return jax.tree.unflatten(*reversed(self._flatten()))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Network:
    """A decoder's parts, and what its activations and caches are held in.

    `places` are, for each block, the leaves that come from the host before it runs.
    """

    embed: Flat
    blocks: list[Flat]
    output: Flat
    config: Config = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    cache_format: str | None = dataclasses.field(metadata={"static": True})
    places: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, model: Decoder, cache_format: str | None = None) -> "Network":
        embed, blocks = Flat.of(model.model.embed_tokens), list(map(Flat.of, model.blocks))
        output = Flat(lambda: jax.tree.flatten(model._output(reused=True)))
        places = tuple(map(places_to_fetch, model.blocks))
        return cls(embed, blocks, output, model.config, model.dtype, cache_format, places)

    def streamed(self, result: Callable[[], Any]) -> Iterator[Flat]:
        """Yields each block, ready to run; see `prefetched`."""
        return prefetched(self.blocks, self.places, result)

    def runs(self, length: int, result: Callable[[], Any]) -> Iterator[list[Flat]]:
        """Yields `length` blocks at a time where they are alike, and the others one by one.

        So a kind of block has at most two programs. Blocks that are fetched need a `length` of 1.
        """
        for _, alike in itertools.groupby(self.streamed(result), lambda b: b.tree_flatten()[1]):
            while run := list(itertools.islice(alike, length)):
                yield from [run] if len(run) == length else ([block] for block in run)

    def embedded(self, ids: jax.Array | np.ndarray) -> jax.Array:
        return _embed(self.embed, ids, self.dtype)

    def empty_caches(self, batch: int, capacity: int) -> list[Slots]:
        """One for each layer. They hold no lengths, which all layers share."""
        return _empty_caches(self.config, batch, capacity, self.dtype, self.cache_format)


# Each block has other weights, and updating a CUDA graph for them takes longer than launching.
@functools.partial(
    jax.jit, static_argnums=(3, 4), compiler_options={"xla_gpu_enable_command_buffer": ""}
)
def begin(
    blocks: list[Flat], x: jax.Array, cursor: Cursor, capacity: int, cache_format: str | None
) -> tuple[jax.Array, list[Slots]]:
    """Takes the first tokens of their rows through blocks, each into a new cache."""
    caches = []
    for block in blocks:
        empty = _empty(block.module().config, len(x), capacity, x.dtype, cache_format)
        x, cache = extend(block, x, empty, cursor)
        caches.append(cache)
    return x, caches


@functools.partial(jax.jit, donate_argnums=2)
def extend(
    block: Flat, x: jax.Array, slots: Slots, cursor: Cursor, following: Any = ()
) -> tuple[jax.Array, Slots]:
    """Takes tokens through a block and into its cache, and prefetches the `following` weights."""
    module, batch = block.module(), len(x)
    lengths = jnp.zeros(batch, jnp.int32) if cursor.before is None else cursor.before
    cache = KVCache(lengths=lengths, **slots._asdict())

    def attention(qkv: jax.Array, **options: Any) -> jax.Array:
        nonlocal cache
        mixed, cache = cached_attention(module.config, qkv, cache, cursor, **options)
        return mixed

    return module(x, attention, following), slots_of(cache)


@functools.partial(jax.jit, static_argnums=2)
def _embed(embed: Flat, ids: jax.Array, dtype: np.dtype) -> jax.Array:
    return embed.module()(ids).astype(dtype)


def _empty(config: Config, batch: int, capacity: int, dtype: np.dtype, format: str | None) -> Slots:
    sizes = batch, capacity, config.num_key_value_heads, config.head_dim
    return slots_of(KVCache.empty(*sizes, dtype, format=format))


@functools.partial(jax.jit, static_argnums=range(5))
def _empty_caches(config: Config, *sizes_and_types: Any) -> list[Slots]:
    return [_empty(config, *sizes_and_types) for _ in range(config.num_hidden_layers)]
