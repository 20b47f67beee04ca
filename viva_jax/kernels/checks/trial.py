"""Trying a kernel out: random operands for a GEMM, and the answer with its tolerance."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from viva_jax.formats.tokens import round_tokens
from viva_jax.kernels.gemm.problem import GemmProblem, Operands, Weight
from viva_jax.weights.compress import apply_recipe
from viva_jax.weights.parts import pack, unpack
from viva_jax.weights.quantize import decompress
from viva_jax.weights.recipe import Recipe, as_recipe
from viva_jax.weights.weight import CompressedWeight

_ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}

_NORM_EPS = 0.25  # enough to matter

# From normal values. Errors that cancel in a normal sum add up in one whose terms share a sign.
DISTRIBUTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "normal": lambda z: z,
    "one-signed": jnp.abs,
    "heavy-tailed": lambda z: z**3,
}


@dataclasses.dataclass(frozen=True)
class Trial:
    """A GEMM in users' terms.

    `weight_dtype` is that of the weight before compression, and `values` is from `DISTRIBUTIONS`.
    `scale_dtype` stands in for a file's, where that is not the format's own.
    """

    recipe: Recipe | str
    tokens: int
    inputs: int
    outputs: int
    dtype: str = "bfloat16"
    weight_dtype: str | None = None
    weights: int = 1
    experts: int | None = None
    bias_dtype: str | None = None
    activation: str | None = None
    out_dtype: str | None = None
    values: str = "normal"
    scale_dtype: str | None = None
    transposed: bool = False
    widened: bool = False
    norm_dtype: str | None = None
    residual_dtype: str | None = None
    rounds_x: bool = False
    prefetches: bool = False  # its own weights

    @functools.cached_property
    def shapes(self) -> Operands:
        return jax.eval_shape(self.operands, jax.ShapeDtypeStruct((2,), jnp.uint32))

    @functools.cached_property
    def problem(self) -> GemmProblem:
        problem = GemmProblem.of(self.shapes, self.activation, self.out_dtype, self.transposed)
        problem = dataclasses.replace(problem, widened=self.widened, rounds_x=self.rounds_x)
        return problem.with_ends(self.shapes, _NORM_EPS)

    def operands(self, key: jax.Array) -> Operands:
        """Random values; the rows go to the experts at random, and a second weight is larger."""
        x_key, bias_key, sizes_key, *keys = jax.random.split(key, 3 + self.weights)
        stack = () if self.experts is None else (self.experts,)
        matrix = (self.inputs, self.outputs)[:: -1 if self.transposed else 1]
        weights, shape = [], DISTRIBUTIONS[self.values]
        for i, weight_key in enumerate(keys):
            dense = shape(jax.random.normal(weight_key, (*stack, *matrix)))
            dense = (dense * (10**i / self.inputs**0.5)).astype(self.weight_dtype or self.dtype)
            weight = apply_recipe(dense, as_recipe(self.recipe))
            weights.append(_with_scales_as(self.scale_dtype, weight))
        bias = sizes = None
        if self.bias_dtype is not None:
            bias = jax.random.normal(bias_key, (*stack, self.outputs), self.bias_dtype)
        if self.experts is not None:
            choices = jax.random.randint(sizes_key, (self.tokens,), 0, self.experts)
            sizes = jnp.bincount(choices, length=self.experts).astype(jnp.int32)
        x = shape(jax.random.normal(x_key, (self.tokens, self.inputs))).astype(self.dtype)
        ends = ((self.inputs,), self.norm_dtype), ((self.tokens, self.outputs), self.residual_dtype)
        norm, residual = (
            None if dtype is None else jax.random.normal(jax.random.fold_in(key, 1), size, dtype)
            for size, dtype in ends
        )
        given = x, tuple(weights), (bias, None)[: self.weights], sizes, norm, residual
        packed = tuple(w for w in weights if self.prefetches and isinstance(w, CompressedWeight))
        # Without the barrier XLA may hand the reference values that were never rounded.
        return jax.lax.optimization_barrier(Operands(*given, packed))


def _with_scales_as(dtype: str | None, weight: Weight) -> Weight:
    if not isinstance(weight, CompressedWeight) or dtype in (None, weight._encoding.scale_dtype):
        return weight
    parts = unpack(weight)
    assert parts.scales is not None
    encoding = dataclasses.replace(parts.encoding, scale_dtype=dtype)
    scales = parts.scales.astype(jnp.float32).astype(dtype)
    return pack(dataclasses.replace(parts, scales=scales, encoding=encoding))


@functools.partial(jax.jit, static_argnums=0)
def reference(trial: Trial, operands: Operands) -> tuple[jax.Array, jax.Array]:
    """The float32 answer, and how far from it each of a kernel's results may lie.

    A dequantized weight is rounded at most three times (value, scale, their product). Such errors
    add up like a random walk, which the bound puts at about seven standard deviations. If the
    terms share a sign, so may their errors, and those grow with the sum.
    """
    problem, x = trial.problem, operands.x.astype(jnp.float32)
    if operands.norm is not None:
        x *= (
            jax.lax.rsqrt(jnp.mean(x * x, 1, keepdims=True) + problem.norm_eps)
            * operands.norm[None]
        )
    if problem.input_format is not None:
        x = jax.lax.optimization_barrier(x.astype(problem.dtype)).astype(jnp.float32)
        x, scales = round_tokens(x, problem.input_format, problem.input_group_size)
        x = x if scales is None else x * scales
    weights = [decompress(weight, jnp.float32) for weight in operands.weights]
    weights = [weight.mT if problem.transposed else weight for weight in weights]
    if operands.group_sizes is None:
        answer, tolerance = _dense_reference(trial, x, weights, operands.biases[0])
        if (residual := operands.residual) is None:
            return answer, tolerance
        return answer + residual, tolerance + jnp.finfo(problem.out_dtype).eps * jnp.abs(residual)
    ends = jnp.cumsum(jnp.clip(operands.group_sizes, 0, len(x)))
    owner = jnp.searchsorted(ends, jnp.arange(len(x)), side="right", method="compare_all")

    def add_expert(expert: jax.Array, so_far: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        own = jax.tree.map(lambda a: a[expert], (weights, operands.biases[0]))
        pairs = zip(_dense_reference(trial, x, *own), so_far, strict=True)
        return tuple(jnp.where((owner == expert)[:, None], new, old) for new, old in pairs)

    zeros = jnp.zeros((problem.tokens, problem.outputs))
    return jax.lax.fori_loop(0, len(ends), add_expert, (zeros, zeros))


def failure(trial: Trial, function: Callable[..., jax.Array]) -> str | None:
    """Runs `function(operands)`, and says how it misses the reference, if it does."""

    @jax.jit
    def error(key: jax.Array) -> jax.Array:
        operands = trial.operands(key)
        return worst_error(function(operands), *reference(trial, operands))

    try:
        worst = float(error(jax.random.PRNGKey(0)))
    except Exception as raised:  # whatever breaks is a finding
        return first_line(raised)
    return None if worst <= 1 else f"its error is {worst:.3g} times the tolerance"


def first_line(raised: BaseException) -> str:
    return f"{type(raised).__name__}: {str(raised).partition(chr(10))[0][:200]}"


@jax.jit
def worst_error(y: jax.Array, answer: jax.Array, tolerance: jax.Array) -> jax.Array:
    """The largest error as a share of its tolerance: over 1 is wrong, and so is NaN."""
    error = jnp.abs(y.astype(jnp.float32) - answer)
    return jnp.max(jnp.where(error == 0, 0, jnp.nan_to_num(error / tolerance, nan=jnp.inf)))


def _dense_reference(
    trial: Trial, x: jax.Array, weights: list[jax.Array], bias: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    problem, dot = trial.problem, functools.partial(jnp.dot, precision="highest")
    # Hopper's fp8 MMAs keep fewer bits of their sums than float16 has.
    rounding = float(jnp.finfo("bfloat16" if problem.kind == "e4m3" else problem.dtype).eps) / 2
    sums = [dot(x, w) for w in weights]
    errors = [6 * rounding * jnp.sqrt(dot(x * x, w * w)) for w in weights]
    if trial.values == "one-signed":
        bias_of_terms = (
            2**-9 if problem.element is None or problem.eight_bit else max(2**-9, rounding)
        )
        errors = [e + bias_of_terms * jnp.abs(s) for e, s in zip(errors, sums, strict=True)]
    before = sums[0] if bias is None else sums[0] + bias.astype(jnp.float32)
    answer, tolerance = _ACTIVATIONS[problem.activation](before), errors[0]
    if problem.activation is not None:  # no slope is above 1.2, and a rough tanh has 11 bits
        tolerance = 1.2 * tolerance + 2**-11 * jnp.abs(before) * (problem.out_dtype == "bfloat16")
    if len(weights) == 2:
        tolerance = tolerance * (jnp.abs(sums[1]) + errors[1]) + errors[1] * jnp.abs(answer)
        answer *= sums[1]
    return answer, tolerance + float(jnp.finfo(problem.out_dtype).eps) * jnp.abs(answer)
