"""The main loop on Hopper for sums that are promoted: short runs of MMAs, added up in float32."""

import functools
import itertools
from typing import NamedTuple

from viva_jax.kernels.gemm.fragments import FragmentLoader
from viva_jax.kernels.gemm.problem import ceil_div
from viva_jax.kernels.gemm.scheduler import WorkTile
from viva_jax.kernels.gemm.sm90_mainloop import Accumulators, MainLoop
from viva_jax.kernels.ptx import memory, mma, threads
from viva_jax.kernels.ptx.program import Int, Value, loop, variable, when


class _Fetched(NamedTuple):
    """A full stage, its barrier for empty, and its loaders with their registers."""

    stage: Value
    empty: Value
    loaders: list[FragmentLoader]
    words: list[Value]

    def set(self, other: "_Fetched") -> None:
        """Carries the other stage into the loop's next turn."""
        old, new = ([f.stage, f.empty, *f.words] for f in (self, other))
        for register, value in zip(old, new, strict=True):
            register.set(value)


class PromotingLoop(MainLoop):
    """One subtile of one weight at a time, so that all share a set of partial accumulators.

    While one consumer promotes, the tensor cores run another's MMAs. A tile too tall for the
    partial accumulators goes in two parts, which share the dequantized operands.
    """

    def run(self, work: WorkTile, start: Int, stop: Int, acc: Accumulators) -> None:
        p, cfg, pipeline = self._problem, self._config, self._pipeline
        partial = [variable(0) for _ in acc[0][0][: cfg.promoted_m // 2]]
        groups, parts = range(len(partial) // 4), range(0, 2 * len(acc[0][0]), 2 * len(partial))
        runs = self._runs(max(cfg.commit_groups, ceil_div(cfg.tile_k, p.promotion_k)))
        jobs = list(itertools.product(runs, self._keys, parts))
        # The scales of `x` are loaded while the MMAs run, if registers can hold them that long.
        early = len(partial) * (len(self._keys) * len(parts) + 1.5) + 32 <= cfg.registers[1]
        late = self._stage.x_scales_bytes > 0 and not early
        ahead = self._fetch(variable(start) < stop) if cfg.lookahead else None

        def release() -> None:
            self._release(pipeline.empty if ahead is None else ahead.empty)

        with loop(start, stop) as step:
            if ahead is None:
                threads.wait_barrier(pipeline.full, pipeline.parity)
                stage = pipeline.stage
                loaders = self._loaders(stage)
            else:
                stage, loaders = ahead.stage, ahead.loaders
                pipeline.step()
            for number, (mmas, (subtile, i), first) in enumerate(jobs, start=1):
                targets = {(subtile, i): partial}
                self._issue(stage, loaders, mmas, targets, fresh=True, first_token=first)
                scales = loaders[i].scales(4 * subtile, mmas[0])
                if ahead is not None and number == len(jobs) - len(parts) + 1:
                    following = self._fetch(step + 1 < stop)
                load = functools.cache(functools.partial(self._x_scales, work, stage, mmas[0]))
                for group in groups if early else groups[:4]:
                    load(first + 8 * group)
                mma.wait_mmas(0)
                if number == len(jobs) and not late:
                    release()
                totals = acc[subtile][i][first // 2 :]
                for group in groups:
                    own = slice(4 * group, 4 * group + 4)
                    mma.promote(p.kind, totals[own], partial[own], scales, load(first + 8 * group))
            if late:
                release()
            if ahead is None:
                pipeline.step()
            else:
                ahead.set(following)

    def _fetch(self, exists: Value) -> _Fetched:
        """Begins to read the pipeline's stage. Past the tile's last, it reads what nothing uses.

        While MMAs run, a barrier or a load from shared memory takes 60 to 100 cycles to answer.
        """
        pipeline = self._pipeline
        with when(exists):
            threads.wait_barrier(pipeline.full, pipeline.parity)
        stage, empty = pipeline.stage, pipeline.empty
        loaders = self._loaders(stage)
        words = [word for subtile, i in self._keys for word in loaders[i].preload(4 * subtile)]
        return _Fetched(stage, empty, loaders, words)

    def _x_scales(self, work: WorkTile, stage: Value, index: int, first: int) -> list[Value] | None:
        """Those of the thread's two tokens among the eight from `first`, for this MMA's inputs."""
        p, (rows, tokens) = self._problem, self._stage.x_scales_box
        if not rows:
            return None
        token = index * p.x_bytes_per_mma // 128 * tokens + first
        start = stage + self._own_tokens
        if p.experts is None:
            return memory.load(start + (self._stage.x_scales + 4 * token), 8)
        start += work.first_row % 4 * 4
        return [memory.load(start + (self._stage.x_scales + 4 * (token + i)))[0] for i in range(2)]
