"""Checking a kernel once against its reference, on a GPU that it has never run on."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

import jax

from viva_jax import cache
from viva_jax.kernels.checks.trial import Trial, failure, first_line
from viva_jax.kernels.device import Gpu
from viva_jax.kernels.gemm.launch import Config, launch_gemm
from viva_jax.kernels.gemm.problem import GemmProblem
from viva_jax.kernels.gemm.sm90_mainloop import Sm90Config
from viva_jax.weights.recipe import WHOLE_CHANNEL, Recipe

_outcomes: dict[object, str | None] = {}


def why_untrusted(problem: GemmProblem, config: Config, gpu: Gpu) -> str | None:
    """How this variant of a kernel fails on the default device, if it does.

    The variant runs on a small problem of the same kind, once for each model of GPU.
    """
    if gpu.is_proven:
        return None
    small = _shrunk(problem, config)
    if isinstance(config, Sm90Config):
        config = dataclasses.replace(config, max_ctas=2, halved=min(1, config.halved))
    trial = _trial_for(small)

    def check() -> str | None:
        return failure(trial, functools.partial(launch_gemm, trial.problem, config, gpu))

    return checked_once((small, config, gpu), check)


def checked_once(variant: object, check: Callable[[], str | None]) -> str | None:
    """What `check` finds wrong. It runs once for each version of JAX and of the kernels."""
    key = variant, jax.__version__, _source_digest()
    if key not in _outcomes:
        saved = cache.recall("verdicts", key)
        if not isinstance(saved, dict) or "failure" not in saved:
            saved = {"failure": run_check(check)}
            if "RESOURCE_EXHAUSTED" not in str(saved["failure"]):  # that says nothing of the kernel
                with contextlib.suppress(OSError):  # then each process checks for itself
                    cache.remember("verdicts", key, saved)
        _outcomes[key] = saved["failure"]
    return _outcomes[key]


def run_check(check: Callable[[], str | None]) -> str | None:
    """What `check` returns or raises, on the default device."""
    device = jax.config.jax_default_device

    def run() -> str | None:
        with jax.default_device(device):
            return check()

    # The caller is being traced, perhaps under a mesh. Another thread is free of all that.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        done = pool.submit(run)
    return done.result() if (raised := done.exception()) is None else first_line(raised)


def _shrunk(p: GemmProblem, config: Config) -> GemmProblem:
    """The same kind of problem, with a few tiles each way and steps to fill the pipeline."""
    enough = max(4096, 4 * (p.group_size or 0))
    widest = enough if p.transposed else 512  # groups then lie along the outputs
    inputs = p.inputs if p.inputs <= enough else enough + p.inputs % 256
    promoting = p.promotes and not dataclasses.replace(p, inputs=inputs).promotes
    tokens = 2 * config.tile_m + 3 if p.tokens > config.tile_m else config.tile_m - 3
    return dataclasses.replace(
        p,
        tokens=p.tokens if p.resident_x else tokens,
        inputs=p.inputs if promoting else inputs,
        outputs=min(p.outputs, (128 if promoting else widest) + p.outputs % 64),
        experts=p.experts and min(p.experts, 3),
    )


def _trial_for(p: GemmProblem) -> Trial:
    recipe, weight_dtype = Recipe(), None
    if (e := p.encoding) is not None:
        group_size = (e.group_size or WHOLE_CHANNEL) if e.format else None
        recipe = Recipe(
            e.format,
            group_size,
            not p.zero_points,
            e.sparsity,
            e.input_format,
            input_group_size=e.input_group_size,
        )
        weight_dtype = e.dtype
    return Trial(
        recipe,
        p.tokens,
        p.inputs,
        p.outputs,
        p.dtype,
        weight_dtype,
        p.weights,
        p.experts,
        p.bias_dtype,
        p.activation,
        p.out_dtype,
        scale_dtype=p.scale_dtype,
        transposed=p.transposed,
        widened=p.widened,
        norm_dtype=p.norm_dtype,
        residual_dtype=p.residual_dtype,
        rounds_x=p.rounds_x,
    )


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
