"""Picking a config without running anything: one that `autotune` saved, or the cost model's."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from viva_jax import cache
from viva_jax.kernels.device import Gpu
from viva_jax.kernels.gemm.launch import Config
from viva_jax.kernels.gemm.problem import GemmProblem
from viva_jax.kernels.tuning import cost
from viva_jax.kernels.tuning.candidates import candidates, rows_per_expert


@functools.lru_cache(maxsize=1024)
def ranked(problem: GemmProblem, gpu: Gpu) -> list[Config]:
    """All candidates, those predicted to be fastest first."""
    return sorted(candidates(problem, gpu), key=lambda t: cost.microseconds(problem, t, gpu))


def with_best_mma(problem: GemmProblem, gpu: Gpu) -> GemmProblem:
    """Few tokens gain nothing from 8-bit MMAs, and an A100 takes too long to promote theirs."""
    widened = rows_per_expert(problem) <= 32 or (gpu.capability < 89 and problem.promotes)
    return dataclasses.replace(problem, widened=widened and problem.permutes_x)


def choose(problem: GemmProblem, gpu: Gpu) -> Config:
    order = ranked(_essentials(problem), gpu)
    return _saved(problem, gpu, order) or order[0]


def save(problem: GemmProblem, gpu: Gpu, config: Config) -> Path:
    """Makes `choose` return this config, in later processes too. Returns the file."""
    return cache.remember("configs", (_essentials(problem), gpu), dataclasses.asdict(config))


def _essentials(problem: GemmProblem) -> GemmProblem:
    """Without the ends, so that a bias changes neither the speed nor the order of the sum."""
    ends: Any = dict.fromkeys(("bias_dtype", "activation", "norm_dtype", "residual_dtype"))
    return dataclasses.replace(
        problem, **ends, rounds_x=False, out_dtype=problem.dtype, norm_eps=GemmProblem.norm_eps
    )


def _saved(problem: GemmProblem, gpu: Gpu, allowed: list[Config]) -> Config | None:
    """A damaged file, or one from a version with other candidates, counts as absent."""
    fields = cache.recall("configs", (_essentials(problem), gpu))
    return next((config for config in allowed if dataclasses.asdict(config) == fields), None)
