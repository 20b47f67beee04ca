"""A warp's pass over its tiles of the cache, from global memory straight into MMA operands.

Tokens are the rows of the first MMA and a head's elements those of the second; query heads are
the columns of both. A sum takes its terms in any order, so each thread can load runs of
neighbouring elements, provided that the queries and the results follow the same order.
"""

import math

from viva_jax.kernels.attention.problem import TILE
from viva_jax.kernels.attention.softmax import FLOOR, score_of, weight_of
from viva_jax.kernels.attention.work import Work
from viva_jax.kernels.gemm.dequantize import exact_pair
from viva_jax.kernels.ptx import memory, threads
from viva_jax.kernels.ptx import numbers as f32
from viva_jax.kernels.ptx.mma import warp_mma
from viva_jax.kernels.ptx.numbers import HALVES
from viva_jax.kernels.ptx.program import Value, advance, loop, maximum, minimum, select, variable


class _Stream:
    """A thread's share of a tile of keys or of values, which `sharers` threads split by runs.

    Attributes:
        starts: The first element of each of the thread's runs.
        words: For each of its tokens, the runs end to end.
        scales: With an 8-bit cache, those of the two tokens whose scores the thread gets.
    """

    def __init__(
        self, work: Work, name: str, tokens: list[Value], sharer: Value, sharers: int
    ) -> None:
        self._work, self._name, self._tokens, p = work, name, tokens, work.problem
        self.run = math.gcd(p.width // sharers, 16 // p.itemsize)
        first = sharer * self.run
        self.starts = [first + i for i in range(0, p.width, sharers * self.run)]
        self._first = work.args.pointer(f"{name}s") + first * p.itemsize
        self._pitch = sharers * self.run * p.itemsize
        count = p.width * p.itemsize // sharers // 4
        self.words = [[Value() for _ in range(count)] for _ in tokens]
        self.scales = [Value(), Value()] if p.cache_format else []

    def fetch(self, tile: Value, last: Value) -> None:
        """Starts to load the tile that begins at this slot. It repeats `last` from there on."""
        work, p = self._work, self._work.problem
        for token, registers in zip(self._tokens, self.words, strict=True):
            row = advance(self._first, minimum(tile + token, last), p.width * p.itemsize)
            runs = (row + i * self._pitch for i in range(len(self.starts)))
            loaded = (word for run in runs for word in memory.load(run, self.run * p.itemsize))
            for register, word in zip(registers, loaded, strict=True):
                register.set(word)
        for i, register in enumerate(self.scales):
            slot = minimum(tile + work.lane // 4 + 8 * i, last)
            (scale,) = memory.load(advance(work.args.pointer(f"{self._name}_scales"), slot, 4))
            register.set(scale)


class Context:
    """Constructing it starts to load the warp's first tile, and `attend` does the rest."""

    def __init__(self, work: Work) -> None:
        self._work, p = work, work.problem
        self._half = HALVES[p.dtype]
        # Weights take in the values' scales, which may be too small for float16.
        self._weights_half = HALVES["bfloat16"] if p.cache_format else self._half
        self._row, self._column = work.lane // 4, work.lane % 4 * 2
        held = minimum(maximum(work.position, 0), p.capacity)
        first = 0 if p.window is None else maximum(held + 1 - p.window, 0)
        self._start = work.first_slot + first + (work.split * work.config.warps + work.warp) * TILE
        self._stop = work.first_slot + held
        self._last = work.first_slot + maximum(held - 1, 0)
        self._keys = _Stream(work, "key", [self._row, self._row + 8], work.lane % 4, 4)
        self._values = _Stream(
            work, "value", [self._column + i for i in (0, 1, 8, 9)], self._row, 8
        )
        for stream in (self._keys, self._values):
            stream.fetch(self._start, self._last)

    def attend(self) -> None:
        """Leaves the warp's records in shared memory, where the queries must be by now."""
        p, config = self._work.problem, self._work.config
        stride = config.splits * config.warps * TILE
        # Each thread has two heads, which alternate along its accumulators.
        peaks, totals = [variable(FLOOR) for _ in range(2)], [variable(0.0) for _ in range(2)]
        mixed = [[variable(0.0) for _ in range(4)] for _ in range(p.width // 16)]
        with loop(self._start, self._stop, stride) as tile:
            scores = self._scores(tile)
            self._keys.fetch(tile + stride, self._last)
            for head, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
                own = f32.larger(peak, f32.larger(*scores[head::2]))
                higher = threads.across_quads(f32.larger, own)
                decay = weight_of(peak, higher)
                scores[head::2] = [weight_of(score, higher) for score in scores[head::2]]
                peak.set(higher)
                total.set(f32.multiply_add(total, decay, f32.add(*scores[head::2])))
                for term in (term for fragment in mixed for term in fragment[head::2]):
                    term.set(f32.multiply(term, decay))
            self._mix(mixed, scores)
            self._values.fetch(tile + stride, self._last)
        self._deposit(mixed, peaks, totals)

    def _scores(self, tile: Value) -> list[Value]:
        work, p, keys = self._work, self._work.problem, self._keys
        query, nbytes = work.query(minimum(self._row, p.team_heads - 1)), min(2 * keys.run, 16)
        pieces = (
            query + start * 2 + i for start in keys.starts for i in range(0, 2 * keys.run, 16)
        )
        queries = [word for piece in pieces for word in memory.load(piece, nbytes)]
        dots = [variable(0.0) for _ in range(4)]
        for i in range(0, len(queries), 2):
            pairs = [self._key_pair(words, j) for j in (i, i + 1) for words in keys.words]
            warp_mma(self._half.name, dots, pairs, queries[i : i + 2], None)
        seen = [tile + self._row + i < self._stop for i in (0, 8)]
        scales = (*keys.scales, None, None)
        return [
            select(seen[i // 2], score_of(p, dot, scales[i // 2]), float("-inf"))
            for i, dot in enumerate(dots)
        ]

    def _key_pair(self, words: list[Value], index: int) -> Value:
        if (format := self._work.problem.cache_format) is None:
            return words[index]
        byte = index % 2 * 2
        return exact_pair(format, self._half, words[index // 2], 0, (byte, byte + 1))

    def _mix(self, mixed: list[list[Value]], weights: list[Value]) -> None:
        half, values = self._weights_half, self._values
        if values.scales:
            weights = [f32.multiply(w, values.scales[i // 2]) for i, w in enumerate(weights)]
        columns = [threads.transpose(half.pack(*weights[i : i + 2])) for i in (0, 2)]
        for i, fragment in enumerate(mixed):
            pairs = [self._value_pair(token, 2 * i + j) for token in (0, 2) for j in range(2)]
            warp_mma(half.name, fragment, pairs, columns, None)

    def _value_pair(self, token: int, index: int) -> Value:
        """One element of two neighbouring tokens."""
        p = self._work.problem
        word, byte = divmod(index * p.itemsize, 4)
        low, high = (words[word] for words in self._values.words[token : token + 2])
        if p.cache_format is None:
            return f32.permute_bytes(low, high, 0x5410 + 0x1111 * byte)
        return exact_pair(p.cache_format, self._weights_half, low, high, (byte, byte + 4))

    def _deposit(self, mixed: list[list[Value]], peaks: list[Value], totals: list[Value]) -> None:
        work, p, values = self._work, self._work.problem, self._values
        quads = [start + i for start in values.starts for i in range(0, values.run, 4)]
        for head in range(2):
            own = self._column + head
            record, exists = work.record(work.warp, own), own < p.team_heads
            terms = [term for fragment in mixed for term in fragment[head::2]]
            for i, quad in enumerate(quads):
                memory.store(record + quad * 4, terms[4 * i : 4 * i + 4], 16, exists)
            tail = [peaks[head], threads.across_quads(f32.add, totals[head])]
            memory.store(record + 4 * p.width, tail, 8, exists & self._row.equals(0))
