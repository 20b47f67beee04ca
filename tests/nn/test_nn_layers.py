import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import viva_jax as vj

X = np.random.default_rng(0).normal(size=(2, 3, 64)).astype(np.float32)
ONES = nnx.initializers.ones

pytestmark = pytest.mark.usefixtures("full_precision")


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, jnp.float32),
        ({"use_bias": False}, jnp.bfloat16),
        ({"dtype": jnp.bfloat16}, jnp.float32),
        ({"precision": jax.lax.Precision.HIGHEST}, jnp.int32),
    ],
)
def test_linear_is_a_drop_in(options, dtype):
    ours, stock = (
        kind(64, 64, bias_init=ONES, rngs=nnx.Rngs(0), **options)
        for kind in (vj.nn.Linear, nnx.Linear)
    )
    jax.tree.map(np.testing.assert_array_equal, nnx.state(ours), nnx.state(stock))
    actual, expected = ours(jnp.asarray(X, dtype)), stock(jnp.asarray(X, dtype))
    assert actual.dtype == expected.dtype
    # The stock layer rounds before it adds the bias, and again after.
    tolerance = 2**-6 if actual.dtype == jnp.bfloat16 else 1e-5
    np.testing.assert_allclose(np.float32(actual), np.float32(expected), tolerance, tolerance)


def test_a_recipe_freezes_the_kernel_and_an_activation_follows_the_bias():
    layer = vj.nn.Linear(
        64,
        64,
        recipe="int8",
        activation="relu",
        compute_dtype=jnp.float32,
        bias_init=ONES,
        rngs=nnx.Rngs(0),
    )
    assert isinstance(layer.kernel, vj.nn.Compressed)
    assert list(nnx.state(layer, nnx.Param)) == ["bias"]
    expected = jax.nn.relu(X @ vj.decompress(layer.kernel[...]) + 1)
    np.testing.assert_allclose(layer(X), expected, atol=1e-5)


@pytest.mark.parametrize("recipe", [None, "int8"])
def test_gated_mlp_computes_its_formula(recipe):
    mlp = vj.nn.GatedMLP(
        64, 64, activation="gelu", recipe=recipe, compute_dtype=jnp.float32, rngs=nnx.Rngs(0)
    )
    layers = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    gate, up, down = (vj.decompress(layer.kernel[...]) for layer in layers)
    np.testing.assert_allclose(mlp(X), (jax.nn.gelu(X @ gate) * (X @ up)) @ down, atol=1e-5)


def test_layers_with_a_recipe_can_be_stacked_and_abstract():
    def make():
        one = nnx.vmap(lambda key: vj.nn.Linear(64, 16, recipe="int4", rngs=nnx.Rngs(key)))
        return one(jax.random.split(jax.random.key(0), 3))

    assert nnx.eval_shape(make).kernel[...].shape == (3, 64, 16)


@pytest.mark.parametrize(
    "options",
    [{"activation": "swish2"}, {"recipe": "int5"}, {"backend": "gpu"}, {"dot_general": print}],
)
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        vj.nn.Linear(64, 64, rngs=nnx.Rngs(0), **options)
