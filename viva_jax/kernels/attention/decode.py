"""A decode step of attention in one launch: norms, RoPE, the cache's write, and the softmax.

Each warp attends to its own tiles of the context. Their records then meet in a fixed order, in the
CTA and in its cluster. Only a team of several clusters leaves a last merge to XLA.
"""

import functools
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp

from viva_jax.kernels.attention.context import Context
from viva_jax.kernels.attention.new_token import NewToken
from viva_jax.kernels.attention.problem import DecodeConfig, DecodeProblem
from viva_jax.kernels.attention.softmax import Record, merged
from viva_jax.kernels.attention.work import RECORD_TAIL, Work, record_bytes, shared_bytes
from viva_jax.kernels.device import Gpu
from viva_jax.kernels.ptx import launch, memory, numbers, threads
from viva_jax.kernels.ptx.numbers import HALVES
from viva_jax.kernels.ptx.program import Value, advance, when


def launch_decode(
    problem: DecodeProblem,
    config: DecodeConfig,
    gpu: Gpu,
    inputs: Mapping[str, jax.Array],
    cache: Mapping[str, jax.Array],
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Returns the result `[batch, heads, width]`, and the cache, which it updates in place.

    Args:
        inputs: "qkv" `[batch, heads + 2 * kv_heads, width]`; int32 "positions" `[batch]`, negative
            for padding; with RoPE, "cos" and "sin" `[batch, angles]`; and the problem's extras.
        cache: The arrays of a `KVCache` but its lengths, by their names there.
    """
    p, rows = problem, (problem.batch, problem.heads)
    output = jax.ShapeDtypeStruct((*rows, p.width), p.dtype)
    if config.parts > 1:
        output = jax.ShapeDtypeStruct((*rows, config.parts, p.width + RECORD_TAIL), jnp.float32)
    ctas = p.teams * config.splits
    y, *updated = launch.run(
        functools.partial(_decode, p, config),
        inputs,
        {"y": output},
        launch.Launch(ctas, config.warpgroups, shared_bytes(p, config), config.cluster),
        capability=gpu.capability,
        name="viva_jax_decode",
        updated=cache,
    )
    if config.parts > 1:
        mixed, peaks, totals, _ = jnp.split(y, [p.width + i for i in range(3)], axis=-1)
        weights = jnp.exp2(peaks - peaks.max(2, keepdims=True))
        y = ((weights * mixed).sum(2) / (weights * totals).sum(2)).astype(p.dtype)
    return y, dict(zip(cache, updated, strict=True))


def _decode(p: DecodeProblem, config: DecodeConfig, args: launch.Arguments) -> None:
    if config.cluster > 1:
        threads.arrive_cluster(release=False)  # the first CTA must run before others write to it
    work = Work(p, config, args)
    new_token, context = NewToken(work), Context(work)
    new_token.finish()
    threads.sync_cta()
    context.attend()
    threads.sync_cta()
    rank, first_of_ctas = work.split % config.cluster, config.warps + 1
    if config.cluster > 1:
        threads.wait_cluster()
    for own, quad in _quads(work):
        record = merged([_read(p, work.record(index, own), quad) for index in range(first_of_ctas)])
        if config.cluster > 1:
            target = threads.in_cta(work.record(rank + first_of_ctas, own), 0)
            _write(p, target, quad, record, remote=True)
        else:
            _finish(work, own, quad, record)
    if config.cluster == 1:
        return
    threads.arrive_cluster()
    threads.wait_cluster()
    with when(rank.equals(0)):
        for own, quad in _quads(work):
            addresses = [work.record(first_of_ctas + i, own) for i in range(config.cluster)]
            _finish(work, own, quad, merged([_read(p, at, quad) for at in addresses]))


def _quads(work: Work) -> Iterator[tuple[Value, Value]]:
    """Deals the results out to the threads in fours: one of the team's heads, and an element."""
    width = work.problem.width
    count = work.problem.team_heads * width
    for first in range(0, count, 4 * 32 * work.config.warps):
        index = threads.thread_index() * 4 + first
        with when(index < count):
            yield index // width, index % width


def _read(p: DecodeProblem, record: Value, quad: Value) -> Record:
    return Record(memory.load(record + quad * 4, 16), *memory.load(record + 4 * p.width, 8))


def _write(
    p: DecodeProblem, address: Value, quad: Value, record: Record, remote: bool = False
) -> None:
    memory.store(address + quad * 4, record.mixed, 16, remote=remote)
    tail = [record.peak, record.total]
    memory.store(address + 4 * p.width, tail, 8, quad.equals(0), remote=remote)


def _finish(work: Work, own: Value, quad: Value, record: Record) -> None:
    p, config, y = work.problem, work.config, work.args.pointer("y")
    head = work.row * p.heads + work.head(own)
    if config.parts > 1:
        part = head * config.parts + work.split // config.cluster
        return _write(p, advance(y, part, record_bytes(p)), quad, record)
    values = [numbers.divide(term, record.total) for term in record.mixed]
    words = [HALVES[p.dtype].pack(*values[i : i + 2]) for i in (0, 2)]
    memory.store(advance(y, head * p.width + quad, 2), words, 8)
