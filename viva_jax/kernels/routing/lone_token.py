"""Routing one token in one launch, with its norm and its router's product (Hopper).

The CTAs of one cluster split the router's inputs, and send their sums to the first, which chooses.
All rows are the same token, so they are written before anything is chosen.
"""

import functools
import operator
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from viva_jax.kernels.device import Gpu
from viva_jax.kernels.gemm.problem import GemmProblem, ceil_div
from viva_jax.kernels.gemm.resident_x import ResidentX, can_reside, resident_bytes
from viva_jax.kernels.ptx import launch, memory, threads
from viva_jax.kernels.ptx import numbers as f32
from viva_jax.kernels.ptx.numbers import HALVES
from viva_jax.kernels.ptx.program import Value, advance, select, variable, when
from viva_jax.kernels.routing.problem import RoutingProblem
from viva_jax.kernels.routing.top_k import choose, own_experts

_CTAS, _WARPS = 8, 16
_THREADS = 32 * _WARPS
_MOST_LOADS = 16  # of the router, that a thread holds in registers


class _Layout:
    """A thread takes eight experts of `loads` inputs, which lie `_CTAS * rows` apart.

    Shared memory holds each CTA's scores, those of this CTA's rows, the barrier that counts the
    former as they arrive, and the normed token.
    """

    def __init__(self, p: RoutingProblem) -> None:
        self.lanes = ceil_div(p.experts, 8)
        self.rows = min(_THREADS // self.lanes, 32)
        self.loads = ceil_div(p.width, _CTAS * self.rows)
        self.of_rows = 4 * p.experts * _CTAS
        self.barrier = self.of_rows + 4 * p.experts * self.rows
        self.token = self.barrier + 16
        norm = {"norm_dtype": p.norm_dtype, "norm_eps": p.norm_eps}
        self.product = GemmProblem(1, p.width, p.experts, p.dtype, **norm)  # type: ignore[arg-type]


def can_score(p: RoutingProblem, gpu: Gpu) -> bool:
    """Whether this kernel takes a supported problem."""
    layout, floats = _Layout(p), (None, "float32", *HALVES)
    return (
        gpu.hopper
        and p.tokens == 1
        and p.dtype in HALVES
        and p.bias_dtype in floats
        and p.norm_dtype in floats
        and p.experts % 8 == 0
        and layout.loads <= _MOST_LOADS
        and can_reside(layout.product, _WARPS)
    )


def launch_scoring(
    p: RoutingProblem, capability: int, inputs: Mapping[str, jax.Array]
) -> list[jax.Array]:
    """The problem's outputs, from "x", "router", and any "bias" and "norm"."""
    layout = _Layout(p)
    grid = launch.Launch(_CTAS, _WARPS // 4, layout.token + resident_bytes(layout.product), _CTAS)
    body = functools.partial(_route, p, layout)
    return launch.run(body, inputs, p.outputs, grid, capability=capability, name="viva_jax_router")


def _route(p: RoutingProblem, layout: _Layout, args: launch.Arguments) -> None:
    rank, thread, half = threads.cta_index(), threads.thread_index(), HALVES[p.dtype]
    row, piece = thread // layout.lanes, thread % layout.lanes
    inputs = [(rank + i * _CTAS) * layout.rows + row for i in range(layout.loads)]
    real = [(input < p.width) & (row < layout.rows) for input in inputs]
    router = args.pointer("router") + piece * 16
    weights = [
        memory.load(advance(router, input, 2 * p.experts), 16, where=exists)
        for input, exists in zip(inputs, real, strict=True)
    ]
    total, token, barrier = _bias(p, args), args.shared + layout.token, args.shared + layout.barrier
    with when((rank + thread).equals(0)):
        threads.init_barrier(barrier, 1)
        threads.publish_barriers()
        threads.arrive_expecting(barrier, 4 * p.experts * _CTAS)
    threads.arrive_cluster(release=False)  # the first CTA must be ready before others send to it
    counted = rank.equals(0) & (thread < p.experts)  # `_finish` writes only the chosen ones
    memory.store(args.pointer("sizes") + thread * 4, [variable(0)], 4, counted)
    if p.norm_dtype:
        ResidentX(layout.product, args, token, _WARPS).finish()
        threads.sync_cta()
    else:
        token = args.pointer("x")

    sums = [variable(0.0) for _ in range(8)]
    for input, exists, words in zip(inputs, real, weights, strict=True):
        x = half.widen(memory.load(token + input * 2, 2, where=exists)[0])[0]
        values = (value for word in words for value in half.widen(word))
        sums = [f32.multiply_add(x, w, own) for w, own in zip(values, sums, strict=True)]
    for first in (0, 4):
        place = args.shared + (layout.of_rows + 4 * first) + thread * 32
        memory.store(place, sums[first : first + 4], 16, row < layout.rows)
    threads.sync_cta()
    threads.wait_cluster()
    with when(thread < p.experts):
        total = _sum(p, args.shared + layout.of_rows + thread * 4, layout.rows, total)
        place = threads.in_cta(args.shared + (rank * p.experts + thread) * 4, 0)
        # A barrier of the cluster would take longer, as it fences all memory.
        memory.send(place, total, threads.in_cta(barrier, 0))
    _write_rows(p, args, token)
    threads.exit_where(rank + threads.warp_index() > 0)
    threads.wait_barrier(barrier, 0)
    _finish(p, args)


def _bias(p: RoutingProblem, args: launch.Arguments) -> Value:
    """In the first CTA, that of the expert with the thread's index."""
    if p.bias_dtype is None:
        return variable(0.0)
    size, thread = jnp.dtype(p.bias_dtype).itemsize, threads.thread_index()
    own = threads.cta_index().equals(0) & (thread < p.experts)
    (word,) = memory.load(args.pointer("bias") + thread * size, size, where=own)
    return f32.to_float32(p.bias_dtype, word)


def _sum(p: RoutingProblem, first: Value, count: int, start: f32.Float = 0.0) -> Value:
    """Down one column of a table of scores."""
    terms = [memory.load(first + 4 * p.experts * i)[0] for i in range(count)]
    return functools.reduce(f32.add, terms[1:], f32.add(terms[0], start))


def _write_rows(p: RoutingProblem, args: launch.Arguments, token: Value) -> None:
    for first in range(0, p.row_bytes, 16 * _THREADS):
        at = threads.thread_index() * 16 + first
        words = memory.load(token + at, 16, where=at < p.row_bytes)
        for slot in (threads.cta_index() + i for i in range(0, p.top_k, _CTAS)):
            target = advance(args.pointer("rows"), slot, p.row_bytes) + at
            memory.store(target, words, 16, (at < p.row_bytes) & (slot < p.top_k))


def _finish(p: RoutingProblem, args: launch.Arguments) -> None:
    lane, experts = threads.lane_index(), own_experts(p)
    places = (args.shared + select(e < p.experts, e, 0) * 4 for e in experts)
    expert, weight = choose(p, [_sum(p, place, _CTAS) for place in places])
    earlier = (select(threads.shuffle(expert, i) < expert, 1, 0) for i in range(p.top_k))
    position = functools.reduce(operator.add, earlier)
    for name, value in (("weights", weight), ("positions", position)):
        memory.store(args.pointer(name) + lane * 4, [value], 4, lane < p.top_k)
    memory.store(args.pointer("sizes") + expert * 4, [variable(1)], 4, lane < p.top_k)
