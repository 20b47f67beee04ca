"""Routing a few tokens in one launch: their best experts, the weights, and the sorted rows.

Each slot has a CTA, which routes every token for itself, a warp to a token. So it knows where its
own row goes without waiting for any other.
"""

import functools
import operator

import jax

from viva_jax.kernels.gemm.problem import ceil_div
from viva_jax.kernels.ptx import launch, memory, threads
from viva_jax.kernels.ptx.program import Value, advance, select, when
from viva_jax.kernels.routing.problem import MOST_SLOTS, RoutingProblem
from viva_jax.kernels.routing.top_k import choose, own_experts


def launch_routing(
    p: RoutingProblem, capability: int, x: jax.Array, scores: jax.Array
) -> list[jax.Array]:
    """The problem's outputs, from float32 `scores [tokens, experts]`."""
    grid = launch.Launch(p.slots, ceil_div(p.tokens, 4), shared_bytes=4 * MOST_SLOTS)
    body, inputs = functools.partial(_route, p, 128 * grid.warpgroups), {"x": x, "scores": scores}
    return launch.run(body, inputs, p.outputs, grid, capability=capability, name="viva_jax_routing")


def _route(p: RoutingProblem, count: int, args: launch.Arguments) -> None:
    slot, thread, lane = threads.cta_index(), threads.thread_index(), threads.lane_index()
    source = advance(args.pointer("x"), slot // p.top_k, p.row_bytes)
    starts = [thread * 16 + first for first in range(0, p.row_bytes, 16 * count)]
    pieces = [memory.load(source + at, 16, where=at < p.row_bytes) for at in starts]

    token = threads.warp_index()
    with when(token < p.tokens):
        row = advance(args.pointer("scores"), token, 4 * p.experts)
        scores = [memory.load(row + e * 4, where=e < p.experts)[0] for e in own_experts(p)]
        expert, weight = choose(p, scores)
        own, exists = token * p.top_k + lane, lane < p.top_k
        memory.store(args.shared + own * 4, [expert], 4, exists)
        memory.store(advance(args.pointer("weights"), own, 4), [weight], 4, exists & slot.equals(0))
    threads.sync_cta()

    def rank(other: Value, where: Value | None = None) -> Value:
        """Orders the slots by their expert, and then as they come."""
        return memory.load(args.shared + other * 4, where=where)[0] * MOST_SLOTS + other

    own, others = rank(slot), [lane + first for first in range(0, p.slots, 32)]
    before = ((rank(other, other < p.slots) < own) & (other < p.slots) for other in others)
    position = functools.reduce(operator.add, map(threads.count_lanes, before))
    memory.store(advance(args.pointer("positions"), slot, 4), [position], 4, thread.equals(0))
    target = advance(args.pointer("rows"), position, p.row_bytes)
    for at, words in zip(starts, pieces, strict=True):
        memory.store(target + at, words, 16, at < p.row_bytes)

    for first in range(0, p.experts, p.slots * count):
        expert = slot * count + thread + first
        with when(expert < p.experts):
            chosen = (memory.load(args.shared + 4 * i)[0] for i in range(p.slots))
            size = functools.reduce(operator.add, (select(c.equals(expert), 1, 0) for c in chosen))
            memory.store(advance(args.pointer("sizes"), expert, 4), [size], 4)
