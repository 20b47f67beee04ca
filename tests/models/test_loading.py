import os
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import viva_jax as vj
from tests.models.tiny import LLAMA, random_tensors, reference_logits, write_model
from viva_jax.models import Config

IDS = np.random.default_rng(0).integers(0, 256, (2, 9))
TABLE, UP = "model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"


def test_a_folder_loads_as_it_was_written(tmp_path):
    config, tensors = write_model(tmp_path, model_type="qwen2")
    reports = []
    model = vj.models.load(tmp_path, progress=lambda *report: reports.append(report))
    assert model.config == config
    jax.tree.map(np.testing.assert_array_equal, model.tensors(), tensors)
    assert reports == [("Loading", i + 1, len(tensors)) for i in range(len(tensors))]


def test_weights_stay_as_stored_unless_a_dtype_is_given(tmp_path):
    config = Config.from_dict(LLAMA)
    write_model(tmp_path, random_tensors(config, dtype=np.float16))
    stored, cast = vj.models.load(tmp_path), vj.models.load(tmp_path, dtype=jnp.bfloat16)
    assert {w.dtype.name for w in stored.tensors().values()} == {"float16"}
    assert stored.dtype == ("float32" if jax.default_backend() == "cpu" else "float16")
    assert {w.dtype.name for w in cast.tensors().values()} == {cast.dtype.name} == {"bfloat16"}


@pytest.mark.parametrize(
    ("named", "tied", "compressed"),
    [("lm_head", False, "lm_head.weight"), ("*embed_tokens", True, TABLE)],
)
def test_a_rule_may_name_a_tied_head_or_its_embedding(
    tmp_path, monkeypatch, named, tied, compressed
):
    # On a GPU, float32 must be asked for.
    monkeypatch.setattr("viva_jax.ops.options.on_gpu", lambda: True)
    _, tensors = write_model(tmp_path, tie_word_embeddings=True)
    model = vj.models.load(tmp_path, {named: "int8"}, dtype="float32")
    assert model.config.tie_word_embeddings == tied
    weights = model.tensors()
    assert [n for n, w in weights.items() if isinstance(w, vj.CompressedWeight)] == [compressed]
    rounded = vj.decompress(vj.quantize(tensors[TABLE].T, "int8"))
    tensors[compressed] = rounded.T if tied else rounded
    expected = reference_logits(model.config, tensors, IDS[0])
    later = vj.nn.compress(vj.models.load(tmp_path, dtype="float32"), {named: "int8"})
    for one in (model, later):
        np.testing.assert_allclose(one(IDS)[0], expected, atol=2e-4)


def test_a_refused_edit_in_place_leaves_the_head_tied(tmp_path):
    write_model(tmp_path, tie_word_embeddings=True)
    model = vj.models.load(tmp_path)
    names, logits = list(model.tensors()), model(IDS)
    with pytest.raises(ValueError, match="calibration"):
        vj.nn.compress(model, {"lm_head": vj.Recipe("int4", method="gptq")}, inplace=True)
    assert model.config.tie_word_embeddings and list(model.tensors()) == names
    np.testing.assert_array_equal(model(IDS), logits)


def test_loading_with_a_recipe_equals_compressing_afterwards(tmp_path):
    write_model(tmp_path)
    rules = {"*.0.*v_proj": None, "*": "int8"}
    direct = vj.models.load(tmp_path, rules).tensors()
    later = vj.nn.compress(vj.models.load(tmp_path), rules).tensors()
    assert direct["lm_head.weight"].format == "int8"
    jax.tree.map(np.testing.assert_array_equal, direct, later)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(tmp_path, offset):
    tensors = random_tensors(Config.from_dict(LLAMA))
    tensors["lm_head.weight"] = tensors[TABLE].T + offset
    write_model(tmp_path, tensors, tie_word_embeddings=True)
    assert vj.models.load(tmp_path).config.tie_word_embeddings == (offset == 0)


@pytest.mark.parametrize(
    ("change", "recipe", "message"),
    [
        ({UP: None}, None, f"lacks the tensor {UP}"),
        ({"lm_head.weight": None}, None, "lacks the tensor lm_head.weight"),
        ({"model.layers.0.self_attn.q_norm.weight": np.ones(16, "f4")}, None, "q_norm.*no place"),
        ({UP: np.ones((64, 95), "f4")}, None, rf"{UP} has the shape \[64, 95\].*\[64, 96\]"),
        ({UP: np.ones((64, 96), "i1")}, None, UP),
        ({UP: np.full((64, 96), np.nan, "f4")}, {"*up_proj": "int8"}, f"{UP} holds nan"),
        ({}, vj.Recipe("int4", method="gptq"), "models.calibrate"),
    ],
)
def test_tensors_that_contradict_the_config_are_named(tmp_path, change, recipe, message):
    tensors = random_tensors(Config.from_dict(LLAMA)) | change
    write_model(tmp_path, {name: t for name, t in tensors.items() if t is not None})
    with pytest.raises(ValueError, match=message):
        vj.models.load(tmp_path, recipe)


def test_a_bad_tokenizer_file_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": 3}')
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a tokenizer"):
        vj.models.load_tokenizer(tmp_path)


def test_a_model_loads_onto_a_mesh_and_generates_the_same(tmp_path):
    write_model(tmp_path, intermediate_size=128, num_hidden_layers=1)
    program = """
        import sys, jax, viva_jax as vj
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        from tests.ops.eight_devices import run_without_moving_weights
        from viva_jax.models.generation import loop, sampling

        mesh = Mesh(jax.devices(), "model")

        def sharding(name, shape):
            spec = P("model", None) if "down_proj" in name else P(None, "model")
            return NamedSharding(mesh, spec if "_proj" in name else P())

        rules = {"*mlp*": "int8"}
        split, whole = (vj.models.load(sys.argv[1], rules, sharding=s) for s in (sharding, None))
        for name, weight in split.named_weights():
            assert jax.tree.leaves(weight)[0].is_fully_replicated == ("_proj" not in name), name
        texts = [vj.models.generate(m, [5, 9, 200], max_new_tokens=6) for m in (split, whole)]
        assert texts[0] == texts[1], texts
        network = loop.Network.of(split)
        state = loop._start(network, [[5, 9, 200]], 16, sampling.make_sampler(), None)
        # The smallest weight is k's, of 64 x 32.
        run_without_moving_weights(loop.decode_steps.__wrapped__, network, state, largest=1024)
    """
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-c", textwrap.dedent(program), str(tmp_path)]
    subprocess.run(command, env=environment, check=True, timeout=300)
