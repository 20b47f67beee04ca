import jax
import jax.numpy as jnp
import numpy as np
import pytest

import viva_jax as vj
from tests.ops.cases import (
    ACTIVATIONS,
    assert_close,
    loop_over_experts,
    normal,
    wide,
    with_input_transforms,
)

ROWS = normal(0, 40, 80)
EXPERTS, UP = normal(1, 4, 80, 24, scale=0.1), normal(2, 4, 80, 24, scale=0.1)
BIAS = normal(3, 4, 24)
ROUTINGS = [[10] * 4, [0, 40, 0, 0], [1, 0, 33, 2], [0] * 4, [17, 1, 17, 1], [0, 0, 0, 3]]


def build(recipe, experts=EXPERTS):
    if recipe == "transformed":
        return with_input_transforms(vj.compress(experts, "int4+2:4"))
    return experts if recipe is None else vj.compress(experts, recipe)


@pytest.mark.parametrize("recipe", [None, "nvfp4", "2:4", "transformed"])
def test_values_match_a_loop_for_any_routing(recipe):
    experts = build(recipe)
    for sizes in ROUTINGS:
        y = vj.grouped_linear(ROWS, experts, sizes, BIAS, activation="gelu")
        assert_close(
            y, loop_over_experts(wide(ROWS), wide(experts), sizes, BIAS, ACTIVATIONS["gelu"])
        )
        np.testing.assert_array_equal(y[sum(sizes) :], 0)


def test_more_experts_than_rows():
    experts, sizes = normal(4, 9, 80, 8), [0, 1, 0, 0, 1, 0, 0, 0, 1]
    y = vj.grouped_linear(ROWS[:3], experts, sizes)
    assert_close(y, loop_over_experts(wide(ROWS[:3]), wide(experts), sizes))


def test_quantized_inputs_match_linear():
    experts = build("w8a8")
    y = vj.grouped_linear(ROWS, experts, [0, 0, 40, 0])
    assert_close(y, vj.linear(ROWS, jax.tree.map(lambda leaf: leaf[2], experts)))


def test_rows_past_the_sum_are_zero_whatever_the_activation():
    y = vj.grouped_linear(ROWS, EXPERTS, ROUTINGS[2], BIAS, up=UP, activation=jnp.cos)
    assert_close(y, loop_over_experts(wide(ROWS), wide(EXPERTS), ROUTINGS[2], BIAS, np.cos, UP))
    np.testing.assert_array_equal(vj.grouped_linear(ROWS, EXPERTS, [0] * 4, activation=jnp.cos), 0)


@pytest.mark.parametrize("recipe", [None, "transformed"])
def test_gradients_match_a_loop_and_unused_nans_stay_out(recipe):
    sizes, gate, cotangent = ROUTINGS[2], build(recipe), normal(5, 40, 24)
    dense = vj.decompress(gate)

    def ours(rows, up, bias):
        y = vj.grouped_linear(rows, gate, jnp.array(sizes), bias, up=up, activation="silu")
        return jnp.vdot(y, cotangent)

    def loop(rows, up, bias):
        return jnp.vdot(loop_over_experts(rows, dense, sizes, bias, jax.nn.silu, up), cotangent)

    rows, up, bias = ROWS.copy(), UP.copy(), BIAS.copy()
    rows[sum(sizes) :] = up[1] = bias[1] = np.nan
    actual = jax.jit(jax.value_and_grad(ours, (0, 1, 2)))(rows, up, bias)
    expected = jax.jit(jax.value_and_grad(loop, (0, 1, 2)))(ROWS, UP, BIAS)
    jax.tree.map(lambda a, b: assert_close(a, b, roundings=4), actual, expected)


def test_sizes_on_a_device_are_clipped():
    y = vj.grouped_linear(ROWS, EXPERTS, jnp.array([-3, 30, 2**31 - 1, 2**31 - 1]))
    assert_close(y, loop_over_experts(wide(ROWS), wide(EXPERTS), [0, 30, 10, 0]))


def test_vmap_over_routings():
    y = jax.vmap(vj.grouped_linear, (None, None, 0))(ROWS, EXPERTS, jnp.array(ROUTINGS))
    assert_close(y, [loop_over_experts(wide(ROWS), wide(EXPERTS), sizes) for sizes in ROUTINGS])


def test_no_rows_give_an_empty_result_and_zero_gradients():
    def total(rows, experts, bias):
        return vj.grouped_linear(rows, experts, [0] * 4, bias).sum()

    assert vj.grouped_linear(ROWS[:0], build("nvfp4"), [0] * 4, BIAS).shape == (0, 24)
    for gradient in jax.jit(jax.grad(total, (0, 1, 2)))(ROWS[:0], EXPERTS, BIAS):
        np.testing.assert_array_equal(gradient, 0)


@pytest.mark.parametrize("recipe", [None, "int4"])
def test_memory_does_not_grow_as_rows_times_experts(recipe):
    rows, experts = (
        jax.ShapeDtypeStruct((16384, 128), "f"),
        jax.ShapeDtypeStruct((64, 128, 128), "f"),
    )

    def loss(rows, experts, sizes):
        return jnp.square(vj.grouped_linear(rows, experts, sizes)).sum()

    step = jax.jit(jax.grad(loss, 0 if recipe else (0, 1)))
    compiled = step.lower(rows, build(recipe, experts), np.zeros(64, np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 12 * 4 * rows.size


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((ROWS, EXPERTS, [1, 2, 3]), ValueError, r"group_sizes has shape \(3,\)"),
        ((ROWS, EXPERTS, [1.0, 2, 3, 4]), TypeError, "group_sizes must hold integers"),
        ((ROWS, EXPERTS, [30, 30, 0, 0]), ValueError, "more than the 40 rows"),
        ((ROWS, EXPERTS, [-1, 3, 0, 0]), ValueError, "negative"),
        ((ROWS, EXPERTS[0], [40]), ValueError, "experts must be a stack"),
        ((ROWS[:, :8], EXPERTS, [1] * 4), ValueError, r"rows has shape \(40, 8\)"),
        ((ROWS[None], EXPERTS, [0] * 4), ValueError, r"rows must be \[n, 80\]"),
        ((ROWS, EXPERTS, [1] * 4, BIAS[:3]), ValueError, r"bias has shape \(3, 24\)"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        vj.grouped_linear(*arguments)
