"""Compressing while reading holds little of a matrix, and changes no bit."""

import jax.numpy as jnp
import numpy as np
import pytest

import viva_jax as vj
from tests.checkpoints.helpers import assert_same_bits, write_checkpoint
from tests.models.tiny import write_model
from viva_jax.checkpoints.container import Tensor
from viva_jax.checkpoints.reader import Checkpoint
from viva_jax.weights import slabs
from viva_jax.weights.compress import apply_recipe
from viva_jax.weights.recipe import as_recipe

STORED = np.random.default_rng(0).normal(size=(72, 80)).astype(jnp.bfloat16)


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_ELEMENTS", 32 * 80)
    monkeypatch.setattr(slabs, "_on_host", lambda: True)


@pytest.mark.parametrize(
    ("name", "recipe", "as_head"),
    [("a.weight", "nvfp4", False), ("embed.weight", "2:4", False), ("embed.weight", "nvfp4", True)],
)
def test_slabs_give_the_bits_of_the_whole(tmp_path, name, recipe, as_head):
    checkpoint = Checkpoint(write_checkpoint(tmp_path, {name: STORED}))
    w = checkpoint.compress(name, as_recipe(recipe), as_head=as_head)
    is_table = name == "embed.weight" and not as_head
    whole = apply_recipe(STORED, recipe, in_axis=1) if is_table else apply_recipe(STORED.T, recipe)
    assert_same_bits(w, whole)


def test_a_nan_is_located_in_the_whole_matrix(tmp_path):
    stored = STORED.copy()
    stored[70, 3] = np.nan
    checkpoint = Checkpoint(write_checkpoint(tmp_path, {"a.weight": stored}))
    with pytest.raises(ValueError, match=r"a\.weight holds nan at index \(3, 70\)"):
        checkpoint.compress("a.weight", as_recipe("nvfp4"))


def test_a_model_is_compressed_without_reading_a_large_matrix_whole(tmp_path, monkeypatch):
    write_model(tmp_path, num_hidden_layers=1, intermediate_size=64, num_key_value_heads=4)
    sizes, read = {}, Tensor.read

    def recorded(tensor):
        sizes[tensor.name] = max(sizes.get(tensor.name, 0), np.prod(tensor.spec.shape))
        return read(tensor)

    monkeypatch.setattr(Tensor, "read", recorded)
    vj.models.load(tmp_path, "int8")
    assert sizes["lm_head.weight"] <= slabs.SLAB_ELEMENTS < sizes["model.embed_tokens.weight"]
