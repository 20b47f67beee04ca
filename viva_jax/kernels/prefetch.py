"""Asking the L2 cache for the start of the next launch's weights (Hopper).

Between two launches of few tokens the memory bus is idle for about 2 us. A prefetch outlives the
kernel that asked for it and so fills that gap. It writes nothing, so it cannot change a result.
Every CTA begins with a weight's first inputs, and those come first in each of its leaves.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from viva_jax.kernels.ptx import memory, threads
from viva_jax.kernels.ptx.launch import Arguments
from viva_jax.kernels.ptx.program import Int, advance, loop, when
from viva_jax.weights.weight import CompressedWeight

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
    weights: Sequence[CompressedWeight], nbytes: int, experts: int | None = None
) -> tuple[Span, ...]:
    """The same share of each array, `nbytes` in all. For stacks, that is for each expert."""
    stacked = experts is not None and all(w._matrix_shape[:-2] == (experts,) for w in weights)
    count = experts if experts and stacked else 1
    sizes = [a.size * a.dtype.itemsize // count for a in arrays_of(weights).values()]
    share = min(1, nbytes / max(sum(sizes), 1))
    return tuple(Span(int(share * size) // _PIECE, size * stacked) for size in sizes)


def prefetch(args: Arguments, spans: Sequence[Span], cta: Int, ctas: Int, expert: Int = 0) -> None:
    """Asks for the share of one of `ctas` CTAs."""
    if not spans:
        return
    with when(threads.warp_index().equals(0)):
        leader = threads.lane_index().equals(0)
        for i, (pieces, stride) in enumerate(spans):
            start = advance(args.pointer(f"next{i}"), expert if stride else 0, stride)
            with loop(cta, pieces, ctas) as piece:
                memory.prefetch(advance(start, piece, _PIECE), _PIECE, leader)
