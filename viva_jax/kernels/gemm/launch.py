"""Launching the kernel for a GEMM problem, at a given config."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from viva_jax.kernels import prefetch
from viva_jax.kernels.device import Gpu
from viva_jax.kernels.gemm.problem import GemmProblem, Operands
from viva_jax.kernels.gemm.sm80 import Sm80Config, Sm80Gemm
from viva_jax.kernels.gemm.sm90 import Sm90Gemm
from viva_jax.kernels.gemm.sm90_mainloop import Sm90Config
from viva_jax.kernels.ptx import launch
from viva_jax.kernels.quantize_tokens import quantize_x
from viva_jax.weights.weight import CompressedWeight

Config = Sm80Config | Sm90Config

_LEAVES = ("codes", "metadata", "scales", "zeros", "channel_scales")


def config_from(fields: Mapping[str, int]) -> Config:
    """The inverse of `dataclasses.asdict`."""
    return Sm90Config(**fields) if "consumers" in fields else Sm80Config(**fields)


def kernel_for(problem: GemmProblem, config: Config) -> Sm80Gemm | Sm90Gemm:
    if isinstance(config, Sm80Config):
        return Sm80Gemm(problem, config)
    return Sm90Gemm(problem, config)


def launch_gemm(problem: GemmProblem, config: Config, gpu: Gpu, operands: Operands) -> jax.Array:
    """Launches the kernel on operands that `problem` describes, after quantizing `x` if need be."""
    p, (x, weights, (bias, *_), group_sizes, norm, residual, following) = problem, operands
    arrays = {
        "bias": None if bias is None else bias.astype(p.bias_dtype),
        "group_sizes": group_sizes,
        "norm": norm,
        "residual": residual,
    }
    for i, weight in enumerate(weights):
        if isinstance(weight, CompressedWeight):
            arrays |= {f"{leaf}{i}": getattr(weight, f"_{leaf}") for leaf in _LEAVES}
        else:
            arrays[f"plain{i}"] = weight
    if following and gpu.hopper and isinstance(config, Sm80Config):
        spans = prefetch.spans_of(following, p.experts, p.row_tiles(config.tile_m))
        p = dataclasses.replace(p, prefetch=spans)
        arrays |= prefetch.arrays_of(following)
    if p.x_width != p.inputs:
        x = jnp.pad(x, ((0, 0), (0, p.x_width - p.inputs)))
    if p.input_format is None or p.rounds_x:
        return launch_on_arrays(p, config, gpu, {"x": x, **arrays})
    return launch_on_arrays(p, config, gpu, {**quantize_x(p, gpu.capability, x), **arrays})


def launch_on_arrays(
    problem: GemmProblem, config: Config, gpu: Gpu, arrays: Mapping[str, jax.Array | None]
) -> jax.Array:
    """Launches the kernel on arrays that are just as it reads them, by name."""
    kernel = kernel_for(problem, config)
    assert kernel.is_valid and kernel.launch.shared_bytes <= gpu.shared_bytes, (problem, config)
    (y,) = launch.run(
        kernel,
        {name: array for name, array in arrays.items() if array is not None},
        {"y": jax.ShapeDtypeStruct((problem.tokens, problem.outputs), problem.out_dtype)},
        kernel.launch,
        capability=gpu.capability,
        name="viva_jax_sm80" if isinstance(kernel, Sm80Gemm) else "viva_jax_sm90",
    )
    return y
