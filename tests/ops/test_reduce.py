import jax
import jax.numpy as jnp
import numpy as np
import pytest

import viva_jax as vj
from tests.ops.cases import assert_close, normal, wide

ROWS, WEIGHTS = normal(0, 3, 8), np.array([[0.5, 2.0], [3.0, 4.0]], np.float32)
gradients = jax.jit(jax.grad(lambda *a: vj.weighted_reduce(*a).sum(), (0, 1)))


def test_one_token_by_hand():
    y = vj.weighted_reduce(np.array([[1.0, 2], [10, 20]]), np.array([2.0, 0.5]))
    np.testing.assert_array_equal(y, [7, 14])


def test_a_batch_and_its_bucketed_form_agree():
    rows, weights = normal(1, 5, 3, 8), normal(2, 5, 3)
    expected = np.einsum("tkw,tk->tw", wide(rows), wide(weights))
    order = np.random.default_rng(3).permutation(15)
    positions = np.argsort(order).reshape(5, 3)
    assert_close(vj.weighted_reduce(rows, weights), expected)
    assert_close(vj.weighted_reduce(rows.reshape(15, 8)[order], weights, positions), expected)


def test_sums_are_float32_with_one_rounding():
    rows = np.array([[256], [1], [1], [-256]], jnp.bfloat16)
    y = vj.weighted_reduce(rows, np.ones(4, jnp.bfloat16))
    assert y.dtype == jnp.bfloat16 and y == 2


@pytest.mark.parametrize("outside", [-1, 3, 2**32, -(2**32)])
def test_positions_outside_add_nothing_and_get_no_gradient(outside):
    positions = np.array([[0, outside], [outside, outside]], np.int64)
    assert_close(vj.weighted_reduce(ROWS, WEIGHTS, positions), [0.5 * ROWS[0], np.zeros(8)])
    if abs(outside) < 2**31:
        drows, dweights = gradients(ROWS, WEIGHTS, positions)
        np.testing.assert_array_equal(drows, np.array([[0.5], [0], [0]]).repeat(8, 1))
        assert_close(dweights, [[wide(ROWS[0]).sum(), 0], [0, 0]])


def test_nan_in_unused_or_unweighted_rows_stays_out():
    rows = ROWS.copy()
    rows[0], rows[2] = np.nan, np.inf
    arguments = rows, np.array([[1, 0], [0, np.nan]], "f"), np.array([[1, 2], [1, -1]])
    assert_close(vj.weighted_reduce(*arguments), [ROWS[1], np.zeros(8)])
    drows, dweights = gradients(*arguments)
    assert np.isfinite(drows).all()
    assert_close(dweights, wide(ROWS[1]).sum() * np.array([[1, 0], [1, 0]]))
    assert_close(vj.weighted_reduce(rows, np.array([0, 1, 0], "f")), ROWS[1])
    assert np.isnan(vj.weighted_reduce(rows, np.array([1, 1, 0], "f"))).all()


def test_empty_operands():
    assert vj.weighted_reduce(np.zeros((0, 2, 8)), np.zeros((0, 2))).shape == (0, 8)
    assert vj.weighted_reduce(ROWS, WEIGHTS[:0], np.zeros((0, 2), int)).shape == (0, 8)
    np.testing.assert_array_equal(vj.weighted_reduce(ROWS[:0], WEIGHTS, np.zeros((2, 2), int)), 0)


def test_mismatched_and_overflowing_sizes_are_refused():
    with pytest.raises(ValueError, match=r"weights has shape \(2, 2\)"):
        vj.weighted_reduce(ROWS, WEIGHTS)
    with pytest.raises(ValueError, match=r"\(2, 2\) and \(2, 1\)"):
        vj.weighted_reduce(ROWS, WEIGHTS, [[0], [1]])
    with pytest.raises(TypeError, match="positions must hold integers"):
        vj.weighted_reduce(ROWS, WEIGHTS, WEIGHTS)
    huge = jax.ShapeDtypeStruct((2**19, 4096), jnp.bfloat16)
    with pytest.raises(ValueError, match="overflow"):
        jax.eval_shape(vj.weighted_reduce, huge, WEIGHTS, np.zeros((2, 2), int))
