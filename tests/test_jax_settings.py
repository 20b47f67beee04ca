"""A program's own JAX settings change no result of the library."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import viva_jax as vj
from tests.models.tiny import LLAMA, random_tensors

SETTINGS = {
    "64-bit types": jax.enable_x64,
    "no rank promotion": functools.partial(jax.numpy_rank_promotion, "raise"),
}


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), jnp.bfloat16)


def layers():
    x, w, bias = normal(5, 128), normal(128, 32), normal(32)
    recipes = ["nvfp4+2:4", "w8a8", vj.Recipe("int4", 32, symmetric=False)]
    weights = [vj.compress(w, recipe) for recipe in recipes]
    return [
        *weights,
        *(vj.linear(x, w, bias, activation="relu") for w in weights),
        vj.gemm(x, weights[0], bias=bias, alpha=2.0),
    ]


def experts():
    x, up, down = normal(9, 64), normal(4, 64, 32), normal(4, 32, 64)
    up = vj.compress(up, "int4")
    return vj.moe(x, normal(64, 4), up, up, down, top_k=2)


def statistics_with_idle_experts():
    model = vj.nn.MoE(64, 32, 4, top_k=1, rngs=nnx.Rngs(0))
    nnx.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    return vj.nn.statistics(model, [normal(1, 64)])


def generation():
    config = vj.models.Config.from_dict(LLAMA)
    model = vj.models.Decoder(config, jax.tree.map(jnp.asarray, random_tensors(config)))
    ids = np.arange(6)[None]
    return model(ids), vj.models.generate(model, ids, max_new_tokens=3, temperature=0.8)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("job", [layers, experts, statistics_with_idle_experts, generation])
def test_results_and_their_dtypes_stay(job, setting):
    expected = job()
    with SETTINGS[setting]():
        found = job()
    for ours, usual in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_array_equal(ours, usual, strict=True)
