"""Asking the L2 cache for the start of the next launch's weights (Hopper).

Between two launches of few tokens the memory bus is idle for about 2 us. A prefetch at the end of
the first fills some of that gap. It writes nothing, so it cannot change a result.
Every CTA begins with a weight's first inputs, and those come first in each of its leaves.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from viva_jax.kernels.ptx import memory, threads
from viva_jax.kernels.ptx.launch import Arguments
from viva_jax.kernels.ptx.program import Int, advance, loop, when
from viva_jax.weights.weight import CompressedWeight

_BYTES = 4 * 2**20  # more would hold up the end of the kernel that asks
_PIECE = 4096  # bytes that one instruction asks for


class Span(NamedTuple):
    """The pieces to fetch from an array; for a stack, from an expert's part of `stride` bytes."""

    pieces: int
    stride: int = 0


def arrays_of(weights: Sequence[CompressedWeight]) -> dict[str, jax.Array]:
    """What a main loop reads of the weights, as inputs of a launch."""
    leaves = (a for w in weights for a in (w._codes, w._metadata, w._scales, w._zeros))
    return {f"next{i}": a for i, a in enumerate(a for a in leaves if a is not None)}


def spans_of(
    weights: Sequence[CompressedWeight], experts: int | None, row_tiles: int
) -> tuple[Span, ...]:
    """The same share of each array. Of a stack of as many `experts`, a row tile takes its own."""
    stacked = experts is not None and all(w._matrix_shape[:-2] == (experts,) for w in weights)
    count, nbytes = (experts or 1, _BYTES // row_tiles) if stacked else (1, _BYTES)
    sizes = [a.size * a.dtype.itemsize // count for a in arrays_of(weights).values()]
    share = min(1, nbytes / max(sum(sizes), 1))
    return tuple(Span(int(share * size) // _PIECE, size * stacked) for size in sizes)


def prefetch(args: Arguments, spans: Sequence[Span], cta: Int, ctas: Int, expert: Int = 0) -> None:
    """Asks for the share of one of `ctas` CTAs."""
    with when(threads.warp_index().equals(0)):
        leader = threads.lane_index().equals(0)
        for i, (pieces, stride) in enumerate(spans):
            start = advance(args.pointer(f"next{i}"), expert if stride else 0, stride)
            with loop(cta, pieces, ctas) as piece:
                memory.prefetch(advance(start, piece, _PIECE), _PIECE, leader)
