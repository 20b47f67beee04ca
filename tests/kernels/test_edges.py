"""The kernels at their boundaries, with the configs that users get."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import viva_jax as vj
from viva_jax.formats.catalog import FORMATS
from viva_jax.kernels import api
from viva_jax.kernels.checks.trial import DISTRIBUTIONS, Trial, reference, worst_error
from viva_jax.kernels.device import PORTABLE_VARIABLE, default_gpu
from viva_jax.kernels.gemm.epilogue import ACTIVATIONS
from viva_jax.kernels.gemm.problem import Operands
from viva_jax.kernels.quantize_tokens import quantize_x, quantize_x_on_xla

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["native", "portable"], autouse=True)
def instructions(request, monkeypatch):
    monkeypatch.setenv(PORTABLE_VARIABLE, str(int(request.param == "portable")))


def multiply(trial, operands):
    options = {"activation": trial.activation, "out_dtype": trial.problem.out_dtype}
    options["transposed"] = trial.transposed
    return jax.jit(functools.partial(api.matmul, **options))(operands)


def check(trial, **changes):
    operands = jax.jit(trial.operands)(jax.random.PRNGKey(1))._replace(**changes)
    y = multiply(trial, operands)
    assert worst_error(y, *reference(trial, operands)) <= 1, trial
    return y


@pytest.mark.parametrize("seed", range(24))
def test_random_products(seed):
    draw = random.Random(seed)
    recipes = [*FORMATS, "w8a8", "2:4", "int4+2:4", "nf4+2:4", "w8a8+2:4", vj.Recipe("int4", 192)]
    trial = Trial(
        recipes[seed % len(recipes)],
        draw.choice([1, 7, 17, 40, 129, 700, 3000]),
        draw.choice([6, 80, 192, 576, 2051, 4096]),
        draw.choice([1, 72, 200, 1536, 5001]),
        draw.choice(["bfloat16", "float16"]),
        weights=draw.choice([1, 1, 2]),
        experts=draw.choice([None, None, 7]),
        bias_dtype=draw.choice([None, "float32", "bfloat16"]),
        activation=draw.choice([None, *ACTIVATIONS]),
        out_dtype=draw.choice([None, None, "float32"]),
        values=draw.choice(list(DISTRIBUTIONS)) if seed % 2 else "normal",
    )
    check(trial)


@pytest.mark.parametrize("recipe", ["int4", "2:4", "w8a8"])
def test_the_smallest_product(recipe):
    check(Trial(recipe, 1, 1, 1))


@pytest.mark.parametrize("tokens", [3, 512])
@pytest.mark.parametrize("sparsity", [None, "2:4"])
@pytest.mark.parametrize("experts", [None, 3])
def test_fp8_sums_of_one_sign_are_right(tokens, sparsity, experts):
    if default_gpu().capability < 89:
        pytest.skip("this GPU has no fp8 tensor cores")
    recipe = vj.Recipe("fp8", sparsity=sparsity, input_format="fp8")
    options = {"experts": experts, "out_dtype": "float32", "values": "one-signed"}
    check(Trial(recipe, tokens, 28672, 256, **options))


@pytest.mark.parametrize("tokens", [8, 200])
@pytest.mark.parametrize("recipe", ["w8a8", "w8a8+2:4", "int8", "2:4", "bfloat16"])
def test_a_million_equal_terms_neither_wrap_nor_fade(recipe, tokens):
    value = 1 + 2**-7  # whose products have low bits for a truncating sum to lose
    w = vj.compress(jnp.full((2**20, 16), value, jnp.bfloat16), recipe)
    x = jnp.full((tokens, 2**20), value, jnp.bfloat16)
    y = vj.linear(x, w, out_dtype=jnp.float32, backend="pallas")
    np.testing.assert_allclose(y, 2**20 * value**2 / (1 + ("2:4" in recipe)), rtol=2e-4)


@pytest.mark.parametrize("rows", [20, 900])
def test_uneven_experts_and_rows_that_belong_to_none(rows):
    trial = Trial("w8a8", rows, 256, 264, experts=6, bias_dtype="float32", activation="gelu")
    x, used = jax.jit(trial.operands)(jax.random.PRNGKey(1)).x, rows * 3 // 5 + 4
    sizes = jnp.array([0, rows * 3 // 5, -5, 1, 0, 3])
    y = check(trial, group_sizes=sizes, x=x.at[used:].set(jnp.nan))
    assert not y[used:].any() and y[:used].any(axis=1).all()
    check(trial, group_sizes=jnp.array([3, 2**31 - 1, 2**31 - 1, 1, 0, 3]))


@pytest.mark.parametrize(
    "sizes", [{127: 8}, {3: 2, 4: -5, 35: 3}, {}, {0: 3, 64: 2**31 - 1, 99: 1}]
)
def test_experts_whose_rows_fit_one_tile(sizes):
    sizes = jnp.array([sizes.get(expert, 0) for expert in range(128)], jnp.int32)
    check(Trial("int4", 8, 256, 264, experts=128, bias_dtype="float32"), group_sizes=sizes)


def test_float16_sums_do_not_overflow_before_their_scale():
    w = vj.quantize(jnp.full((256, 16), 0.075, jnp.float16), "int4")
    expected = 256 * 200 * float(vj.decompress(w, jnp.float32)[0, 0])
    y = api.matmul(Operands(jnp.full((3, 256), 200, jnp.float16), (w,)), out_dtype=jnp.float16)
    np.testing.assert_allclose(y.astype(jnp.float32), expected, rtol=1e-3)


@pytest.mark.parametrize("recipe", [*FORMATS, "int4+2:4"])
def test_a_weight_that_was_not_finite_makes_its_output_nan(recipe):
    dense = jnp.ones((256, 32), jnp.bfloat16).at[130, 5].set(jnp.inf)
    w = jax.jit(functools.partial(vj.compress, recipe=recipe))(dense)
    y = api.matmul(Operands(jnp.ones((2, 256), jnp.bfloat16), (w,)), out_dtype=jnp.float32)
    assert jnp.isnan(y[:, 5]).all()


@pytest.mark.parametrize("group_size", [None, 128])
@pytest.mark.parametrize(
    ("format", "sparsity", "input_format", "widened"),
    [
        ("int8", None, "int8", False),
        ("fp8", None, "fp8", False),
        ("int4", None, "fp8", False),
        ("int4", "2:4", "int8", False),
        ("int4", None, "int8", True),
        ("int4", None, "fp8", True),
    ],
)
def test_quantized_tokens_equal_the_reference(format, sparsity, input_format, widened, group_size):
    if input_format == "fp8" and default_gpu().capability < 89:
        pytest.skip("this GPU cannot convert to fp8")
    recipe = vj.Recipe(format, None, True, sparsity, input_format, input_group_size=group_size)
    problem = Trial(recipe, 12, 5024, 16, widened=widened).problem
    x = jax.random.normal(jax.random.key(0), (12, 5024), jnp.bfloat16)
    x = x.at[2].set(0).at[0, 4999].set(jnp.inf).at[1, 0].set(jnp.nan).at[4].set(1e-37)
    found = jax.jit(functools.partial(quantize_x, problem, default_gpu().capability))(x)
    wanted = jax.jit(functools.partial(quantize_x_on_xla, problem))(x)
    np.testing.assert_array_equal(found.get("token_scales"), wanted.get("token_scales"))
    decode = jnp.float32 if widened else FORMATS[input_format].element.decode
    np.testing.assert_array_equal(decode(found["x"][2:]), decode(wanted["x"][2:]))


@pytest.mark.parametrize("tokens", [5, 300])
@pytest.mark.parametrize("sparsity", [None, "2:4"])
@pytest.mark.parametrize("format", ["int4", "mxfp4", "fp8"])
def test_group_scales_with_fp8_inputs_of_one_sign(format, sparsity, tokens):
    size = 32 if format == "mxfp4" else 128
    groups = 128 if format == "fp8" else None
    recipe = vj.Recipe(format, size, True, sparsity, "fp8", input_group_size=groups)
    check(Trial(recipe, tokens, 14336, 264, out_dtype="float32", values="one-signed"))


def test_mxfp4_groups_of_very_different_sizes_stay_exact_in_fp8():
    sizes = jnp.repeat(2.0 ** jnp.array([0, -14, -7, -3, 20, 20, 6, 11]), 32)[:, None]
    dense = (
        jax.random.choice(jax.random.key(0), jnp.array([-6, -0.5, 1.5, 3, 6]), (256, 64)) * sizes
    )
    w = vj.compress(dense, vj.Recipe("mxfp4", input_format="fp8"))
    y = vj.linear(448 * jnp.eye(256, dtype=jnp.bfloat16), w, out_dtype="float32", backend="pallas")
    np.testing.assert_allclose(y, 448 * dense, rtol=1e-6)


@pytest.mark.parametrize("seed", range(13))
def test_random_transposed_products(seed):
    draw = random.Random(seed)
    recipes = [*FORMATS, "w8a8", "2:4", "int4+2:4", "nvfp4+2:4", "w8a8+2:4", vj.Recipe("int4", 192)]
    recipes.remove("int3")  # XLA runs it
    sizes = [1, 7, 40, 700], [1, 72, 200, 5001], [6, 80, 576, 2051, 4096]
    dtype, experts = draw.choice(["bfloat16", "float16"]), draw.choice([None, None, 7])
    check(Trial(recipes[seed], *map(draw.choice, sizes), dtype, experts=experts, transposed=True))


@pytest.mark.parametrize("rows", [8, 600])
def test_offsets_do_not_wrap_in_a_stack_of_2_to_the_31_weights(rows):
    trial = Trial("bfloat16", rows, 4096, 4096)
    x, (last,), *_ = operands = jax.jit(trial.operands)(jax.random.PRNGKey(0))
    stack = jax.jit(lambda w: jnp.pad(w[None], ((128, 0), (0, 0), (0, 0))))(last)
    sizes = jnp.zeros(129, jnp.int32).at[-1].set(rows)
    y = multiply(
        dataclasses.replace(trial, out_dtype="bfloat16"), Operands(x, (stack,), (None,), sizes)
    )
    assert worst_error(y, *reference(trial, operands)) <= 1
