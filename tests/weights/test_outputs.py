import jax
import numpy as np
import pytest

import viva_jax as vj
from tests.ops.cases import normal, wide, with_input_transforms
from viva_jax.weights.outputs import can_join, join_outputs, lookup_outputs, select_outputs


@pytest.mark.parametrize("recipe", ["nvfp4", vj.Recipe("int4", 32, False, "2:4")], ids=["a", "b"])
def test_codes_scales_and_zero_points_move_together(recipe):
    small, large = (vj.compress(normal(i, 80, 24, scale=10.0**i), recipe) for i in range(2))
    order = np.random.default_rng(0).permutation(48)
    moved = select_outputs(join_outputs([small, large]), order)
    np.testing.assert_array_equal(wide(moved), np.hstack([wide(small), wide(large)])[:, order])


def test_only_weights_with_the_same_encoding_and_inputs_join():
    dense = normal(0, 80, 24)
    w = vj.compress(dense, "nvfp4")
    first, same, other = (with_input_transforms(w, seed) for seed in (0, 0, 1))
    assert can_join([first, same]) and can_join([dense, dense[:, :3]])
    abstract = vj.compress(jax.ShapeDtypeStruct(dense.shape, dense.dtype), "mxfp4")
    for pair in ([first, other], [w, first], [first, w], [w, dense], [w, abstract]):
        with pytest.raises(ValueError, match="can be joined"):
            join_outputs(pair)


@pytest.mark.parametrize("repeats", [1, 9])
def test_a_lookup_equals_the_rows_of_the_table(repeats):
    table = vj.quantize(vj.prune(normal(2, 200, 80), in_axis=1), "nvfp4")
    ids = np.tile([[0, 199, 17], [-1, 200, 17]], repeats)
    expected = np.vstack([wide(table), np.full(80, np.nan)])[np.where(ids < 0, ids + 200, ids)]
    np.testing.assert_array_equal(lookup_outputs(table, ids), expected)
