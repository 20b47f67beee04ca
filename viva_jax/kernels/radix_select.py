"""Finding where top-k or top-p cuts a row of logits, in one launch (Hopper).

A cluster holds the row in its registers, and finds the cut two bits at a time, from the top. Each
turn weighs the tokens above three trial cuts, and all of them. Every CTA adds up the same parts
in the same order, so all agree.
"""

import functools
import math

import jax
import jax.numpy as jnp

from viva_jax.kernels.ptx import launch, memory, threads
from viva_jax.kernels.ptx import numbers as f32
from viva_jax.kernels.ptx.program import Value, advance, emit, loop, op, select, variable, when

_CTAS, _WARPS = 8, 16
_THREADS = _CTAS * _WARPS * 32
# Shared memory holds four sums of each warp, then two inboxes: four of each CTA, and a barrier.
_WARPS_BYTES, _CTAS_BYTES = 16 * _WARPS, 16 * _CTAS
_INBOX_BYTES = _CTAS_BYTES + 16
MOST_TOKENS = 50 * _THREADS  # each takes two registers


def launch_select(
    logits: jax.Array, amount: jax.Array, nucleus: bool, capability: int
) -> jax.Array:
    """The bits of the largest gap that stays, uint32 `[rows, 1]`.

    Args:
        logits: float32 `[rows, tokens]`. A row's largest is 0, and a *gap* is the size of one.
        amount: A float32: how many tokens stay, or for a `nucleus` what share of the probability.
    """
    rows, tokens = logits.shape
    (cut,) = launch.run(
        functools.partial(_select, tokens, nucleus),
        {"logits": logits, "amount": amount.reshape(1)},
        {"cut": jax.ShapeDtypeStruct((rows, 1), jnp.uint32)},
        launch.Launch(rows * _CTAS, _WARPS // 4, _WARPS_BYTES + 2 * _INBOX_BYTES, _CTAS),
        capability=capability,
        name="viva_jax_select",
    )
    return cut


def _select(tokens: int, nucleus: bool, args: launch.Arguments) -> None:
    with when(threads.thread_index() < 2):
        inbox = args.shared + _WARPS_BYTES + threads.thread_index() * _INBOX_BYTES
        threads.init_barrier(inbox + _CTAS_BYTES, 1)
        threads.publish_barriers()
    threads.arrive_cluster(release=False)
    row, rank, lane = (
        threads.cta_index() // _CTAS,
        threads.cta_index() % _CTAS,
        threads.lane_index(),
    )
    own = rank * (32 * _WARPS) + threads.thread_index()
    start = advance(args.pointer("logits"), row, 4 * tokens) + own * 4
    real = {first: own < tokens - first for first in range(0, tokens, _THREADS)}
    logits = [memory.load(start + 4 * first, where=exists)[0] for first, exists in real.items()]
    (amount,) = memory.load(args.pointer("amount"))
    gaps = [logit & 0x7FFFFFFF for logit in logits]
    weights = [
        select(exists, f32.exp2(f32.multiply(logit, math.log2(math.e))) if nucleus else 1.0, 0.0)
        for logit, exists in zip(logits, real.values(), strict=True)
    ]
    total, cut = functools.reduce(f32.add, weights), variable(0)
    threads.wait_cluster()
    with loop(0, 16) as turn:
        step = variable(2**30) >> turn * 2
        trials, sums = [cut + step * i for i in (1, 2, 3)], [variable(0.0) for _ in range(3)]
        for gap, weight in zip(gaps, weights, strict=True):
            for trial, above in zip(trials, sums, strict=True):
                emit("add.f32", above, above, weight, where=op("setp.lt.u32", gap, trial, kind="p"))
        above = _cluster_sums(args.shared, turn, _warp_sums([*sums, total]))
        wanted = f32.multiply(threads.shuffle(above, 3), amount) if nucleus else amount
        # Floats of one sign order as their bits do.
        cut.set(cut + step * threads.count_lanes((above < wanted) & (lane < 3)))
    memory.store(advance(args.pointer("cut"), row, 4), [cut], 4, own.equals(0))


def _warp_sums(values: list[Value]) -> Value:
    """Lane `i` gets the warp's sum of value `i % 4`, for a third of the shuffles of four sums."""
    for distance in (1, 2):
        low = (threads.lane_index() & distance).equals(0)
        values = [
            f32.add(select(low, a, b), threads.shuffle_with_neighbour(select(low, b, a), distance))
            for a, b in zip(values[::2], values[1::2], strict=True)
        ]
    return threads.across_quads(f32.add, values[0])


def _cluster_sums(shared: Value, turn: Value, of_warp: Value) -> Value:
    """Adds up all warps' results of `_warp_sums`. A barrier of the cluster would take longer.

    Turns alternate between two inboxes, since a CTA may be one turn ahead of another.
    """
    lane, warp = threads.lane_index(), threads.warp_index()
    inbox = shared + _WARPS_BYTES + turn % 2 * _INBOX_BYTES
    memory.store(shared + warp * 16 + lane * 4, [of_warp], 4, lane < 4)
    threads.sync_cta()
    with when(warp.equals(0)):
        with when(lane.equals(0)):
            threads.arrive_expecting(inbox + _CTAS_BYTES, _CTAS_BYTES)
        terms = (memory.load(shared + lane * 4 + i)[0] for i in range(0, _WARPS_BYTES, 128))
        of_cta = threads.across_quads(f32.add, functools.reduce(f32.add, terms))
        target = threads.in_cta(inbox, lane // 4)
        memory.send(
            target + threads.cta_index() % _CTAS * 16 + lane % 4 * 4, of_cta, target + _CTAS_BYTES
        )
    threads.wait_barrier(inbox + _CTAS_BYTES, turn // 2 % 2)
    return threads.across_quads(f32.add, memory.load(inbox + lane * 4)[0])
