"""Weights that stay in pinned host memory, and come to the device as they are needed."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from viva_jax.hardware.memory import in_host_memory
from viva_jax.ops.xla.grouped import rolled
from viva_jax.weights.leaves import is_traced

Tree = TypeVar("Tree")
# The trees that `prefetched` holds on the device: one computes while the next is copied.
IN_FLIGHT = 2


def is_offloaded(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and in_host_memory(leaf)


def to_host(tree: Tree) -> Tree:
    """Moves a tree to its device's pinned memory, and waits, so that the device has room again."""

    def move(leaf: jax.Array) -> jax.Array:
        return jax.device_put(leaf, leaf.sharding.with_memory_kind("pinned_host"))

    return jax.block_until_ready(jax.tree.map(move, tree))


def fetch(tree: Tree) -> Tree:
    """Starts to copy a tree's offloaded leaves to the device. They may be traced."""

    def one(leaf: Any) -> Any:
        if not is_offloaded(leaf):
            return leaf
        if is_traced(leaf):
            return jax.device_put(leaf, jax.memory.Space.Device)
        # Given only a space, JAX would run a program, and the link would idle between such copies.
        return jax.device_put(leaf, leaf.sharding.with_memory_kind("device"))

    return jax.tree.map(one, tree)


def prefetched(
    trees: Sequence[Tree], places: Sequence[Sequence[int]], result: Callable[[], Any]
) -> Iterator[Tree]:
    """Yields each tree with the leaves at its `places` on the device, until the next is asked for.

    A copy waits for the launches before it, so it starts ahead of those that it is to overlap.

    Args:
        trees: In the order of their use.
        places: For each, the indices of the leaves to fetch.
        result: Gives what was computed from the last tree. Its copy is freed once that is ready.
    """
    waiting = collections.deque(index for index, own in enumerate(places) if own)
    copies: dict[int, tuple[Any, list[Any]]] = {}
    for index, tree in enumerate(trees):
        while waiting and len(copies) < IN_FLIGHT:
            leaves, structure = jax.tree.flatten(trees[ahead := waiting.popleft()])
            for place in places[ahead]:
                leaves[place] = fetch(leaves[place])
            copies[ahead] = structure, leaves
        if index not in copies:
            yield tree
            continue
        yield jax.tree.unflatten(*copies[index])
        _, leaves = copies.pop(index)
        if not is_traced(result()):  # else a derivative may still need the copy
            jax.block_until_ready(result())
            for place in places[index]:
                leaves[place].delete()


def on_chosen_experts(
    matmul: Callable[[jax.Array, Any, jax.Array], jax.Array],
    rows: jax.Array,
    stacks: Any,
    sizes: jax.Array,
    slots: int,
) -> jax.Array:
    """Computes a grouped `matmul(rows, stacks, sizes)`, and fetches only experts that have rows.

    They come `slots` at a time, each with its part of every leaf, so nothing outlasts its turn.
    """
    chosen, starts = jnp.sum(sizes > 0), jnp.cumsum(sizes) - sizes
    order = jnp.pad(jnp.argsort(sizes == 0, stable=True), (0, slots))

    def turn(index: Any) -> jax.Array:
        experts = lax.dynamic_slice_in_dim(order, index * slots, slots)
        counts = jnp.where(index * slots + jnp.arange(slots) < chosen, sizes[experts], 0)

        def gather(leaf: jax.Array) -> jax.Array:
            return jnp.concatenate([fetch(lax.dynamic_slice_in_dim(leaf, e, 1)) for e in experts])

        # Their runs adjoin, and all other rows come out zero.
        first = starts[experts[0]]
        y = matmul(rolled(rows, -first), jax.tree.map(gather, stacks), counts)
        return rolled(y, first)

    zeros = jnp.zeros_like(jax.eval_shape(turn, 0))
    return lax.fori_loop(0, -(-chosen // slots), lambda index, y: y + turn(index), zeros)
