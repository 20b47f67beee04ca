"""The kernels' one entry point: whether they can run a matmul, and running it."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from viva_jax.formats.catalog import INPUT_GROUP_SIZE
from viva_jax.kernels.attention.decode import launch_decode
from viva_jax.kernels.attention.problem import (
    TILE,
    DecodeConfig,
    DecodeProblem,
    Extra,
    choose_config,
)
from viva_jax.kernels.checks.verification import checked_once, run_check, why_untrusted
from viva_jax.kernels.cpu import matmul as cpu_matmul
from viva_jax.kernels.cpu.library import Call, library, on_cpu
from viva_jax.kernels.device import Gpu, can_run, default_gpu, why_no_kernels
from viva_jax.kernels.gemm.launch import Config, kernel_for, launch_gemm, launch_on_arrays
from viva_jax.kernels.gemm.problem import GemmProblem, Operands, Verdict, Weight, ceil_div
from viva_jax.kernels.gemm.scheduler import MOST_EXPERTS
from viva_jax.kernels.gemm.sm80 import Sm80Config
from viva_jax.kernels.gemm.sm90_weight_gradient import weight_gradient
from viva_jax.kernels.gemm.smem import StageLayout
from viva_jax.kernels.ptx.numbers import HALVES
from viva_jax.kernels.quantize_tiles import Form, Quantized, quantize_tiles
from viva_jax.kernels.radix_select import MOST_TOKENS, launch_select
from viva_jax.kernels.routing.few_tokens import launch_routing
from viva_jax.kernels.routing.lone_token import can_score, launch_scoring
from viva_jax.kernels.routing.problem import RoutingProblem
from viva_jax.kernels.tuning.select import choose, with_best_mma
from viva_jax.weights.weight import CompressedWeight, Encoding

# The types in its functions, the CPU's kernels, and those for attention, routing and sampling.
__all__ = ["Call", "Form", "Operands", "Quantized", "Verdict", "Weight"]
__all__ += ["cpu_matmul", "library", "on_cpu"]
__all__ += ["TILE", "DecodeConfig", "DecodeProblem", "Extra", "choose_config", "launch_decode"]
__all__ += ["RoutingProblem", "can_score", "launch_routing", "launch_scoring"]
__all__ += ["MOST_TOKENS", "checked_once", "launch_select", "run_check"]

_SCALE_DTYPES = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e8m0fnu")
_LONGEST_AXIS = 2**24  # of the weight, so that the bytes of a row of k-blocks fit 31 bits
_MOST_TOKENS = 2**30 - 1
_TOKENS_WORTH_FUSING = 256  # below this cuBLAS reads a plain weight faster than fusing saves


def judge(
    operands: Operands,
    activation: str | None = None,
    out_dtype: DTypeLike | None = None,
    *,
    transposed: bool = False,
    demanded: bool = False,
) -> Verdict:
    """Judges a call to `matmul` for the default device, from shapes and dtypes alone.

    Unless a kernel is `demanded`, it must also be faster than XLA.
    """
    gpu = default_gpu()
    if reason := why_no_kernels(gpu):
        if gpu is not None and gpu.capability >= 80:
            _warn_once(f"viva_jax is using XLA, which is slower: {reason}")
        return Verdict(False, reason)
    assert gpu is not None
    problem = GemmProblem.of(operands, activation, out_dtype, transposed)
    if reason := _unlike(problem, operands) or _unsupported(with_best_mma(problem, gpu), gpu):
        return Verdict(False, reason)
    if problem.encoding is None and problem.experts is None and not demanded:
        fuses = activation is not None or problem.weights == 2
        if not (gpu.hopper and fuses and problem.tokens >= _TOKENS_WORTH_FUSING):
            return Verdict(False, "XLA is as fast for this product of a plain weight")
    problem, config = _plan(problem, gpu)
    if can_run() and (why := why_untrusted(problem, config, gpu)):
        return Verdict(False, f"the {config.name} kernel failed its check on the {gpu.name}: {why}")
    return Verdict(True, f"the {config.name} kernel runs it on the {gpu.name}")


def fused_ends(
    operands: Operands,
    activation: str | None = None,
    out_dtype: DTypeLike | None = None,
    *,
    transposed: bool = False,
) -> tuple[str, ...]:
    """Which of the operands' "norm" and "residual" `matmul` can do itself, as few tokens allow."""
    gpu = default_gpu()
    assert gpu is not None
    problem, config = _plan(GemmProblem.of(operands, activation, out_dtype, transposed), gpu)
    fused: list[str] = []
    for end in ("norm", "residual") if isinstance(config, Sm80Config) else ():
        array = getattr(operands, end)
        if array is not None and array.dtype.name in (*HALVES, "float32"):
            field: Any = {f"{end}_dtype": array.dtype.name}
            if _has_room(problem, more := dataclasses.replace(problem, **field), config, gpu):
                problem, fused = more, [*fused, end]
    if fused and can_run() and (why := why_untrusted(problem, config, gpu)):
        _warn_once(
            f"viva_jax leaves a matmul's {' and '.join(fused)} to XLA. The kernel failed: {why}"
        )
        return ()
    return tuple(fused)


def _plan(problem: GemmProblem, gpu: Gpu) -> tuple[GemmProblem, Config]:
    """Decides on the MMAs and the config, and whether the kernel rounds `x` itself."""
    p = with_best_mma(problem, gpu)
    config, rounding = choose(p, gpu), dataclasses.replace(p, rounds_x=True)
    can = p.token_scales and not p.eight_bit and (p.input_format != "fp8" or gpu.capability >= 89)
    can = can and isinstance(config, Sm80Config) and _has_room(p, rounding, config, gpu)
    return rounding if can else p, config


