import jax
import jax.numpy as jnp
import numpy as np
import pytest

from viva_jax.formats.catalog import E2M1, E4M3, FORMATS
from viva_jax.formats.grid import fit_grid
from viva_jax.formats.tokens import quantize_tokens


@pytest.mark.parametrize(("element", "dtype"), [(E4M3, "float8_e4m3fn"), (E2M1, "float4_e2m1fn")])
def test_small_floats_agree_with_ml_dtypes_at_every_code_and_midpoint(element, dtype):
    codes = np.arange(2**element.bits, dtype=np.uint8)
    values = codes.view(jnp.dtype(dtype)).astype(np.float32)
    codes, values = codes[np.isfinite(values)], values[np.isfinite(values)]
    np.testing.assert_array_equal(jax.jit(element.decode)(codes), values)
    ordered = np.unique(values)
    middles = (ordered[1:] + ordered[:-1]) / 2
    probes = np.concatenate([ordered, middles, *(np.nextafter(middles, to) for to in (-999, 999))])
    rounded = jax.jit(lambda v: element.decode(element.encode(v)))(probes)
    np.testing.assert_array_equal(rounded, probes.astype(jnp.dtype(dtype)).astype(np.float32))


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("fp8", [465, 1000, -1e30], [448, 448, -448]),
        ("mxfp4", [7, -100, 0.25], [6, -6, 0]),
        ("int8", [200, -200, 2.5], [127, -127, 2]),
        ("int4", [7.5, -9, -1.5], [7, -8, -2]),
        ("nf4", [3, -3, 0.03], [1, -1, 0]),
    ],
)
def test_values_saturate_and_ties_go_to_even(name, values, expected):
    element = FORMATS[name].element
    rounded = jax.jit(lambda v: element.decode(element.encode(v)))(np.float32(values))
    np.testing.assert_array_equal(rounded, expected)


def test_a_block_scale_beyond_e4m3_is_clipped():
    groups = np.float32([[[465 * 6, 1000 * 6]]])
    grid = jax.jit(lambda g: fit_grid(FORMATS["nvfp4"], g, dtype="f", channel_scales=1.0))(groups)
    np.testing.assert_array_equal(np.asarray(grid.scales, "f"), 448)


def test_each_token_has_its_own_scale():
    x = np.float32([[254, -100, 2], [0, 0, 0], [1, np.inf, 0]])
    codes, scales = jax.jit(quantize_tokens, static_argnums=1)(x, "int8")
    np.testing.assert_array_equal(np.asarray(codes).view(np.int8)[:2], [[127, -50, 1], [0, 0, 0]])
    np.testing.assert_allclose(scales[:, 0], [2, 0, np.nan], rtol=1e-6)
