"""Which rows and outputs a block works on, for plain and for grouped products."""

import dataclasses
import itertools

from viva_jax.kernels.product import Product, ceil_div, round_up
from viva_jax.kernels.ptx import memory, threads
from viva_jax.kernels.ptx.launch import Arguments
from viva_jax.kernels.ptx.program import Int, Value, maximum, minimum, select, variable, when

MOST_EXPERTS = 1024


@dataclasses.dataclass(frozen=True)
class Work:
    """One tile of the result.

    Attributes:
        first_row: Of `x`.
        end_row: Rows from here on belong to another expert, or do not exist.
        column: Which tile along the outputs.
        expert: 0 unless the product is grouped.
        live: False for the rows past the last expert's, which come out zero; None means True.
    """

    first_row: Value
    end_row: Int
    column: Value
    expert: Int = 0
    live: Value | None = None


def table_bytes(product: Product) -> int:
    """The shared memory that a `Schedule` needs."""
    return 0 if product.experts is None else round_up(8 * (_entries(product) + 1), 128)


def _entries(product: Product) -> int:
    assert product.experts is not None
    return round_up(product.experts + 1, 32)


class Schedule:
    """Numbers the tiles so that those in flight together share rows and columns in the L2 cache.

    They run through a band of `band` columns row by row, then through the next band. All
    threads of a block construct this together. For a grouped product they first tabulate, in
    shared memory, how many rows and row tiles lie before each expert: reading the sizes here
    saves the launches that XLA would need for that.

    The last `halved` tiles of a plain product are each dealt as two, of half the rows.
    """

    def __init__(
        self,
        product: Product,
        args: Arguments,
        table: Value,
        tokens: int,
        columns: int,
        band: int,
        halved: int = 0,
    ) -> None:
        self._product, self._table, self._halved = product, table, halved
        self._tokens, self._columns, self._band = tokens, columns, min(band, columns)
        self._row_tiles: Int = product.row_tiles(tokens)
        if product.experts is not None:
            with when(threads.warp_index().equals(0)):
                self._tabulate(args.pointer("group_sizes"), product.experts)
            threads.sync_block()
            self._row_tiles = threads.shuffle(self._before(_entries(product))[1], 0)
        self.count = self._row_tiles * columns + halved

    def work(self, index: Value) -> Work:
        """The tile with this number; a whole warp asks at once."""
        if not self._halved:
            return self._whole(index)
        whole_tiles = self.count - 2 * self._halved
        halves_before, rows = maximum(index - whole_tiles, 0), self._tokens // 2
        whole = self._whole(minimum(index, whole_tiles) + halves_before // 2)
        first_row = whole.first_row + halves_before % 2 * rows
        end_row = first_row + select(index < whole_tiles, 2 * rows, rows)
        return Work(first_row, minimum(end_row, whole.end_row), whole.column)

    def _whole(self, index: Value) -> Work:
        p, band = self._product, self._band
        if isinstance(self._row_tiles, int) and self._row_tiles == 1:
            return Work(variable(0), p.tokens, index)
        if band == self._columns:
            row, column = index // band, index % band
        else:
            start, within = (
                index // (self._row_tiles * band) * band,
                index % (self._row_tiles * band),
            )
            width = minimum(band, self._columns - start) if self._columns % band else band
            row, column = within // width, start + within % width
        if p.experts is None:
            return Work(row * self._tokens, p.tokens, column)
        lane, expert = threads.lane_index(), variable(0)
        for first in range(0, _entries(p), 32):
            expert += threads.count_lanes(self._before(lane + first + 1)[1] <= row)
        rows_before, tiles_before = self._before(expert)
        first_row = rows_before + (row - tiles_before) * self._tokens
        return Work(first_row, self._before(expert + 1)[0], column, expert, expert < p.experts)

    def _before(self, expert: Int) -> list[Value]:
        return memory.load(self._table + expert * 8, 8)

    def _tabulate(self, group_sizes: Value, experts: int) -> None:
        rows, each = self._product.tokens, ceil_div(experts + 1, 32)
        first = threads.lane_index() * each
        sizes = []
        for i in range(each):
            exists = first + i < experts
            (size,) = memory.load(group_sizes + (first + i) * 4, where=exists)
            # One more group takes all rows that are left.
            sizes.append(select(exists, minimum(maximum(size, 0), rows), rows))
        row_ends = _running_sums(sizes, rows)
        tiles = [
            (end - start + (self._tokens - 1)) // self._tokens
            for start, end in itertools.pairwise(row_ends)
        ]
        for i, entry in enumerate(zip(row_ends, _running_sums(tiles, rows), strict=True)):
            memory.store(self._table + (first + i) * 8, entry, 8, None if i else first.equals(0))


def _running_sums(values: list[Value], limit: int) -> list[Value]:
    """Sums over the warp, capped at `limit`: what precedes a lane's values, then up to each."""

    def add(a: Value, b: Value) -> Value:
        return minimum(a + b, limit)

    *_, total = itertools.accumulate(values, add)
    for distance in (1, 2, 4, 8, 16):
        total = add(total, threads.shuffle_up(total, distance))
    return list(itertools.accumulate(values, add, initial=threads.shuffle_up(total, 1)))
