"""Tests that need four devices. `test_saving.py` runs them in a process that has them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import viva_jax as vj
from tests.checkpoints import tools
from tests.checkpoints.helpers import assert_same_bits
from tests.models.tiny import write_model

DENSE = np.random.default_rng(0).normal(size=(128, 32)).astype(np.float32)
TREE = {"w": vj.quantize(DENSE, "int4", group_size=64), "rest": {"a": DENSE, "b": DENSE[0]}}


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, kind))


def assert_placed(actual, expected):
    assert_same_bits(actual, expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shards_go_where_sharding_or_like_says(tmp_path, kind):
    path, split = tmp_path / "tree", NamedSharding(mesh_of(kind), P("x", "y"))
    rest = {"a": vj.shard(DENSE, split), "b": jnp.asarray(DENSE[0])}
    expected = {"w": vj.shard(TREE["w"], split), "rest": rest}
    vj.save(path, expected)
    assert_same_bits(vj.load(path), TREE)
    abstract = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), expected
    )
    for options in (
        {"sharding": {"w": split, "rest": {"a": split}}},
        {"sharding": lambda name, shape: split if shape.ndim == 2 else None},
        {"sharding": jax.tree.map(lambda a: a.sharding, expected)},
        {"like": expected},
        {"like": abstract},
    ):
        assert_placed(vj.load(path, **options), expected)
    with jax.set_mesh(split.mesh):
        vj.save(path, expected)
        assert_placed(vj.load(path, sharding={"w": split.spec})["w"], expected["w"])
        assert_same_bits(vj.load(path, like=jax.eval_shape(lambda tree: tree, expected)), TREE)


def test_a_stack_and_a_table_are_split_as_their_dense_shapes_are(tmp_path):
    path, mesh = tmp_path / "tree", mesh_of()
    stack = vj.quantize(np.stack([DENSE, -DENSE]), "int8")
    table = vj.quantize(DENSE, "int8", in_axis=1)
    for w, spec in ((stack, P("x")), (stack, P(None, "x")), (table, P("y"))):
        expected = vj.shard(w, NamedSharding(mesh, spec))
        vj.save(path, expected)
        assert_placed(vj.load(path, like=expected), expected)
        assert_placed(
            vj.load(path, sharding=jax.tree.map(lambda a: a.sharding, expected)), expected
        )


def test_one_sharding_serves_all_or_names_the_leaf_that_it_does_not_fit(tmp_path):
    path, mesh, device = tmp_path / "tree", mesh_of(), jax.devices()[3]
    vj.save(path, TREE)
    for sharding, devices in ((NamedSharding(mesh, P()), set(jax.devices())), (device, {device})):
        assert all(
            a.devices() == devices for a in jax.tree.leaves(vj.load(path, sharding=sharding))
        )
    with pytest.raises(ValueError, match=r"cannot place rest/b, of shape \(32,\)"):
        vj.load(path, sharding=NamedSharding(mesh, P(None, "y")))
    with pytest.raises(ValueError, match="sharding names 'rest/c'"):
        vj.load(path, sharding={"rest": {"c": device}})


def test_imported_weights_are_placed_as_they_are_read(tmp_path):
    folder, split = tools.fp8([128, 128]).write(tmp_path), NamedSharding(mesh_of(), P())
    w = vj.import_weights(folder, sharding={"layer.weight": split})["layer.weight"]
    assert_placed(w, vj.shard(vj.import_weights(folder)["layer.weight"], split))


def test_a_decoder_runs_on_the_explicit_mesh_that_it_was_loaded_onto(tmp_path):
    write_model(tmp_path, num_hidden_layers=1, tie_word_embeddings=True)
    mesh, ids = mesh_of(AxisType.Explicit), [3, 1, 4, 1]

    def sharding(name, tensor):  # four ways, which cuts through the two heads of k and v
        by_rows = tensor.ndim == 1 or "embed" in name
        return NamedSharding(mesh, P(("x", "y")) if by_rows else P(None, ("x", "y")))

    def results(model):
        tokens = vj.models.generate(model, ids, max_new_tokens=2, temperature=1.0, top_p=1e-3)
        return tokens, vj.models.perplexity(model, [ids])

    tokens, perplexity = results(vj.models.load(tmp_path))
    split = vj.models.load(tmp_path, sharding=sharding)
    assert results(split) == (tokens, pytest.approx(perplexity, rel=1e-4))
