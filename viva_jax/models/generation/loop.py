"""The loop that makes tokens: a prefill into KV caches, then jitted decode steps."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from viva_jax.kernels.api import library
from viva_jax.models.architecture.attention import Cursor, on_cpu
from viva_jax.models.architecture.checks import NotFiniteError
from viva_jax.models.architecture.decoder import Decoder
from viva_jax.models.generation.network import Flat, Network, extend
from viva_jax.models.generation.prefill import is_short, prefill, prefill_short, resize
from viva_jax.models.generation.sampling import Sampler, sample
from viva_jax.models.templates.conversation import shared_length
from viva_jax.ops.attention.cache import Slots
from viva_jax.weights.leaves import tree_bytes
from viva_jax.weights.sharding import whole_last_axis

CACHE_MULTIPLE = 128
# A device loop whose length depends on data waits for the host at every turn. So a call takes a
# fixed number of steps, and the host looks for stop tokens while the next call runs.
STEPS_PER_CALL = 8
# On a CPU a large model takes fewer, or its text would come in bursts and run far past its end.
CPU_BYTES_PER_CALL = 2**31


class State(NamedTuple):
    """What goes from step to step. `tokens` come next, after the `lengths` that the caches hold."""

    caches: list[Slots]
    lengths: jax.Array
    tokens: jax.Array
    sampler: Sampler


@dataclasses.dataclass
class PrefixCache:
    """The KV caches of one sequence, which outlive a call.

    They hold all of `tokens` but the last, which may not have been through the model. Steps run
    ahead of the tokens, and `lengths` says how far.
    """

    tokens: list[int] = dataclasses.field(default_factory=list)
    layers: list[Slots] = dataclasses.field(default_factory=list)
    cache_format: str | None = None
    lengths: Any = (0,)


Advance = Callable[[Network, State], tuple[State, Any]]


def generate_tokens(
    model: Decoder,
    rows: list[list[int]],
    count: int,
    sampler: Sampler,
    prefix: PrefixCache | None = None,
    cache_format: str | None = None,
) -> Iterator[np.ndarray]:
    """Yields the next `count` tokens of each row, a few columns `[batch, steps]` at a time.

    A single row may start from a `prefix`, which is up to date at each yield.
    """
    if not rows or not count:
        return
    network = Network.of(model, cache_format)
    capacity = _capacity(max(map(len, rows)) + count, prefix is not None)
    state = _start(network, rows, capacity, sampler.after(rows, model.config.vocab_size), prefix)
    tokens = np.asarray(state.tokens)[:, None]
    advance: Advance = decode_step if _by_blocks(network) else decode_steps
    if model.config.rope_switch is not None:
        advance = _across_switch(advance, model.config.rope_switch, rows, tokens)
    # The first token waits neither for room in the caches nor for the steps to compile.
    # After it, one call runs ahead.
    waiting, made, ahead = [tokens], 1, 0
    while count > 0:
        while made < count and len(waiting) <= ahead:
            resize(state.caches, capacity)
            state, tokens = advance(network, state)
            waiting.append(tokens)
            made += tokens.shape[1]
        ready, ahead = np.asarray(waiting.pop(0))[:, :count], 1
        if (ready < 0).any():
            raise NotFiniteError.of(model)
        count, made = count - ready.shape[1], made - ready.shape[1]
        if prefix is not None:
            prefix.layers, prefix.lengths = state.caches, state.lengths
            prefix.tokens += ready[0].tolist()
        yield ready


def _capacity(needed: int, growing: bool) -> int:
    """A cache's slots. Steps past those `needed` may find it full, but their tokens go unread."""
    if growing:  # each capacity is a program to compile, so it doubles as a conversation grows
        return max(1 << (needed - 1).bit_length(), CACHE_MULTIPLE)
    return needed + -needed % CACHE_MULTIPLE


