"""A GEMM of very few tokens can normalize `x` and round it to 8 bits: each CTA keeps all of it.

Each saves a launch, and the work hides behind the wait for the weight's first bytes.
"""

from collections.abc import Callable

import jax.numpy as jnp

from viva_jax.kernels.gemm.problem import GemmProblem, ceil_div
from viva_jax.kernels.ptx import memory, threads
from viva_jax.kernels.ptx import numbers as f32
from viva_jax.kernels.ptx.launch import Arguments
from viva_jax.kernels.ptx.numbers import HALVES
from viva_jax.kernels.ptx.program import Value, advance, minimum, select
from viva_jax.kernels.quantize_tokens import largest_size, rounded, scale_for
from viva_jax.weights.layout import BLOCK

_RUN = 8  # neighbouring inputs that a thread takes in a turn
_MOST_RUNS = 8  # of `x`, that a thread holds in registers
_PARTS_BYTES = 64  # for each token: every warp's sum of squares, and again for its largest value


def _pitch(p: GemmProblem) -> int:
    """The last 16 bytes put the tokens in different banks."""
    return 2 * p.k_blocks * BLOCK + 2 * _PARTS_BYTES + 16


def resident_bytes(p: GemmProblem) -> int:
    return p.tokens * _pitch(p)


def can_reside(p: GemmProblem, warps: int) -> bool:
    runs = p.tokens * ceil_div(p.k_blocks * BLOCK, _RUN * 32 * warps)
    ready = p.input_format is None or p.rounds_x
    return ready and p.inputs % _RUN == 0 and runs <= _MOST_RUNS


class ResidentX:
    """All threads construct it, which starts its loads. A barrier must follow `finish`."""

    def __init__(self, problem: GemmProblem, args: Arguments, buffer: Value, warps: int) -> None:
        self._problem, self._buffer, self._warps, p = problem, buffer, warps, problem
        self._padded, own = p.k_blocks * BLOCK, threads.thread_index() * _RUN
        self._starts = [own + first for first in range(0, self._padded, _RUN * 32 * warps)]

        def runs(name: str, dtype: str, row: int) -> list[list[Value]]:
            size, held = jnp.dtype(dtype).itemsize, []
            for start in self._starts:
                at, inside = (
                    advance(args.pointer(name), start + row * p.inputs, size),
                    start < p.inputs,
                )
                loads = (memory.load(at + i, 16, where=inside) for i in range(0, _RUN * size, 16))
                held.append([word for words in loads for word in words])
            return held

        self._tokens = [runs("x", p.dtype, token) for token in range(p.tokens)]
        self._gains = runs("norm", p.norm_dtype, 0) if p.norm_dtype else []
        self._scales: list[Value] = []

    def finish(self) -> None:
        p = self._problem
        if p.norm_dtype:
            self._normalize()
        if p.rounds_x:
            self._round()
        for token, runs in enumerate(self._tokens):
            for start, words in zip(self._starts, runs, strict=True):
                place = self._buffer + token * _pitch(p) + start * 2
                memory.store(place, words, 16, start < self._padded)

    def scale(self, column: int) -> Value:
        """That of the first or second of a thread's tokens in a fragment, if `x` was rounded."""
        token, scale = threads.lane_index() % 4 * 2 + column, self._scales[0]
        for index, other in enumerate(self._scales[1:], 1):
            scale = select(token.equals(index), other, scale)
        return scale

    def _normalize(self) -> None:
        p = self._problem
        tokens = [[v for words in runs for v in _floats(p.dtype, words)] for runs in self._tokens]
        sums = self._over_cta(threads.warp_sum, [f32.dot(x, x) for x in tokens], 0)
        gains = [v for words in self._gains for v in _floats(str(p.norm_dtype), words)]
        for token, (x, total) in enumerate(zip(tokens, sums, strict=True)):
            factor = f32.inverse_root(f32.multiply_add(total, 1 / p.inputs, p.norm_eps))
            pairs = zip(x, gains, strict=True)
            self._replace(token, [f32.multiply(f32.multiply(v, factor), g) for v, g in pairs])

    def _round(self) -> None:
        p, format = self._problem, str(self._problem.input_format)
        tokens = [[word for words in runs for word in words] for runs in self._tokens]
        sizes = [largest_size(HALVES[p.dtype], words) for words in tokens]
        for token, largest in enumerate(self._over_cta(threads.warp_maximum, sizes, _PARTS_BYTES)):
            scale, divisor = scale_for(format, largest)
            steps = [f32.divide(value, divisor) for value in _floats(p.dtype, tokens[token])]
            self._replace(token, rounded(format, steps))
            self._scales.append(scale)

    def _over_cta(
        self, over_warp: Callable[[Value], Value], values: list[Value], offset: int
    ) -> list[Value]:
        """Reduces one value for each token. Absent warps count as 0."""
        lane, first = threads.lane_index(), self._buffer + (2 * self._padded + offset)
        places = [first + token * _pitch(self._problem) for token in range(len(values))]
        for place, value in zip(places, values, strict=True):
            memory.store(place + threads.warp_index() * 4, [over_warp(value)], 4, lane.equals(0))
        threads.sync_cta()
        return [over_warp(memory.load(at + lane * 4, where=lane < self._warps)[0]) for at in places]

    def _replace(self, token: int, values: list[Value]) -> None:
        half = HALVES[self._problem.dtype]
        words = [half.pack(*values[i : i + 2]) for i in range(0, len(values), 2)]
        self._tokens[token] = [words[i : i + _RUN // 2] for i in range(0, len(words), _RUN // 2)]

    def address(self, input: Value, token: Value, piece: Value) -> Value:
        """Of 16 bytes, counted from an input. The last token stands in for absent ones."""
        row = minimum(token, self._problem.tokens - 1) * _pitch(self._problem)
        return self._buffer + row + input * 2 + piece * 16


def _floats(dtype: str, words: list[Value]) -> list[Value]:
    return [v for word in words for v in HALVES[dtype].widen(word)] if dtype in HALVES else words
