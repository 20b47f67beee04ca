"""Picking the next token from logits."""

import math
import numbers
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from viva_jax.arguments import read_count
from viva_jax.ops.selection import likeliest

FLOAT32 = np.finfo(np.float32)
RUN = 256  # tokens; near the square root of a vocabulary


class Sampler(NamedTuple):
    """How to pick a token. An option is None where it does nothing, so that its work is skipped.

    `seen` is bool `[batch, vocabulary]`: the tokens so far, to which `penalty` applies.
    `bias [1, vocabulary]` is added to the logits first.
    """

    key: jax.Array
    temperature: jax.Array | None
    top_k: jax.Array | None
    top_p: jax.Array | None
    min_p: jax.Array | None
    penalty: jax.Array | None
    seen: jax.Array | None = None
    bias: jax.Array | None = None

    def after(self, prompts: list[list[int]], vocab_size: int) -> "Sampler":
        """The sampler for what follows these prompts."""
        if self.penalty is None:
            return self
        seen = np.zeros((len(prompts), vocab_size), bool)
        for row, prompt in zip(seen, prompts, strict=True):
            row[prompt] = True
        return self._replace(seen=jnp.asarray(seen))


def make_sampler(
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    *,
    top_k: int | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
) -> Sampler:
    """Checks the options of `generate` that pick tokens."""
    top_k = 0 if top_k is None else read_count("top_k", top_k, least=0)
    min_p = 0 if min_p is None else min_p
    penalty = 1 if repetition_penalty is None else repetition_penalty
    tiny, huge = float(FLOAT32.tiny), float(FLOAT32.max)
    _require_within("temperature", temperature, 0, sys.float_info.max, "a number from 0 up")
    _require_within("top_p", top_p, math.ulp(0), 1, "above 0 and at most 1")
    _require_within("min_p", min_p, 0, 1, "from 0 to 1")
    _require_within("repetition_penalty", penalty, tiny, huge, "above 0, and 1 for none")
    read_count("seed", seed, least=0)
    greedy = temperature < tiny
    return Sampler(
        jax.random.key(seed % 2**32),
        None if greedy else jnp.float32(temperature),
        None if greedy or not top_k else jnp.int32(min(top_k, 2**31 - 1)),
        None if greedy or top_p == 1 else jnp.float32(top_p),
        None if greedy or not min_p else jnp.float32(min_p),
        None if penalty == 1 else jnp.float32(penalty),
    )


def _require_within(name: str, value: Any, low: float, high: float, wanted: str) -> None:
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be {wanted}, not {value!r}")


@jax.jit
def sample(logits: jax.Array, sampler: Sampler) -> tuple[jax.Array, Sampler]:
    """A token for each row of float32 logits; -1 where they are not finite.

    The order is that of transformers: the penalty, the temperature, top-k, top-p, min-p.
    """
    finite = jnp.isfinite(logits.max(-1))
    if sampler.bias is not None:
        logits += sampler.bias
    if sampler.seen is not None and sampler.penalty is not None:
        lowered = jnp.where(logits < 0, logits * sampler.penalty, logits / sampler.penalty)
        logits = jnp.where(sampler.seen, lowered.clip(FLOAT32.min, FLOAT32.max), logits)
    if sampler.temperature is None:
        tokens = logits.argmax(-1)
    else:
        key, rest = jax.random.split(sampler.key)
        logits = (logits - logits.max(-1, keepdims=True)) / sampler.temperature
        tokens = _draw(key, _truncated(logits, sampler))
        sampler = sampler._replace(key=rest)
    if sampler.seen is not None:
        picked = tokens[:, None] == jnp.arange(logits.shape[-1])[None]
        sampler = sampler._replace(seen=sampler.seen | picked)
    return jnp.where(finite, tokens, -1).astype(jnp.int32), sampler


def _draw(key: jax.Array, logits: jax.Array) -> jax.Array:
    """Samples logits whose largest is 0: first a run of tokens, and then a token of that run.

    In one step, it would take a random number for every token, which on a CPU outweighs the head.
    """
    padded = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % RUN)), constant_values=-jnp.inf)
    runs, (first, second) = padded.reshape(len(logits), -1, RUN), jax.random.split(key)
    run = jax.random.categorical(first, jnp.log(jnp.exp(runs).sum(-1)))
    within = jnp.take_along_axis(runs, run[:, None, None], 1)[:, 0]
    return run * RUN + jax.random.categorical(second, within)


def _truncated(logits: jax.Array, sampler: Sampler) -> jax.Array:
    """Drops the unlikely tokens from logits whose largest is 0. Ties with a kept one stay."""
    if sampler.top_k is not None:
        logits = likeliest(logits, sampler.top_k, nucleus=False)
    if sampler.top_p is not None:
        logits = likeliest(logits, sampler.top_p, nucleus=True)
    if sampler.min_p is not None:
        logits = jnp.where(logits >= jnp.log(sampler.min_p), logits, -jnp.inf)
    return logits
