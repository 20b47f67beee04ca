"""Timing a call as a model would see it: back to back inside one program, with a cold L2 cache."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from viva_jax.kernels.device import default_gpu, why_no_kernels
from viva_jax.kernels.ptx import launch, memory, threads

Key = TypeVar("Key")
Timer = Callable[[], float]

ROTATED_BYTES = 400e6  # several times any L2 cache


def copy_count(weight_bytes: int, tokens: int) -> int:
    """Enough copies of a weight to flush the cache."""
    if tokens > 1024 or weight_bytes > ROTATED_BYTES:
        return 3
    return int(min(32, max(4, ROTATED_BYTES // weight_bytes)))


def turn_seconds(tokens: int, shortest: float) -> float:
    """Large products reach the GPU's power limit, and the clock needs time to settle there."""
    return 0.1 if tokens >= 1000 else shortest


def copy_of(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)


def lower_over(function: Callable[[Any, Any], Any], x: Any, weight: Any, count: int) -> Any:
    """Lowers a program that calls `function(x, weight)` on `count` weights; shapes will do.

    Where kernels run, the program reads the GPU's clock before and after. The host takes longer
    to start a small product than the GPU takes to run it, so its own clock would not do.
    """
    once, gpu = jax.jit(function), default_gpu()

    # Each call has `x` as an argument of its own, or XLA would share work between the calls.
    def program(calls: list[tuple[Any, Any]]) -> tuple[Any, Any]:
        if gpu is None or why_no_kernels(gpu):
            return [once(*call) for call in calls], None
        start, calls = lax.optimization_barrier((_read_clock([], gpu.capability), calls))
        results = [once(*call) for call in calls]
        return results[-1:], _read_clock([start, *jax.tree.leaves(results)], gpu.capability)

    return jax.jit(program).lower([(x, weight)] * count)


class Rotation:
    """Copies of a weight, for running and timing programs from `lower_over`."""

    def __init__(self, x: Any, weight: Any, count: int, copy: Callable[[Any], Any] = copy_of):
        self._calls = [(x, copy(weight)) for _ in range(count)]

    def run(self, program: Any) -> Any:
        """Returns the result of one call."""
        return program(self._calls)[0][-1]

    def timer(self, program: Any, seconds: float = 0.02) -> Timer:
        """A function that runs the program for about `seconds`, and gives microseconds a call."""

        def measure(repeats: int) -> float:
            results, on_gpu = program(self._calls)  # wakes the GPU up
            if on_gpu is None:
                jax.block_until_ready(results)
            start, readings = time.perf_counter(), []
            for _ in range(repeats):
                del results  # the same addresses again spare XLA from recording a new CUDA graph
                results, reading = program(self._calls)
                readings.append(reading)
            jax.block_until_ready(results)
            if on_gpu is None:
                return (time.perf_counter() - start) / repeats
            return float(np.median(jax.device_get(readings))) / 1e9

        repeats = min(256, max(1, round(seconds / measure(1))))
        return lambda: measure(repeats) / len(self._calls) * 1e6


def in_turns(timers: Mapping[Key, Timer], rounds: int = 3) -> dict[Key, float]:
    """The median of each timer.

    They take turns, because a GPU's clock drifts with its power, and in a new order each round,
    because whoever follows a light load finds a faster clock. The orders differ from call to call,
    or the same timers would have that luck at every size.
    """
    draw = random.Random()
    orders = [draw.sample(list(timers), len(timers)) for _ in range(rounds)]
    times = [{key: timers[key]() for key in order} for order in orders]
    return {key: statistics.median(turn[key] for turn in times) for key in timers}


def _read_clock(after: list[jax.Array], capability: int) -> jax.Array:
    """Nanoseconds once all the arrays are ready; since the first of them, an earlier reading."""

    def body(args: launch.Arguments) -> None:
        now = threads.nanoseconds()
        elapsed = now - memory.load(args.pointer("0"))[0] if after else now
        memory.store(args.pointer("time"), [elapsed], 4, where=threads.thread_index().equals(0))

    inputs = {str(i): array for i, array in enumerate(after)}
    outputs = {"time": jax.ShapeDtypeStruct((1,), jnp.uint32)}
    shape = launch.Launch(ctas=1, warpgroups=1, shared_bytes=16)
    return launch.run(body, inputs, outputs, shape, capability=capability, name="viva_jax_clock")[0]
