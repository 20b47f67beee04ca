"""The kernel built on Hopper's `wgmma` and TMA: warp-specialized and persistent.

A producer thread keeps a pipeline of stages full. Each consumer warpgroup owns *subtiles* of 64
outputs, and dequantizes its weights in registers; other weights go to the tensor cores straight
from shared memory. A CTA stays on its SM and takes tile after tile, so the pipeline never drains,
unless tiles are too few to fill the GPU: then the CTAs of a cluster split the inputs (split-K).
"""

import itertools
from collections.abc import Callable

from viva_jax.kernels.gemm import dequantize, scheduler
from viva_jax.kernels.gemm.epilogue import Epilogue, Fragment, TokenScales
from viva_jax.kernels.gemm.problem import GemmProblem, ceil_div
from viva_jax.kernels.gemm.scheduler import TileScheduler, WorkTile
from viva_jax.kernels.gemm.sm90_mainloop import (
    WGMMA_M,
    Accumulators,
    MainLoop,
    Pipeline,
    Sm90Config,
    Stage,
)
from viva_jax.kernels.gemm.sm90_promotion import PromotingLoop
from viva_jax.kernels.gemm.sm90_store import TmaStore, chunk_rows
from viva_jax.kernels.gemm.split_k import Reduction, SplitK
from viva_jax.kernels.gemm.transposed_fragments import offsets_for
from viva_jax.kernels.ptx import memory, threads
from viva_jax.kernels.ptx.launch import Arguments, Launch
from viva_jax.kernels.ptx.program import Int, Value, loop, select, variable, when
from viva_jax.weights.layout import TILE


