import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import viva_jax as vj
from tests.nn.stock import EXACT, IDS, Holder, X, call, close, normal, options
from viva_jax.training import fake_quantize, quantization_aware

W = np.random.default_rng(1).normal(size=(80, 3, 4)).astype(np.float32)
AXES = {"in_axis": 0, "out_axis": (1, 2)}


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [
        (vj.Recipe("int4", 32, symmetric=False), jnp.bfloat16),
        (vj.Recipe("nvfp4"), jnp.float32),
        (vj.Recipe("int8", sparsity="2:4"), jnp.float32),
    ],
)
def test_fake_values_are_the_deployed_ones_and_the_gradient_passes_through(recipe, dtype):
    w = jnp.asarray(W, dtype).at[:32, 0].set(0)  # with a group of zeros
    deployed = vj.quantize(
        vj.prune(w, **AXES) if recipe.sparsity else w,
        recipe.format,
        group_size=recipe.group_size,
        symmetric=recipe.symmetric,
        **AXES,
    )
    values, pull = jax.vjp(lambda w: fake_quantize(w, recipe, **AXES), w)
    assert values.dtype == dtype and (values != w).any()
    np.testing.assert_array_equal(values, vj.decompress(deployed))
    np.testing.assert_array_equal(pull(w[::-1])[0], w[::-1])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_layer_gives_the_bits_of_its_deployed_self_with_quantized_inputs(dtype):
    layer = vj.nn.Linear(64, 64, use_bias=False, activation="relu", dtype=dtype, **options())
    aware = quantization_aware(layer, "w8a8")
    deployed = vj.nn.compress(aware, "w8a8")
    assert isinstance(deployed.kernel, vj.nn.Compressed)
    np.testing.assert_array_equal(call(aware, X), call(deployed, X))
    assert (call(aware, X) != call(layer, X)).any()


@pytest.mark.usefixtures("full_precision")
def test_gradients_are_those_of_the_dense_model_at_the_deployed_values():
    class Model(Holder):
        def __call__(self, ids):
            return self.embed.attend(self.experts(self.heads(self.embed(ids)).reshape(2, 5, 64)))

    model = Model(
        embed=nnx.Embed(64, 64, embedding_init=normal, rngs=nnx.Rngs(0)),
        heads=nnx.LinearGeneral(64, (4, 16), **options()),
        experts=vj.nn.MoE(64, 64, 2, kernel_init=normal, router_init=normal, rngs=nnx.Rngs(1)),
    )
    rules = {"embed": "int8", "*": "int8"}
    step = nnx.jit(nnx.value_and_grad(lambda model: jnp.mean(model(IDS) ** 2)))
    actual = jax.tree.leaves(step(quantization_aware(model, rules, **EXACT)))
    expected = jax.tree.leaves(step(vj.nn.decompress(vj.nn.compress(model, rules, **EXACT))))
    for a, b in zip(actual, expected, strict=True):
        close(a / abs(b).max(), b / abs(b).max())


def test_what_cannot_be_trained_is_refused():
    layer = nnx.Linear(64, 64, **options())
    with pytest.raises(ValueError, match="method='nearest'"):
        quantization_aware(layer, vj.Recipe("int4", method="gptq"))
    small = vj.nn.compress(layer, "int8")
    with pytest.raises(ValueError, match="decompress"):
        quantization_aware(small, "int8")
    with pytest.raises(TypeError, match="dense weight"):
        fake_quantize(small.kernel[...], "int8")
