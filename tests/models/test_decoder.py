import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import viva_jax as vj
from tests.models.tiny import LLAMA, random_tensors, reference_logits
from viva_jax.models import Config, Decoder

IDS = np.random.default_rng(0).integers(0, 256, (2, 9))
CLOSE = {"atol": 2e-4, "rtol": 0}


def make(**changes):
    config = Config.from_dict(LLAMA | changes)
    tensors = random_tensors(config)
    return Decoder(config, tensors, dtype="float32"), tensors


def dense(model):
    return {name: vj.decompress(w, "float32") for name, w in model.named_weights()}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model_type": "qwen2", "tie_word_embeddings": True, "rope_theta": 1e6},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 8},
    ],
)
def test_logits_match_numpy(changes):
    model, tensors = make(**changes)
    expected = [reference_logits(model.config, tensors, row) for row in IDS]
    np.testing.assert_allclose(nnx.jit(Decoder.__call__)(model, IDS), expected, **CLOSE)


def test_tensors_come_back_as_they_went_in_though_q_k_and_v_are_joined():
    model, tensors = make(model_type="qwen2")
    assert model.blocks[0].self_attn.qkv_proj.kernel.shape == (64, 128)
    jax.tree.map(np.testing.assert_array_equal, model.tensors(), tensors)
    assert model.nbytes == sum(t.nbytes for t in tensors.values())


def test_nn_compress_addresses_joined_layers_by_their_usual_names():
    model, tensors = make(tie_word_embeddings=True)
    rules = {"model.layers.0.self_attn.k_proj": None, "lm_head": "int8", "*_proj.weight": "int8"}
    small = vj.nn.compress(model, rules, compute_dtype="float32")
    assert [hasattr(block.self_attn, "qkv_proj") for block in small.blocks] == [False, True]
    plain = [n for n, w in small.named_weights() if w.ndim == 2 and isinstance(w, jax.Array)]
    assert plain == ["model.embed_tokens.weight", "model.layers.0.self_attn.k_proj.weight"]
    assert not small.config.tie_word_embeddings
    expected = reference_logits(small.config, dense(small), IDS[0])
    np.testing.assert_allclose(small(IDS)[0], expected, **CLOSE)
    jax.tree.map(np.testing.assert_array_equal, model.tensors(), tensors)


def test_an_abstract_model_is_compressed_to_the_same_shapes():
    model, _ = make(model_type="qwen2", tie_word_embeddings=True)
    abstract = vj.nn.compress(nnx.eval_shape(lambda: make(**model.config.to_dict())[0]), "int8")
    assert abstract.blocks[0].self_attn.qkv_proj.kernel[...].format == "int8"
    assert abstract.nbytes == vj.nn.compress(model, "int8").nbytes


def test_sixteen_bit_activations_give_float32_logits():
    model, tensors = make()
    half = {name: t.astype(jnp.bfloat16) for name, t in tensors.items()}
    logits = nnx.jit(Decoder.__call__)(Decoder(model.config, half, dtype="bfloat16"), IDS)
    assert logits.dtype == jnp.float32
    expected = reference_logits(model.config, half, IDS[0])
    assert np.linalg.norm(logits[0] - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_no_tokens_give_no_logits(shape):
    assert make()[0](np.zeros(shape, int)).shape == (*shape, 256)


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([[1, 256]], ValueError, "token id 256.*0 to 255"),
        ([[-1]], ValueError, "token id -1"),
        ([1, 2], ValueError, r"\[batch, length\]"),
        ([[1.0]], TypeError, "integer"),
        ([[1], [1, 2]], ValueError, "differ in length"),
    ],
)
def test_bad_ids_are_refused(ids, error, message):
    with pytest.raises(error, match=message):
        make()[0](ids)
