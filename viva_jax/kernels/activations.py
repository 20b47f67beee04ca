"""The activations that kernels fuse, on float32 registers."""

import math
from collections.abc import Callable

from viva_jax.kernels.ptx import numbers as f32
from viva_jax.kernels.ptx.program import Value, select, variable

_LOG2_E = math.log2(math.e)
_GELU = math.sqrt(2 / math.pi)

# Abramowitz and Stegun 7.1.26: erfc(z) is exp(-z * z) times a polynomial in 1 / (1 + p * z).
_ERFC_P = 0.3275911
_ERFC_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _times_sigmoid(x: Value, linear: float, cubic: float, rough: bool) -> Value:
    """`x * sigmoid(linear * x + cubic * x ** 3)`."""
    unit = 0.5 if rough else -_LOG2_E
    slope = f32.multiply_add(f32.multiply(x, x), cubic * unit, linear * unit) if cubic else None
    argument = f32.multiply(x, linear * unit if slope is None else slope)
    if rough:
        half = f32.multiply(x, 0.5)
        return f32.multiply_add(half, f32.rough_tanh(argument), half)
    return f32.multiply(x, f32.reciprocal(f32.add(f32.exp2(argument), 1.0)))


def _gelu_exact(x: Value, rough: bool) -> Value:
    t = f32.reciprocal(f32.multiply_add(f32.absolute(x), _ERFC_P / math.sqrt(2), 1.0))
    polynomial = variable(_ERFC_POLYNOMIAL[0] / 2)
    for coefficient in _ERFC_POLYNOMIAL[1:]:
        polynomial = f32.multiply_add(polynomial, t, coefficient / 2)
    bell = f32.exp2(f32.multiply(f32.multiply(x, x), -_LOG2_E / 2))
    tail = f32.multiply(f32.multiply(polynomial, t), bell)
    return f32.multiply(x, select(x < 0, tail, f32.multiply_add(tail, -1.0, 1.0)))


# Each maps 0 to 0. `rough` allows an error of 2 ** -11 of the input, for a bfloat16 result.
ACTIVATIONS: dict[str, Callable[[Value, bool], Value]] = {
    "relu": lambda x, rough: f32.larger(x, 0.0),
    "gelu": lambda x, rough: _times_sigmoid(x, 2 * _GELU, 2 * _GELU * 0.044715, rough),
    "gelu_exact": _gelu_exact,
    "silu": lambda x, rough: _times_sigmoid(x, 1.0, 0.0, rough),
}
