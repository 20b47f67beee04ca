"""Streaming inside `jit`: a loop whose slices XLA moves between the host and the device."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from viva_jax.hardware.memory import in_host_memory
from viva_jax.ops.operands import vary_like
from viva_jax.streaming import tiling as tilings
from viva_jax.streaming.feeds import Feed
from viva_jax.streaming.job import BLAS_WORKSPACE, Job, too_small
from viva_jax.streaming.operands import Operands
from viva_jax.streaming.tiling import Extent, Request
from viva_jax.weights.layout import TILE


def stream_traced(operands: Operands, request: Request, budget: int) -> jax.Array:
    """Traces the matmul chunk by chunk. A last chunk is moved back, so as to be whole."""
    operands = operands.map(lambda x: x if isinstance(x, jax.core.Tracer) else jnp.asarray(x))
    for name, operand in operands.inputs.items():
        if any(any(jax.typeof(leaf).sharding.spec) for leaf in jax.tree.leaves(operand)):
            raise ValueError(f"{name} is sharded; call stream_gemm inside jax.shard_map")
    on_host = any(map(in_host_memory, jax.tree.leaves(operands.inputs)))
    home = jax.memory.Space.Host if on_host else jax.memory.Space.Device
    out = jax.device_put(lax.empty(operands.out.shape, operands.out.dtype), home)
    out = vary_like(out, (operands.inputs, operands.alpha, operands.beta))
    if not out.size:
        return out
    job = Job(operands, _choose(operands, request, budget))
    counts, held = job.tiling.counts, job.tiling.held
    outer, inner = counts[:2] if held == "a" else counts[1::-1]

    def sweep(h: Any, out: jax.Array) -> jax.Array:
        """Passes every chunk of one operand by one chunk of the other."""

        def index(p: Any) -> Extent:
            return Extent(h, p, 0) if held == "a" else Extent(p, h, 0)

        def upload(p: Any, names: Any = tuple(name for name in job.feeds if name != held)) -> Any:
            return {name: [_upload(feed, index(p)) for feed in job.feeds[name]] for name in names}

        def multiply(blocks: Any) -> jax.Array:
            moved = [block for name in job.feeds for block in (blocks | kept)[name]]
            return job.programs.trace_finish(None, moved, *job.factors)[1]

        def download(out: jax.Array, y: jax.Array, p: Any) -> jax.Array:
            return lax.dynamic_update_slice(out, jax.device_put(y, home), job.out.corner(index(p)))

        # The three parts of a step belong to three chunks, so XLA is free to run them at once.
        # It can foresee the offsets, and so gives whole rows to the copy engines.
        def step(p: Any, state: Any) -> Any:
            out, blocks, y = state
            return download(out, y, p - 1), upload(p + 1), _beside_copies(multiply(blocks))

        kept = upload(0, [held])
        y = multiply(upload(0))
        if inner > 1:
            out, blocks, y = lax.fori_loop(1, inner - 1, step, (out, upload(1), y))
            out, y = download(out, y, inner - 2), multiply(blocks)
        return download(out, y, inner - 1)

    return sweep(0, out) if outer == 1 else lax.fori_loop(0, outer, sweep, out)


def _beside_copies(y: jax.Array) -> jax.Array:
    """Returns a matmul's result, in a way that lets XLA run the step's copies during the matmul."""
    # A command buffer runs its copies and kernels in turn. XLA leaves a copy out of it, on a stream
    # of its own, if a loop lies between the copy's start and end. It would inline a single turn.
    state = y, vary_like(jnp.ones((), y.dtype), y)
    y, one = lax.fori_loop(0, 2, lambda _, state: lax.optimization_barrier(state), state)
    # XLA would write the matmul straight over the last one, and so first wait for that to leave.
    # A factor of 1 that it cannot see through gives it a buffer of its own.
    return y * one


def _choose(operands: Operands, request: Request, budget: int) -> tilings.Tiling:
    problem = operands.problem(lambda array: not in_host_memory(array), devices=1)
    roomy = budget >= 2 * BLAS_WORKSPACE
    problem = dataclasses.replace(problem, workspace=BLAS_WORKSPACE * roomy, traced=True)
    rows, columns, depth = request
    if depth is not None and depth < problem.shape.depth:
        raise ValueError("chunk_shape cannot cut k under jit; give (rows, columns) only")
    if problem.compressed and problem.shape.columns % TILE:  # a moved chunk would cut a tile
        columns = problem.shape.columns
    request = rows, columns, problem.shape.depth
    if tiling := tilings.fastest(problem, request, budget, 1.0):
        return tiling
    tiling = tilings.smallest(problem, request)
    raise too_small(tiling, tiling.buffer_bytes + tiling.scratch_bytes, budget)


def _upload(feed: Feed, index: Extent) -> jax.Array:
    block, shape = feed.array, feed.block.shape
    if block.shape != shape:
        block = lax.dynamic_slice(block, (*feed.corner(index), 0)[: len(shape)], shape)
    return jax.device_put(block, jax.memory.Space.Device)
