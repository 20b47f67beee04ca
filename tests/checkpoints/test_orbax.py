"""Orbax stores only leaves, so their key paths must say how to read them."""

import dataclasses
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import viva_jax as vj
from tests.checkpoints.helpers import assert_same_bits
from tests.checkpoints.test_stored_form import VERSION_1
from viva_jax.weights import layout

DENSE = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
# The device's leaves for the weights in the version 1 file, under each layout that has existed.
DIGESTS = {1: "eb08ccc4c8f3b4d6"}


def model(seed):
    layers = [nnx.Linear(64, 64, rngs=nnx.Rngs(seed + index)) for index in range(2)]
    return vj.nn.compress(nnx.Sequential(*layers), "nvfp4")


def abstract(tree):
    device = jnp.zeros(()).sharding
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=device), tree)


def test_a_compressed_model_restores_into_an_abstract_one(tmp_path):
    original = model(0)
    graph, state = nnx.split(nnx.eval_shape(lambda: model(7)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(original))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "model", abstract(state)))
    assert_same_bits(nnx.state(restored), nnx.state(original))
    np.testing.assert_array_equal(restored(DENSE), original(DENSE))


def test_leaves_of_the_same_shape_are_refused_under_another_meaning(tmp_path, monkeypatch):
    w = vj.quantize(DENSE, "int4", group_size=64)
    others = [
        dataclasses.replace(w, _encoding=dataclasses.replace(w._encoding, format="nf4")),
        dataclasses.replace(w, _axes=w._axes.of(DENSE.shape, in_axis=1)),
        dataclasses.replace(w, _ragged=(60, None)),
    ]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "w", {"w": w})
        checkpointer.wait_until_finished()
        assert_same_bits(checkpointer.restore(tmp_path / "w", abstract({"w": w})), {"w": w})
        for other in others:
            with pytest.raises(ValueError, match="codes-layout"):
                checkpointer.restore(tmp_path / "w", abstract({"w": other}))
        monkeypatch.setattr(layout, "LAYOUT_VERSION", layout.LAYOUT_VERSION + 1)
        with pytest.raises(ValueError, match=f"codes-layout{layout.LAYOUT_VERSION - 1}"):
            checkpointer.restore(tmp_path / "w", abstract({"w": w}))


def test_a_layer_of_a_stack_has_the_keys_of_a_lone_layer():
    def keys(w):
        return [path for path, _ in jax.tree.leaves_with_path(w)]

    stack, lone = (
        jax.eval_shape(lambda a: vj.quantize(a, "int8"), a)
        for a in (jnp.ones((2, 8, 8)), DENSE[:8, :8])
    )
    assert keys(stack) == keys(lone)


def test_a_change_of_layout_comes_with_a_new_layout_version():
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(vj.load(VERSION_1)["weights"]):
        digest.update(f"{jax.tree_util.keystr(path)} {leaf.shape} {leaf.dtype}".encode())
        digest.update(np.asarray(leaf).tobytes())
    assert DIGESTS.get(layout.LAYOUT_VERSION) == digest.hexdigest()[:16], (
        "the leaves or their keys changed: raise LAYOUT_VERSION, and add its digest to DIGESTS"
    )