def _start(
    network: Network,
    rows: list[list[int]],
    capacity: int,
    sampler: Sampler,
    prefix: PrefixCache | None,
) -> State:
    """Runs the prompts into caches, and picks the first tokens. `resize` them before a step."""
    if prefix is not None:
        caches, shared = _take_over(network, prefix, rows[0], capacity)
        last = prefill(network, caches, {0: rows[0][shared:]}, shared)
    elif len(rows) == 1 and is_short(network, rows[0]):
        caches, last = prefill_short(network, rows[0], _by_blocks(network))
    else:
        caches = network.empty_caches(len(rows), capacity)
        last = prefill(network, caches, dict(enumerate(rows)))
    lengths = jnp.asarray(np.array([*map(len, rows)], np.int32))
    return State(caches, lengths, *_next_tokens(network.output, last, sampler))


def _take_over(
    network: Network, prefix: PrefixCache, prompt: list[int], capacity: int
) -> tuple[list[Slots], int]:
    """Caches for a prompt, and how many of its tokens they hold. `prefix` becomes the prompt's."""
    shared = shared_length(prefix.tokens[:-1], prompt[:-1])  # the last token gives the logits
    switch = network.config.rope_switch
    switched = shared and switch and (int(prefix.lengths[0]) > switch) != (len(prompt) > switch)
    if switched or prefix.cache_format != network.cache_format:
        shared = 0
    caches, prefix.layers = prefix.layers if shared else [], []
    prefix.tokens, prefix.cache_format = list(prompt), network.cache_format
    if not shared:
        return network.empty_caches(1, capacity), 0
    resize(caches, capacity)
    return caches, shared


def _across_switch(advance: Advance, switch: int, rows: list[list[int]], first: Any) -> Advance:
    """Fills a row's cache again as it outgrows LongRoPE's short factors, which its keys hold."""
    made, lengths = [first], np.array([*map(len, rows)])

    def step(network: Network, state: State) -> tuple[State, Any]:
        if due := np.flatnonzero(lengths == switch).tolist():
            new = np.hstack(made).tolist()
            prefill(network, state.caches, {i: (rows[i] + new[i])[:switch] for i in due}, ahead=1)
        near = ((lengths < switch) & (switch < lengths + STEPS_PER_CALL)).any()
        state, tokens = (decode_step if near else advance)(network, state)
        made.append(tokens)
        lengths[:] += tokens.shape[1]
        return state, tokens

    return step


def decode_step(network: Network, state: State, chained: bool = False) -> tuple[State, Any]:
    """Takes one step, and returns its tokens `[batch, 1]`. `chained` blocks prefetch the next."""
    cursor = Cursor(state.lengths, None, state.lengths + 1)
    x, caches = network.embedded(state.tokens[:, None]), []
    blocks = network.streamed(lambda: x)
    for index, (block, cache) in enumerate(zip(blocks, state.caches, strict=True), 1):
        # The last block names the first, so that it shares the others' program.
        after = network.blocks[index % len(network.blocks)]
        x, cache = extend(block, x, cache, cursor, after.module().packed("qkv") if chained else ())
        caches.append(cache)
    tokens, sampler = _next_tokens(network.output, x, state.sampler)
    return State(caches, cursor.totals, tokens, sampler), tokens[:, None]


@functools.partial(jax.jit, donate_argnums=1)
def decode_steps(network: Network, state: State) -> tuple[State, Any]:
    """Takes several steps in one program. Blocks are unrolled, so that no weight is sliced."""
    most = CPU_BYTES_PER_CALL // tree_bytes(network) if on_cpu() else STEPS_PER_CALL
    steps = min(max(most, 1), STEPS_PER_CALL)
    state, tokens = jax.lax.scan(lambda s, _: decode_step(network, s, True), state, length=steps)
    return state, tokens[..., 0].T


def _by_blocks(network: Network) -> bool:
    """Whether each block is a program of its own."""
    if any(network.places):  # in one program, XLA might fetch every block at once
        return True
    if on_cpu():  # XLA's buffers for all the dequantized weights would be faulted in at each call
        return library().problem is not None
    # Weights on the host may not fit the device, and go there a block at a time.
    return next(iter(jax.tree.leaves(network.blocks[0])[0].devices())).platform == "cpu"


@jax.jit
def _next_tokens(output: Flat, x: jax.Array, sampler: Sampler) -> tuple[jax.Array, Sampler]:
    return sample(whole_last_axis(output.module()(x[:, -1])), sampler)
