"""Which rows and outputs a CTA works on, in plain and in grouped GEMMs."""

import dataclasses
import itertools

from viva_jax.kernels.gemm.problem import GemmProblem, round_up
from viva_jax.kernels.ptx import memory, threads
from viva_jax.kernels.ptx.launch import Arguments
from viva_jax.kernels.ptx.program import Int, Value, maximum, minimum, select, variable, when

MOST_EXPERTS = 1024


@dataclasses.dataclass(frozen=True)
class WorkTile:
    """One tile of the result.

    Attributes:
        first_row: Of `x`.
        end_row: Rows from here on belong to another expert, or do not exist.
        column: Which tile along the outputs.
        expert: 0 unless the GEMM is grouped.
        live: False for the rows past the last expert's, which come out zero; None means True.
    """

    first_row: Value
    end_row: Int
    column: Value
    expert: Int = 0
    live: Value | None = None


def table_bytes(problem: GemmProblem) -> int:
    """The shared memory that a `TileScheduler` needs."""
    return 0 if problem.experts is None else round_up(8 * (_entries(problem) + 1), 128)


def _entries(problem: GemmProblem) -> int:
    assert problem.experts is not None
    return round_up(problem.experts + 1, 32)


class TileScheduler:
    """Numbers the tiles so that those in flight together share rows and columns in the L2 cache.

    They run through `raster_group` columns row by row, then through the next such group. All
    threads of a CTA construct this together. For a grouped GEMM they first tabulate, in
    shared memory, how many rows and row tiles lie before each expert: reading the sizes here
    saves the launches that XLA would need for that.

    The last `halved` tiles of a plain GEMM are each dealt as two, of half the rows.
    """

    def __init__(
        self,
        problem: GemmProblem,
        args: Arguments,
        table: Value,
        tile_m: int,
        columns: int,
        raster_group: int,
        halved: int = 0,
    ) -> None:
        self._problem, self._table, self._halved = problem, table, halved
        self._tile_m, self._columns, self._raster_group = (
            tile_m,
            columns,
            min(raster_group, columns),
        )
        self._row_tiles: Int = problem.row_tiles(tile_m)
        if problem.experts is not None:
            with when(threads.warp_index().equals(0)):
                self._tabulate(args)
            threads.sync_cta()
            self._row_tiles = threads.shuffle(self._before(_entries(problem))[1], 0)
        self.count = self._row_tiles * columns + halved

    def work(self, index: Value) -> WorkTile:
        """The tile with this number; a whole warp asks at once."""
        if not self._halved:
            return self._whole(index)
        whole_tiles = self.count - 2 * self._halved
        halves_before, rows = maximum(index - whole_tiles, 0), self._tile_m // 2
        whole = self._whole(minimum(index, whole_tiles) + halves_before // 2)
        first_row = whole.first_row + halves_before % 2 * rows
        end_row = first_row + select(index < whole_tiles, 2 * rows, rows)
        return WorkTile(first_row, minimum(end_row, whole.end_row), whole.column)

    def _whole(self, index: Value) -> WorkTile:
        p, raster_group = self._problem, self._raster_group
        if isinstance(self._row_tiles, int) and self._row_tiles == 1:
            return WorkTile(variable(0), p.tokens, index)
        if raster_group == self._columns:
            row, column = index // raster_group, index % raster_group
        else:
            start, within = (
                index // (self._row_tiles * raster_group) * raster_group,
                index % (self._row_tiles * raster_group),
            )
            width = (
                minimum(raster_group, self._columns - start)
                if self._columns % raster_group
                else raster_group
            )
            row, column = within // width, start + within % width
        if p.experts is None:
            return WorkTile(row * self._tile_m, p.tokens, column)
        lane, expert = threads.lane_index(), variable(0)
        for first in range(0, _entries(p), 32):
            expert += threads.count_lanes(self._before(lane + first + 1)[1] <= row)
        rows_before, tiles_before = self._before(expert)
        first_row = rows_before + (row - tiles_before) * self._tile_m
        return WorkTile(first_row, self._before(expert + 1)[0], column, expert, expert < p.experts)

    def _before(self, expert: Int) -> list[Value]:
        return memory.load(self._table + expert * 8, 8)

    def _tabulate(self, args: Arguments) -> None:
        rows, each = self._problem.tokens, _entries(self._problem) // 32
        first = threads.lane_index() * each
        # One more group takes all rows that are left.
        sizes = [_group_size(self._problem, args, first + i, rows) for i in range(each)]
        row_ends = _running_sums(sizes, rows)
        tiles = [
            (end - start + (self._tile_m - 1)) // self._tile_m
            for start, end in itertools.pairwise(row_ends)
        ]
        for i, entry in enumerate(zip(row_ends, _running_sums(tiles, rows), strict=True)):
            memory.store(self._table + (first + i) * 8, entry, 8, None if i else first.equals(0))


def few_rows_work(problem: GemmProblem, args: Arguments, index: Value, columns: int) -> WorkTile:
    """A tile of a grouped GEMM whose rows all fit one tile; it has no rows if there is none left.

    Row tile `i` is then the `i`th group that has rows, which each warp finds by voting. Every load
    of a weight waits for this, so it does without a `TileScheduler`'s table and barrier.
    """
    assert problem.experts is not None
    rows, lane, skipped = problem.tokens, threads.lane_index(), index // columns
    sizes = [_group_size(problem, args, lane + i, 0) for i in range(0, problem.experts, 32)]
    first_row, own_rows, expert = (variable(0) for _ in range(3))
    for size in sizes:  # `skipped` counts the groups with rows that are yet to be passed
        so_far = threads.count_lanes(size > 0, among=threads.lanes_so_far())
        first_row += select(so_far <= skipped, size, 0)
        expert += select(so_far <= skipped, 1, 0)
        own_rows += select(so_far.equals(skipped + 1), size, 0)
        skipped -= threads.count_lanes(size > 0)
    first_row, own_rows, expert = map(threads.warp_total, (first_row, own_rows, expert))
    # The tile after the last expert's takes all rows that are left.
    end_row = select(skipped.equals(0), rows, minimum(first_row + own_rows, rows))
    return WorkTile(first_row, end_row, index % columns, expert, expert < problem.experts)


def _group_size(problem: GemmProblem, args: Arguments, group: Value, otherwise: int) -> Value:
    """The rows of an expert, if there is one of that number."""
    assert problem.experts is not None
    exists, rows = group < problem.experts, problem.tokens
    (size,) = memory.load(args.pointer("group_sizes") + group * 4, where=exists)
    return select(exists, minimum(maximum(size, 0), rows), otherwise)


def _running_sums(values: list[Value], limit: int) -> list[Value]:
    """Sums over the warp, capped at `limit`: what precedes a lane's values, then up to each."""

    def add(a: Value, b: Value) -> Value:
        return minimum(a + b, limit)

    *_, total = itertools.accumulate(values, add)
    for distance in (1, 2, 4, 8, 16):
        total = add(total, threads.shuffle_up(total, distance))
    return list(itertools.accumulate(values, add, initial=threads.shuffle_up(total, 1)))
