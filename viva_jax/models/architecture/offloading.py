"""Which of a decoder's weights stay on the host, so that the others fit a budget."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from viva_jax.display import format_bytes
from viva_jax.hardware.memory import Budget, bytes_allowed
from viva_jax.models.architecture.config import Config
from viva_jax.models.architecture.layers import Block, offload
from viva_jax.streaming.weights import IN_FLIGHT, is_offloaded, prefetched
from viva_jax.weights.leaves import is_abstract, is_split, is_traced, tree_bytes

# JAX's allocator hands out a whole gap if that is less than twice the size asked for. Weights that
# pass through always land in gaps, and of those that stay, a few land in gaps that loading left.
PASSING_PADDING, RESIDENT_PADDING = 1.0, 0.01


class Sizes(NamedTuple):
    """The bytes of a block's experts, of those that one token chooses, and of all the rest."""

    experts: int
    chosen: int
    rest: int

    @classmethod
    def of(cls, config: Config, experts: int, total: int) -> "Sizes":
        chosen = experts and experts * config.num_experts_per_tok // config.num_experts
        return cls(experts, chosen, total - experts)


class Split(NamedTuple):
    """The blocks from `first_experts` on have their experts on the host, and from `first` on all.

    `device_bytes` counts the weights that stay and room for those that pass through. If any do,
    it also counts the allocator's padding.
    """

    first_experts: int
    first: int
    device_bytes: int


def choose_split(blocks: Sequence[Sizes], fixed: int, budget: int) -> Split:
    """The split with least on the host that fits the budget, or else the one that needs least.

    Experts go first, as a token reads few of them. The last blocks go before the first, which
    compute while they are on their way. `fixed` bytes stay whatever happens.
    """

    def split(first_experts: int, first: int) -> Split:
        held = sum(b.experts for b in blocks[:first_experts]) + sum(b.rest for b in blocks[:first])
        # The chosen experts arrive one by one, and are copied into a stack.
        passing = 2 * max((b.chosen for b in blocks[first_experts:]), default=0)
        passing += sum(sorted(b.rest for b in blocks[first:])[-IN_FLIGHT:])
        padding = int(PASSING_PADDING * passing + RESIDENT_PADDING * held) if passing else 0
        return Split(first_experts, first, fixed + held + passing + padding)

    count = len(blocks)
    splits = [split(n, count) for n in range(count, -1, -1)]
    splits += [split(0, n) for n in reversed(range(count))]
    return min(splits, key=lambda one: max(one.device_bytes, budget))


class Offloader:
    """Takes a decoder's blocks as they are made, and at once moves to the host what has to go."""

    def __init__(self, budget: Budget, fixed: Any, count: int):
        self._budget = None if budget is None else bytes_allowed(budget)
        self._fixed, self._count = fixed, count
        self._blocks: list[Block] = []
        self._sizes: list[Sizes] = []

    def add(self, block: Block) -> Block:
        if self._budget is None:
            return block
        if any(unfit((self._fixed, block)) for unfit in (is_split, is_abstract, is_traced)):
            raise ValueError("memory_budget needs weights that lie whole on one device")
        self._blocks.append(block)
        self._sizes.append(Sizes.of(block.config, tree_bytes(_experts(block)), tree_bytes(block)))
        # The blocks to come are taken to be like this one, so that a refusal comes early.
        sizes = self._sizes + self._sizes[-1:] * (self._count - len(self._sizes))
        split = choose_split(sizes, tree_bytes(self._fixed), self._budget)
        if split.device_bytes > self._budget:
            raise ValueError(
                f"memory_budget is {format_bytes(self._budget)}, but the embedding, the head and "
                f"the weights in use need {split.device_bytes} bytes "
                f"({format_bytes(split.device_bytes)}); raise it, or compress further"
            )
        # Looking ahead leaves room for the next block, as it is made.
        sizes = sizes[: len(self._sizes) + IN_FLIGHT]
        split = choose_split(sizes, tree_bytes(self._fixed), self._budget)
        experts = (e for e in map(_experts, self._blocks[split.first_experts :]) if e is not None)
        for part in (*experts, *self._blocks[split.first :]):
            offload(part)
        return block


def places_to_fetch(block: Block) -> tuple[int, ...]:
    """The block's leaves that must be on the device before it runs. Its experts need not."""
    if not is_offloaded(getattr(block, block.config.family.norms[0]).scale.get_value()):
        return ()
    experts = set(map(id, jax.tree.leaves(_experts(block))))
    leaves = enumerate(jax.tree.leaves(block))
    return tuple(i for i, leaf in leaves if is_offloaded(leaf) and id(leaf) not in experts)


def streamed(blocks: Sequence[Block], result: Callable[[], Any]) -> Iterator[Block]:
    """Yields each block, ready to run; see `prefetched`."""
    return prefetched(blocks, list(map(places_to_fetch, blocks)), result)


def _experts(block: Block) -> Any:
    return getattr(block.mlp, "experts", None)
