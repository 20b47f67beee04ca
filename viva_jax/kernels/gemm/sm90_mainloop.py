"""A consumer's main loop on Hopper, the pipeline that feeds it, and the config that shapes both."""

import dataclasses
import itertools

from viva_jax.kernels.gemm.fragments import FragmentLoader, FragmentOffsets
from viva_jax.kernels.gemm.problem import GemmProblem, round_up
from viva_jax.kernels.gemm.scheduler import WorkTile
from viva_jax.kernels.gemm.smem import StageLayout
from viva_jax.kernels.ptx import mma, threads
from viva_jax.kernels.ptx.program import Int, Value, loop, select, until, variable, when
from viva_jax.weights.layout import BLOCK, TILE

Accumulators = list[list[list[Value]]]  # by subtile, weight and register
WGMMA_M = 64

# Registers for a producer and for a consumer thread, by the number of consumer warpgroups.
REGISTERS = {1: (0, 255), 2: (40, 232), 3: (32, 160), 4: (32, 112)}


@dataclasses.dataclass(frozen=True)
class Sm90Config:
    """The shape of the kernel.

    Attributes:
        tile_m: Tokens of a CTA; a multiple of 16, up to 256.
        tile_n: Outputs of a CTA; a multiple of 64 for each consumer.
        tile_k: Inputs in a stage; a multiple of 64.
        consumers: Warpgroups that multiply.
        stages: In the pipeline.
        commit_groups: That a stage's MMAs are issued in. With two or more, one is dequantized
            while the one before it runs.
        multicast: CTAs in a cluster that share each load of `x`.
        split_k: CTAs in a cluster that split the inputs.
        raster_group: See `TileScheduler`.
        max_ctas: The most that are launched, unless they split the inputs.
        unroll: Stages in a turn of the main loop. With two, lone commit groups use different
            registers in turns, and so one need not end before the next begins.
        halved: Tiles of the last wave that are cut in two, to give idle SMs a share of them.
        lookahead: With 1, a loop that promotes begins to read each stage during the one before.
    """

    tile_m: int
    tile_n: int
    tile_k: int
    consumers: int
    stages: int
    commit_groups: int = 1
    multicast: int = 1
    split_k: int = 1
    raster_group: int = 8
    max_ctas: int = 132
    unroll: int = 1
    halved: int = 0
    lookahead: int = 0

    @property
    def subtiles(self) -> int:
        """Of 64 outputs, for a consumer."""
        return self.tile_n // (WGMMA_M * self.consumers)

    @property
    def k_blocks(self) -> int:
        return self.tile_k // BLOCK

    @property
    def registers(self) -> tuple[int, int]:
        """Those of a producer and of a consumer thread."""
        return (24, 240) if self.lookahead and self.consumers == 2 else REGISTERS[self.consumers]

    @property
    def promoted_m(self) -> int:
        """The tokens that are promoted at once. More would not fit beside the accumulators."""
        return self.tile_m if self.tile_m <= 192 else self.tile_m // 2

    @property
    def name(self) -> str:
        return "wgmma"

    def short_tile_m(self, problem: GemmProblem) -> int:
        """The rows of a second, narrower main loop, or 0 if there is none.

        It saves time on a halved tile, and on an expert's last, which is often mostly empty.
        """
        needed = self.halved or (problem.experts is not None and self.tile_m >= 96)
        return self.tile_m // 32 * 16 if needed else 0

    def overlaps(self, problem: GemmProblem) -> bool:
        """Whether a commit group can begin while another runs, and still reads its registers."""
        if problem.promotes:  # the warpgroups take turns instead
            return False
        in_place = problem.element is None and not problem.pruned
        return self.commit_groups * self.unroll > 1 or in_place


