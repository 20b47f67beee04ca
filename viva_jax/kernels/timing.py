"""Timing a call as a model would see it: back to back inside one program, with a cold L2 cache."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Key = TypeVar("Key")
Timer = Callable[[], float]

ROTATED_BYTES = 400e6  # several times any L2 cache


def copy_count(operands: Any, flops: float = 0) -> int:
    """Enough copies to flush the cache and to hide the host's time to start a program."""
    nbytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(operands))
    if flops > 1e11 or nbytes > 2 * ROTATED_BYTES:
        return 2
    return int(min(48, max(8, ROTATED_BYTES // nbytes)))


def make_copies(operands: Any, count: int) -> list[Any]:
    return [jax.tree.map(jnp.copy, operands) for _ in range(count)]


def lower_over(function: Callable[..., Any], copies: list[Any]) -> jax.stages.Lowered:
    """A program that calls `function(*operands)` on each copy; the copies may be shapes."""
    once = jax.jit(function)
    return jax.jit(lambda copies: [once(*operands) for operands in copies]).lower(copies)


def timer(program: Callable[[Any], Any], copies: list[Any], seconds: float = 0.02) -> Timer:
    """Returns a function that runs the program for about `seconds`, giving microseconds a call."""

    def run(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            result = program(copies)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / repeats

    jax.block_until_ready(program(copies))
    repeats = max(2, int(seconds / run(2)))
    return lambda: run(repeats) / len(copies) * 1e6


def in_turns(timers: Mapping[Key, Timer], rounds: int = 3) -> dict[Key, float]:
    """The median of each timer. They take turns, because a card's clock drifts with its power."""
    times = [{key: run() for key, run in timers.items()} for _ in range(rounds)]
    return {key: statistics.median(turn[key] for turn in times) for key in timers}