class Sm90Gemm:
    """One GEMM problem at one config."""

    def __init__(self, problem: GemmProblem, config: Sm90Config) -> None:
        self.problem, self.config = p, cfg = problem, config
        self._cluster = cfg.multicast * cfg.split_k
        self._columns = ceil_div(p.outputs, cfg.tile_n * cfg.multicast)
        self._turns = ceil_div(p.k_blocks, cfg.k_blocks * cfg.unroll)
        self._narrow = cfg.short_tile_m(p)
        self._stage = Stage(p, cfg)
        self._split, self._chunk = None, chunk_rows(p, cfg.tile_m)
        self._buffers = cfg.stages * self._stage.nbytes
        if cfg.split_k > 1:
            self._split = SplitK(
                p, cfg.tile_n // TILE, cfg.tile_m // 8, 1, cfg.split_k, 4 * cfg.consumers
            )
            self._buffers, self._chunk = max(self._buffers, self._split.nbytes), 0
        self._table = self._buffers + cfg.consumers * 2 * self._chunk * 128
        self._schedule = self._table + dequantize.table_bytes(p)
        self._barriers = self._schedule + scheduler.table_bytes(p)

    @property
    def is_valid(self) -> bool:
        p, cfg = self.problem, self.config
        return (
            self._stage.weight.fits_groups
            and cfg.k_blocks * p.x_itemsize % 2 == 0
            and cfg.k_blocks * p.mmas_per_k_block % cfg.commit_groups == 0
            # With one k-block, running MMAs would still read the metadata that the next ones load.
            and not (p.sparse and cfg.k_blocks == 1 and cfg.commit_groups > 1)
            # With 8 tokens ptxas 13.0 reads the accumulators before it waits for them.
            and cfg.tile_m % 16 == 0
            # ptxas fits each instruction into the registers that a thread starts with.
            and cfg.tile_m // 2 + 32 <= 512 // (cfg.consumers + 1) // 8 * 8
            and 1 in (cfg.multicast, cfg.split_k)
            and cfg.tile_n <= 256
            and self._stage.x_scales_box[1] * bool(self._stage.x_scales_bytes) <= 256
            and (
                not cfg.halved or (cfg.tile_m % 64 == 0 and cfg.split_k == 1 and p.experts is None)
            )
            and cfg.k_blocks <= 4
            and cfg.stages >= 2
            and (not cfg.lookahead or (p.promotes and p.eight_bit))
        )

    @property
    def launch(self) -> Launch:
        p, cfg = self.problem, self.config
        clusters = p.row_tiles(cfg.tile_m) * self._columns
        if cfg.split_k == 1:
            clusters = min(clusters, cfg.max_ctas // cfg.multicast)
        shared = self._barriers + 16 * cfg.stages
        return Launch(clusters * self._cluster, cfg.consumers + 1, shared, self._cluster)

    def __call__(self, args: Arguments) -> None:
        p, cfg = self.problem, self.config
        barriers = args.shared + self._barriers
        is_producer = threads.warp_index() >= 4 * cfg.consumers
        Pipeline.initialize(barriers, cfg.stages, 4 * cfg.consumers * cfg.multicast)
        table = args.shared + self._schedule
        tiles = TileScheduler(
            p, args, table, cfg.tile_m, self._columns, cfg.raster_group, cfg.halved
        )
        threads.sync_cta()
        if cfg.multicast > 1:
            threads.arrive_cluster(release=False)
            threads.wait_cluster()
        pipeline = Pipeline(args.shared, self._stage.nbytes, cfg.stages, barriers)
        few, many = cfg.registers
        with when(is_producer):
            if few:
                threads.set_register_limit(few, increase=False)
            with when(threads.warp_index().equals(4 * cfg.consumers)):
                self._produce(args, tiles, pipeline)
            threads.exit_where()
        if few:
            threads.set_register_limit(many, increase=True)
        self._consume(args, tiles, pipeline)

    def _for_each_tile(
        self, tiles: TileScheduler, body: Callable[[WorkTile, Value, Int, Int], None]
    ) -> None:
        """Calls `body(work, first output, first step, last step + 1)` for the CTA's tiles."""
        cfg, cta = self.config, threads.cta_index()
        rank, clusters = cta % self._cluster, self.launch.ctas // self._cluster
        with loop(cta // self._cluster, tiles.count, clusters) as index:
            work = tiles.work(index)
            column = work.column * cfg.multicast + rank if cfg.multicast > 1 else work.column
            bounds: list[Int] = [0, self._turns * cfg.unroll]
            if cfg.split_k > 1:
                bounds = [(rank + i) * self._turns // cfg.split_k * cfg.unroll for i in range(2)]
            stop = bounds[1] if work.live is None else select(work.live, bounds[1], 0)
            body(work, column * cfg.tile_n, bounds[0], stop)

    def _by_width(self, work: WorkTile, body: Callable[[int], None]) -> None:
        """Calls `body` with the number of rows that the tile's copies and MMAs take."""
        if not self._narrow:
            return body(self.config.tile_m)
        is_short = work.end_row - work.first_row <= self._narrow
        with when(is_short):
            body(self._narrow)
        with when(~is_short):
            body(self.config.tile_m)

    def _load_weight(
        self, args: Arguments, index: int, stage: Value, corner: tuple[Int, ...], full: Value
    ) -> None:
        """Starts the loads of one weight's part, from this expert, input and output on."""
        layout, (*stack, input, output) = self._stage.weight, corner
        if self.problem.transposed:
            input, output = output, input
        # All who need a part of the weight then read it at about the same time.
        read_once, width = self.config.raster_group == 1, layout.shape[1]
        for stream in layout.streams.values():
            box: tuple[int, ...] = (width,)
            columns: list[tuple[Int, ...]] = [(output,)]
            if stream.leaf in ("codes", "metadata"):
                box, columns = (width // TILE, stream.tile_bytes // 4), [(output // TILE, 0)]
            elif stream.leaf == "plain":
                box, columns = (64,), [(output + first,) for first in range(0, width, 64)]
            box = (*[1] * len(stack), stream.rows, *box)
            source = args.tensor_map(f"{stream.leaf}{index}", box, swizzled=stream.leaf == "plain")
            for i, column in enumerate(columns):
                place = stage + (self._stage.weights[index] + stream.offset + i * stream.rows * 128)
                start = (*stack, stream.row_of(input), *column)
                memory.tma_load(place, source, start, full, evict_first=read_once)

    def _produce(self, args: Arguments, tiles: TileScheduler, pipeline: Pipeline) -> None:
        p, cfg, s, leader = self.problem, self.config, self._stage, threads.elect()

        def copy_step(work: WorkTile, output: Value, input: Value, rows: int) -> None:
            stage, full, x_bytes = pipeline.stage, pipeline.full, s.x_bytes // cfg.tile_m * rows
            weight_bytes = p.weights * s.weight.copied_bytes
            threads.arrive_expecting(full, x_bytes + weight_bytes + s.x_scales_bytes)
            stack = () if p.experts is None else (work.expert,)
            for i in range(p.weights):
                self._load_weight(args, i, stage, (*stack, input, output), full)
            own_rows = rows // cfg.multicast
            source = args.tensor_map("x", (own_rows, 128 // p.x_itemsize), swizzled=True)
            share = threads.cta_index() % cfg.multicast * own_rows
            for part in range(s.x_bytes // (128 * cfg.tile_m)):
                corner = (work.first_row + share, input + part * 128 // p.x_itemsize)
                place = stage + (share + part * cfg.tile_m) * 128
                memory.tma_load(place, source, corner, full, cfg.multicast)
            if s.x_scales_bytes:
                source = args.tensor_map("token_scales", s.x_scales_box)
                memory.tma_load(
                    stage + s.x_scales, source, (input // 128, work.first_row & -4), full
                )

        def copy_tile(work: WorkTile, output: Value, start: Int, stop: Int) -> None:
            def copy_steps(rows: int) -> None:
                with loop(start, stop) as step:
                    threads.wait_barrier(pipeline.empty, pipeline.parity ^ 1)
                    with when(leader):
                        copy_step(work, output, step * cfg.tile_k, rows)
                    pipeline.step()

            self._by_width(work, copy_steps)

        self._for_each_tile(tiles, copy_tile)
        if cfg.multicast > 1:  # stay until the other CTA's last arrivals have landed here
            with loop(0, cfg.stages):
                threads.wait_barrier(pipeline.empty, pipeline.parity ^ 1)
                pipeline.step()

    def _consume(self, args: Arguments, tiles: TileScheduler, pipeline: Pipeline) -> None:
        p, cfg, warp = self.problem, self.config, threads.warp_index()
        first_subtile = warp // 4 * cfg.subtiles
        own_tiles = [(first_subtile + subtile) * 4 + warp % 4 for subtile in range(cfg.subtiles)]
        table = args.shared + self._table if p.uses_table else None
        groups = range(cfg.tile_m // 8)
        always = self._narrow if cfg.halved else cfg.tile_m  # rows that are the tile's own to store

        def sync_consumers() -> None:
            threads.sync_threads(1, 128 * cfg.consumers)

        if table is not None:
            dequantize.fill_table(p, table, 128 * cfg.consumers)
            sync_consumers()
        offsets = offsets_for(self._stage.weight, own_tiles[0], table)
        kind = PromotingLoop if p.promotes else MainLoop
        main_loop = kind(p, cfg, pipeline, offsets, first_subtile)
        buffers = args.shared + self._buffers + warp // 4 * (2 * self._chunk * 128)
        chunks = TmaStore(p, args, buffers, self._chunk, warp // 4 + 2)

        def fragments(acc: Accumulators, subtile: int, group: int) -> list[Fragment]:
            return [weight[4 * group : 4 * group + 4] for weight in acc[subtile]]

        def multiply(work: WorkTile, start: Int, stop: Int) -> Accumulators:
            acc = [
                [[variable(0) for _ in range(cfg.tile_m // 2)] for _ in range(p.weights)]
                for _ in own_tiles
            ]

            def run(rows: int) -> None:
                used = [[weight[: rows // 2] for weight in subtile] for subtile in acc]
                main_loop.run(work, start, stop, used)

            self._by_width(work, run)
            return acc

        def whole_tile(work: WorkTile, output: Value, start: Int, stop: Int) -> None:
            epilogues = [Epilogue(p, args, work, output // TILE + tile) for tile in own_tiles]
            scales = TokenScales(p, args, work, cfg.tile_m)
            acc = multiply(work, start, stop)
            for subtile, epilogue in enumerate(epilogues):

                def results(group: int, subtile: int = subtile) -> list[Value]:
                    return epilogues[subtile].finish(
                        fragments(acc, subtile, group), scales.of(group)
                    )

                if self._chunk:
                    first = output + (first_subtile + subtile) * WGMMA_M
                    chunks.store(work, first, range(0, always, self._chunk), results)
                    with when(work.end_row - work.first_row > always if cfg.halved else None):
                        chunks.store(work, first, range(always, cfg.tile_m, self._chunk), results)
                else:
                    for group in groups:
                        epilogue.store(results(group), group)

        def part_of_tile(work: WorkTile, output: Value, start: Int, stop: Int) -> None:
            assert self._split is not None
            rank, first = threads.cta_index() % cfg.split_k, output // TILE
            reduction = Reduction(self._split, args, work, args.shared, rank, first.__add__)
            acc = multiply(work, start, stop)
            sync_consumers()  # the accumulators take the place of the stages
            for (subtile, tile), group in itertools.product(enumerate(own_tiles), groups):
                reduction.deposit(0, tile, group, fragments(acc, subtile, group))
            reduction.finish(sync_consumers)

        self._for_each_tile(tiles, whole_tile if self._split is None else part_of_tile)
        if self._chunk:
            chunks.drain()