class Stage:
    """What lies where in a stage: `x`, then each weight, then any scales of groups of `x`."""

    def __init__(self, problem: GemmProblem, config: Sm90Config) -> None:
        p, cfg = problem, config
        self.weight = StageLayout(p, cfg.tile_n // TILE, cfg.k_blocks)
        self.x_bytes = cfg.tile_m * cfg.tile_k * p.x_itemsize
        self.weights = [self.x_bytes + i * self.weight.nbytes for i in range(p.weights)]
        self.x_scales = self.x_bytes + p.weights * self.weight.nbytes
        rows = cfg.tile_k // p.input_group_size if p.eight_bit and p.input_group_size else 0
        # A box starts at a multiple of 16 bytes, and an expert's rows need not.
        self.x_scales_box = rows, cfg.tile_m + 4 * (p.experts is not None)
        self.x_scales_bytes = 4 * rows * self.x_scales_box[1]
        self.nbytes = round_up(self.x_scales + self.x_scales_bytes, 1024)


class Pipeline:
    """A thread's position in the pipeline. Each stage has a barrier for full, and for empty."""

    def __init__(self, start: Value, stage_bytes: int, stages: int, barriers: Value) -> None:
        self._start, self._stage_bytes, self._stages = start, stage_bytes, stages
        self._barriers, self._index, self.parity = barriers, variable(0), variable(0)

    @staticmethod
    def initialize(barriers: Value, stages: int, readers: int) -> None:
        """Sets up the barriers, for so many reading warps. The CTA must then synchronize."""
        with when(threads.thread_index() < stages):
            own = barriers + threads.thread_index() * 16
            threads.init_barrier(own, 1)
            threads.init_barrier(own + 8, readers)
            threads.publish_barriers()

    @property
    def stage(self) -> Value:
        return self._start + self._index * self._stage_bytes

    @property
    def full(self) -> Value:
        return self._barriers + self._index * 16

    @property
    def empty(self) -> Value:
        return self.full + 8

    def step(self) -> None:
        wraps = self._index.equals(self._stages - 1)
        self._index.set(select(wraps, 0, self._index + 1))
        self.parity.set(self.parity ^ 1, where=wraps)


class MainLoop:
    """Multiplies stages as they fill, for the consumer whose subtiles begin at `first_subtile`."""

    def __init__(
        self,
        problem: GemmProblem,
        config: Sm90Config,
        pipeline: Pipeline,
        offsets: FragmentOffsets,
        first_subtile: Value,
    ) -> None:
        self._problem, self._config, self._stage = problem, config, Stage(problem, config)
        self._pipeline, self._offsets, self._first_subtile = pipeline, offsets, first_subtile
        self._arrives = threads.kept(threads.lane_index()) < config.multicast
        if self._stage.x_scales_bytes:
            self._own_tokens = threads.kept(threads.lane_index() % 4 * 8)
        self._keys = list(itertools.product(range(config.subtiles), range(problem.weights)))
        self._from_registers = problem.element is not None or (
            problem.pruned and problem.transposed
        )

    def run(self, work: WorkTile, start: Int, stop: Int, acc: Accumulators) -> None:
        p, cfg, pipeline = self._problem, self._config, self._pipeline
        overlap, previous = cfg.overlaps(p), variable(0)
        with loop(start, stop, cfg.unroll) as step:
            for turn in range(cfg.unroll):
                threads.wait_barrier(pipeline.full, pipeline.parity)
                stage = pipeline.stage
                loaders = self._loaders(stage)
                for number, mmas in enumerate(self._runs(cfg.commit_groups)):
                    self._issue(stage, loaders, mmas, {(s, i): acc[s][i] for s, i in self._keys})
                    mma.wait_mmas(int(overlap))
                    if overlap and number == 0:
                        self._release(previous, None if turn else step > start)
                if overlap:
                    previous.set(pipeline.empty)
                else:
                    self._release(pipeline.empty)
                pipeline.step()
        if overlap:
            # ptxas 13.0 may move a read of the accumulators above this wait, but not into a loop.
            with until(previous >= 0):
                mma.wait_mmas(0)
            self._release(previous, previous > 0)

    def _runs(self, count: int) -> list[range]:
        """A stage's MMAs for one subtile, in so many equal parts."""
        total = self._config.k_blocks * self._problem.mmas_per_k_block
        return [range(first, first + total // count) for first in range(0, total, total // count)]

    def _loaders(self, stage: Value) -> list[FragmentLoader]:
        p = self._problem
        loaders = [self._offsets.loader(stage + offset) for offset in self._stage.weights]
        # Short MMAs hide little of the wait for shared memory, and they leave registers to spare.
        if p.element and p.element.bits <= 4 and self._config.tile_m <= 64 and len(self._keys) <= 2:
            for subtile, i in self._keys:
                loaders[i].load_codes(4 * subtile)
        return loaders

    def _issue(
        self,
        stage: Value,
        loaders: list[FragmentLoader],
        mmas: range,
        targets: dict[tuple[int, int], list[Value]],
        fresh: bool = False,
        first_token: int = 0,
    ) -> None:
        """Starts a commit group. With `fresh`, its first MMA replaces what the target held."""
        p = self._problem
        operands = [
            (
                target,
                loaders[i].operand(4 * subtile, index)
                if self._from_registers
                else self._left(stage + self._stage.weights[i], subtile, index),
                self._rows(stage + 128 * first_token, self._config.tile_m, index),
                loaders[i].sparsity(4 * subtile, index),
            )
            for index in mmas
            for (subtile, i), target in targets.items()
        ]
        transpose = p.encoding is None and not p.transposed
        mma.begin_mmas()
        for i, operand in enumerate(operands):
            mma.warpgroup_mma(
                p.kind, *operand, transpose_a=transpose, accumulate=i > 0 or not fresh
            )
        mma.commit_mmas()

    def _release(self, barrier: Value, where: Value | None = None) -> None:
        """Tells the producer of each CTA that loaded the stage that this warp is done with it."""
        multicast = self._config.multicast
        rank = threads.lane_index() % multicast if multicast > 1 else None
        threads.arrive(barrier, self._arrives if where is None else self._arrives & where, rank)

    def _rows(self, start: Value, rows: int, index: int) -> Value:
        """Describes an operand that TMA loaded as boxes of so many rows by 128 bytes."""
        box, within = divmod(index * self._problem.x_bytes_per_mma, 128)
        offset = box * rows * 128 + within
        return mma.descriptor(sixteenths(start) + offset // 16, row_stride=1024, swizzled=True)

    def _left(self, weight: Value, own_subtile: int, index: int) -> Value:
        p, cfg, subtile = self._problem, self._config, self._first_subtile + own_subtile
        if p.encoding is None and p.transposed:
            return self._rows(weight + subtile * (WGMMA_M * 128), cfg.tile_n, index)
        if p.encoding is None:
            start = sixteenths(weight + subtile * (cfg.tile_k * 128))
            return mma.descriptor(start + index * 128, row_stride=1024, swizzled=True)
        codes = self._stage.weight.streams["codes"]
        k_block, within = divmod(index, p.mmas_per_k_block)
        start = sixteenths(weight + subtile * (4 * codes.tile_bytes))
        offset = k_block * codes.pitch + within * 256
        return mma.descriptor(
            start + offset // 16, row_stride=codes.tile_bytes // 2, swizzled=False
        )


def sixteenths(address: Value) -> Value:
    # In a cluster, the high bits of a shared address hold the CTA's rank.
    return (address & 0x3FFFF) >> 4
