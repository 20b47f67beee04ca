"""The kernel built on `mma.sync` and `cp.async`, which every GPU from the A100 on can run.

The warps of a CTA form `warps_k` *slices*, which take turns along the inputs (sliced-K). Each slice
has its own pipeline of stages, and never waits for another until their accumulators meet. Within
a slice each warp copies and multiplies tiles of its own, and they copy `x` together. So slices of
one warp make a kernel for few tokens, which streams the weight, and one large slice makes a tiled
kernel for many.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

from viva_jax.kernels.gemm import dequantize, scheduler
from viva_jax.kernels.gemm.epilogue import Epilogue, TokenScales
from viva_jax.kernels.gemm.fragments import FragmentOffsets
from viva_jax.kernels.gemm.problem import GemmProblem, ceil_div, round_up
from viva_jax.kernels.gemm.resident_x import ResidentX, can_reside, resident_bytes
from viva_jax.kernels.gemm.scheduler import TileScheduler, WorkTile
from viva_jax.kernels.gemm.smem import StageLayout, Stream
from viva_jax.kernels.gemm.split_k import Reduction, SplitK
from viva_jax.kernels.gemm.transposed_fragments import offsets_for
from viva_jax.kernels.prefetch import prefetch
from viva_jax.kernels.ptx import memory, threads
from viva_jax.kernels.ptx.launch import Arguments, Launch
from viva_jax.kernels.ptx.mma import FIRST_TWO, Sparsity, promote, warp_mma
from viva_jax.kernels.ptx.numbers import multiply
from viva_jax.kernels.ptx.program import (
    Int,
    Value,
    advance,
    both,
    loop,
    minimum,
    select,
    variable,
    when,
)
from viva_jax.weights.layout import BLOCK, TILE

# Starts the copies of the step at some input into the stage at some address, if a condition holds.
Copier = Callable[[Value, Value, Value | None], None]
Accumulators = list[list[list[list[Value]]]]  # by tile, group of 8 tokens, weight and register
Key = tuple[int, int]  # a tile and a weight


@dataclasses.dataclass(frozen=True)
class Sm80Config:
    """The shape of the kernel.

    Attributes:
        tile_m: Tokens of a CTA; a multiple of 8.
        tile_n: Outputs of a CTA; a multiple of 16 for each warp of a slice.
        tile_k: Inputs in a stage; 64 times a power of two.
        warps_n: Warps in a slice.
        warps_k: Slices. The warps of a CTA are a multiple of four.
        stages: In a slice's pipeline.
        split_k: CTAs in a cluster, which also split the inputs (Hopper).
        raster_group: See `TileScheduler`.
        late: Groups of 8 tokens whose last MMAs of a step wait for the next; see `_LateMmas`.
    """

    tile_m: int
    tile_n: int
    tile_k: int
    warps_n: int
    warps_k: int
    stages: int
    split_k: int = 1
    raster_group: int = 16
    late: int = 0

    @property
    def warp_tiles(self) -> int:
        """Of 16 outputs, for a warp."""
        return self.tile_n // (TILE * self.warps_n)

    @property
    def k_blocks(self) -> int:
        return self.tile_k // BLOCK

    @property
    def is_tiled(self) -> bool:
        """Whether arithmetic binds, rather than memory."""
        return self.tile_m > 32

    @property
    def name(self) -> str:
        return "tiled mma.sync" if self.is_tiled else "streaming mma.sync"


def _accumulate(
    p: GemmProblem,
    acc: list[Value],
    a: list[Value],
    b: list[Value],
    sparsity: Sparsity | None,
    *scales: list[Value] | None,
) -> None:
    """One MMA. Promoting each takes no registers for long, and the additions hide behind it."""
    partial = [variable(0) for _ in acc] if p.promotes else acc
    warp_mma(p.kind, partial, a, b, sparsity)
    if p.promotes:
        promote(p.kind, acc, partial, *scales)


class _LateMmas:
    """The last MMAs of a step, held back to keep the tensor cores busy across the next barrier.

    They cover the wait for the next step's first operands. Before the first step they add zeros.
    """

    def __init__(self, problem: GemmProblem, config: Sm80Config) -> None:
        p, cfg = problem, config
        self._problem, self._selector = p, p.mmas_per_k_block - 1
        self.groups = range(cfg.tile_m // 8 - cfg.late, cfg.tile_m // 8)
        keys = list(itertools.product(range(cfg.warp_tiles), range(p.weights))) if cfg.late else []
        self._left = {key: [variable(0) for _ in range(4)] for key in keys}
        self._metadata = {key: variable(FIRST_TWO) for key in keys if p.sparse}
        self._right = {
            g: [variable(0) for _ in range(p.x_bytes_per_mma // 16)] for g in self.groups
        }

    def hold(
        self, key: Key, group: int, a: list[Value], b: list[Value], sparsity: Sparsity | None
    ) -> None:
        for own, value in zip(self._left[key] + self._right[group], a + b, strict=True):
            own.set(value)
        if sparsity is not None:
            self._metadata[key].set(sparsity.metadata)

    def run(self, acc: Accumulators) -> None:
        for group, ((tile, i), a) in itertools.product(self.groups, self._left.items()):
            sparsity = Sparsity(self._metadata[tile, i], self._selector) if self._metadata else None
            _accumulate(self._problem, acc[tile][group][i], a, self._right[group], sparsity)


class Sm80Gemm:
    """One GEMM problem at one config."""

    def __init__(self, problem: GemmProblem, config: Sm80Config) -> None:
        self.problem, self.config = p, cfg = problem, config
        self._warps = cfg.warps_n * cfg.warps_k
        self._columns = ceil_div(p.tiles, cfg.warp_tiles * cfg.warps_n)
        self._whole_rows = p.experts is None and p.tokens >= cfg.tile_m
        self._stage_layout = StageLayout(p, cfg.warp_tiles, cfg.k_blocks, pad_plain=True)
        self._x_pitch = cfg.tile_k * p.x_itemsize
        self._x_bytes = 0 if p.resident_x else cfg.tile_m * self._x_pitch
        self._stage_bytes = self._x_bytes + cfg.warps_n * p.weights * self._stage_layout.nbytes
        self._split = None
        self._pipeline_bytes = cfg.warps_k * cfg.stages * self._stage_bytes
        if cfg.warps_k * cfg.split_k > 1:
            self._split = SplitK(
                p,
                cfg.warps_n * cfg.warp_tiles,
                cfg.tile_m // 8,
                cfg.warps_k,
                cfg.split_k,
                self._warps,
            )
            self._pipeline_bytes = max(self._pipeline_bytes, self._split.nbytes)
        self._table_end = self._pipeline_bytes + dequantize.table_bytes(p)

    @property
    def is_valid(self) -> bool:
        p, cfg = self.problem, self.config
        one_fragment = p.tokens <= cfg.tile_m == 8 and p.experts is None
        return (
            cfg.warp_tiles <= p.tiles
            and p.k_blocks % cfg.k_blocks == 0
            and self._stage_layout.fits_groups
            and (not p.transposed or cfg.warp_tiles * TILE == BLOCK)
            and not (cfg.late and p.scales_partials)
            and self._warps % 4 == 0
            and (cfg.warps_n == 1 or cfg.warps_k < 16)
            and cfg.stages >= 2
            and (not p.residual_dtype or one_fragment)
            and (not p.resident_x or (one_fragment and can_reside(p, self._warps)))
        )

    @property
    def launch(self) -> Launch:
        p, cfg = self.problem, self.config
        ctas = p.row_tiles(cfg.tile_m) * self._columns * cfg.split_k
        last = resident_bytes(p) if p.resident_x else scheduler.table_bytes(p)
        return Launch(ctas, self._warps // 4, self._table_end + last, cfg.split_k)

    def __call__(self, args: Arguments) -> None:
        p, cfg = self.problem, self.config
        index, rank = threads.cta_index() // cfg.split_k, threads.cta_index() % cfg.split_k
        work, tiles = self._schedule(args, index)
        if self._whole_rows and p.tokens % cfg.tile_m:  # as `_first_tile` does for the outputs
            work = dataclasses.replace(
                work, first_row=minimum(work.first_row, p.tokens - cfg.tile_m)
            )
        k_slice, member = threads.warp_index() // cfg.warps_n, threads.warp_index() % cfg.warps_n
        first_tile = self._first_tile(work, member)
        pipeline = args.shared + k_slice * (cfg.stages * self._stage_bytes)
        own = self._x_bytes + member * (p.weights * self._stage_layout.nbytes)
        resident = None
        if p.resident_x:
            resident = ResidentX(p, args, args.shared + self._table_end, self._warps)
        copiers = [] if resident else [self._x_copier(args, work, member)]
        copiers += [
            self._weight_copier(
                args, work, stream, i, first_tile, own + i * self._stage_layout.nbytes
            )
            for i in range(p.weights)
            for stream in self._stage_layout.streams.values()
        ]
        step = cfg.tile_k
        start, stride = (rank * cfg.warps_k + k_slice) * step, cfg.split_k * cfg.warps_k * step
        stop = p.k_blocks * BLOCK if work.live is None else select(work.live, p.k_blocks * BLOCK, 0)

        def fetch(input: Value, stage: Value) -> None:
            # Without a branch around them, ptxas can tuck the copies between the MMAs.
            branch, guard = (None, input < stop) if cfg.is_tiled else (input < stop, None)
            with when(branch):
                for copier in reversed(copiers):  # the weight has further to come than x
                    copier(input, stage, guard)
            memory.commit_copies()

        for i in range(cfg.stages - 1):
            fetch(start + i * stride, pipeline + i * self._stage_bytes)
        finish = self._prepare_epilogue(args, work, rank, k_slice, member)
        table = args.shared + self._pipeline_bytes if p.uses_table else None
        if table is not None:
            dequantize.fill_table(p, table, 32 * self._warps)
        if resident:
            resident.finish()
        if resident or table is not None:
            threads.sync_cta()

        acc = [
            [
                [[variable(0) for _ in range(4)] for _ in range(p.weights)]
                for _ in range(cfg.tile_m // 8)
            ]
            for _ in range(cfg.warp_tiles)
        ]
        places, late = offsets_for(self._stage_layout, 0, table), _LateMmas(p, cfg)
        last = pipeline + (cfg.stages - 1) * self._stage_bytes
        stage, spare = variable(pipeline), variable(last)
        with loop(start, stop, stride) as input:
            memory.wait_copies(cfg.stages - 2)
            # After this, everyone's copies to `stage` have landed, and no one reads `spare`.
            if cfg.warps_n == 1:
                threads.sync_warp()
            else:
                threads.sync_threads(k_slice + 1, 32 * cfg.warps_n)
            refill = functools.partial(fetch, input + (cfg.stages - 1) * stride, spare)
            x_scales = functools.cache(functools.partial(self._x_scales, args, work, input))
            x = (
                functools.partial(resident.address, input)
                if resident
                else lambda token, piece: stage + self._swizzle(token, piece)
            )
            self._step(x, stage + own, places, late, acc, refill, x_scales)
            spare.set(stage)
            stage.set(select(stage.equals(last), pipeline, stage + self._stage_bytes))
        whole_rounds, odd_steps = divmod(p.k_blocks // cfg.k_blocks, cfg.split_k * cfg.warps_k)
        if cfg.warps_n > 1 and odd_steps % cfg.warps_k:
            # Unless all slices pass as many barriers, compute-sanitizer reports a false race.
            with when(start + whole_rounds * stride >= stop):
                threads.sync_threads(k_slice + 1, 32 * cfg.warps_n)
        late.run(acc)
        if any(span.stride for span in p.prefetch):  # the CTAs of an expert fetch its next matrix
            expert = minimum(work.expert, (p.experts or 1) - 1)
            prefetch(args, p.prefetch, work.column, self._columns, expert)
        elif p.prefetch:
            prefetch(args, p.prefetch, threads.cta_index(), tiles * cfg.split_k)
        if resident and p.rounds_x:
            scales = [resident.scale(column) for column in range(2)]
            for fragment in (fragment for tile in acc for fragment in tile[0]):
                fragment[:] = [multiply(sum, scales[i % 2]) for i, sum in enumerate(fragment)]
        finish(acc)

    def _schedule(self, args: Arguments, index: Value) -> tuple[WorkTile, Int]:
        """The CTA's tile, and at most how many there are. A CTA that has none exits."""
        p, cfg = self.problem, self.config
        if p.experts is not None and p.tokens <= cfg.tile_m:
            work = scheduler.few_rows_work(p, args, index, self._columns)
            threads.exit_where(work.first_row >= work.end_row)
            return work, p.row_tiles(cfg.tile_m) * self._columns
        tiles = TileScheduler(
            p, args, args.shared + self._table_end, cfg.tile_m, self._columns, cfg.raster_group
        )
        if p.experts is not None:
            threads.exit_where(index >= tiles.count)
        return tiles.work(index), tiles.count

    def _first_tile(self, work: WorkTile, member: Int) -> Value:
        """At the weight's edge a warp steps back, repeating some outputs instead of masking."""
        cfg = self.config
        return minimum(
            (work.column * cfg.warps_n + member) * cfg.warp_tiles,
            self.problem.tiles - cfg.warp_tiles,
        )

    def _swizzle(self, token: Value, piece: Int) -> Value:
        """Where 16 bytes of `x` go, so that those of eight tokens lie in different banks."""
        twist = token % 8 if self._x_pitch >= 128 else token // 2 % 4
        return token * self._x_pitch + (twist ^ piece) * 16

    def _x_copier(self, args: Arguments, work: WorkTile, member: Value) -> Copier:
        p, cfg = self.problem, self.config
        pieces, pitch = min(8, self._x_pitch // 16), p.x_width * p.x_itemsize
        thread = member * 32 + threads.lane_index()
        token, piece, rows_at_once = thread // pieces, thread % pieces, 32 * cfg.warps_n // pieces
        source = advance(args.pointer("x"), work.first_row + token, pitch) + piece * 16
        # Rows that do not exist stay as they are: a token's garbage reaches no other token.
        rows = minimum(work.end_row - work.first_row, cfg.tile_m)
        firsts = range(0, min(cfg.tile_m, p.tokens), rows_at_once)
        period = 8 if 8 % rows_at_once == 0 or rows_at_once % 8 == 0 else cfg.tile_m
        places = {i % period: self._swizzle(token + i % period, piece) for i in firsts}

        def copy(input: Value, stage: Value, guard: Value | None) -> None:
            start = advance(source, input, p.x_itemsize)
            for i, j in itertools.product(firsts, range(0, self._x_pitch, 128)):
                whole = self._whole_rows and i + rows_at_once <= cfg.tile_m
                inside = (
                    input * p.x_itemsize + piece * 16 < pitch - j if p.x_width % BLOCK else None
                )
                memory.copy_async(
                    stage + places[i % period] + ((i - i % period) * self._x_pitch + j),
                    start + i * pitch + j,
                    where=both(None if whole else token < rows - i, guard),
                    zero_unless=inside,
                )

        return copy

    def _weight_copier(
        self,
        args: Arguments,
        work: WorkTile,
        stream: Stream,
        weight: int,
        tile: Value,
        offset: Value,
    ) -> Copier:
        p, lane = self.problem, threads.lane_index()
        pitch = ceil_div(p.weight_shape[1], TILE) * stream.tile_bytes
        pieces = self._stage_layout.shape[1] // TILE * stream.tile_bytes // 16
        matrix = advance(
            args.pointer(f"{stream.leaf}{weight}"), work.expert * stream.total_rows, pitch
        )
        # A warp copies several short rows at once, and a long row in several turns.
        rows_at_once = min(max(1, 32 // pieces), stream.rows)
        row, piece = (lane // pieces, lane % pieces) if rows_at_once > 1 else (0, lane)
        if p.transposed:  # the warp keeps its rows, and steps along them
            first = advance(matrix, stream.row_of(tile * TILE), pitch)
        else:
            first = advance(matrix, tile, stream.tile_bytes)
        source = advance(first, row, pitch) + piece * 16
        ragged = p.transposed and pitch % (16 * pieces)
        place = offset + stream.offset + row * stream.pitch + piece * 16

        def copy(input: Value, stage: Value, guard: Value | None) -> None:
            along = input // TILE * stream.tile_bytes
            start = source + along if p.transposed else advance(source, stream.row_of(input), pitch)
            target = stage + place
            for i, j in itertools.product(
                range(0, stream.rows, rows_at_once), range(0, pieces, 32)
            ):
                lanes = min(rows_at_once, stream.rows - i) * min(32, pieces - j)
                memory.copy_async(
                    target + (i * stream.pitch + 16 * j),
                    start + (i * pitch + 16 * j),
                    where=both(lane < lanes if lanes < 32 else None, guard),
                    zero_unless=along + piece * 16 < pitch - 16 * j if ragged else None,
                )

        return copy

    def _x_scales(
        self, args: Arguments, work: WorkTile, input: Value, run: int, group: int
    ) -> list[Value] | None:
        """Those of the thread's two tokens, for a run of 128 inputs from the step's first."""
        p = self.problem
        if not (p.eight_bit and p.input_group_size):
            return None
        row = work.first_row + threads.lane_index() % 4 * 2 + 8 * group
        pitch = 4 * round_up(p.tokens, 4)
        start = advance(args.pointer("token_scales"), input // p.input_group_size + run, pitch)
        inside = [row + i < work.end_row for i in range(2)]
        return [memory.load(advance(start, row + i, 4), where=inside[i])[0] for i in range(2)]

    def _step(
        self,
        x: Callable[[Value, Value], Value],
        weights: Value,
        places: FragmentOffsets,
        late: _LateMmas,
        acc: Accumulators,
        refill: Callable[[], None],
        x_scales: Callable[[int, int], list[Value] | None],
    ) -> None:
        """Multiplies one stage, and refills the spare one where that holds up the MMAs least.

        `x` gives the address of a token's piece of 16 bytes.
        """
        p, cfg, lane = self.problem, self.config, threads.lane_index()
        loaders = [places.loader(weights + i * self._stage_layout.nbytes) for i in range(p.weights)]
        keys = list(itertools.product(range(cfg.warp_tiles), range(p.weights)))

        groups, pieces = cfg.tile_m // 8, p.x_bytes_per_mma // 16
        # A load brings four pieces of 16 bytes. For a dense MMA that is enough for two: of
        # neighbouring token groups if they come in pairs, or else of neighbouring inputs.
        across, along = (1, 1) if p.sparse else (1, 2) if groups % 2 else (2, 1)

        @functools.cache
        def loaded(group: int, mma: int) -> list[Value]:
            token, piece = lane % 8, lane // 8
            if across == 2:
                token, piece = lane // 16 * 8 + lane % 8, lane // 8 % 2
            start = x(token, piece + mma * pieces)
            return memory.load_matrices(start + 8 * group * self._x_pitch, 4)

        def right(group: int, mma: int) -> list[Value]:
            first = (group % across + mma % along) * pieces
            return loaded(group - group % across, mma - mma % along)[first : first + pieces]

        # The inner loop's operands stay in registers, so it takes the side that has fewer.
        order = list(itertools.product(keys, range(groups)))
        if groups * pieces > 4 * len(keys):
            order.sort(key=lambda item: item[1])
        if cfg.late:
            right(0, 0)
            for tile, i in keys:
                loaders[i].operand(tile, 0)
            late.run(acc)
        refill_first = cfg.late or not cfg.is_tiled
        if refill_first:
            refill()
        count = cfg.k_blocks * p.mmas_per_k_block
        for mma, ((tile, i), group) in itertools.product(range(count), order):
            loader = loaders[i]
            operands = loader.operand(tile, mma), right(group, mma), loader.sparsity(tile, mma)
            if mma == count - 1 and group in late.groups:
                late.hold((tile, i), group, *operands)
            else:
                scales = loader.scales(tile, mma), x_scales(mma * p.x_bytes_per_mma // 128, group)
                _accumulate(p, acc[tile][group][i], *operands, *scales)
        if not refill_first:
            refill()

    def _prepare_epilogue(
        self, args: Arguments, work: WorkTile, rank: Value, k_slice: Value, member: Value
    ) -> Callable[[Accumulators], None]:
        p, cfg = self.problem, self.config
        fragments = list(itertools.product(range(cfg.warp_tiles), range(cfg.tile_m // 8)))
        if self._split is None:
            first = self._first_tile(work, member)
            epilogues = [Epilogue(p, args, work, first + tile) for tile in range(cfg.warp_tiles)]
            scales = TokenScales(p, args, work, cfg.tile_m)

            def store(acc: Accumulators) -> None:
                for tile, group in fragments:
                    epilogue = epilogues[tile]
                    epilogue.store(epilogue.finish(acc[tile][group], scales.of(group)), group)

            return store

        def locate(tile: Value) -> Value:
            return self._first_tile(work, tile // cfg.warp_tiles) + tile % cfg.warp_tiles

        reduction = Reduction(self._split, args, work, args.shared, rank, locate)

        def reduce(acc: Accumulators) -> None:
            threads.sync_cta()  # the accumulators take the place of other slices' stages
            for tile, group in fragments:
                reduction.deposit(k_slice, member * cfg.warp_tiles + tile, group, acc[tile][group])
            reduction.finish(threads.sync_cta)

        return reduce
