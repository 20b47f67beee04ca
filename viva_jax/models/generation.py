"""Continuing prompts, with a KV cache and a jitted sampling loop."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from viva_jax.models.attention import Cache, Cursor, cached_attention, cursor_at
from viva_jax.models.checks import require_count, token_array
from viva_jax.models.config import Config
from viva_jax.models.decoder import Decoder
from viva_jax.models.layers import Block
from viva_jax.models.tokenizer import TextStream, Tokenizer
from viva_jax.nn.products import on_gpu

# Prompts are padded on the left to one of these lengths, or run in pieces of the last.
PROMPT_LENGTHS = (64, 128, 256, 512)
CACHE_MULTIPLE = 256
# A GPU loop whose length depends on data waits for the host at every turn. So a call takes a
# fixed number of steps, and the host looks for stop tokens while the next call runs.
GPU_STEPS = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """How to pick a token. An option is None where it does nothing, so that its work is skipped."""

    key: jax.Array
    temperature: jax.Array | None
    top_p: jax.Array | None


class State(NamedTuple):
    """What decoding carries from step to step. `tokens` are not in the caches yet."""

    caches: list[Cache]
    tokens: jax.Array
    slot: jax.Array
    starts: jax.Array
    sampler: Sampler


def generate(
    model: Decoder,
    prompts: Any,
    *,
    tokenizer: Tokenizer | None = None,
    attention_mask: ArrayLike | None = None,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    top_p: float = 1.0,
    stop_tokens: Sequence[int] | int | None = None,
    seed: int = 0,
    on_tokens: Callable[[int, list[int]], None] | None = None,
) -> Any:
    """Continues one prompt or a batch, and returns what is new, without the stop token.

    Prompts of similar length share a compiled program, as do all temperatures above 0.

    Args:
        model: From `load`.
        prompts: A text, a sequence of token ids, or a batch of either, of any lengths.
        tokenizer: Needed for texts.
        attention_mask: For a padded batch `[batch, length]`: 0 marks padding, on either side.
        max_new_tokens: The most to add to each prompt.
        temperature: 0 takes the likeliest token, and 1 samples the model's own distribution.
        top_p: Samples among the fewest tokens that hold this much of the probability.
        stop_tokens: Ids that end a continuation; by default the model's end of text.
        seed: The same seed and batch give the same result.
        on_tokens: Called with a prompt's index and its newest tokens, as they come.

    Returns:
        A text for a text and a list of ids for ids; for a batch, a list of those.
    """
    require_count("max_new_tokens", max_new_tokens, least=0)
    sampler = make_sampler(temperature, top_p, seed)
    single = isinstance(prompts, str) or _is_one_sequence(prompts)
    batch = [prompts] if single else list(prompts)
    rows = _token_rows(model, batch, tokenizer, attention_mask)
    require_room(model.config, max(map(len, rows), default=0), max_new_tokens)
    stops = set(model.config.eos_token_id)
    if stop_tokens is not None:
        stops = set(token_array(stop_tokens, "stop_tokens", model.config).ravel().tolist())

    results: list[list[int]] = [[] for _ in rows]
    running = list(range(len(rows)))
    for block in token_blocks(model, rows, max_new_tokens, sampler):
        for row in tuple(running):
            tokens = block[row].tolist()
            end = next((i for i, token in enumerate(tokens) if token in stops), len(tokens))
            if end < len(tokens):
                running.remove(row)
            results[row] += tokens[:end]
            if on_tokens is not None and end:
                on_tokens(row, tokens[:end])
        if not running:
            break
    outputs = [
        TextStream(tokenizer, row).add(new, last=True)
        if tokenizer is not None and isinstance(prompt, str)
        else new
        for prompt, row, new in zip(batch, rows, results, strict=True)
    ]
    return outputs[0] if single else outputs


def require_room(config: Config, prompt_length: int, max_new_tokens: int) -> None:
    """Refuses to run past the positions that the model was made for."""
    if prompt_length + max_new_tokens > config.max_position_embeddings:
        raise ValueError(
            f"a prompt of {prompt_length} tokens and {max_new_tokens} new ones exceed the model's "
            f"context of {config.max_position_embeddings}; shorten it, or ask for fewer"
        )


def make_sampler(temperature: float, top_p: float, seed: int) -> Sampler:
    """Checks the options of `generate` that pick tokens."""
    if not isinstance(temperature, numbers.Real) or not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be a number from 0 up, not {temperature!r}")
    if not isinstance(top_p, numbers.Real) or not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p!r}")
    require_count("seed", seed, least=0)
    greedy = temperature < np.finfo(np.float32).tiny
    return Sampler(
        jax.random.key(seed % 2**32),
        None if greedy else jnp.float32(temperature),
        None if greedy or top_p == 1 else jnp.float32(top_p),
    )


@jax.jit
def pick(logits: jax.Array, sampler: Sampler) -> tuple[jax.Array, Sampler]:
    """A token for each row of float32 logits; -1 where they are not finite."""
    best = logits.max(-1, keepdims=True)
    if sampler.temperature is None:
        tokens = logits.argmax(-1)
    else:
        key, rest = jax.random.split(sampler.key)
        sampler = dataclasses.replace(sampler, key=rest)
        logits = (logits - best) / sampler.temperature
        if sampler.top_p is not None:
            ranked = -jnp.sort(-logits, stable=False)
            mass = jax.nn.softmax(ranked)
            last = (jnp.cumsum(mass, -1)[:, :-1] < sampler.top_p).sum(-1, keepdims=True)
            logits = jnp.where(logits >= jnp.take_along_axis(ranked, last, -1), logits, -jnp.inf)
        tokens = jax.random.categorical(key, logits)
    return jnp.where(jnp.isfinite(best[:, 0]), tokens, -1).astype(jnp.int32), sampler


def token_blocks(
    model: Decoder, rows: list[list[int]], count: int, sampler: Sampler
) -> Iterator[np.ndarray]:
    """Yields the next `count` tokens of each row, a few columns `[batch, steps]` at a time."""
    if not rows or not count:
        return
    state = prefill(model, rows, count, sampler)
    # Flattening a module is slow Python, so it is done once and not for every call.
    leaves, structure = jax.tree.flatten(model)
    steps = GPU_STEPS if on_gpu() else 1
    block: Any = np.asarray(state.tokens)[:, None]
    while count > 0:
        ready = block
        if count > ready.shape[1]:
            state, block = decode(structure, leaves, state, steps)
        ready = np.asarray(ready)[:, :count]
        if (ready < 0).any():
            raise ValueError(
                f"the model's logits are not finite in {model.dtype}; "
                "check its weights, or load it in bfloat16 or float32"
            )
        count -= ready.shape[1]
        yield ready


def prefill(model: Decoder, rows: list[list[int]], count: int, sampler: Sampler) -> State:
    """Runs the prompts into new caches with room for `count` more tokens, and picks the first."""
    longest = max(map(len, rows))
    piece = next((size for size in PROMPT_LENGTHS if size >= longest), PROMPT_LENGTHS[-1])
    length = longest + -longest % piece
    # Steps past `count` may overwrite the last slot, but nobody reads their tokens.
    capacity = length + count + -(length + count) % CACHE_MULTIPLE
    ids = np.array([row[:1] * (length - len(row)) + row for row in rows], np.int32)
    starts = jnp.array([length - len(row) for row in rows], jnp.int32)
    caches = [Cache.empty(model.config, len(rows), capacity, model.dtype) for _ in model.blocks]
    # Each block is a call of its own, so that one compiled program serves them all.
    for slot in range(0, length, piece):
        x, caches = _extend(model, ids[:, slot : slot + piece], caches, jnp.int32(slot), starts)
    tokens, sampler = pick(_last_logits(model.output(), x), sampler)
    return State(caches, tokens, jnp.int32(length), starts, sampler)


@functools.partial(jax.jit, static_argnums=(0, 3), donate_argnums=2)
def decode(structure: Any, leaves: list[Any], state: State, steps: int) -> tuple[State, jax.Array]:
    """Takes `steps` steps with a flattened model, and returns their tokens `[batch, steps]`."""
    model = jax.tree.unflatten(structure, leaves)

    def step(state: State, _: None) -> tuple[State, jax.Array]:
        x, caches = _extend(model, state.tokens[:, None], state.caches, state.slot, state.starts)
        tokens, sampler = pick(_last_logits(model.output(), x), state.sampler)
        return State(caches, tokens, state.slot + 1, state.starts, sampler), tokens

    state, tokens = step(state, None) if steps == 1 else jax.lax.scan(step, state, length=steps)
    return state, tokens.reshape(steps, -1).T


def _extend(
    model: Decoder, ids: ArrayLike, caches: list[Cache], slot: jax.Array, starts: jax.Array
) -> tuple[jax.Array, list[Cache]]:
    x = model.embed(ids)
    cursor = cursor_at(model.config, slot, starts, x.shape[1], caches[0].keys.shape[2])
    updated = []
    for block, cache in zip(model.blocks, caches, strict=True):
        x, cache = _cached_block(block, x, cache, cursor)
        updated.append(cache)
    return x, updated


@functools.partial(jax.jit, donate_argnums=2)
def _cached_block(
    block: Block, x: jax.Array, cache: Cache, cursor: Cursor
) -> tuple[jax.Array, Cache]:
    def attention(qkv: jax.Array) -> jax.Array:
        nonlocal cache
        mixed, cache = cached_attention(block.config, qkv, cache, cursor)
        return mixed

    return block(x, attention), cache


@jax.jit
def _last_logits(output: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return output(x[:, -1])


def _is_one_sequence(prompts: Any) -> bool:
    if (
        not isinstance(prompts, Sequence | np.ndarray | jax.Array)
        or getattr(prompts, "ndim", 1) < 1
    ):
        raise TypeError(f"prompts must be a text, token ids or a batch of either, not {prompts!r}")
    return (
        len(prompts) > 0 and not isinstance(prompts[0], str | Sequence) and not np.ndim(prompts[0])
    )


def _token_rows(
    model: Decoder, batch: list[Any], tokenizer: Tokenizer | None, mask: ArrayLike | None
) -> list[list[int]]:
    if any(isinstance(prompt, str) for prompt in batch):
        if tokenizer is None:
            raise TypeError("a text prompt needs tokenizer=vj.models.load_tokenizer(...)")
        batch = [tokenizer.encode(p) if isinstance(p, str) else p for p in batch]
    if mask is not None:
        kept = np.atleast_2d(np.asarray(mask)).astype(bool)
        if [np.shape(row) for row in kept] != [np.shape(prompt) for prompt in batch]:
            raise ValueError(f"attention_mask has shape {kept.shape}, unlike the padded prompts")
        batch = [np.asarray(prompt)[row] for prompt, row in zip(batch, kept, strict=True)]
    rows = [token_array(p, f"prompt {i}", model.config, rank=1) for i, p in enumerate(batch)]
    for index, row in enumerate(rows):
        if not len(row):
            raise ValueError(f"prompt {index} has no tokens; give it at least one")
    return [row.tolist() for row in rows]
