import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import viva_jax as vj
from tests.ops.cases import assert_close, normal

X, ROUTER = normal(0, 2, 7, 64), normal(1, 64, 4, scale=0.2)
STACKS = [normal(seed, 4, 64, 64, scale=0.1) for seed in (2, 3, 4)]


def every_expert(x, router, gate, up, down, top_k=2, normalize=True):
    weights = jax.nn.softmax(x @ router)
    weights = jnp.where(weights >= jnp.sort(weights)[..., -top_k, None], weights, 0)
    if normalize:
        weights /= weights.sum(-1, keepdims=True)
    outputs = [(jax.nn.silu(x @ gate[e]) * (x @ up[e])) @ down[e] for e in range(len(gate))]
    return sum(weights[..., e, None] * y for e, y in enumerate(outputs))


def test_values_and_gradients_match_a_loop():
    def run(layer):
        def both(*arguments):
            y, backward = jax.vjp(layer, *arguments)
            return y, backward(X)

        return jax.jit(both)(X, ROUTER, *STACKS)

    ours, loop = run(functools.partial(vj.moe, top_k=2)), run(every_expert)
    jax.tree.map(lambda a, b: assert_close(a, b, roundings=4), ours, loop)


def test_a_norm_comes_before_the_router_and_the_experts():
    gain = normal(5, 64)
    normed = X / np.sqrt((X * X).mean(-1, keepdims=True) + 0.5) * gain
    y = vj.moe(X, ROUTER, *STACKS, top_k=2, norm=gain, norm_eps=0.5)
    assert_close(y, jax.jit(every_expert)(normed, ROUTER, *STACKS), roundings=4)
    with pytest.raises(ValueError, match=r"norm has shape \(4,\)"):
        vj.moe(X, ROUTER, *STACKS, top_k=2, norm=gain[:4])


def test_no_token_is_dropped_when_all_choose_one_expert():
    x, router = np.abs(X), np.zeros_like(ROUTER)
    router[:, 2] = 0.02
    stacks = vj.compress(STACKS, "int4")
    y = vj.moe(x, router, *stacks, top_k=1, normalize=False)
    expected = jax.jit(every_expert, static_argnums=(5, 6))(
        x, router, *map(vj.decompress, stacks), 1, False
    )
    assert_close(y, expected, roundings=4)


def test_no_tokens_give_an_empty_result():
    assert vj.moe(X[:0], ROUTER, *STACKS, top_k=2).shape == (0, 7, 64)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="top_k is 5"):
        vj.moe(X, ROUTER, *STACKS, top_k=5)
    with pytest.raises(ValueError, match=r"router has shape \(64, 3\)"):
        vj.moe(X, ROUTER[:, :3], *STACKS, top_k=2)
    with pytest.raises(ValueError, match=r"x has shape \(2, 7, 8\)"):
        vj.moe(X[..., :8], ROUTER, *STACKS, top_k=2)
    with pytest.raises(ValueError, match=r"down 64, but .* \(4, 8, 64\)"):
        vj.moe(X, ROUTER, *STACKS[:2], STACKS[2][:, :8], top_k=2)


def test_the_layer_converts_and_then_trains_only_its_router():
    options = {"compute_dtype": jnp.float32, "rngs": nnx.Rngs(0)}
    layer = vj.nn.compress(
        vj.nn.MoE(64, 64, 4, top_k=2, **options), "int4", compute_dtype="float32"
    )
    stacks = [variable[...] for variable in (layer.gate, layer.up, layer.down)]
    assert [w.format for w in stacks] == ["int4"] * 3
    expected = jax.jit(every_expert)(X, layer.router[...], *map(vj.decompress, stacks))
    assert_close(layer(X), expected, roundings=4)
    gradient = nnx.eval_shape(nnx.grad(lambda layer: layer(X).sum()), layer)
    assert list(gradient) == ["router"]
    assert vj.nn.MoE(64, 64, 4, recipe="int4", **options).down[...].format == "int4"


@pytest.mark.parametrize("normalize", [True, False])
def test_tied_experts_share_a_weight_of_one_however_large_their_scores(normalize):
    x, w = np.ones((1, 8), "f"), np.repeat(normal(0, 1, 8, 8), 2, 0)

    def run(score):
        return vj.moe(x, np.full((8, 2), score, "f"), w, w, w, top_k=2, normalize=normalize)

    for score in (1e4, 1e8, -1e30):
        np.testing.assert_allclose(run(score), run(0), rtol=1e-6)