def _has_room(plain: GemmProblem, fused: GemmProblem, config: Config, gpu: Gpu) -> bool:
    """Whether the fused kernel exists, and its shared memory lets as many CTAs run at once."""
    old, new = (kernel_for(problem, config) for problem in (plain, fused))
    at_once = [gpu.sm_shared_bytes // (kernel.launch.shared_bytes + 2048) for kernel in (old, new)]
    fits = new.is_valid and new.launch.shared_bytes <= gpu.shared_bytes
    return fits and at_once[1] >= min(at_once[0], ceil_div(old.launch.ctas, gpu.sms))


def matmul(
    operands: Operands,
    activation: str | None = None,
    out_dtype: DTypeLike | None = None,
    *,
    transposed: bool = False,
    norm_eps: float = GemmProblem.norm_eps,
) -> jax.Array:
    """Runs a matmul that `judge` took, in one launch.

    Args:
        operands: With any permutation and input scales of the weights applied to `x` already.
            It is quantized here if the weights have an input format. Their ends must be among
            the `fused_ends`.
        activation: A name from `epilogue.ACTIVATIONS`, or None.
        out_dtype: float32, bfloat16 or float16; by default that of `x`.
        transposed: Multiplies by the weight's transpose, and never quantizes `x`.
    """
    gpu = default_gpu()
    assert gpu is not None
    problem, config = _plan(GemmProblem.of(operands, activation, out_dtype, transposed), gpu)
    return launch_gemm(problem.with_ends(operands, norm_eps), config, gpu, operands)


def trains() -> bool:
    """Whether the three functions below run on the default device.

    No check stands behind them on a GPU that they have never run on, so there they do not.
    """
    gpu = default_gpu()
    return gpu is not None and gpu.hopper and gpu.is_proven and not why_no_kernels(gpu)


def quantize_both_ways(a: jax.Array, format: str, forms: tuple[Form, ...]) -> list[Quantized]:
    """Writes a 16-bit matrix in 8 bits in each of the forms."""
    return quantize_tiles(a, format, forms, _hopper().capability)


def quantized_matmul(
    x: Quantized, w: Quantized, bias: jax.Array | None, format: str, out_dtype: DTypeLike
) -> jax.Array:
    """Multiplies two results of `quantize_both_ways`. The result and the bias are padded alike."""
    size, gpu = INPUT_GROUP_SIZE, _hopper()
    problem = GemmProblem(
        len(x.codes),
        x.codes.shape[1],
        w.scales.shape[1],
        encoding=Encoding("bfloat16", format, None, size, "float32", format),
        bias_dtype=None if bias is None else "float32",
        out_dtype=jnp.dtype(out_dtype).name,
    )
    arrays = {"x": x.codes, "token_scales": x.scales, "codes0": w.codes, "scales0": w.scales}
    bias = None if bias is None else bias.astype(jnp.float32)
    return launch_on_arrays(problem, choose(problem, gpu), gpu, {**arrays, "bias": bias})


def expert_gradients(x: jax.Array, dy: jax.Array, ends: jax.Array) -> jax.Array:
    """`x[rows].T @ dy[rows]` for each expert's rows; both widths are multiples of 8."""
    return weight_gradient(x, dy, ends, _hopper())


def _hopper() -> Gpu:
    gpu = default_gpu()
    assert gpu is not None and gpu.hopper
    return gpu


_warned: set[str] = set()


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _unlike(problem: GemmProblem, operands: Operands) -> str | None:
    if problem.dtype not in HALVES:
        return f"x is {problem.dtype}; the kernels take bfloat16 or float16 (see compute_dtype)"
    if any(bias is not None for bias in operands.biases[1:]):
        return "one kernel adds no bias to the second weight"
    if len({GemmProblem.of(Operands(operands.x, (w,))) for w in operands.weights}) > 1:
        return "the two weights differ in shape or recipe, so one kernel cannot run both"
    for weight in operands.weights:
        quantized = isinstance(weight, CompressedWeight) and weight.format is not None
        if not quantized and weight.dtype != problem.dtype:
            return f"the weight holds {weight.dtype} values, but x is {problem.dtype}"
    return None


def _unsupported(p: GemmProblem, gpu: Gpu) -> str | None:
    inputs, outputs = p.weight_shape
    for name, size, most in (
        ("the number of tokens", p.tokens, _MOST_TOKENS),
        ("`in`", inputs, _LONGEST_AXIS),
        ("`out`", outputs, _LONGEST_AXIS),
        ("the number of experts", 1 if p.experts is None else p.experts, MOST_EXPERTS),
        ("the number of rows in all experts", (p.experts or 1) * inputs, 2**31 - 1),
        ("the result's size", p.tokens * p.outputs, 2**36),
    ):
        if not 1 <= size <= most:
            return f"{name} is {size}; the kernels take 1 to {most}"
    if p.group_size and (p.group_size < 16 or not StageLayout(p, 4, 1).fits_groups):
        return f"group_size is {p.group_size}; the kernels take 16, 32 or a multiple of 64"
    if p.scale_dtype not in (None, *_SCALE_DTYPES):
        return f"the scales are {p.scale_dtype}; the kernels take {', '.join(_SCALE_DTYPES)}"
    if p.transposed and p.folded:
        return "the kernels do not multiply by the transpose of int3, or of int2 with 2:4"
    if p.kind == "e4m3" and gpu.capability < 89:
        return f"the {gpu.name} has no fp8 tensor cores"
    if p.encoding is None:
        for name, size, multiple in (
            ("out", outputs, 8 if gpu.hopper else 16),
            ("in", inputs, 1 if gpu.hopper else 64),
        ):
            if size % multiple:
                return f"`{name}` is {size}; for a plain weight it must be a multiple of {multiple}"
    return None
