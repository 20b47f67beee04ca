"""Compressed weights that were cast with their tree, have no values, or come as a tree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import viva_jax as vj

DENSE, X = np.ones((64, 16), jnp.bfloat16), np.ones((2, 64), jnp.bfloat16)
USES = {
    "decompress": vj.decompress,
    "stats": lambda w: vj.compression_stats(DENSE, w),
    "linear": lambda w: vj.linear(X, w),
    "gated": lambda w: vj.gated_linear(X, DENSE, w),
    "gemm": lambda w: vj.gemm(w, DENSE.T),
    "stream": lambda w: vj.stream_gemm(X, w),
    "save": lambda w: vj.save("never.safetensors", w),
}


def abstract(recipe):
    return vj.compress(jax.ShapeDtypeStruct(DENSE.shape, DENSE.dtype), recipe)


@pytest.fixture(params=USES)
def use(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return USES[request.param]


@pytest.mark.parametrize(
    ("recipe", "before"), [("int4", "bfloat16"), ("nvfp4", "float32"), ("2:4", "uint32")]
)
def test_a_weight_whose_leaves_were_cast_is_refused(use, recipe, before):
    def cast(leaf):
        return np.zeros(leaf.shape, np.float16 if leaf.dtype == before else leaf.dtype)

    with pytest.raises(TypeError, match=f"was cast from {before} to float16"):
        use(jax.tree.map(cast, abstract(recipe)))


def test_an_abstract_weight_is_refused(use):
    with pytest.raises(TypeError, match=r"is only a shape|not values"):
        use(abstract("int4"))


def test_a_tree_is_not_taken_for_one_weight():
    sharding = jax.NamedSharding(jax.make_mesh((1,), ("a",)), jax.P(None, "a"))
    tree = {"kernel": abstract("int4")}
    for function, *rest in ([vj.decompress], [vj.shard, sharding], [vj.leaf_shardings, sharding]):
        with pytest.raises(TypeError, match=f"{function.__name__} takes one weight, not a dict"):
            function(tree, *rest)


def test_a_recipe_in_the_place_of_an_array_is_named():
    with pytest.raises(TypeError, match="scores must be an array, not '2:4'"):
        vj.prune(DENSE, "2:4")
    with pytest.raises(TypeError, match="w must be a compressed weight or an array, not 'int4'"):
        vj.compression_stats(DENSE, "int4")
